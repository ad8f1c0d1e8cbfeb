"""The arithmetic of each cache edit. Directions, subspaces and means of keys are taken with RoPE undone."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvlab.analysis.subspaces import as_vectors, orthonormal, project
from kvlab.engine.entries import BatchableChange, Change, Entries, EntryEdit, Site, edited
from kvlab.engine.network import Network
from kvlab.engine.transfer import indices_to_device, to_device
from kvlab.errors import KvlabError


def rotated(network: Network, states: Tensor, positions: Tensor, layer: int, part: str, undo: bool = False) -> Tensor:
    return network.rotate(states, positions, layer, undo) if part == "k" else states.float()


@dataclass(frozen=True, eq=False)
class CopyFromDonor(BatchableChange):
    """Replace each token's entries by a donor token's. A key that changes position is rotated to `positions`."""

    network: Network
    donor_entries: Sequence[Entries]
    donor_edits: tuple[EntryEdit, ...]
    donor_rows: np.ndarray
    donor_positions: np.ndarray
    positions: np.ndarray

    @property
    def batch_key(self) -> Hashable:
        return CopyFromDonor, id(self.donor_entries), self.donor_edits

    @classmethod
    def concatenate(cls, changes: Sequence[Self]) -> Self:
        return replace(
            changes[0],
            donor_rows=np.concatenate([change.donor_rows for change in changes]),
            donor_positions=np.concatenate([change.donor_positions for change in changes]),
            positions=np.concatenate([change.positions for change in changes]),
        )

    def __call__(self, old: Tensor, layer: int, part: str) -> Tensor:
        donor_rows, donor_positions, positions = self._index_tensors
        new = edited(self.donor_entries[layer], self.donor_edits, layer).part(part)[donor_rows, :, donor_positions]
        if part == "v" or np.array_equal(self.donor_positions, self.positions):
            return new
        moved = self.network.rotate(self.network.rotate(new, donor_positions, layer, undo=True), positions, layer)
        return torch.where((donor_positions != positions)[:, None, None], moved, new)

    @cached_property
    def _index_tensors(self) -> list[Tensor]:
        return indices_to_device(self.donor_rows, self.donor_positions, self.positions, device=self.network.device)


@dataclass(frozen=True, eq=False)
class AddVectors(BatchableChange):
    """Add `vectors[vector_indices[i], layer]` to the entries of token i, which stands at `positions[i]`."""

    network: Network
    vectors: Tensor  # [vectors, layers, KV heads, head dim]
    vector_indices: np.ndarray
    positions: np.ndarray

    @property
    def batch_key(self) -> Hashable:
        return AddVectors

    @classmethod
    def concatenate(cls, changes: Sequence[Self]) -> Self:
        offsets = accumulate((len(change.vectors) for change in changes), initial=0)
        indices = [change.vector_indices + offset for change, offset in zip(changes, offsets, strict=False)]
        return replace(
            changes[0],
            vectors=torch.cat([change.vectors for change in changes]),
            vector_indices=np.concatenate(indices),
            positions=np.concatenate([change.positions for change in changes]),
        )

    def __call__(self, old: Tensor, layer: int, part: str) -> Tensor:
        vector_indices, positions = self._index_tensors
        return old + rotated(self.network, self.vectors[vector_indices, layer], positions, layer, part)

    @cached_property
    def _index_tensors(self) -> list[Tensor]:
        return indices_to_device(self.vector_indices, self.positions, device=self.network.device)


def restricted(network: Network, site: Site, whole: Change, subspace: Tensor, complement: bool) -> Change:
    """Make only the part of a change that lies inside a subspace, or only the rest."""
    shape, subspace = network.architecture, as_vectors(subspace, "subspace")
    vectors = subspace[:, None] if subspace.ndim == 3 else subspace
    if vectors.ndim != 4 or (len(vectors), *vectors.shape[2:]) != _direction_shape(network):
        raise KvlabError(
            f"A subspace is [layers, rank, KV heads, head dim], here [{shape.num_layers}, rank, {shape.num_kv_heads}, "
            f"{shape.head_dim}], or one direction with no rank; not {list(subspace.shape)}."
        )
    _require_one_part(site)
    bases = orthonormal(_zero_other_heads(vectors[list(site.layers)], site).flatten(2)).to(network.device)
    positions = to_device(site.positions, network.device)

    def change(old: Tensor, layer: int, part: str) -> Tensor:
        step = rotated(network, whole(old, layer, part).float() - old, positions, layer, part, undo=True)
        inside = project(step.flatten(1), bases[site.layers.index(layer)]).view_as(step)
        return old + rotated(network, step - inside if complement else inside, positions, layer, part)

    return change


def erase(old: Tensor, layer: int, part: str) -> Tensor:
    return torch.zeros_like(old)


def build_steering_vectors(
    network: Network, site: Site, direction: Tensor, strength: float, prompt_count: int
) -> Tensor:
    """Return `strength * direction` as [1 or prompts, layers, KV heads, head dim], zero outside the site's heads."""
    shape, direction = _direction_shape(network), as_vectors(direction, "direction")
    if direction.shape not in (shape, (prompt_count, *shape)):
        raise KvlabError(
            f"A direction is [layers, KV heads, head dim], here {list(shape)}, or one such for each prompt; "
            f"not {list(direction.shape)}."
        )
    _require_one_part(site)
    return to_device(_zero_other_heads(float(strength) * direction, site), network.device).reshape(-1, *shape)


def noise(like: Change, seed: int) -> Change:
    """Move each entry as far as `like` would, in a random direction."""

    def change(old: Tensor, layer: int, part: str) -> Tensor:
        generator = torch.Generator().manual_seed(hash((seed, layer, part == "k")) % 2**32)
        random = torch.nn.functional.normalize(torch.randn(old.shape, generator=generator), dim=-1)
        return old + to_device(random, old.device) * (like(old, layer, part).float() - old).norm(dim=-1, keepdim=True)

    return change


def _zero_other_heads(vectors: Tensor, site: Site) -> Tensor:
    """`vectors` is [..., KV heads, head dim]."""
    is_selected = np.isin(np.arange(vectors.shape[-2]), site.kv_heads)
    return vectors if is_selected.all() else vectors * to_device(is_selected[:, None], vectors.device)


def _direction_shape(network: Network) -> tuple[int, int, int]:
    return network.architecture.num_layers, network.architecture.num_kv_heads, network.architecture.head_dim


def _require_one_part(site: Site) -> None:
    if len(site.parts) > 1:
        raise KvlabError("Keys and values lie in different spaces. Give parts='k' or parts='v', in one edit each.")
