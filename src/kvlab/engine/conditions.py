"""What holds while tokens run through the model: masks and live edits, as tables over positions.

A table has one row for each prompt, and its last column stands for every later position. So a condition also covers
tokens that did not exist when it was made, and a cache can replay the conditions that it was written under.
Tables are NumPy arrays, so inspecting one never synchronizes with a GPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, Self

import numpy as np
from torch import Tensor

from kvlab.engine.network import Network
from kvlab.errors import KvlabError
from kvlab.prompts.tokens import Span, Tokens, select


def resize_table(table: np.ndarray, position_count: int) -> np.ndarray:
    """Return exactly `position_count` columns of `table`, repeating its last column as needed."""
    return table.take(np.arange(position_count), axis=1, mode="clip")


def look_up_tokens(table: np.ndarray, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return table[rows, np.minimum(positions, table.shape[1] - 1)]


def flat_positions(positions_by_prompt: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Turn a list of positions for each prompt into parallel rows and positions."""
    rows = np.arange(len(positions_by_prompt)).repeat([len(positions) for positions in positions_by_prompt])
    return rows, np.fromiter(chain.from_iterable(positions_by_prompt), np.int64, len(rows))


def _reset_from(table: np.ndarray, ends: Sequence[int], fill: np.ndarray | int) -> np.ndarray:
    position_count = max(ends) + 1
    return np.where(np.arange(position_count) < np.array(ends)[:, None], resize_table(table, position_count), fill)


@dataclass(frozen=True, eq=False)
class Mask:
    """Blocks attention from `queries` to `keys` that lie `distance` or more back, unless they share a group."""

    queries: np.ndarray
    keys: np.ndarray
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    distance: int = 1
    groups: np.ndarray | None = None

    def reaches(self, rows: np.ndarray, positions: np.ndarray) -> bool:
        return bool(look_up_tokens(self.queries, rows, positions).any())

    def until(self, ends: Sequence[int]) -> Self:
        return replace(self, queries=_reset_from(self.queries, ends, False))

    def shortened(self, lengths: Sequence[int]) -> Self:
        queries, keys = (_reset_from(table, lengths, table[:, -1:]) for table in (self.queries, self.keys))
        return replace(self, queries=queries, keys=keys)

    def subset(self, rows: list[int]) -> Self:
        groups = None if self.groups is None else self.groups[rows]
        return replace(self, queries=self.queries[rows], keys=self.keys[rows], groups=groups)


@dataclass(frozen=True, eq=False)
class LiveEdit:
    """Adds vectors to the residual stream entering a layer, or to the keys or values that a layer has just computed.

    With `replaces`, the vectors overwrite the states, or only their component inside the orthonormal `basis`.
    """

    site: Literal["residual", "k", "v"]
    layers: tuple[int, ...]
    vectors: Tensor  # [vectors, hidden]; for keys and values [vectors, layers, KV heads, head dim], without RoPE
    vector_indices: np.ndarray  # table of each token's index into `vectors`, or -1 for an unedited token
    replaces: bool = False
    basis: Tensor | None = None

    def reaches(self, rows: np.ndarray, positions: np.ndarray) -> bool:
        return bool((look_up_tokens(self.vector_indices, rows, positions) >= 0).any())

    def until(self, ends: Sequence[int]) -> Self:
        return replace(self, vector_indices=_reset_from(self.vector_indices, ends, -1))

    def shortened(self, lengths: Sequence[int]) -> Self:
        return replace(self, vector_indices=_reset_from(self.vector_indices, lengths, self.vector_indices[:, -1:]))

    def subset(self, rows: list[int]) -> Self:
        return replace(self, vector_indices=self.vector_indices[rows])


type Bound = Mask | LiveEdit


class Scope:
    """The prompts that a call runs: it computes each from `starts` on, and `cached` of its tokens were there before."""

    def __init__(
        self, network: Network, prompts: Sequence[Tokens], starts: Sequence[int], cached: Sequence[int]
    ) -> None:
        self.network = network
        self.prompts = prompts
        self.starts = starts
        self.is_write = not any(cached)
        self.positions = np.tile(np.arange(max(map(len, prompts)) + 1), (len(prompts), 1))
        self.running = self.positions >= np.array(starts)[:, None]
        self.cached = self.positions < np.array(cached)[:, None]

    def members(self, span: Span) -> np.ndarray:
        table = np.zeros_like(self.running)
        table[flat_positions(select(self.prompts, span))] = True
        return table

    def running_members(self, span: Span | None, purpose: str) -> np.ndarray:
        """A span that this call computes; None is all that it computes."""
        if span is None:
            return self.running
        table = self.members(span)
        if (table & ~self.running).any():
            raise KvlabError(
                f"{span!r} is already in the cache, too late {purpose}. Do that in the call that writes it."
            )
        return table


class Condition(ABC):
    """A view or a residual edit, described by span names."""

    @abstractmethod
    def bind(self, scope: Scope) -> tuple[Bound, ...]: ...


def bind_all(conditions: Iterable[Condition], scope: Scope) -> tuple[Bound, ...]:
    return tuple(bound for condition in conditions for bound in condition.bind(scope))


def masks_at(layer: int, conditions: Iterable[Bound]) -> tuple[Mask, ...]:
    return tuple([mask for mask in conditions if isinstance(mask, Mask) and layer in mask.layers])


def live_edits_at(layer: int, conditions: Iterable[Bound]) -> tuple[LiveEdit, ...]:
    return tuple([edit for edit in conditions if isinstance(edit, LiveEdit) and layer in edit.layers])
