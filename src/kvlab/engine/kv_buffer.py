"""A KV buffer that grows in place, while every earlier version of it stays readable.

The versions of a conversation share one buffer, and each owns a prefix of every row. Before a write, any live version
whose prefix it would overwrite saves those columns. It restores them when it is next read.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from kvlab.engine.conditions import flat_positions
from kvlab.engine.entries import Entries, copy_columns
from kvlab.engine.layout import round_up_to_bucket
from kvlab.engine.network import Network
from kvlab.engine.transfer import indices_to_device, to_device

_MIN_CAPACITY_STEP = 64


def round_up_capacity(column_count: int) -> int:
    return round_up_to_bucket(column_count, _MIN_CAPACITY_STEP)


class KVBuffer:
    def __init__(self, network: Network, prompt_count: int, column_count: int, source: Iterable[Entries]) -> None:
        """Allocate at least `column_count` columns in each layer, and copy the leading ones from `source`."""
        self.network, self.prompt_count = network, prompt_count
        self.layers = [self._copy_layer(layer, round_up_capacity(column_count)) for layer in source]
        self.used_column_count = round_up_capacity(column_count)  # later columns hold zeros
        self.versions: WeakSet[KVBufferVersion] = WeakSet()

    def reserve(self, column_count: int) -> None:
        """Grow to at least `column_count` columns, one layer at a time, so that the old buffer is freed as it goes."""
        for index in range(len(self.layers)):
            if self.layers[index].keys.shape[2] < column_count:
                for version in self.versions:
                    version.layer_views = None
                self.layers[index] = self._copy_layer(self.layers[index], round_up_capacity(column_count))
        self.used_column_count = max(self.used_column_count, column_count)

    def clear_from(self, starts: np.ndarray) -> None:
        """Zero each row from its start on, since a NaN that another branch left would spread through any mask."""
        columns = slice(int(starts.min()), self.used_column_count)
        is_stale = np.arange(columns.start, columns.stop) >= starts[:, None]
        if is_stale.any():
            stale_mask = to_device(is_stale[:, None, :, None], self.network.device)
            for layer in self.layers:
                layer.map(lambda part: part[:, :, columns].masked_fill_(stale_mask, 0))

    def _copy_layer(self, source: Entries, capacity: int) -> Entries:
        shape = self.network.architecture
        size = (2, self.prompt_count, shape.num_kv_heads, capacity, shape.head_dim)
        target = Entries(*torch.zeros(size, dtype=self.network.dtype, device=self.network.device))
        copy_columns(source, target)
        return target


class _SavedColumns(NamedTuple):
    rows: Tensor
    positions: Tensor
    states: list[tuple[Tensor, Tensor]]  # keys and values [columns, KV heads, head dim], by layer


class KVBufferVersion(Sequence[Entries]):
    """The entries of one cache, by layer: the first `lengths[row]` columns of each row of a buffer."""

    def __init__(self, buffer: KVBuffer, lengths: Sequence[int]) -> None:
        self.buffer = buffer
        self.lengths = np.array(lengths)
        self.intact_lengths = self.lengths  # of the prefixes that the buffer still holds
        self.saved_columns: list[_SavedColumns] = []
        self.layer_views: tuple[Entries, ...] | None = None
        buffer.versions.add(self)

    def __len__(self) -> int:
        return len(self.buffer.layers)

    def __getitem__(self, index: Any) -> Any:
        return self._get_layer_views()[index]

    def __iter__(self) -> Iterator[Entries]:
        return iter(self._get_layer_views())

    def open_for_writing(self, starts: Sequence[int], column_count: int) -> KVBuffer:
        """Return a buffer that holds this version before `starts`, and may be overwritten from there on."""
        self._restore_columns()
        self.buffer.reserve(column_count)
        for version in self.buffer.versions:
            version._save_columns(np.array(starts))
        self.buffer.clear_from(np.array(starts))
        return self.buffer

    def _get_layer_views(self) -> tuple[Entries, ...]:
        if self.layer_views is None:
            self._restore_columns()
            width = int(self.lengths.max())
            self.layer_views = tuple(layer.map(lambda part: part[:, :, :width]) for layer in self.buffer.layers)
        return self.layer_views

    def _save_columns(self, starts: np.ndarray) -> None:
        if (starts >= self.intact_lengths).all():
            return
        overwritten = flat_positions(list(map(range, starts, self.intact_lengths)))
        rows, positions = indices_to_device(*overwritten, device=self.buffer.network.device)
        states = [(layer.keys[rows, :, positions], layer.values[rows, :, positions]) for layer in self.buffer.layers]
        self.saved_columns.append(_SavedColumns(rows, positions, states))
        self.intact_lengths, self.layer_views = np.minimum(self.intact_lengths, starts), None

    def _restore_columns(self) -> None:
        """Write the saved columns back: in place, or into a copy if a live version holds other entries there."""
        if not self.saved_columns:
            return
        buffer, has_gap = self.buffer, self.intact_lengths < self.lengths
        if any((has_gap & (version.intact_lengths > self.intact_lengths)).any() for version in buffer.versions):
            self.buffer = KVBuffer(buffer.network, buffer.prompt_count, int(self.lengths.max()), buffer.layers)
            self.buffer.versions.add(self)
            buffer.versions.discard(self)
        for rows, positions, states in self.saved_columns:
            for layer, (keys, values) in zip(self.buffer.layers, states, strict=True):
                layer.keys[rows, :, positions], layer.values[rows, :, positions] = keys, values
        self.saved_columns, self.intact_lengths = [], self.lengths
