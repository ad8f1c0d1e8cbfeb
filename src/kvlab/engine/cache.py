"""A written batch of prompts, addressed by span name. An edit returns a new cache and copies no entry."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kvlab.engine import changes, display
from kvlab.engine.architecture import Indices
from kvlab.engine.conditions import Bound, Condition, LiveEdit, Mask, Scope, flat_positions
from kvlab.engine.entries import Change, Entries, EntryEdit, Site, allocate, edited
from kvlab.engine.network import Network
from kvlab.engine.observers import Observations, require_one_length
from kvlab.engine.transfer import indices_to_device, to_device
from kvlab.engine.writing import write_tokens
from kvlab.errors import KvlabError, require_choice
from kvlab.prompts.tokenizer import SpanTokenizer
from kvlab.prompts.tokens import Span, Tokens, is_whole, pair_up, select

PARTS = ("kv", "k", "v")


@dataclass(frozen=True, eq=False, repr=False)
class Cache:
    """Every edit takes a span, and `layers`, `kv_heads` and `recompute`.

    An edit changes stored entries only. With `recompute=True` the tokens after the span are written again at once,
    under the views and residual edits that they were first written with.
    """

    prompts: tuple[Tokens, ...]
    entries: Sequence[Entries]  # as written, before `edits`
    writer: Network
    tokenizer: SpanTokenizer
    last_edited: tuple[int, ...]  # in each prompt, or -1
    last_needed: tuple[int, ...]  # an edit would lose its meaning if this token gave way to the next text
    edits: tuple[EntryEdit, ...] = ()
    conditions: tuple[Bound, ...] = ()
    pending: tuple[Condition, ...] = ()  # bound once the text that follows is known
    observed: Observations | None = None  # by the write or extension that made this cache

    @classmethod
    def from_entries(
        cls, prompts: Sequence[Tokens], entries: Sequence[Entries], writer: Network, tokenizer: SpanTokenizer
    ) -> "Cache":
        """Return an unedited cache."""
        unedited = (-1,) * len(prompts)
        return cls(tuple(prompts), entries, writer, tokenizer, unedited, unedited)

    @property
    def input_ids(self) -> list[list[int]]:
        return [list(prompt.ids) for prompt in self.prompts]

    @property
    def spans(self) -> list[str]:
        return list(dict.fromkeys(name for prompt in self.prompts for name in prompt.spans))

    @property
    def nbytes(self) -> int:
        return len(self) * max(map(len, self.prompts)) * len(self.entries) * self.writer.layer_column_bytes

    def positions(self, span: Span) -> list[list[int]]:
        return select(self.prompts, span)

    def text(self, span: Span) -> list[str]:
        return [
            self.tokenizer.decode([prompt.ids[at] for at in positions])
            for prompt, positions in zip(self.prompts, self.positions(span), strict=True)
        ]

    def keys(self, span: Span, rotated: bool = True) -> Tensor:
        """[prompts, layers, KV heads, tokens, head dim], as stored; with `rotated=False`, RoPE is undone."""
        return self._stacked(span, "k", plain=not rotated)

    def values(self, span: Span) -> Tensor:
        """[prompts, layers, KV heads, tokens, head dim]."""
        return self._stacked(span, "v", plain=False)

    def mean(self, span: Span, parts: str = "v") -> Tensor:
        """[prompts, layers, KV heads, head dim]: the mean over a span's tokens, keys with RoPE undone."""
        require_choice("part", parts, PARTS[1:])
        chosen = self.positions(span)
        states = self._gather(chosen, parts, plain=True)
        return torch.stack([tokens.mean(0) for tokens in states.split([len(positions) for positions in chosen])])

    def transplant(
        self,
        donor: "Cache",
        span: Span,
        *,
        layers: Indices = None,
        kv_heads: Indices = None,
        parts: str = "kv",
        donor_span: Span | None = None,
        subspace: Tensor | None = None,
        complement: bool = False,
        recompute: bool = False,
    ) -> "Cache":
        """Take the span's entries from a donor; with `subspace`, only that part of them, or only its `complement`."""
        site = self._site(span, layers, kv_heads, parts)
        change = self._from_donor(donor, site, span, donor_span)
        if subspace is not None:
            change = changes.restricted(self.writer, site, change, subspace, complement)
        elif complement:
            raise KvlabError("complement=True needs a subspace to be the complement of. Give subspace=...")
        return self._edit(span, site, change, recompute)

    def add_noise(
        self,
        donor: "Cache",
        span: Span,
        *,
        layers: Indices = None,
        kv_heads: Indices = None,
        parts: str = "kv",
        donor_span: Span | None = None,
        seed: int = 0,
        recompute: bool = False,
    ) -> "Cache":
        """A transplant's control: move each entry as far as that transplant would, in a random direction."""
        site = self._site(span, layers, kv_heads, parts)
        return self._edit(span, site, changes.noise(self._from_donor(donor, site, span, donor_span), seed), recompute)

    def add(
        self,
        span: Span,
        direction: Tensor,
        *,
        strength: float = 1.0,
        layers: Indices = None,
        kv_heads: Indices = None,
        parts: str = "v",
        ongoing: bool = False,
        recompute: bool = False,
    ) -> "Cache":
        """Add a direction [layers, KV heads, head dim]. With `ongoing`, also to each token read or generated later."""
        site = self._site(span, layers, kv_heads, parts)
        vectors = changes.build_steering_vectors(self.writer, site, direction, strength, len(self))
        vector_by_prompt = np.arange(len(self)) % len(vectors)
        change = changes.AddVectors(self.writer, vectors, vector_by_prompt[site.rows], site.positions)
        cache = self._edit(span, site, change, recompute)
        if not ongoing:
            return cache
        vector_indices = np.where(self._end().running, vector_by_prompt[:, None], -1)
        live = LiveEdit("k" if parts == "k" else "v", site.layers, vectors, vector_indices)
        return replace(cache, conditions=(*cache.conditions, live))

    def project(
        self,
        span: Span,
        subspace: Tensor,
        *,
        complement: bool = False,
        layers: Indices = None,
        kv_heads: Indices = None,
        parts: str = "v",
        recompute: bool = False,
    ) -> "Cache":
        """Keep only the part inside `subspace` [layers, rank, KV heads, head dim], or only its `complement`."""
        site = self._site(span, layers, kv_heads, parts)
        return self._edit(
            span, site, changes.restricted(self.writer, site, changes.erase, subspace, not complement), recompute
        )

    def ablate(
        self,
        span: Span,
        reference: "Cache | None" = None,
        *,
        layers: Indices = None,
        kv_heads: Indices = None,
        parts: str = "kv",
        recompute: bool = False,
    ) -> "Cache":
        """Replace the entries by their mean over the span's tokens and prompts, in `reference` or in this cache."""
        site = self._site(span, layers, kv_heads, parts)
        source = self if reference is None else self._same_model(reference)
        rows, positions, target_positions = indices_to_device(
            *flat_positions(source.positions(span)), site.positions, device=self.writer.device
        )
        if source is self and len(rows) == 1:
            raise KvlabError("The mean of one token is that token. Write more prompts, or give a reference cache.")

        def change(old: Tensor, layer: int, part: str) -> Tensor:
            mean = source._at(rows, positions, layer, part, plain=True).mean(0)
            return changes.rotated(self.writer, mean.expand_as(old), target_positions, layer, part)

        return self._edit(span, site, change, recompute)

    def remove(
        self, span: Span, *, layers: Indices = None, kv_heads: Indices = None, recompute: bool = False
    ) -> "Cache":
        """Mask the span for good: a zeroed key would still draw attention. Other tokens keep their positions."""
        shape, scope = self.writer.architecture, self._end()
        members = scope.members(span)
        mask = Mask(np.ones_like(members), members, shape.layers(layers), shape.heads_reading(kv_heads))
        return self._finish(span, replace(self, conditions=(*self.conditions, mask)), recompute)

    def under(self, *conditions: Condition) -> "Cache":
        """A variant in which views and residual edits hold for all text that follows, as for `read_many`."""
        if not all(isinstance(condition, Condition) for condition in conditions):
            raise KvlabError(
                "Give a view, such as kvlab.hide('state'), or an edit, such as kvlab.add_residual(...). "
                "Views by name, such as 'op_only', belong to tasks and interventions."
            )
        return replace(self, pending=self.pending + conditions) if conditions else self

    def applied(self) -> Iterator[Entries]:
        """Each layer's entries with the edits applied."""
        return (edited(entries, self.edits, layer) for layer, entries in enumerate(self.entries))

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, which: int | slice | list[int] | Tensor) -> "Cache":
        """A copy of some prompts, by a mask, or by indices in any order and with repeats."""
        rows = np.arange(len(self))[which.cpu().numpy() if isinstance(which, Tensor) else which].reshape(-1).tolist()
        if not rows or self.pending:
            raise KvlabError("Choose at least one prompt, and choose before calling .under(...).")
        prompts = tuple(self.prompts[row] for row in rows)
        width, chosen = max(map(len, prompts)), to_device(rows, self.writer.device)
        entries = tuple(layer.map(lambda part: part[chosen, :, :width]) for layer in self.applied())
        edited_to, needed_to = (tuple(last[row] for row in rows) for last in (self.last_edited, self.last_needed))
        conditions = tuple(bound.subset(rows) for bound in self.conditions)
        return Cache(prompts, entries, self.writer, self.tokenizer, edited_to, needed_to, conditions=conditions)

    def __repr__(self) -> str:
        return display.as_text(self.prompts, self.tokenizer, len(self.entries), max(self.last_edited) >= 0)

    def _repr_html_(self) -> str:
        return display.as_html(self.prompts, self.tokenizer, len(self.entries), max(self.last_edited) >= 0)

    def _end(self) -> Scope:
        lengths = [len(prompt) for prompt in self.prompts]
        return Scope(self.writer, self.prompts, lengths, lengths)

    def _site(self, span: Span, layers: Indices, kv_heads: Indices, parts: str) -> Site:
        require_choice("choice of parts", parts, PARTS)
        shape = self.writer.architecture
        rows, positions = flat_positions(self.positions(span))
        return Site(rows, positions, shape.layers(layers), shape.kv_heads(kv_heads), parts)

    def _same_model(self, other: "Cache") -> "Cache":
        if not isinstance(other, Cache) or other.writer is not self.writer:
            raise KvlabError("The other cache must come from this model's lm.write(...). Write both with one model.")
        return other

    def _from_donor(self, donor: "Cache", site: Site, span: Span, donor_span: Span | None) -> Change:
        chosen = pair_up(self.prompts, span, self._same_model(donor).prompts, donor_span)
        rows, positions = flat_positions(chosen)
        rows = rows % len(donor)  # one donor may serve every prompt
        return changes.CopyFromDonor(self.writer, donor.entries, donor.edits, rows, positions, site.positions)

    def _edit(self, span: Span, site: Site, change: Change, recompute: bool) -> "Cache":
        return self._finish(span, replace(self, edits=(*self.edits, EntryEdit(site, change))), recompute)

    def _finish(self, span: Span, cache: "Cache", recompute: bool) -> "Cache":
        chosen = self.positions(span)
        last_edited = tuple(max([last, *positions]) for last, positions in zip(self.last_edited, chosen, strict=True))
        needed = [positions[:1] if is_whole(span) else positions for positions in chosen]
        last_needed = tuple(max([last, *positions]) for last, positions in zip(self.last_needed, needed, strict=True))
        cache = replace(cache, last_edited=last_edited, last_needed=last_needed, observed=None)
        if not recompute:
            return cache
        starts = []
        for prompt, positions, last in zip(self.prompts, chosen, self.last_edited, strict=True):
            starts.append(max(positions, default=len(prompt) - 1) + 1)
            if positions and starts[-1] - min(positions) != len(set(positions)):
                prompt.fail(
                    f"{span!r} has gaps, so 'the tokens after it' is unclear. Edit each stretch, earliest first."
                )
            if last >= starts[-1]:
                prompt.fail(f"Writing the tokens after {span!r} again would undo an edit there. Make this edit first.")
        entries = allocate(self.writer, len(self), self.entries[0].keys.shape[2], cache.applied())
        later = [prompt.ids[start:] for prompt, start in zip(self.prompts, starts, strict=True)]
        write_tokens(self.writer, entries, later, starts, cache.conditions)
        return replace(cache, entries=entries, edits=())

    def _at(self, rows: Tensor, positions: Tensor, layer: int, part: str, plain: bool = False) -> Tensor:
        states = edited(self.entries[layer], self.edits, layer).part(part)[rows, :, positions]
        return changes.rotated(self.writer, states, positions, layer, part, undo=True) if plain else states

    def _gather(self, chosen: list[list[int]], part: str, plain: bool) -> Tensor:
        rows, positions = indices_to_device(*flat_positions(chosen), device=self.writer.device)
        return torch.stack([self._at(rows, positions, layer, part, plain) for layer in range(len(self.entries))], dim=1)

    def _stacked(self, span: Span, part: str, plain: bool) -> Tensor:
        length = require_one_length(self.prompts, span)
        return self._gather(self.positions(span), part, plain).unflatten(0, (len(self), length)).permute(0, 2, 3, 1, 4)
