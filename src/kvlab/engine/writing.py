"""The write pass: run tokens in blocks, and store each layer's keys and values at their positions."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, pairwise, takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvlab.engine.attention import attend, attend_watching
from kvlab.engine.attention_masks import MaskTensors, restrict_visibility, stack_masks, to_additive_mask
from kvlab.engine.conditions import Bound, LiveEdit, masks_at
from kvlab.engine.entries import Entries
from kvlab.engine.layout import Grid, Layout, pick
from kvlab.engine.live_edits import LiveEditTensors, apply_live_edits, resolve_live_edits
from kvlab.engine.network import Network
from kvlab.engine.observers import Recorder
from kvlab.engine.transfer import indices_to_device, to_device

_BLOCK = 512  # tokens of one prompt in a pass, which keeps masks linear in its length
_WORTH_OWN_BLOCK = 16
_COLUMN_ALIGNMENT = 8  # cuBLAS uses slower kernels for other widths


class _Stored(Exception):
    """The last layer's keys and values exist, so the rest of that layer is not needed."""


class WriteInputs(NamedTuple):
    """Everything that `run_write_pass` depends on besides the weights and the cache, so that a CUDA graph can too."""

    ids: Tensor  # [tokens]
    positions: Tensor
    store_rows: Tensor  # [stored tokens]; a shared token is stored once for each prompt
    store_positions: Tensor
    store_tokens: Tensor | None
    grid: Grid
    query_positions: Tensor  # [attending prompts, grid width]
    first_row: int
    column_count: int  # of the cache, that attention reads
    past_length: int  # no query attends to a column later than this plus its own index
    is_aligned: bool  # every query stands at exactly that column, and the last one at the last column
    masks: tuple[tuple[frozenset[int], MaskTensors], ...] = ()  # with the layers that they apply to
    live_edits: tuple[tuple[frozenset[int], LiveEditTensors], ...] = ()
    span_mask: Tensor | None = None  # [attending prompts, columns, watched spans]
    residual_tokens: Tensor | None = None


class WriteOutputs(NamedTuple):
    hidden: Tensor  # [tokens, hidden]
    mass: Tensor | None  # [tokens, layers, heads, watched spans]
    residuals: Tensor | None  # [residual tokens, layers, hidden]


@torch.no_grad()
def write_tokens(
    network: Network,
    entries: Sequence[Entries],
    ids: Sequence[Sequence[int]],
    starts: Sequence[int],
    conditions: Sequence[Bound] = (),
    recorder: Recorder | None = None,
    finish: bool = False,
    last_layer: int | None = None,
) -> Tensor:
    """Write each prompt's `ids` into `entries` from its start on. With `finish`, return its last hidden state."""
    num_layers = network.architecture.num_layers if last_layer is None else last_layer + 1
    last = torch.zeros(len(ids), network.architecture.hidden_size, dtype=network.dtype, device=network.device)
    # Equal ids give equal entries only if nothing else tells the prompts apart.
    shares = not (any(starts) or conditions or recorder)
    for first_row, layout in _passes(network, ids, starts, shares):
        column_count = int(layout.positions.max()) + 1
        if not _is_aligned(layout, column_count):
            column_count = min(column_count + -column_count % _COLUMN_ALIGNMENT, entries[0].keys.shape[2])
        inputs = build_write_inputs(network, layout, first_row, column_count, conditions, recorder)
        outputs = run_write_pass(network, entries, num_layers, finish, inputs)
        if recorder:
            recorder.record(layout.rows + first_row, layout.positions, outputs.mass, outputs.residuals)
        if finish:
            token_counts = layout.filled.sum(1)
            rows = np.flatnonzero(token_counts)
            last_tokens = layout.slots[rows, token_counts[rows] - 1]
            row_tensor, token_tensor = indices_to_device(first_row + rows, last_tokens, device=network.device)
            last[row_tensor] = outputs.hidden[token_tensor]
    return last


def common_length(ids: Sequence[Sequence[int]]) -> int:
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*ids, strict=False)))


def _passes(
    network: Network, ids: Sequence[Sequence[int]], starts: Sequence[int], shares: bool
) -> Iterator[tuple[int, Layout]]:
    """Cut the work into blocks of columns and groups of prompts. A group computes a shared prefix once."""
    longest = max(map(len, ids))
    common = common_length(ids) if shares else 0
    common = common if common >= _WORTH_OWN_BLOCK else 0
    prefixes = count(len(ids))
    prefix_of = [0 if shares else row for row in range(len(ids))]
    for begin, end in pairwise([*range(0, common, _BLOCK), *range(common, longest, _BLOCK), longest]):
        row = 0
        while row < len(ids):
            first_row, budget = row, network.tokens_per_call
            known: dict[tuple[int, int], tuple[int, int]] = {}
            tokens: list[int] = []
            positions: list[int] = []
            slots: list[list[int]] = []
            while row < len(ids) and len(tokens) < budget and len(slots) * (end - begin) < 32 * budget:
                slots.append([])
                for position, token in enumerate(ids[row][begin:end], starts[row] + begin):
                    step = (prefix_of[row], token)
                    if step not in known:
                        known[step] = next(prefixes), len(tokens)
                        tokens.append(token)
                        positions.append(position)
                    prefix_of[row], index = known[step]
                    slots[-1].append(index)
                row += 1
            if tokens:
                yield first_row, Layout.of(tokens, positions, slots)


def _is_aligned(layout: Layout, column_count: int) -> bool:
    """Return whether every prompt's tokens start at one position, and the longest ends at the last column."""
    positions = np.arange(column_count - layout.slots.shape[1], column_count)
    return bool((layout.slot_positions == positions)[layout.filled].all())


