"""Read the same queries from many variants of a cache, a bounded number at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor

from kvlab.engine.cache import Cache
from kvlab.engine.conditions import Bound, Condition, Scope
from kvlab.engine.network import Network
from kvlab.engine.observers import Recorder
from kvlab.engine.reading import ReadPass, Variant
from kvlab.engine.transfer import indices_to_device
from kvlab.engine.trees import Forest, Query, Tree, grow_tree
from kvlab.errors import KvlabError
from kvlab.prompts.tokens import MOVED_SPACE

_CALLS_PER_LAYER = 16  # the hidden states of this many calls of a layer are alive at once
_WRITTEN_COPIES = 8  # a recomputed variant has entries of its own
_MAX_TREE_NODES = 1024  # a wider tree runs in parts, since its mask grows with the square of its nodes

type Queries = Sequence[Sequence[Query]]


def inherited(cache: Cache, cached: Sequence[int], starts: Sequence[int]) -> tuple[Bound, ...]:
    """The conditions that a cache puts on text that follows its first `cached` tokens, run from `starts`."""
    for row, (prompt, kept, start) in enumerate(zip(cache.prompts, cached, starts, strict=True)):
        if cache.last_needed[row] >= kept:
            prompt.fail(f"An edit would be lost, as {MOVED_SPACE}")
        if start <= cache.last_edited[row] < kept:
            prompt.fail(
                "With no text, the prompt's last token is read again, which would undo its edit. "
                "Keep that token out of the prompt, and give it as the text."
            )
    if all(kept == len(prompt) for prompt, kept in zip(cache.prompts, cached, strict=True)):
        return cache.conditions
    return tuple(bound.shortened(cached) for bound in cache.conditions)


class Plan:
    """The queries for one batch of prompts, tokenized and laid out once for all its variants."""

    def __init__(self, reader: Network, cache: Cache, trees: Sequence[Tree]) -> None:
        self.prompts, self.trees, self.forest = cache.prompts, trees, Forest(trees)
        self.starts, self.cached = [tree.start for tree in self.trees], [tree.cached for tree in self.trees]
        self.scope = Scope(reader, [tree.prompt for tree in self.trees], self.starts, self.cached)
        self.reader, self.stored_width = reader, cache.entries[0].keys.shape[2]
        self.capacity = max(2, _CALLS_PER_LAYER * reader.tokens_per_call // len(self.forest.layout.ids))

    @classmethod
    def from_queries(cls, reader: Network, cache: Cache, queries: Queries) -> Self:
        pairs = zip(cache.prompts, queries, strict=True)
        return cls(
            reader, cache, [grow_tree(cache.tokenizer, prompt, prompt_queries) for prompt, prompt_queries in pairs]
        )

    @cached_property
    def read_pass(self) -> ReadPass:
        return ReadPass(self.reader, self.forest, self.stored_width)

    def run(self, variants: Sequence[Variant], recorders: Sequence[Recorder]) -> tuple[Tensor, list[int]]:
        """Return the hidden states [branches, nodes, hidden] of the forest, and each variant's branch index."""
        part_size = max(_MAX_TREE_NODES, *(max(tree.positions) - tree.start + 1 for tree in self.trees))
        node_count = max(len(tree.ids) for tree in self.trees)
        if node_count <= 2 * part_size:  # always so with recorders, since a read has one path
            return self.read_pass.run(variants, recorders=recorders)
        node_orders = [tree.preorder_intervals[0].argsort().tolist() for tree in self.trees]
        for start in range(0, node_count, part_size):
            parts = [order[start : start + part_size] for order in node_orders]
            subtrees, node_maps = zip(*map(Tree.extract_subtree, self.trees, parts), strict=True)
            forest = Forest(subtrees)
            part_hidden, branch_indices = self.run_forest(forest, variants)
            if start == 0:
                hidden = part_hidden.new_empty(len(part_hidden), self.forest.offsets[-1], part_hidden.shape[2])
            index_pairs = [
                (self.forest.offsets[row] + node, forest.offsets[row] + node_maps[row][node])
                for row, nodes in enumerate(parts)
                for node in nodes
            ]
            targets, sources = indices_to_device(*np.transpose(index_pairs), device=hidden.device)
            hidden[:, targets] = part_hidden[:, sources]
        return hidden, branch_indices

    def run_forest(self, forest: Forest, variants: Sequence[Variant]) -> tuple[Tensor, list[int]]:
        """Run another `forest`, whose trees have the prompts and start positions of this plan's."""
        return ReadPass(self.reader, forest, self.stored_width).run(variants)

    def variants(self, caches: Sequence[Cache]) -> list[Variant]:
        # A condition is bound once, so that the variants that share it are seen to be alike.
        pending = {condition for cache in caches for condition in cache.pending}
        bound: dict[Condition, tuple[Bound, ...]] = {condition: condition.bind(self.scope) for condition in pending}
        layout, variants = self.forest.layout, []
        for cache in caches:
            held = inherited(cache, self.cached, self.starts)
            conditions = [condition for condition in held if condition.reaches(layout.rows, layout.positions)]
            conditions += [each for condition in cache.pending for each in bound[condition]]
            variants.append(Variant(cache.entries, cache.edits, conditions))
        return variants


@dataclass(frozen=True)
class Round:
    plan: Plan
    variants: list[Variant]
    recorders: list[Recorder]  # one for each variant, if any were requested
    hidden: Tensor  # [branches, tokens, hidden]
    branch_of: list[int]


def read_rounds(
    reader: Network,
    caches: Iterable[Cache],
    queries_for: Callable[[Cache], Queries],
    record: Callable[[Scope], Recorder] | None = None,
) -> Iterator[Round]:
    plan: Plan | None = None
    waiting: list[Cache] = []
    copies: set[int] = set()

    def run(plan: Plan) -> Round:
        variants = plan.variants(waiting)
        recorders = [record(plan.scope) for _ in variants] if record else []
        waiting.clear()
        copies.clear()
        return Round(plan, variants, recorders, *plan.run(variants, recorders))

    for cache in caches:
        is_new = plan is None or cache.prompts != plan.prompts
        if plan is not None and (is_new or len(waiting) == plan.capacity or len(copies) == _WRITTEN_COPIES):
            yield run(plan)
        if is_new:
            plan = Plan.from_queries(reader, cache, queries_for(cache))
        waiting.append(cache)
        copies.add(id(cache.entries))
    if plan is None:
        raise KvlabError("There is nothing to read. Give at least one variant of a cache.")
    yield run(plan)
