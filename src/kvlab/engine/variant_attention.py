"""Attention for many variants of one cache in one call.

The variants' queries stand side by side in each prompt's row. The keys are the stored columns, once, followed by every
variant's edited columns and read tokens. A mask shows each variant its own, and hides the originals of its edits.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvlab.engine.attention import attend, attend_watching
from kvlab.engine.attention_masks import build_tree_visibility, restrict_visibility, stack_masks, to_additive_mask
from kvlab.engine.conditions import Mask
from kvlab.engine.entries import EditedColumns, Entries, EntryEdit
from kvlab.engine.layout import Grid
from kvlab.engine.network import Network
from kvlab.engine.transfer import indices_to_device, to_device
from kvlab.engine.trees import Forest

# Edited and read columns of one prompt in one call. Masked work grows with the square of this.
_MAX_CPU_COLUMNS, _MAX_GPU_COLUMNS = 96, 1024
_MAX_CACHED_PLANS = 4


class AttentionInputs(NamedTuple):
    """What distinguishes one variant's attention in one layer."""

    entries: Entries
    edits: tuple[EntryEdit, ...]
    masks: tuple[Mask, ...]


class _AttentionPlan(NamedTuple):
    edited_columns: EditedColumns | None
    appends_edits: bool  # a single variant overwrites its columns instead, so a no-op edit changes no bit
    query_grid: Grid
    key_grid: Grid  # over the read tokens followed by the edited columns
    mask: Tensor
    span_mask: Tensor | None


