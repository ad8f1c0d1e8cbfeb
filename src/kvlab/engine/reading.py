"""The read pass: run a forest of tokens on top of many variants of a cache, sharing layers until they differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvlab.engine.conditions import Bound, LiveEdit, live_edits_at, masks_at
from kvlab.engine.entries import Entries, EntryEdit
from kvlab.engine.live_edits import LiveEditTensors, apply_live_edits, resolve_live_edits
from kvlab.engine.network import Network
from kvlab.engine.observers import Recorder
from kvlab.engine.transfer import indices_to_device, to_device
from kvlab.engine.trees import Forest
from kvlab.engine.variant_attention import AttentionInputs, VariantAttention


class Branch(NamedTuple):
    """Variants share a branch while they share a parent and nothing tells them apart."""

    parent: int
    attention_inputs: AttentionInputs
    live_edits: tuple[LiveEdit, ...]


@dataclass(frozen=True)
class Variant:
    entries: Sequence[Entries]
    edits: Sequence[EntryEdit] = ()
    conditions: Sequence[Bound] = ()

    def build_branch(self, parent: int, layer: int) -> Branch:
        edits = tuple([edit for edit in self.edits if layer in edit.site.layers])
        attention_inputs = AttentionInputs(self.entries[layer], edits, masks_at(layer, self.conditions))
        return Branch(parent, attention_inputs, live_edits_at(layer, self.conditions))


class ReadPass:
    def __init__(self, network: Network, forest: Forest, stored_width: int) -> None:
        self.network, self.layout = network, forest.layout
        self.ids, self.positions = indices_to_device(self.layout.ids, self.layout.positions, device=network.device)
        self.attention = VariantAttention(network, forest, stored_width)

    def run(
        self, variants: Sequence[Variant], num_layers: int | None = None, recorders: Sequence[Recorder] = ()
    ) -> tuple[Tensor, list[int]]:
        """Run the first `num_layers` layers, or all.

        Args:
            recorders: None, or one for each variant. All must record the same spans.

        Returns:
            The hidden states [branches, tokens, hidden], and each variant's branch index.
        """
        network, layout = self.network, self.layout
        hidden, rotary = network.embed(self.ids)[None], network.rotary(self.positions)
        branches_per_call = max(1, network.tokens_per_call // len(layout.ids))
        branch_indices = [0] * len(variants)
        trace = _ActivationTrace(self, recorders)
        for layer in range(network.architecture.num_layers if num_layers is None else num_layers):
            branches, branch_indices = _split_branches(variants, branch_indices, layer)
            parents, outputs = hidden.unbind(), []
            for start in range(0, len(branches), branches_per_call):
                chunk = branches[start : start + branches_per_call]
                edits_by_branch = [branch.live_edits for branch in chunk]
                edits = resolve_live_edits(edits_by_branch, layout.rows, layout.positions, network.device)
                states = torch.stack([parents[branch.parent] for branch in chunk])
                states = apply_live_edits(network, edits, "residual", layer, states, self.positions)
                trace.add_residuals(states)
                attend = partial(self._attend, layer, [branch.attention_inputs for branch in chunk], edits, trace)
                outputs.append(network.run_layer(layer, states, rotary(layer), attend))
            hidden = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
            trace.end_layer(branch_indices)
        trace.flush()
        return hidden, branch_indices

    def _attend(
        self,
        layer: int,
        inputs: Sequence[AttentionInputs],
        edits: Sequence[LiveEditTensors],
        trace: "_ActivationTrace",
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        key = apply_live_edits(self.network, edits, "k", layer, key, self.positions)
        value = apply_live_edits(self.network, edits, "v", layer, value, self.positions)
        output, mass = self.attention.attend(layer, inputs, trace.span_mask, query, key, value, scale, window)
        if mass is not None:
            trace.masses.append(mass)
        return output


def _split_branches(
    variants: Sequence[Variant], parent_indices: Sequence[int], layer: int
) -> tuple[list[Branch], list[int]]:
    """Return the distinct branches at `layer`, grouped by their stored entries, and each variant's index among them."""
    branch_by_variant = [
        variant.build_branch(parent, layer) for variant, parent in zip(variants, parent_indices, strict=True)
    ]
    groups: dict[Entries, list[Branch]] = {}
    for branch in dict.fromkeys(branch_by_variant):
        groups.setdefault(branch.attention_inputs.entries, []).append(branch)
    branches = [branch for group in groups.values() for branch in group]
    indices = {branch: index for index, branch in enumerate(branches)}
    return branches, [indices[branch] for branch in branch_by_variant]


class _ActivationTrace:
    """Collects the branches' attention mass and residuals layer by layer, and then fills each variant's recorder."""

    def __init__(self, read_pass: ReadPass, recorders: Sequence[Recorder]) -> None:
        self.layout, self.device = read_pass.layout, read_pass.network.device
        self.recorders = [recorder for recorder in recorders if recorder]
        self.span_mask: Tensor | None = None
        self.residual_tokens: Tensor | None = None
        if self.recorders:
            self.span_mask = recorders[0].build_span_mask(slice(None), read_pass.attention.position_count)
            tokens = recorders[0].select_residual_tokens(self.layout.rows, self.layout.positions)
            self.residual_tokens = to_device(tokens, self.device) if len(tokens) else None
        # Both lists hold chunks of [branches, tokens, ...], in the order of layers and then branches.
        self.masses: list[Tensor] = []
        self.residuals: list[Tensor] = []
        self._indices_by_layer: list[np.ndarray] = []
        self._branch_count = 0

    def add_residuals(self, hidden: Tensor) -> None:
        if self.residual_tokens is not None:
            self.residuals.append(hidden.index_select(1, self.residual_tokens))

    def end_layer(self, branch_indices: Sequence[int]) -> None:
        if self.recorders:
            self._indices_by_layer.append(np.add(branch_indices, self._branch_count))
            self._branch_count += max(branch_indices) + 1

    def flush(self) -> None:
        if not self.recorders:
            return
        masses, residuals = (torch.cat(chunks) if chunks else None for chunks in (self.masses, self.residuals))
        indices_by_variant = to_device(np.transpose(self._indices_by_layer), self.device)
        for recorder, indices in zip(self.recorders, indices_by_variant, strict=True):
            recorder.record(
                self.layout.rows,
                self.layout.positions,
                None if masses is None else masses[indices].transpose(0, 1),
                None if residuals is None else residuals[indices].transpose(0, 1),
            )
