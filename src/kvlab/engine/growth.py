"""Add tokens to a cache, which stays as it is: given ones, generated ones, or both."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from torch import Tensor

from kvlab.engine.branching import inherited
from kvlab.engine.cache import Cache
from kvlab.engine.conditions import Condition, Scope, bind_all
from kvlab.engine.entries import Entries, allocate
from kvlab.engine.generation import Sampling, decode
from kvlab.engine.kv_buffer import KVBuffer, KVBufferVersion, round_up_capacity
from kvlab.engine.network import Network
from kvlab.engine.observers import Observations, Recorder
from kvlab.engine.small_prefill import write_small_batch
from kvlab.engine.trees import READ
from kvlab.engine.writing import common_length, write_tokens
from kvlab.prompts.tokenizer import Prompt, SpanTokenizer
from kvlab.prompts.tokens import Tokens

_MAX_CAPACITY_RATIO = 1.3  # a generated cache with more spare columns is copied, to free them


class Growth:
    def __init__(
        self,
        network: Network,
        cache: Cache,
        prompts: Sequence[Tokens],
        cached: Sequence[int],
        conditions: Sequence[Condition],
        predicts: bool = False,
        in_place: bool = False,
    ) -> None:
        """`prompts` begin with `cached` tokens of the cache. To predict, at least one token must run.

        With `in_place`, the result lives in a `KVBuffer`, which it shares with `cache` where that has one.
        """
        self.network, self.cache, self.prompts, self.in_place = network, cache, prompts, in_place
        self._buffer: KVBuffer | None = None
        self.starts = [min(kept, len(prompt) - predicts) for prompt, kept in zip(prompts, cached, strict=True)]
        self.ids = [prompt.ids[start:] for prompt, start in zip(prompts, self.starts, strict=True)]
        self.scope = Scope(network, prompts, self.starts, cached)
        self.lasting = inherited(cache, cached, self.starts) + bind_all(cache.pending, self.scope)
        self.passing = bind_all(cache.under(*conditions).pending[len(cache.pending) :], self.scope)

    @classmethod
    def from_prompts(
        cls,
        writer: Network,
        tokenizer: SpanTokenizer,
        prompts: Sequence[Tokens],
        conditions: Sequence[Condition],
        in_place: bool = False,
    ) -> Self:
        """Write `prompts` into an empty cache."""
        empty_prompts = [Tokens((), (), ())] * len(prompts)
        cache = Cache.from_entries(empty_prompts, allocate(writer, len(prompts), 0), writer, tokenizer)
        return cls(writer, cache, prompts, [0] * len(prompts), conditions, in_place=in_place)

    @classmethod
    def by(
        cls,
        network: Network,
        cache: Cache,
        texts: Sequence[Prompt],
        conditions: Sequence[Condition],
        predicts: bool = False,
    ) -> Self:
        grown = [cache.tokenizer.append(prompt, text, READ) for prompt, text in zip(cache.prompts, texts, strict=True)]
        return cls(network, cache, [prompt for prompt, _ in grown], [kept for _, kept in grown], conditions, predicts)

    @classmethod
    def towards(
        cls, cache: Cache, prompts: Sequence[Tokens], conditions: Sequence[Condition] = (), predicts: bool = False
    ) -> Self:
        """Keep the tokens that the cache and `prompts` begin with, and write the rest in place."""
        cached = [common_length([had.ids, prompt.ids]) for had, prompt in zip(cache.prompts, prompts, strict=True)]
        return cls(cache.writer, cache, prompts, cached, conditions, predicts, in_place=True)

    def write(self, watch: str | Sequence[str], residuals: str | Sequence[str]) -> Cache:
        recorder = Recorder(self.scope, watch, residuals)
        is_plain = not (any(self.starts) or self.lasting or self.passing or recorder or self.in_place)
        if is_plain and (written := write_small_batch(self.network, self.ids)):
            return self._cache(self.prompts, written, None)
        entries = self._allocate_entries(0)
        write_tokens(self.network, entries, self.ids, self.starts, self.lasting + self.passing, recorder)
        return self._cache(self.prompts, entries, recorder.observations() if recorder else None)

    def residuals(self, span: str, last_layer: int) -> Tensor:
        recorder = Recorder(self.scope, (), span)
        write_tokens(
            self.network, self._allocate_entries(0), self.ids, self.starts, (), recorder, last_layer=last_layer
        )
        return recorder.observations().residuals[span]

    def generate(self, sampling: Sampling) -> list[str]:
        _, generated = self._decode(sampling, store_last=False)
        return [self.cache.tokenizer.decode(ids) for ids in generated]

    def write_generated(
        self, span: str, sampling: Sampling, watch: str | Sequence[str], residuals: str | Sequence[str]
    ) -> Cache:
        recorder = Recorder(self.scope, watch, residuals, sampling.max_new_tokens) or None
        entries, generated = self._decode(sampling, store_last=True, recorder=recorder)
        prompts = [prompt.with_generated(span, ids) for prompt, ids in zip(self.prompts, generated, strict=True)]
        return self._cache(prompts, entries, recorder.observations(prompts) if recorder else None)

    def _allocate_entries(self, new_token_count: int) -> tuple[Entries, ...]:
        """Return writable entries that hold the cache's, with columns for the prompts and `new_token_count` more."""
        cache, network = self.cache, self.network
        width = max(len(cache.tokenizer.check_length(prompt, new_token_count)) for prompt in self.prompts)
        width += new_token_count
        if not self.in_place:
            uses_graphs = new_token_count and network.graphs.is_enabled
            return allocate(network, len(cache), round_up_capacity(width) if uses_graphs else width, cache.applied())
        if isinstance(cache.entries, KVBufferVersion) and not cache.edits:
            self._buffer = cache.entries.open_for_writing(self.starts, width)
        else:
            self._buffer = KVBuffer(network, len(cache), width, cache.applied())
        return tuple(self._buffer.layers)

    def _decode(
        self, sampling: Sampling, store_last: bool, recorder: Recorder | None = None
    ) -> tuple[tuple[Entries, ...], list[list[int]]]:
        entries = self._allocate_entries(sampling.max_new_tokens)
        named = self.network.model.generation_config.eos_token_id
        stop_ids = {*(named if isinstance(named, list) else [named]), self.cache.tokenizer.stock.eos_token_id} - {None}
        conditions = self.lasting + self.passing
        ids, starts = self.ids, self.starts
        return entries, decode(self.network, entries, ids, starts, conditions, sampling, stop_ids, store_last, recorder)

    def _cache(self, prompts: Sequence[Tokens], entries: Sequence[Entries], observed: Observations | None) -> Cache:
        ends = [len(prompt) for prompt in prompts]
        if self._buffer is not None:
            entries = KVBufferVersion(self._buffer, ends)
        elif entries[0].keys.shape[2] > _MAX_CAPACITY_RATIO * max(ends):
            entries = allocate(self.network, len(prompts), max(ends), entries)
        elif entries[0].keys.shape[2] > max(ends):
            entries = tuple(layer.map(lambda part: part[:, :, : max(ends)]) for layer in entries)
        conditions = self.lasting + tuple(bound.until(ends) for bound in self.passing)
        return replace(
            self.cache,
            prompts=tuple(replace(prompt, lost=()) for prompt in prompts),
            entries=entries,
            edits=(),
            conditions=conditions,
            pending=(),
            observed=observed,
        )
