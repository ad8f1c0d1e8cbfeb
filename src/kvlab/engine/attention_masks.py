"""Build attention masks on the device. The operator count does not depend on the number of masks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvlab.engine.conditions import Mask, resize_table
from kvlab.engine.network import Network
from kvlab.engine.transfer import to_device

_ROW_ALIGNMENT = 16  # CUDA's fused attention copies a mask whose row stride is not a multiple of this


class MaskTensors(NamedTuple):
    """The tables of several sets of masks. A set blocks whatever any of its masks blocks."""

    queries: Tensor  # [sets, masks, prompts, positions]
    keys: Tensor
    groups: Tensor | None  # [query and key, sets, masks, prompts, positions]
    distances: Tensor  # [sets, masks]
    heads: Tensor | None  # [sets, masks, heads]; None if every mask covers all heads

    def compute_blocked(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """Return [sets, prompts, heads or 1, queries, keys] for positions [prompts, queries] and [prompts, keys]."""
        query_indices = query_positions.expand(*self.distances.shape, -1, -1)
        key_indices = key_positions.expand(*self.distances.shape, -1, -1)
        blocked = key_positions[:, None] <= (query_positions - self.distances[..., None, None])[..., None]
        blocked &= self.queries.gather(-1, query_indices)[..., None]
        blocked &= self.keys.gather(-1, key_indices)[..., None, :]
        if self.groups is not None:
            query_groups = self.groups[0].gather(-1, query_indices)
            blocked &= query_groups[..., None] != self.groups[1].gather(-1, key_indices)[..., None, :]
        blocked = blocked[:, :, :, None]
        if self.heads is not None:
            blocked = blocked & self.heads[:, :, None, :, None, None]
        return blocked.any(1)


def stack_masks(
    network: Network, mask_sets: Sequence[Sequence[Mask]], rows: slice, position_count: int
) -> MaskTensors | None:
    """Copy the tables of the prompts in `rows` to the device. Return None if every set is empty."""
    masks = {
        (set_index, index): mask for set_index, mask_set in enumerate(mask_sets) for index, mask in enumerate(mask_set)
    }
    if not masks:
        return None
    shape = (len(mask_sets), max(map(len, mask_sets)))
    table_shape = (*shape, len(next(iter(masks.values())).queries[rows]), position_count)
    queries, keys = np.zeros((2, *table_shape), dtype=bool)
    distances = np.zeros(shape, dtype=np.int64)
    heads = np.ones((*shape, network.architecture.num_heads), dtype=bool)
    groups = None
    if any(mask.groups is not None for mask in masks.values()):
        groups = np.zeros((2, *table_shape), dtype=np.int32)
        groups[1] = 1  # in a mask without groups, no query shares a group with a key
    for index, mask in masks.items():
        queries[index] = resize_table(mask.queries[rows], position_count)
        keys[index] = resize_table(mask.keys[rows], position_count)
        distances[index] = mask.distance
        if len(mask.heads) < heads.shape[-1]:
            heads[index] = np.isin(np.arange(heads.shape[-1]), mask.heads)
        if groups is not None and mask.groups is not None:
            groups[:, *index] = resize_table(mask.groups[rows], position_count)
    device = network.device
    return MaskTensors(
        to_device(queries, device),
        to_device(keys, device),
        None if groups is None else to_device(groups, device),
        to_device(distances, device),
        None if heads.all() else to_device(heads, device),
    )


def restrict_visibility(
    allowed: Tensor, masks: MaskTensors | None, window: int | None, query_positions: Tensor, key_positions: Tensor
) -> Tensor:
    """Apply the model's sliding `window` and `masks` to `allowed` [prompts, queries, keys].

    Returns:
        [mask sets or 1, prompts, heads or 1, queries, keys], True where attention is allowed.
    """
    if window is not None:
        allowed = allowed & (key_positions[:, None] > (query_positions - window)[:, :, None])
    allowed = allowed[None, :, None]
    return allowed if masks is None else allowed & ~masks.compute_blocked(query_positions, key_positions)


def build_tree_visibility(is_stored: Tensor, preorder: Tensor, subtree_ends: Tensor) -> Tensor:
    """Return [prompts, nodes, columns + nodes]: a node attends to the stored columns, its ancestors and itself.

    Args:
        is_stored: [prompts, columns], True for the columns that precede the tree.
        preorder: [prompts, nodes], each node's index in a depth-first traversal.
        subtree_ends: [prompts, nodes], the preorder index after each node's last descendant.
    """
    is_ancestor = (preorder[:, None] <= preorder[:, :, None]) & (preorder[:, :, None] < subtree_ends[:, None])
    return torch.cat([is_stored[:, None].expand(-1, preorder.shape[1], -1), is_ancestor], dim=2)


def allocate_mask(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized tensor whose rows are aligned for fused attention."""
    column_count = shape[-1]
    padded_count = column_count + -column_count % _ROW_ALIGNMENT
    return torch.empty(*shape[:-1], padded_count, dtype=dtype, device=device).narrow(-1, 0, column_count)


def to_additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return allocate_mask(visible.shape, dtype, visible.device).fill_(-torch.inf).masked_fill_(visible, 0)