def build_write_inputs(
    network: Network,
    layout: Layout,
    first_row: int,
    column_count: int,
    conditions: Sequence[Bound],
    recorder: Recorder | None,
) -> WriteInputs:
    """Resolve `conditions` and `recorder` for the tokens of `layout`, whose first prompt is the cache's `first_row`."""
    device, rows = network.device, layout.rows + first_row
    conditions = [condition for condition in conditions if condition.reaches(rows, layout.positions)]
    attending_count = int(layout.rows.max()) + 1  # later prompts only copy shared tokens
    attending_rows = slice(first_row, first_row + attending_count)
    slot_positions = layout.slot_positions
    ids, positions, store_rows, store_positions, store_tokens, query_positions = indices_to_device(
        layout.ids,
        layout.positions,
        layout.filled.nonzero()[0] + first_row,
        slot_positions[layout.filled],
        layout.slots[layout.filled],
        slot_positions[:attending_count],
        device=device,
    )

    layers_by_masks: dict[tuple, list[int]] = {}
    for layer in range(network.architecture.num_layers):
        layers_by_masks.setdefault(masks_at(layer, conditions), []).append(layer)
    masks = tuple(
        (frozenset(layers), tensors)
        for mask_set, layers in layers_by_masks.items()
        if (tensors := stack_masks(network, [mask_set], attending_rows, column_count)) is not None
    )
    live_edits = tuple(
        (frozenset(edit.layers), resolve_live_edits([[edit]], rows, layout.positions, device)[0])
        for edit in conditions
        if isinstance(edit, LiveEdit)
    )
    residual_tokens = recorder.select_residual_tokens(rows, layout.positions) if recorder else ()
    return WriteInputs(
        ids,
        positions,
        store_rows,
        store_positions,
        None if layout.is_grid else store_tokens,
        layout.build_grid(attending_count, device),
        query_positions,
        first_row,
        column_count,
        int(slot_positions[:attending_count, 0].max()),
        _is_aligned(layout, column_count),
        masks,
        live_edits,
        recorder.build_span_mask(attending_rows, column_count) if recorder else None,
        to_device(residual_tokens, device) if len(residual_tokens) else None,
    )


def run_write_pass(
    network: Network, entries: Sequence[Entries], num_layers: int, finish: bool, inputs: WriteInputs
) -> WriteOutputs:
    """Run the first `num_layers` layers. Without `finish`, stop once the last one's keys and values are stored."""
    attention = _WriteAttention(network, entries, inputs)
    hidden, rotary, residuals = network.embed(inputs.ids)[None], network.rotary(inputs.positions), []
    with suppress(_Stored):
        for layer in range(num_layers):
            edits = [edit for layers, edit in inputs.live_edits if layer in layers]
            hidden = apply_live_edits(network, edits, "residual", layer, hidden, inputs.positions)
            if inputs.residual_tokens is not None:
                residuals.append(hidden[0, inputs.residual_tokens])
            stop = layer == num_layers - 1 and not finish
            hidden = network.run_layer(layer, hidden, rotary(layer), partial(attention.attend, layer, edits, stop))
    mass = torch.stack(attention.masses, dim=2)[0] if attention.masses else None
    return WriteOutputs(hidden[0], mass, torch.stack(residuals, dim=1) if residuals else None)


class _WriteAttention:
    def __init__(self, network: Network, entries: Sequence[Entries], inputs: WriteInputs) -> None:
        self.network, self.entries, self.inputs = network, entries, inputs
        self.rows = slice(inputs.first_row, inputs.first_row + len(inputs.query_positions))
        self.masses: list[Tensor] = []
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def attend(
        self,
        layer: int,
        edits: Sequence[LiveEditTensors],
        stop: bool,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        inputs, stored = self.inputs, self.entries[layer]
        for part, states in (("k", key), ("v", value)):
            states = apply_live_edits(self.network, edits, part, layer, states, inputs.positions)
            stored.part(part)[inputs.store_rows, :, inputs.store_positions] = pick(states, inputs.store_tokens)
        if stop and inputs.span_mask is None:
            raise _Stored

        keys, values = stored.keys, stored.values
        if (len(keys), keys.shape[2]) != (len(inputs.query_positions), inputs.column_count):
            keys, values = keys[self.rows, :, : inputs.column_count], values[self.rows, :, : inputs.column_count]
        queries, mask = inputs.grid.fill(query), self._get_mask(layer, window)
        if inputs.span_mask is None:
            return inputs.grid.empty(attend(queries, keys, values, mask, scale, inputs.past_length))
        output, mass = attend_watching(queries, keys, values, inputs.span_mask, mask, scale, inputs.past_length)
        self.masses.append(inputs.grid.empty(mass))
        if stop:
            raise _Stored
        return inputs.grid.empty(output)

    def _get_mask(self, layer: int, window: int | None) -> Tensor | None:
        """Return the additive mask, or None for plain causal attention."""
        inputs = self.inputs
        masks = next((tensors for layers, tensors in inputs.masks if layer in layers), None)
        window = window if window is not None and window < inputs.column_count else None
        if inputs.is_aligned and masks is None and window is None:
            return None
        if (id(masks), window) not in self._masks:
            query_positions = inputs.query_positions
            key_positions = torch.arange(inputs.column_count, device=self.network.device)
            key_positions = key_positions.expand(len(query_positions), -1)
            causal = key_positions[:, None] <= query_positions[:, :, None]
            visible = restrict_visibility(causal, masks, window, query_positions, key_positions)[0]
            self._masks[id(masks), window] = to_additive_mask(visible, self.network.dtype)
        return self._masks[id(masks), window]
