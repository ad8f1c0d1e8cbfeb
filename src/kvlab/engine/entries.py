"""A layer's stored keys and values, and edits of them that are applied only when attention needs them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from kvlab.engine.network import Network
from kvlab.engine.transfer import indices_to_device, to_device

type Change = Callable[[Tensor, int, str], Tensor]  # entries [tokens, KV heads, head dim], layer, "k" or "v"


class BatchableChange(ABC):
    """A change that is data, so that the changes of many variants run as one."""

    @property
    @abstractmethod
    def batch_key(self) -> Hashable:
        """Equal for changes that `concatenate` accepts together."""

    @classmethod
    @abstractmethod
    def concatenate(cls, changes: Sequence[Self]) -> Self:
        """Return the change that acts on the tokens of `changes`, concatenated in order."""

    @abstractmethod
    def __call__(self, old: Tensor, layer: int, part: str) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Entries:
    """[prompts, KV heads, columns, head dim]. In a cache, a token's column is its position."""

    keys: Tensor
    values: Tensor

    def part(self, name: str) -> Tensor:
        return self.keys if name == "k" else self.values

    def map(self, function: Callable[[Tensor], Tensor]) -> "Entries":
        return Entries(function(self.keys), function(self.values))

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes


@dataclass(frozen=True, eq=False)
class Site:
    """Where an edit acts."""

    rows: np.ndarray
    positions: np.ndarray
    layers: tuple[int, ...]
    kv_heads: tuple[int, ...]
    parts: str

    @cached_property
    def max_tokens_per_prompt(self) -> int:
        return int(np.bincount(self.rows).max())


@dataclass(frozen=True, eq=False)
class EntryEdit:
    site: Site
    change: Change


class _EditGroup(NamedTuple):
    change: Change
    parts: str
    indices: Tensor | None  # into the edited columns; None is all of them, in order
    head_mask: Tensor | None  # [KV heads, 1]; None is all heads


class EditedColumns:
    """The cache columns that several variants edit in one layer, as one flat list.

    Attributes:
        variant_indices, rows, positions: The variant, prompt and position of each edited column.
    """

    def __init__(self, edits_by_variant: Sequence[Sequence[EntryEdit]], entries: Entries) -> None:
        prompt_count, kv_head_count, width, _ = entries.keys.shape
        device = entries.keys.device
        cells: list[np.ndarray] = []
        members: dict[tuple[int, Hashable, str, tuple[int, ...]], list[tuple[int, Change]]] = {}
        for variant_index, edits in enumerate(edits_by_variant):
            for order, edit in enumerate(edits):
                site, change = edit.site, edit.change
                batch_key = change.batch_key if isinstance(change, BatchableChange) else len(cells)
                members.setdefault((order, batch_key, site.parts, site.kv_heads), []).append((len(cells), change))
                cells.append((variant_index * prompt_count + site.rows) * width + site.positions)
        unique_cells = np.unique(np.concatenate(cells))
        shape = (len(edits_by_variant), prompt_count, width)
        self.variant_indices, self.rows, self.positions = np.unravel_index(unique_cells, shape)
        self.row_tensor, self.position_tensor = indices_to_device(self.rows, self.positions, device=device)

        self.groups = []
        for (_, _, parts, kv_heads), group in sorted(members.items(), key=lambda item: item[0][0]):
            group_cells = np.concatenate([cells[index] for index, _ in group])
            indices = head_mask = None
            if not np.array_equal(group_cells, unique_cells):
                indices = to_device(unique_cells.searchsorted(group_cells), device)
            if len(kv_heads) < kv_head_count:
                head_mask = to_device(np.isin(np.arange(kv_head_count), kv_heads)[:, None], device)
            change = group[0][1]
            if isinstance(change, BatchableChange):
                change = change.concatenate([member for _, member in group])  # type: ignore[misc]
            self.groups.append(_EditGroup(change, parts, indices, head_mask))

    def compute_states(self, entries: Entries, layer: int, part: str) -> Tensor:
        """Return [edited columns, KV heads, head dim] after each variant's edits, applied in order."""
        states = entries.part(part)[self.row_tensor, :, self.position_tensor]
        for change, parts, indices, head_mask in self.groups:
            if part not in parts:
                continue
            old = states if indices is None else states.index_select(0, indices)
            new = change(old, layer, part).to(old.dtype)
            if head_mask is not None:
                new = torch.where(head_mask, new, old)
            states = new if indices is None else states.index_copy(0, indices, new)
        return states

    def overwrite(self, target: Tensor, entries: Entries, layer: int, part: str) -> None:
        """Write a single variant's edited columns into `target`, a copy of `entries.part(part)`."""
        target[self.row_tensor, :, self.position_tensor] = self.compute_states(entries, layer, part)


def edited(entries: Entries, edits: Sequence[EntryEdit], layer: int) -> Entries:
    """A layer's entries with the edits applied in order. The source is never written to."""
    edits = [edit for edit in edits if layer in edit.site.layers]
    if not edits:
        return entries
    columns = EditedColumns([edits], entries)
    parts = {"k": entries.keys, "v": entries.values}
    for part in parts:
        if any(part in edit.site.parts for edit in edits):
            parts[part] = parts[part].clone()
            columns.overwrite(parts[part], entries, layer, part)
    return Entries(parts["k"], parts["v"])


def allocate(network: Network, prompts: int, width: int, start_from: Iterable[Entries] = ()) -> tuple[Entries, ...]:
    """Allocate every layer's entries, and copy the leading columns of `start_from`."""
    layers = split_layers(allocate_stacked(network, prompts, width))
    for target, source in zip(layers, start_from, strict=False):
        copy_columns(source, target)
    return layers


def allocate_stacked(network: Network, prompt_count: int, width: int) -> Tensor:
    """Return [2 * layers, prompts, KV heads, width, head dim], zeroed, since a masked NaN would still spread."""
    shape = network.architecture
    size = (2 * shape.num_layers, prompt_count, shape.num_kv_heads, width, shape.head_dim)
    return torch.zeros(size, dtype=network.dtype, device=network.device)


def split_layers(stacked: Tensor) -> tuple[Entries, ...]:
    """Return views of a tensor in which each layer's keys are followed by its values."""
    parts = stacked.unbind()
    return tuple(map(Entries, parts[::2], parts[1::2]))


def copy_columns(source: Entries, target: Entries) -> None:
    """Copy as many leading columns as both have."""
    if column_count := min(source.keys.shape[2], target.keys.shape[2]):
        target.keys[:, :, :column_count] = source.keys[:, :, :column_count]
        target.values[:, :, :column_count] = source.values[:, :, :column_count]