class VariantAttention:
    def __init__(self, network: Network, forest: Forest, stored_width: int) -> None:
        self.network, self.layout, self.stored_width = network, forest.layout, stored_width
        columns = np.tile(np.arange(stored_width), (len(forest.starts), 1))
        slot_positions = self.layout.slot_positions
        self.position_count = max(stored_width, int(slot_positions.max()) + 1)
        self.query_positions, self.key_positions, starts, preorder, subtree_ends = indices_to_device(
            slot_positions,
            np.hstack([columns, slot_positions]),
            forest.starts[:, None],
            forest.preorder,
            forest.subtree_ends,
            device=network.device,
        )
        self.allowed = build_tree_visibility(self.key_positions[:, :stored_width] < starts, preorder, subtree_ends)
        self._plans: dict[tuple, _AttentionPlan] = {}

    def compute_visibility(self, mask_sets: Sequence[Sequence[Mask]], window: int | None = None) -> Tensor:
        """Return [mask sets or 1, prompts, heads or 1, read tokens, stored columns + read tokens]."""
        masks = stack_masks(self.network, mask_sets, slice(None), self.position_count)
        return restrict_visibility(self.allowed, masks, window, self.query_positions, self.key_positions)

    def attend(
        self,
        layer: int,
        variants: Sequence[AttentionInputs],
        span_mask: Tensor | None,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Attend with `query`, `key` and `value` [variants, tokens, heads, head dim].

        Returns:
            The output, in the shape of `query`, and the attention mass [variants, tokens, heads, spans] on the spans of
            `span_mask` [prompts, positions, spans], if it is given.
        """
        window = window if window is not None and window < self.position_count else None
        outputs, masses = [], []
        sizes = list(self._compute_chunk_sizes(variants))
        chunks = zip(
            *(states.split(sizes) if len(sizes) > 1 else [states] for states in (query, key, value)), strict=True
        )
        start = 0
        for size, (queries, keys, values) in zip(sizes, chunks, strict=True):
            chunk, start = variants[start : start + size], start + size
            plan, stored = self._get_plan(chunk, span_mask, window), chunk[0].entries
            queries = plan.query_grid.fill(_flatten_variants(queries))
            keys = self._append_columns(plan, stored, layer, "k", keys)
            values = self._append_columns(plan, stored, layer, "v", values)
            past_length = keys.shape[2] - queries.shape[2]
            if plan.span_mask is None:
                output = attend(queries, keys, values, plan.mask, scale, past_length)
            else:
                output, mass = attend_watching(queries, keys, values, plan.span_mask, plan.mask, scale, past_length)
                masses.append(plan.query_grid.empty(mass))
            outputs.append(plan.query_grid.empty(output))
        output = (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)).view(query.shape)
        return output, torch.cat(masses, dim=1).view(*query.shape[:3], -1) if masses else None

    def _append_columns(self, plan: _AttentionPlan, stored: Entries, layer: int, part: str, states: Tensor) -> Tensor:
        """Return the keys or values of one call: the stored columns, the edited ones, and `states`."""
        states, edited_columns = _flatten_variants(states), plan.edited_columns
        if edited_columns is not None and plan.appends_edits:
            states = torch.cat([states, edited_columns.compute_states(stored, layer, part)[None]], dim=1)
        columns = torch.cat([stored.part(part), plan.key_grid.fill(states)], dim=2)
        if edited_columns is not None and not plan.appends_edits:
            edited_columns.overwrite(columns, stored, layer, part)
        return columns

    def _compute_chunk_sizes(self, variants: Sequence[AttentionInputs]) -> Iterator[int]:
        """Split `variants` into runs that share their stored entries and fit one call."""
        max_columns = _MAX_CPU_COLUMNS if self.network.device.type == "cpu" else _MAX_GPU_COLUMNS
        size = column_count = 0
        for index, variant in enumerate(variants):
            added_count = self.layout.slots.shape[1] + sum([edit.site.max_tokens_per_prompt for edit in variant.edits])
            if size and (
                column_count + added_count > max_columns or variant.entries is not variants[index - 1].entries
            ):
                yield size
                size = column_count = 0
            size, column_count = size + 1, column_count + added_count
        yield size

    def _get_plan(
        self, variants: Sequence[AttentionInputs], span_mask: Tensor | None, window: int | None
    ) -> _AttentionPlan:
        key = (window, span_mask is None, *[variant[1:] for variant in variants])
        plan = self._plans.pop(key, None) or self._build_plan(variants, span_mask, window)
        self._plans[key] = plan
        if len(self._plans) > _MAX_CACHED_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan

    def _build_plan(
        self, variants: Sequence[AttentionInputs], span_mask: Tensor | None, window: int | None
    ) -> _AttentionPlan:
        device, variant_count = self.network.device, len(variants)
        prompt_count, tree_width = self.layout.slots.shape
        query_slots, homes = self.layout.fold_branches(variant_count)
        edited_columns, edited_width = None, 0
        if any(variant.edits for variant in variants):
            edited_columns = EditedColumns([variant.edits for variant in variants], variants[0].entries)
            edited_width = int(np.bincount(edited_columns.rows).max()) if variant_count > 1 else 0

        # For each key column: its column in `compute_visibility`, and the variants that attend to it.
        read_start = self.stored_width + edited_width
        read_columns = np.arange(variant_count * tree_width)
        source_columns = np.zeros((prompt_count, read_start + len(read_columns)), dtype=np.int64)
        source_columns[:, : self.stored_width] = np.arange(self.stored_width)
        source_columns[:, read_start:] = self.stored_width + read_columns % tree_width
        is_attended = np.zeros((prompt_count, variant_count, source_columns.shape[1]), dtype=bool)
        is_attended[:, :, : self.stored_width] = True
        is_attended[:, read_columns // tree_width, read_start + read_columns] = True
        edited_slots = np.zeros((prompt_count, edited_width), dtype=np.int64)
        if edited_columns is not None and edited_width:
            rows, positions = edited_columns.rows, edited_columns.positions
            offsets = _rank_within_rows(rows)
            edited_slots[rows, offsets] = len(homes) + np.arange(len(rows))
            source_columns[rows, self.stored_width + offsets] = positions
            is_attended[rows, edited_columns.variant_indices, positions] = False
            is_attended[rows, edited_columns.variant_indices, self.stored_width + offsets] = True

        set_indices = {masks: index for index, masks in enumerate(dict.fromkeys(variant.masks for variant in variants))}
        key_slots = np.hstack([edited_slots, query_slots])
        query_slot_tensor, home_tensor, key_slot_tensor, source_tensor, set_tensor = indices_to_device(
            query_slots.ravel(),
            homes,
            key_slots.ravel(),
            source_columns,
            [set_indices[variant.masks] for variant in variants],
            device=device,
        )
        visible = self.compute_visibility(list(set_indices), window)
        visible = visible.gather(-1, source_tensor[:, None, None].expand(*visible.shape[:-1], -1))
        if len(visible) > 1:
            visible = visible.index_select(0, set_tensor)
        visible = visible.movedim(0, 2) & to_device(is_attended[:, None, :, None], device)
        if span_mask is not None:
            key_positions = self.key_positions.gather(1, source_tensor)
            span_mask = span_mask.gather(1, key_positions[..., None].expand(-1, -1, span_mask.shape[2]))
        return _AttentionPlan(
            edited_columns,
            edited_width > 0,
            Grid(query_slots.shape, query_slot_tensor, home_tensor),
            Grid(key_slots.shape, key_slot_tensor, None),
            to_additive_mask(visible.flatten(2, 3), self.network.dtype),
            span_mask,
        )


def _flatten_variants(states: Tensor) -> Tensor:
    """[variants, tokens, heads, head dim] to [1, variants * tokens, heads, head dim]."""
    return states.reshape(1, -1, *states.shape[2:])


def _rank_within_rows(rows: np.ndarray) -> np.ndarray:
    """Return, for each item of `rows`, the number of earlier items with the same value."""
    order = rows.argsort(kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(rows)) - rows[order].searchsorted(rows[order])
    return ranks
