"""The one attention function that serves every model family."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from kvlab.engine.attention_masks import allocate_mask

IMPLEMENTATION = "kvlab"
# The numbers copied to fp32 at a time. A CPU's copy then stays in its cache, which makes decoding six times faster.
_CPU_COPY = 2**19
_MAX_SCORES = 2**26  # attention scores materialized at a time
_STRIP = 64  # queries. A CPU's kernel skips hidden keys only 512 at a time, so most of a causal mask would be computed.
_STRIPS_FROM = 4  # fewer cost more than they save
_ALIGNMENT = 8  # of a head's size, for the fused kernels


def _dispatch(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Hand attention to the pass that called the layer. Any other caller gets stock attention."""
    engine = kwargs.pop("kvlab", None)
    if engine is None:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return engine(query, key, value, kwargs["scaling"], kwargs.get("sliding_window")), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, past: int) -> Tensor:
    """Attention on [prompts, heads, tokens, head dim]. The mask is additive.

    No query may see a column later than `past` plus its own index. With no mask, it sees every column up to that.
    """
    if query.is_cpu and query.dtype != torch.float32:  # there the fp32 kernel is faster, by six times going backward
        parts = [
            _in_strips(query[rows].float(), keys[rows].float(), values[rows].float(), _rows_of(mask, rows), scale, past)
            for rows in _in_parts(keys)
        ]
        return torch.cat(parts).to(query.dtype)
    return _in_strips(query, keys, values, mask, scale, past)


def attend_watching(
    query: Tensor, keys: Tensor, values: Tensor, members: Tensor, mask: Tensor | None, scale: float, past: int
) -> tuple[Tensor, Tensor]:
    """Attention, and the share that each query gives to each span of `members` [prompts, columns, spans].

    On a CPU, further 0/1 values sum the weights inside the fused kernel, so no tokens-by-tokens matrix exists.
    """
    if not query.is_cpu:
        return attend_with_explicit_weights(query, keys, values, members, mask, scale)
    size, spans = keys.shape[-1], members.shape[-1]

    def widened(states: Tensor) -> Tensor:
        wide = states.new_empty(*states.shape[:-1], size + spans + -spans % _ALIGNMENT, dtype=torch.float32)
        wide[..., :size], wide[..., size:] = states, 0
        return wide

    parts = []
    for rows in _in_parts(keys):
        marked = widened(values[rows])
        marked[..., size : size + spans] = members[rows, None]
        parts.append(_in_strips(widened(query[rows]), widened(keys[rows]), marked, _rows_of(mask, rows), scale, past))
    both = torch.cat(parts)
    return both[..., :size].to(query.dtype), both[..., size : size + spans]


