"""The public face of the engine."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvlab.engine import views
from kvlab.engine.adapter import Adapter, AdapterSpec, StoredAdapter, get_base_revision
from kvlab.engine.architecture import Indices
from kvlab.engine.branching import Plan, Queries, read_rounds
from kvlab.engine.cache import Cache
from kvlab.engine.conditions import Condition, Scope
from kvlab.engine.generation import Sampling
from kvlab.engine.growth import Growth
from kvlab.engine.loading import Blueprint, DeviceMap, inspect, load_weights
from kvlab.engine.network import Network
from kvlab.engine.observers import Observations, Recorder
from kvlab.engine.reply_matching import match_replies
from kvlab.engine.scoring import Scores, require_finite, score_forest
from kvlab.engine.transfer import indices_to_device
from kvlab.engine.trees import Query
from kvlab.engine.views import View
from kvlab.errors import KvlabError
from kvlab.prompts.tokenizer import Prompt
from kvlab.prompts.tokens import Span, Tokens

type Texts = Prompt | Sequence[Prompt]  # one for all prompts, or a list with one for each
type Names = str | Sequence[str]


@dataclass(frozen=True, eq=False)
class Reading(Observations):
    logits: Tensor = field(repr=False)  # [prompts, vocabulary], fp32: the next token
    top: list[str]  # the likeliest next token for each prompt


class LanguageModel:
    """A writer and a reader. Both are the base model, but an adapter reads, and a scratchpad's adapter also writes.

    Each call that runs text takes a `view`, with `hide=` and `only=` as shorthands, and residual `edits`. They hold
    for that call's tokens.
    """

    def __init__(self, blueprint: Blueprint, base: Network | None = None, adapter: Adapter | None = None) -> None:
        self.blueprint = blueprint
        self.base = base or Network(load_weights(blueprint))
        self.adapter = adapter
        self.reader = adapter.network if adapter else self.base
        self.writer = self.reader if adapter and adapter.spec.writes else self.base
        self.model = self.base.model
        self.tokenizer = blueprint.tokenizer.stock
        self.device, self.dtype = self.writer.device, self.writer.dtype
        shape = blueprint.architecture
        self.num_layers, self.num_heads, self.num_kv_heads = shape.num_layers, shape.num_heads, shape.num_kv_heads
        self.head_dim, self.hidden_size = shape.head_dim, shape.hidden_size

    def with_adapter(self, source: str | Path | StoredAdapter | AdapterSpec | None) -> "LanguageModel":
        """The same weights under another adapter: a run's, a new one, or None. Caches stay if the writer does."""
        if isinstance(source, str | Path):
            source = StoredAdapter.open(source, self.blueprint)
        if isinstance(source, AdapterSpec):
            return LanguageModel(self.blueprint, self.base, Adapter(self.base, source))
        return LanguageModel(self.blueprint, self.base, source.attach(self.base) if source else None)

    def without_reader(self) -> "LanguageModel":
        """The writer, reading its own caches."""
        return self if self.reader is self.writer else self.with_adapter(None)

    def write(
        self,
        prompts: "Texts | Sequence[Tokens]",
        *,
        view: View | None = None,
        edits: Sequence[Condition] = (),
        watch: Names = (),
        residuals: Names = (),
    ) -> Cache:
        """Compute the cache of one prompt or a list of them. What is watched lands in `cache.observed`."""
        return self._from_scratch(prompts, _conditions(view, edits)).write(watch, residuals)

    def residuals(self, prompts: "Texts | Sequence[Tokens]", span: str, layers: Indices = None) -> Tensor:
        """[prompts, layers, tokens, hidden]: the stream entering those layers at the span. No later layer is run."""
        chosen = self.blueprint.architecture.layers(layers)
        return self._from_scratch(prompts, ()).residuals(span, chosen[-1])[:, chosen]

    def extend(
        self,
        cache: Cache,
        text: Texts,
        *,
        view: View | None = None,
        edits: Sequence[Condition] = (),
        watch: Names = (),
        residuals: Names = (),
    ) -> Cache:
        """A longer cache: the writer adds new spans, or new chat turns, after the edited entries."""
        texts = per_prompt(self._own(cache), text)
        if any(isinstance(each, str) for each in texts):
            raise KvlabError("New text needs a span name: lm.extend(cache, {'name': text}).")
        return Growth.by(self.writer, cache, texts, _conditions(view, edits)).write(watch, residuals)

    def read(
        self,
        cache: Cache,
        text: Texts = "",
        *,
        hide: Span | None = None,
        only: Span | None = None,
        view: View | None = None,
        edits: Sequence[Condition] = (),
        watch: Names = (),
        residuals: Names = (),
    ) -> Reading:
        """Run `text` after each prompt, leaving the cache as it is. Text with no span names is the span `read`."""
        return self.read_many(
            [cache], text, hide=hide, only=only, view=view, edits=edits, watch=watch, residuals=residuals
        )[0]

    @torch.no_grad()
    def read_many(
        self,
        variants: Iterable[Cache],
        text: Texts = "",
        *,
        hide: Span | None = None,
        only: Span | None = None,
        view: View | None = None,
        edits: Sequence[Condition] = (),
        watch: Names = (),
        residuals: Names = (),
    ) -> list[Reading]:
        """One reading for each variant. Variants of one cache share all work below the layer where they differ."""
        conditions = _conditions(view, edits, hide, only)
        caches = (self._own(cache).under(*conditions) for cache in variants)

        def queries(cache: Cache) -> Queries:
            return [[Query(each)] for each in per_prompt(cache, text)]

        def record(scope: Scope) -> Recorder:
            return Recorder(scope, watch, residuals)

        readings = []
        for done in read_rounds(self.reader, caches, queries, record):
            branches, text_ends = indices_to_device(done.branch_of, done.plan.forest.text_ends, device=self.device)
            logits = self.reader.logits(done.hidden[branches[:, None], text_ends])
            require_finite(logits, self.dtype)
            for recorder, own, top in zip(done.recorders, logits, logits.argmax(-1).tolist(), strict=True):
                observed = vars(recorder.observations())
                readings.append(Reading(**observed, logits=own, top=self.blueprint.tokenizer.token_texts(top)))
        return readings

    def score(
        self,
        cache: Cache,
        text: Texts,
        candidates: Sequence[str] | Sequence[Sequence[str]],
        *,
        hide: Span | None = None,
        only: Span | None = None,
        view: View | None = None,
        edits: Sequence[Condition] = (),
    ) -> Tensor:
        """[prompts, candidates]: the log-probability of each whole answer after `text`. Mind its leading space."""
        if isinstance(candidates, str) or not candidates or not all(candidates):
            raise KvlabError("Give the candidates as a list of texts, or as one such list for each prompt.")
        lists = per_prompt(
            self._own(cache), [candidates] * len(cache) if isinstance(candidates[0], str) else candidates
        )
        queries = [[Query(each, answers)] for each, answers in zip(per_prompt(cache, text), lists, strict=True)]
        return next(self.score_many([cache.under(*_conditions(view, edits, hide, only))], queries)).logprobs

    @torch.no_grad()
    def score_many(self, variants: Iterable[Cache], queries: Queries) -> Iterator[Scores]:
        """Score a list of queries for each prompt, all in one pass and each blind to the others, in every variant."""
        for done in read_rounds(self.reader, map(self._own, variants), lambda cache: per_prompt(cache, queries)):
            matcher = partial(match_replies, self.reader, self.blueprint.tokenizer, done)
            scores = score_forest(self.reader, self.blueprint.tokenizer, done.plan.forest, done.hidden, matcher)
            yield from (scores[branch] for branch in done.branch_of)

    def estimate(self, cache: Cache, edited: Cache, queries: Queries) -> Tensor:
        """[prompts, layers, positions]: to first order, what each entry's edit adds to the first candidate's lead
        over the second, summed over a prompt's queries. It takes one backward pass, and only screens."""
        if self._own(cache).prompts != self._own(edited).prompts:
            raise KvlabError("An estimate compares a cache with an edit of it. These two hold different prompts.")
        plan = Plan.from_queries(self.reader, cache, queries)
        before = [layer.map(lambda part: part.detach().requires_grad_()) for layer in cache.applied()]
        with torch.enable_grad():
            hidden, _ = plan.read_pass.run([replace(plan.variants([cache])[0], entries=before, edits=())])
            logprobs = score_forest(self.reader, self.blueprint.tokenizer, plan.forest, hidden)[0].logprobs
            old = [layer.part(part) for layer in before for part in "kv"]
            gradients = torch.autograd.grad((logprobs[:, 0] - logprobs[:, 1]).sum(), old)
        new = (layer.part(part) for layer in edited.applied() for part in "kv")
        effects = [
            (slope * (to.float() - at.detach())).sum((1, 3)) for slope, at, to in zip(gradients, old, new, strict=True)
        ]
        estimates = torch.stack(effects, dim=1).unflatten(1, (-1, 2)).sum(2)
        require_finite(estimates, self.dtype)
        return estimates

    def generate(
        self,
        cache: Cache,
        text: Texts = "",
        *,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int | Sequence[int] = 0,
        hide: Span | None = None,
        only: Span | None = None,
        view: View | None = None,
        edits: Sequence[Condition] = (),
    ) -> list[str]:
        """The reader's continuation of `text` for each prompt, greedy unless `temperature` is above 0."""
        sampling = Sampling(max_new_tokens, temperature, top_p, top_k, seed)
        conditions = _conditions(view, edits, hide, only)
        return Growth.by(self.reader, cache, per_prompt(self._own(cache), text), conditions, predicts=True).generate(
            sampling
        )

    def grow(
        self,
        cache: Cache,
        span: str,
        *,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int | Sequence[int] = 0,
        view: View | None = None,
        edits: Sequence[Condition] = (),
        watch: Names = (),
        residuals: Names = (),
    ) -> Cache:
        """A longer cache: the writer generates a new span, whose words are then `cache.text(span)`."""
        sampling = Sampling(max_new_tokens, temperature, top_p, top_k, seed)
        texts = per_prompt(self._own(cache), {span: ""})
        return Growth.by(self.writer, cache, texts, _conditions(view, edits), predicts=True).write_generated(
            span, sampling, watch, residuals
        )

    def __repr__(self) -> str:
        reader = ", with an adapter" if self.adapter else ""
        if self.blueprint.quantization != "none":
            reader = f", {self.blueprint.quantized_share:.0%} of weights in {self.blueprint.quantization}{reader}"
        return f"LanguageModel({self.blueprint.name}, {self.num_layers} layers, {self.dtype}, {self.device}{reader})"

    def _from_scratch(self, prompts: "Texts | Sequence[Tokens]", conditions: Sequence[Condition]) -> Growth:
        batch: Sequence[Any] = prompts if isinstance(prompts, list | tuple) else [prompts]
        if not batch:
            raise KvlabError("There is nothing to write. Give at least one prompt.")
        tokenizer = self.blueprint.tokenizer
        encoded = tuple(
            prompt if isinstance(prompt, Tokens) else tokenizer.encode(prompt, f"Prompt {row}" * (len(batch) > 1))
            for row, prompt in enumerate(batch)
        )
        return Growth.from_prompts(self.writer, tokenizer, encoded, conditions)

    def _own(self, cache: Cache) -> Cache:
        if not isinstance(cache, Cache) or cache.writer is not self.writer:
            raise KvlabError(
                "Give a cache from this model's lm.write(...). Readers from lm.with_adapter(...) share it, "
                "but a scratchpad model writes its own."
            )
        return cache


