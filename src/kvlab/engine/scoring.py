"""From hidden states to the log-probabilities of whole answers. The head runs on scored tokens only."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvlab.engine.hardware import format_dtype
from kvlab.engine.network import Network
from kvlab.engine.transfer import indices_to_device, to_device
from kvlab.engine.trees import WORD_END, Forest
from kvlab.errors import KvlabError
from kvlab.prompts.tokenizer import SpanTokenizer

_MIN_ROWS_PER_CALL = 32
# Logits held at once. A CPU allocator returns larger blocks to the system, and each new one is paged in again.
_MAX_CPU_LOGITS, _MAX_GPU_LOGITS = 4_000_000, 64_000_000

# From the likeliest token after each node to (branch, query, candidate indices) for each reply.
type ReplyMatcher = Callable[[np.ndarray], Iterable[tuple[int, int, list[int]]]]


@dataclass(frozen=True)
class Scores:
    """One row for each query of a batch, in order. Unused candidate columns hold -inf and False."""

    logprobs: Tensor  # [queries, candidates]
    greedy: Tensor  # [queries, candidates]: greedy decoding gives this candidate
    top: Tensor  # [queries]: the likeliest next token


def score_forest(
    network: Network,
    tokenizer: SpanTokenizer,
    forest: Forest,
    hidden: Tensor,
    match_replies: ReplyMatcher | None = None,
) -> list[Scores]:
    """Score every candidate in each branch of `hidden` [branches, tokens, hidden].

    Raises:
        KvlabError: If a score is not finite.
    """
    queries, candidates, nodes, tokens = forest.targets.T
    scored, inverse = np.unique(np.concatenate([nodes, forest.text_ends, forest.lookahead_nodes]), return_inverse=True)
    branches, device = len(hidden), hidden.device
    rows = np.arange(branches)[:, None] * len(scored) + inverse[: len(nodes)]
    scored_hidden = hidden.index_select(1, to_device(scored, device)).flatten(0, 1)
    logprobs, top = _score_tokens(network, tokenizer, scored_hidden, rows.ravel(), np.tile(tokens, branches))
    logprobs = logprobs.view(branches, -1).cpu()  # summed on the CPU, since a GPU adds in no fixed order
    require_finite(logprobs, network.dtype)
    predictions = np.full(hidden.shape[:2], -1)
    predictions[:, scored] = top.view(branches, -1).cpu().numpy()

    shape = (branches, len(forest.text_ends), int(candidates.max()) + 1)
    cells = torch.from_numpy(queries * shape[2] + candidates)

    def sum_by_candidate(values: Tensor) -> Tensor:
        return values.new_zeros(branches, shape[1] * shape[2]).index_add(1, cells, values).view(shape)

    is_used = sum_by_candidate(torch.ones(logprobs.shape)) > 0
    totals = sum_by_candidate(logprobs).masked_fill(~is_used, -torch.inf)
    for query, short, long in forest.overlaps:
        share = (totals[:, query, long] - totals[:, query, short]).exp().clamp(max=1 - 1e-6)
        totals[:, query, short] = totals[:, query, short] + torch.log1p(-share)
    greedy = ((sum_by_candidate(torch.from_numpy(predictions[:, nodes] != tokens).float()) == 0) & is_used).numpy()
    matches = list(match_replies(predictions)) if match_replies else []
    for branch, query, _ in matches:
        greedy[branch, query] = False
    for branch, query, candidate_indices in matches:
        greedy[branch, query, candidate_indices] = True
    outputs = totals.to(device), to_device(greedy, device), to_device(predictions[:, forest.text_ends], device)
    return [Scores(*fields) for fields in zip(*outputs, strict=True)]


def require_finite(values: Tensor, dtype: torch.dtype) -> None:
    """Raise a `KvlabError` if `values`, which a model computed in `dtype`, hold NaN or infinity. It synchronizes."""
    if not values.isfinite().all():
        fix = "Check the weights, and lower the strength of any edit."
        if dtype == torch.float16:
            fix = "float16 overflows above 65,504: load the model with model.dtype=bfloat16 or float32."
        raise KvlabError(f"The model computed NaN or infinity in {format_dtype(dtype)}. {fix}")


def build_continuation_mask(network: Network, tokenizer: SpanTokenizer) -> Tensor:
    """Return [vocabulary], True for the tokens that continue a word. `WORD_END` stands for all the others."""
    is_continuation = np.isin(np.arange(network.architecture.vocab_size), list(tokenizer.word_continuations))
    return to_device(is_continuation, network.device)


def get_rows_per_call(network: Network) -> int:
    """Return the number of hidden states whose logits are computed at a time."""
    max_logits = _MAX_CPU_LOGITS if network.device.type == "cpu" else _MAX_GPU_LOGITS
    return max(_MIN_ROWS_PER_CALL, max_logits // network.architecture.vocab_size)


def compute_target_logprobs(logits: Tensor, rows: Tensor, tokens: Tensor, continuation_mask: Tensor | None) -> Tensor:
    """Return the log-probability of `tokens[i]` under `logits[rows[i]]`.

    `continuation_mask` is required if any of `tokens` is `WORD_END`.
    """
    logprobs = logits.log_softmax(-1)
    token_logprobs = logprobs[rows, tokens]
    if continuation_mask is None:
        return token_logprobs
    word_end_logprobs = logprobs.masked_fill(continuation_mask, -torch.inf).logsumexp(-1)
    return torch.where(tokens == WORD_END, word_end_logprobs[rows], token_logprobs)


def _score_tokens(
    network: Network, tokenizer: SpanTokenizer, hidden: Tensor, rows: np.ndarray, tokens: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Return each (row, token) pair's log-probability, and each row's likeliest token."""
    continuation_mask = build_continuation_mask(network, tokenizer) if (tokens == WORD_END).any() else None
    rows_per_call, order = get_rows_per_call(network), rows.argsort(kind="stable")
    chunk_rows, chunk_tokens, inverse_order = indices_to_device(
        rows[order] % rows_per_call, tokens[order], order.argsort(), device=hidden.device
    )
    chunks = hidden.split(rows_per_call)
    sizes = np.bincount(rows // rows_per_call, minlength=len(chunks)).tolist()
    logprobs, tops = [], []
    for states, target_rows, target_tokens in zip(
        chunks, chunk_rows.split(sizes), chunk_tokens.split(sizes), strict=True
    ):
        logits = network.logits_exact_at(states, target_rows, target_tokens.clamp(min=0))
        tops.append(logits.argmax(-1))
        logprobs.append(compute_target_logprobs(logits, target_rows, target_tokens, continuation_mask))
    return torch.cat(logprobs)[inverse_order], torch.cat(tops)
