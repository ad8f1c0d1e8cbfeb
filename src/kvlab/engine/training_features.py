"""The frozen inputs of training, computed once: each example's visible cache columns, and its hidden states below the
first adapted layer. They live in two device tensors, so a step only gathers rows by index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvlab.engine import views
from kvlab.engine.branching import Plan
from kvlab.engine.cache import Cache
from kvlab.engine.conditions import flat_positions
from kvlab.engine.entries import allocate
from kvlab.engine.layout import Grid, pad_rows, round_up_to_bucket
from kvlab.engine.model import LanguageModel
from kvlab.engine.reading import ReadPass, Variant
from kvlab.engine.scoring import build_continuation_mask
from kvlab.engine.transfer import indices_to_device, to_device
from kvlab.engine.trees import WORD_END, Forest, Tree
from kvlab.engine.writing import common_length
from kvlab.prompts.spans import SINK
from kvlab.prompts.tokens import Tokens

type WriteFunction = Callable[[Sequence[Tokens]], Cache]


@dataclass(frozen=True, eq=False)
class TrainingExample:
    prompt: Tokens
    tree: Tree  # the questions and answers; for an adapter that writes, the prompt too
    visible_spans: Sequence[str] | None  # None is all

    @cached_property
    def visible_positions(self) -> np.ndarray:
        """The cached positions that the tree attends to."""
        if self.visible_spans is None:
            return np.arange(self.tree.start)
        positions = np.array(self.prompt.positions([SINK, *self.visible_spans]))
        return positions[positions < self.tree.start]


class TrainingBatch(NamedTuple):
    ids: Tensor  # [tokens]
    positions: Tensor
    hidden_indices: Tensor  # into `TrainingFeatures.hidden_states`
    grid: Grid
    query_positions: Tensor  # [examples, nodes]
    preorder: Tensor
    subtree_ends: Tensor
    column_indices: Tensor  # [examples, columns], into `TrainingFeatures.columns`
    column_positions: Tensor  # -1 for padding
    target_nodes: Tensor  # [targets]: the token that predicts each target
    target_tokens: Tensor
    target_weights: Tensor  # 0 for padding


class _Location(NamedTuple):
    """Where an example's features are stored."""

    column_indices: np.ndarray
    new_columns: np.ndarray  # False for a column that an earlier example stores
    hidden_start: int