def load(
    name_or_path: str | Path,
    *,
    adapter: str | Path | None = None,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    quantization: str = "none",
    revision: str | None = None,
    device_map: DeviceMap = None,
) -> LanguageModel:
    """Load a Hugging Face model. `adapter` is the folder of a training run, whose revision is the default."""
    if adapter is not None and revision is None:
        revision = get_base_revision(adapter, str(name_or_path))
    blueprint = inspect(
        name_or_path, revision=revision, dtype=dtype, device=device, quantization=quantization, device_map=device_map
    )
    stored = None if adapter is None else StoredAdapter.open(adapter, blueprint)
    return LanguageModel(blueprint).with_adapter(stored)


def _conditions(
    view: View | None, edits: Sequence[Condition], hide: Span | None = None, only: Span | None = None
) -> tuple[Condition, ...]:
    chosen = [view, None if hide in (None, [], ()) else views.hide(hide), None if only is None else views.only(only)]
    listed = [edits] if isinstance(edits, Condition) else edits
    return (*(each for each in chosen if each is not None), *listed)


def per_prompt(cache: Cache, given: Any) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * len(cache)
    if len(given) != len(cache):
        raise KvlabError(
            f"A list needs one item for each of the cache's {len(cache)} prompts, not {len(given)}. "
            "To repeat a prompt, use cache[[0, 0]]."
        )
    return given
