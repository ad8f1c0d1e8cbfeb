"""Decide which candidates a greedy reply gives, by its text.

The scoring pass has already predicted the tokens along each candidate. Only a reply that leaves those paths while it is
undecided, as `3.` does for the answer `3`, costs a further pass for each token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from kvlab.engine.branching import Round
from kvlab.engine.network import Network
from kvlab.engine.scoring import get_rows_per_call, require_finite
from kvlab.engine.transfer import indices_to_device
from kvlab.engine.trees import Forest, ReplyTarget
from kvlab.prompts.answer_matching import match_reply
from kvlab.prompts.tokenizer import SpanTokenizer

_MAX_EXTRA_TOKENS = 8  # beyond the bytes of the longest candidate. It ends a reply of nothing but spaces.


@dataclass
class _Reply:
    """One branch's reply to one query, as far as it is known."""

    branch: int
    row: int
    query: int  # in the batch
    first_node: int  # in the row's tree; it predicts the first token
    targets: tuple[ReplyTarget, ...]
    ids: list[int] = field(default_factory=list)


class _Verdict(NamedTuple):
    is_final: bool
    candidate_indices: list[int]


def match_replies(
    network: Network, tokenizer: SpanTokenizer, done: Round, predictions: np.ndarray
) -> Iterator[tuple[int, int, list[int]]]:
    """Yield a branch, a query, and the indices of the candidates that its reply gives.

    Args:
        predictions: [branches, nodes], the likeliest token after each node of the forest, or -1 if it is unknown.
    """
    judge = cache(partial(_judge_reply, tokenizer))
    trees, offsets = done.plan.trees, done.plan.forest.offsets
    query_offsets = list(accumulate((len(tree.text_ends) for tree in trees), initial=0))
    pending = []
    for row, tree in enumerate(trees):
        predictions_by_branch = predictions[:, offsets[row] : offsets[row + 1]].tolist()
        for (query, first_node), target_list in tree.reply_targets.items():
            targets = tuple(target_list)
            for branch, next_tokens in enumerate(predictions_by_branch):
                reply = _Reply(branch, row, query_offsets[row] + query, first_node, targets)
                node: int | None = first_node
                while node is not None and next_tokens[node] >= 0:
                    reply.ids.append(next_tokens[node])
                    node = tree.children.get((node, next_tokens[node]))
                pending.append(reply)
    while pending:
        undecided = []
        for reply in pending:
            verdict = judge(reply.targets, tuple(reply.ids))
            if verdict.is_final:
                yield reply.branch, reply.query, verdict.candidate_indices
            else:
                undecided.append(reply)
        if pending := undecided:
            _append_next_tokens(network, done, pending)


def _judge_reply(tokenizer: SpanTokenizer, targets: Sequence[ReplyTarget], ids: tuple[int, ...]) -> _Verdict:
    """Of several matching candidates, such as "New York" and "New York City", only the longest counts."""
    text = tokenizer.decode(ids)
    is_complete = len(ids) > _MAX_EXTRA_TOKENS + max(len(target.text.encode()) for target in targets)
    matches = [match_reply(text, target.text, exact=target.exact, is_complete=is_complete) for target in targets]
    lengths = {target: len(target.text.lstrip(" ")) for target, match in zip(targets, matches, strict=True) if match}
    longest = max(lengths.values(), default=0)
    indices = [target.candidate_index for target, length in lengths.items() if length == longest]
    return _Verdict(None not in matches, indices)


def _append_next_tokens(network: Network, done: Round, replies: Sequence[_Reply]) -> None:
    """Decode one more token of each reply, in one pass over the branches that have any."""
    first_nodes: list[set[int]] = [set() for _ in done.plan.trees]
    for reply in replies:
        first_nodes[reply.row].add(reply.first_node)
    subtrees, node_maps = zip(
        *(tree.extract_subtree(nodes) for tree, nodes in zip(done.plan.trees, first_nodes, strict=True)), strict=True
    )
    last_nodes = [
        subtrees[reply.row].add_path(node_maps[reply.row][reply.first_node], reply.ids)[-1] for reply in replies
    ]
    variant_by_branch = dict(zip(done.branch_of, done.variants, strict=True))
    branches = sorted({reply.branch for reply in replies})
    forest = Forest(subtrees)
    hidden, new_branches = done.plan.run_forest(forest, [variant_by_branch[branch] for branch in branches])
    new_branch_by_old = dict(zip(branches, new_branches, strict=True))
    branch_indices, node_indices = indices_to_device(
        [new_branch_by_old[reply.branch] for reply in replies],
        np.add([forest.offsets[reply.row] for reply in replies], last_nodes),
        device=network.device,
    )
    chunks = hidden[branch_indices, node_indices].split(get_rows_per_call(network))
    maxima, tokens = zip(*(network.logits(states).max(-1) for states in chunks), strict=True)
    require_finite(torch.cat(maxima), network.dtype)
    for reply, token in zip(replies, torch.cat(tokens).tolist(), strict=True):
        reply.ids.append(token)