class TrainingFeatures:
    """The features of as many examples as fit a memory budget. The others are computed again for each batch.

    Attributes:
        columns: [adapted layers, keys and values, columns, KV heads, head dim]. A column depends only on the tokens up
            to its position, so examples with a common prefix, such as an instruction, share it.
        hidden_states: [tokens, hidden], entering the first adapted layer. Empty if that is layer 0.
        resident_indices: The examples that fit, sorted by prompt. `write_examples` must be called on them in order.
        nbytes: The size of the resident features.
    """

    def __init__(
        self,
        lm: LanguageModel,
        examples: Sequence[TrainingExample],
        candidate_indices: Sequence[int],
        max_bytes: float,
        batch_size: int,
    ) -> None:
        """Allocate those of `candidate_indices` that fit `max_bytes`, and one batch of other examples."""
        assert lm.adapter is not None
        self.lm, self.examples = lm, examples
        self.first_layer = min(lm.adapter.spec.layers)
        self._max_nodes = max(len(example.tree.ids) for example in examples)
        self._max_columns = max(len(example.visible_positions) for example in examples)
        self._max_targets = max(len(example.tree.targets) for example in examples)
        has_word_ends = any(target[3] == WORD_END for example in examples for target in example.tree.targets)
        self.continuation_mask = build_continuation_mask(lm.reader, lm.blueprint.tokenizer) if has_word_ends else None

        self._locations: dict[int, _Location] = {}
        self._column_count = self._token_count = self.nbytes = 0
        self._assign_locations(candidate_indices, max_bytes)
        self.resident_indices = list(self._locations)
        overflow_count = min(batch_size, len(examples) - len(self._locations))
        column_count = self._column_count + overflow_count * self._max_columns
        token_count = self._token_count + overflow_count * self._max_nodes if self.first_layer else 0
        shape = (lm.num_layers - self.first_layer, 2, column_count, lm.num_kv_heads, lm.head_dim)
        self.columns = torch.zeros(shape, dtype=lm.dtype, device=lm.device)
        self.hidden_states = torch.zeros(token_count, lm.hidden_size, dtype=lm.dtype, device=lm.device)

    def write_examples(self, indices: Sequence[int], write: WriteFunction) -> None:
        """Compute the features of resident examples, from the caches that `write` returns for their prompts."""
        self._write({index: self._locations[index] for index in indices}, write)

    def build_batch(self, indices: Sequence[int], pads_to_bucket: bool) -> TrainingBatch:
        """Index the features of a batch, after computing those that are not resident.

        With `pads_to_bucket`, every dimension is padded so that few distinct shapes occur.
        """
        overflow = self._locate_overflow([index for index in indices if index not in self._locations])
        self._write(overflow, self.lm.write)
        locations = [self._locations.get(index) or overflow[index] for index in indices]
        examples = [self.examples[index] for index in indices]
        trees = [example.tree for example in examples]

        def get_padded_size(size: int, max_size: int, min_step: int) -> int:
            return min(round_up_to_bucket(size, min_step), max_size) if pads_to_bucket else size

        node_count = get_padded_size(max(len(tree.ids) for tree in trees), self._max_nodes, 64)
        column_count = get_padded_size(
            max(len(location.column_indices) for location in locations), self._max_columns, 128
        )
        forest = Forest(trees, node_count)
        layout = forest.layout
        token_count = get_padded_size(len(layout.ids), len(trees) * self._max_nodes, 64)
        target_count = get_padded_size(len(forest.targets), len(trees) * self._max_targets, 256)
        hidden_indices = np.concatenate(
            [location.hidden_start + np.arange(len(tree.ids)) for location, tree in zip(locations, trees, strict=True)]
        )
        ids, positions, hidden_tensor, homes, slots, *others = indices_to_device(
            *pad_rows([layout.ids, layout.positions, hidden_indices, layout.homes], 0, token_count),
            layout.slots.ravel(),
            layout.slot_positions,
            forest.preorder,
            forest.subtree_ends,
            pad_rows([location.column_indices for location in locations], 0, column_count),
            pad_rows([example.visible_positions for example in examples], -1, column_count),
            *pad_rows([forest.targets[:, 2], forest.targets[:, 3], [1] * len(forest.targets)], 0, target_count),
            device=self.lm.device,
        )
        is_grid = layout.is_grid and token_count == len(layout.ids)
        grid = Grid(layout.slots.shape, None, None) if is_grid else Grid(layout.slots.shape, slots, homes)
        return TrainingBatch(ids, positions, hidden_tensor, grid, *others)

    def _assign_locations(self, indices: Sequence[int], max_bytes: float) -> None:
        lm = self.lm
        column_bytes = (lm.num_layers - self.first_layer) * lm.base.layer_column_bytes
        token_bytes = lm.hidden_size * lm.dtype.itemsize if self.first_layer else 0
        column_by_position = np.full(max(len(example.prompt) for example in self.examples), -1)
        previous_ids: tuple[int, ...] = ()
        for index in sorted(indices, key=lambda index: self.examples[index].prompt.ids):
            example = self.examples[index]
            column_by_position[common_length([previous_ids, example.prompt.ids]) :] = -1
            previous_ids, positions = example.prompt.ids, example.visible_positions
            is_new = column_by_position[positions] < 0
            new_count = int(is_new.sum())
            added_bytes = new_count * column_bytes + len(example.tree.ids) * token_bytes
            if self.nbytes + added_bytes > max_bytes:
                return
            column_by_position[positions[is_new]] = self._column_count + np.arange(new_count)
            self._locations[index] = _Location(column_by_position[positions], is_new, self._token_count)
            self._column_count += new_count
            self._token_count += len(example.tree.ids)
            self.nbytes += added_bytes

    def _locate_overflow(self, indices: Sequence[int]) -> dict[int, _Location]:
        """Assign the memory after the resident features, which the next batch overwrites."""
        locations = {}
        for offset, index in enumerate(indices):
            column_count = len(self.examples[index].visible_positions)
            column_indices = self._column_count + offset * self._max_columns + np.arange(column_count)
            hidden_start = self._token_count + offset * self._max_nodes
            locations[index] = _Location(column_indices, np.ones(column_count, dtype=bool), hidden_start)
        return locations

    @torch.no_grad()
    def _write(self, locations: dict[int, _Location], write: WriteFunction) -> None:
        indices_by_view: dict[tuple[str, ...] | None, list[int]] = {}
        for index in locations:
            spans = self.examples[index].visible_spans
            indices_by_view.setdefault(None if spans is None else tuple(spans), []).append(index)
        for indices in indices_by_view.values():
            examples, targets = [self.examples[index] for index in indices], [locations[index] for index in indices]
            if self.lm.writer is self.lm.base:
                read_pass, variant = self._write_columns(examples, targets, write)
            else:  # an adapter that writes changes every entry, so its trees include the prompts
                read_pass = ReadPass(self.lm.base, Forest([example.tree for example in examples]), 0)
                variant = Variant(allocate(self.lm.base, len(examples), 0))
            if self.first_layer:
                hidden_indices = [
                    target.hidden_start + np.arange(len(example.tree.ids))
                    for target, example in zip(targets, examples, strict=True)
                ]
                hidden, _ = read_pass.run([variant], self.first_layer)
                self.hidden_states[to_device(np.concatenate(hidden_indices), self.lm.device)] = hidden[0]

    def _write_columns(
        self, examples: Sequence[TrainingExample], locations: Sequence[_Location], write: WriteFunction
    ) -> tuple[ReadPass, Variant]:
        """Store the new columns of examples that share a view. Return the pass that reads their trees under it."""
        lm, spans = self.lm, examples[0].visible_spans
        cache = write([_truncate_after_visible(example) for example in examples])
        plan = Plan(lm.writer, cache, [example.tree for example in examples])
        masks = () if spans is None else views.only(spans).bind(plan.scope)
        check_visibility(plan.read_pass.attention.compute_visibility([masks])[0, :, 0].cpu().numpy(), examples)

        new_positions = [
            example.visible_positions[location.new_columns].tolist()
            for example, location in zip(examples, locations, strict=True)
        ]
        column_indices = np.concatenate([location.column_indices[location.new_columns] for location in locations])
        rows, positions, targets = indices_to_device(*flat_positions(new_positions), column_indices, device=lm.device)
        for (keys, values), layer in zip(self.columns, cache.entries[self.first_layer :], strict=True):
            keys[targets], values[targets] = layer.keys[rows, :, positions], layer.values[rows, :, positions]
        return plan.read_pass, Variant(cache.entries, conditions=masks)


def _truncate_after_visible(example: TrainingExample) -> Tokens:
    """Tokens after the last visible one can't reach the reader, so they are not written."""
    prompt, end = example.prompt, int(example.visible_positions.max(initial=0)) + 1
    return replace(prompt, ids=prompt.ids[:end], owners=prompt.owners[:end])


def check_visibility(visibility: np.ndarray, examples: Sequence[TrainingExample]) -> None:
    """Check a mask [examples, nodes, columns + nodes] against the span names: a node sees the view and its own past."""
    column_count = visibility.shape[2] - visibility.shape[1]
    for visible, example in zip(visibility, examples, strict=True):
        tree = example.tree
        columns, nodes = visible[: len(tree.ids), :column_count], visible[: len(tree.ids), column_count:]
        matches_view = np.array_equal(np.flatnonzero(columns[0]), example.visible_positions)
        matches_past = np.array_equal(nodes.sum(1), np.array(tree.positions) - tree.start + 1)
        if not (matches_view and (columns == columns[0]).all() and matches_past and not np.triu(nodes, 1).any()):
            raise AssertionError(
                f"{tree.prompt.label}: the attention mask does not match the view {example.visible_spans}."
            )