def attend_with_explicit_weights(
    query: Tensor, keys: Tensor, values: Tensor, members: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Compute `attend_watching` from fp32 attention weights, a bounded number at a time. No key or value is copied."""
    prompt_count, head_count, token_count, _ = query.shape
    column_count = keys.shape[2]
    if mask is None:
        mask = _build_causal_mask(query, keys).expand(prompt_count, -1, -1, -1)
    tokens_per_chunk = max(1, _MAX_SCORES // (head_count * column_count))
    if prompt_count * token_count <= tokens_per_chunk:
        return _compute_explicit_attention(query, keys, values, members, mask, scale)
    output = torch.empty_like(query)
    mass = members.new_empty(prompt_count, head_count, token_count, members.shape[2])
    prompts_per_chunk = max(1, tokens_per_chunk // token_count)
    for row, token in product(range(0, prompt_count, prompts_per_chunk), range(0, token_count, tokens_per_chunk)):
        rows = slice(row, row + prompts_per_chunk)
        chunk = rows, slice(None), slice(token, token + tokens_per_chunk)
        output[chunk], mass[chunk] = _compute_explicit_attention(
            query[chunk], keys[rows], values[rows], members[rows], mask[chunk], scale
        )
    return output, mass


def _compute_explicit_attention(
    query: Tensor, keys: Tensor, values: Tensor, members: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    keys, values = keys.flatten(0, 1), values.flatten(0, 1)
    folded = query.reshape(len(keys), -1, query.shape[3])
    if query.is_cuda and query.dtype != torch.float32:
        scores = torch.bmm(folded, keys.mT, out_dtype=torch.float32)
    else:
        scores = torch.bmm(folded.float(), keys.float().mT)
    weights = torch.add(mask, scores.view(*query.shape[:3], -1), alpha=scale).softmax(-1)
    output = torch.bmm(weights.view(scores.shape).to(values.dtype), values)
    mass = torch.bmm(weights.flatten(1, 2), members)
    return output.view(query.shape), mass.view(*query.shape[:3], -1)


def _in_strips(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, past: int) -> Tensor:
    tokens = query.shape[2]
    if not query.is_cpu or tokens <= _STRIPS_FROM * _STRIP:
        return _fused(query, keys, values, mask, scale)
    if mask is None:
        mask = _build_causal_mask(query, keys)
    strips = []
    for first, strip in zip(range(0, tokens, _STRIP), query.split(_STRIP, dim=2), strict=True):
        own, seen = slice(first, first + _STRIP), slice(past + first + _STRIP)
        strips.append(_fused(strip, keys[:, :, seen], values[:, :, seen], mask[..., own, seen], scale).transpose(1, 2))
    return torch.cat(strips, dim=1).transpose(1, 2)


def _fused(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    _, heads, tokens, _ = query.shape
    kv_heads = keys.shape[1]
    if mask is None:
        is_square = tokens == keys.shape[2]
        if query.is_cuda and query.dtype != torch.float32:  # FlashAttention, which takes no mask
            alignment = None if is_square else causal_lower_right(tokens, keys.shape[2])
            return _kernel(query, keys, values, alignment, is_causal=is_square, scale=scale, enable_gqa=True)
        if is_square and query.is_cpu:
            return _kernel(query, keys, values, is_causal=True, scale=scale, enable_gqa=True)
        mask = _build_causal_mask(query, keys)
    if heads == kv_heads or (query.is_cpu and tokens > 1):
        return _kernel(query, keys, values, mask, scale=scale, enable_gqa=heads > kv_heads)
    return attend_with_folded_heads(query, keys, values, mask, scale)


def attend_with_folded_heads(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The query heads of a KV head attend as one longer query, so its entries are read once and never repeated."""
    prompt_count, head_count, _, head_dim = query.shape
    folded = query.reshape(prompt_count, keys.shape[1], -1, head_dim)
    folded_mask = _fold_mask(mask, head_count, keys.shape[1])
    return _kernel(folded, keys, values, folded_mask, scale=scale).reshape(query.shape)


def _build_causal_mask(query: Tensor, keys: Tensor) -> Tensor:
    """Return an additive [1, 1, tokens, columns] mask in which the last query stands at the last column."""
    token_count, column_count = query.shape[2], keys.shape[2]
    return query.new_full((1, 1, token_count, column_count), -torch.inf).triu(1 + column_count - token_count)


def _fold_mask(mask: Tensor, head_count: int, kv_head_count: int) -> Tensor:
    """Convert [prompts, heads or 1, tokens, columns] to [prompts, KV heads or 1, group * tokens, columns]."""
    prompt_count, mask_head_count, token_count, column_count = mask.shape
    if mask_head_count > 1:
        return mask.reshape(prompt_count, kv_head_count, -1, column_count)
    if token_count == 1:
        return mask
    shape = (prompt_count, head_count // kv_head_count, token_count, column_count)
    return allocate_mask(shape, mask.dtype, mask.device).copy_(mask).view(prompt_count, 1, -1, column_count)


def _kernel(*tensors: Any, **settings: Any) -> Tensor:
    """Never cuDNN's, which is compiled anew for each shape."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return scaled_dot_product_attention(*tensors, **settings)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _in_parts(keys: Tensor) -> list[slice]:
    step = max(1, _CPU_COPY // max(1, keys[0].numel()))
    return [slice(first, first + step) for first in range(0, len(keys), step)]


def _rows_of(mask: Tensor | None, rows: slice) -> Tensor | None:
    return None if mask is None else mask[rows].float()
