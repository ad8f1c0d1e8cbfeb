"""Tokens run through a model as one flat list, so that padding and repeats cost no matmul."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from kvlab.engine.transfer import indices_to_device

_BUCKETS_PER_DOUBLING = 4


@dataclass(frozen=True)
class Layout:
    """Attention alone needs a grid of prompts by tokens. `slots` fills it from the list, and `homes` leads back."""

    is_grid: bool  # no padding and no sharing: the list is the grid, row by row
    ids: np.ndarray  # [tokens]
    positions: np.ndarray
    rows: np.ndarray
    homes: np.ndarray
    slots: np.ndarray  # [prompts, width]
    filled: np.ndarray

    @classmethod
    def of(cls, ids: Sequence[int], positions: Sequence[int], slots: Sequence[Sequence[int]], width: int = 0) -> Self:
        """`slots` lists each prompt's tokens by their index in `ids`. Prompts may share a token.

        The grid has at least `width` columns.
        """
        grid = pad_rows(slots, -1, width)
        filled = grid >= 0
        homes = np.flatnonzero(filled)[np.unique(grid[filled], return_index=True)[1]]
        is_grid = np.array_equal(grid.ravel(), np.arange(grid.size))
        return cls(is_grid, np.array(ids), np.array(positions), homes // grid.shape[1], homes, grid.clip(0), filled)

    @property
    def slot_positions(self) -> np.ndarray:
        """Padding stands at position 0."""
        return self.positions[self.slots] * self.filled

    def build_grid(self, prompt_count: int, device: torch.device) -> "Grid":
        """Return the grid of the first `prompt_count` prompts."""
        slots = self.slots[:prompt_count]
        if self.is_grid:
            return Grid(slots.shape, None, None)
        return Grid(slots.shape, *indices_to_device(slots.ravel(), self.homes, device=device))

    def fold_branches(self, branch_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `slots` and `homes` for `branch_count` lists of these tokens, side by side in each prompt's row."""
        prompt_count, width = self.slots.shape
        branches = np.arange(branch_count)[:, None]
        slots = self.slots[:, None] + branches * len(self.ids)
        homes = (self.rows * branch_count + branches) * width + self.homes % width
        return slots.reshape(prompt_count, -1), homes.ravel()


class Grid(NamedTuple):
    shape: Sequence[int]  # prompts, width
    slots: Tensor | None
    homes: Tensor | None

    def fill(self, states: Tensor) -> Tensor:
        """[1, tokens, heads, size] to [prompts, heads, width, size]."""
        return pick(states, self.slots).view(*self.shape, *states.shape[2:]).transpose(1, 2)

    def empty(self, grid: Tensor) -> Tensor:
        """[prompts, heads, width, size] to [1, tokens, heads, size]."""
        return pick(grid.transpose(1, 2).reshape(1, -1, grid.shape[1], grid.shape[3]), self.homes)


def pick(states: Tensor, indices: Tensor | None) -> Tensor:
    """Select tokens of `states` [1, tokens, ...]. None is all, in order, and costs no kernel."""
    return states if indices is None else states.index_select(1, indices)


def pad_rows(rows: Sequence[Sequence[int] | np.ndarray], fill: int, width: int = 0) -> np.ndarray:
    """Stack `rows` into an array of at least `width` columns, padded on the right with `fill`."""
    padded = np.full((len(rows), max(width, *map(len, rows))), fill, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def round_up_to_bucket(size: int, min_step: int = 1) -> int:
    """Round `size` up to a multiple of `min_step`, and beyond that by less than 25%, so that shapes recur."""
    step = max(min_step, 2 ** size.bit_length() // (2 * _BUCKETS_PER_DOUBLING))
    return size + -size % step
