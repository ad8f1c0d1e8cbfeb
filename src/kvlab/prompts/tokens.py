"""A tokenized prompt, and the lookup from span names to positions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

from kvlab.errors import KvlabError, unknown
from kvlab.prompts.spans import lineage

MOVED_SPACE = "the last white space of the prompt joins the next word. Put that space at the start of the next text."
_INDEXED = re.compile(r"(?P<name>[^\[]+)\[(?:(?P<at>-?\d+)|(?P<start>-?\d+)?:(?P<stop>-?\d+)?)\]")


@dataclass(frozen=True)
class At:
    """Tokens chosen by position, one list for each prompt, wherever a span name is accepted."""

    positions: Sequence[Sequence[int]]


type Span = str | Sequence[str] | At


@dataclass(frozen=True)
class Tokens:
    ids: tuple[int, ...]
    owners: tuple[str, ...]  # the innermost span of each token
    declared: tuple[str, ...]  # every innermost span, also those with no token
    label: str = ""  # names the prompt in errors
    roles: tuple[str, ...] = ()  # the chat turns so far
    closing: str = ""  # the template's text after the last turn's content
    lost: tuple[str, ...] = ()  # the spans whose last white space has just joined the text after it

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def spans(self) -> dict[str, list[int]]:
        """The positions of every span, outer ones included."""
        spans: dict[str, list[int]] = {name: [] for path in self.declared for name in lineage(path)}
        holders = {path: [spans[name] for name in lineage(path)] for path in self.declared}
        for position, owner in enumerate(self.owners):
            for positions in holders[owner]:
                positions.append(position)
        return spans

    def positions(self, span: str | Sequence[str]) -> list[int]:
        """Resolve 'op', 'op.source', 'op[-1]', 'op[1:3]', or a list of those."""
        if not isinstance(span, str):
            if not isinstance(span, list | tuple) or not all(isinstance(name, str) for name in span):
                self.fail(f"A span is a name or a list of names, not a {type(span).__name__} like this.")
            return sorted({position for name in span for position in self.positions(name)})
        indexed = _INDEXED.fullmatch(span)
        name = self._full_name(indexed["name"] if indexed else span)
        whole = self.spans[name]
        if not whole:
            filled = ", ".join(other for other, positions in self.spans.items() if positions)
            self.fail(f"The span {name!r} is empty: it holds no token. Spans with tokens: {filled}.")
        if indexed is None:
            return list(whole)
        if "-" in span[len(indexed["name"]) :] and any(name in lineage(path) for path in self.lost):
            self.fail(f"{span!r} is unclear, as {MOVED_SPACE}")
        if indexed["at"] is None:
            start, stop = (None if bound is None else int(bound) for bound in indexed.group("start", "stop"))
            chosen = whole[start:stop]
        else:
            at = int(indexed["at"])
            chosen = [whole[at]] if -len(whole) <= at < len(whole) else []
        if not chosen:
            self.fail(f"{span!r} selects no token: {name!r} has {len(whole)}, counted from 0.")
        return chosen

    def with_generated(self, span: str, ids: Sequence[int]) -> "Tokens":
        """Generated ids are kept as they are. After a template's closing text, they are the assistant's turn."""
        roles = (*self.roles, "assistant") if self.closing else self.roles
        return replace(self, ids=(*self.ids, *ids), owners=self.owners + (span,) * len(ids), roles=roles, closing="")

    def fail(self, message: str) -> NoReturn:
        raise KvlabError(f"{self.label}: {message}" if self.label else message)

    def _full_name(self, name: str) -> str:
        if name in self.spans:
            return name
        matches = [path for path in self.spans if path.endswith(f".{name}")]
        if len(matches) > 1:
            self.fail(f"The span name {name!r} is ambiguous. Use one of: {', '.join(matches)}.")
        if not matches:
            self.fail(unknown("span", name, self.spans))
        return matches[0]


def select(prompts: Sequence[Tokens], span: Span) -> list[list[int]]:
    """The positions of a span in each prompt. Selecting nothing at all is an error."""
    if isinstance(span, At):
        if len(span.positions) != len(prompts):
            raise KvlabError(f"At(...) needs one list for each of {len(prompts)} prompts, not {len(span.positions)}.")
        chosen = [list(positions) for positions in span.positions]
        for prompt, positions in zip(prompts, chosen, strict=True):
            if any(not 0 <= position < len(prompt) for position in positions):
                prompt.fail(f"The positions {positions} must lie between 0 and {len(prompt) - 1}.")
    else:
        chosen = [prompt.positions(span) for prompt in prompts]
    if not any(chosen):
        raise KvlabError("The selection holds no token. Name at least one span.")
    return chosen


def pair_up(
    prompts: Sequence[Tokens], span: Span, donors: Sequence[Tokens], donor_span: Span | None
) -> list[list[int]]:
    """The donor's position for each position of the span. Two lists of names are paired name by name."""
    if len(donors) not in (1, len(prompts)):
        raise KvlabError(f"{len(prompts)} prompts need one donor each, or one for all, not {len(donors)}.")
    donors = list(donors) * (len(prompts) // len(donors))
    donor_span = span if donor_span is None else donor_span
    named: list[tuple[Span, Span]] = [(span, donor_span)]
    if isinstance(span, list | tuple) and isinstance(donor_span, list | tuple) and len(span) == len(donor_span):
        named = list(zip(span, donor_span, strict=True))
    sources: list[dict[int, int]] = [{} for _ in prompts]
    for mine, theirs in named:
        for prompt, source, own, given in zip(
            prompts, sources, select(prompts, mine), select(donors, theirs), strict=True
        ):
            if len(own) != len(given):
                prompt.fail(
                    f"The span {mine!r} has {len(own)} tokens, but the donor's {theirs!r} has {len(given)}. "
                    "A transplant needs equal lengths: reword one, or name as many tokens in each, as in 'span[-3:]'. "
                    "A line end counts as a token."
                )
            source.update(zip(own, given, strict=True))
    return [[source[position] for position in own] for source, own in zip(sources, select(prompts, span), strict=True)]


def through(prompt: Tokens, span: Span) -> tuple[int, ...]:
    """The ids up to the end of a span: all that its entries depend on."""
    return prompt.ids[: select([prompt], span)[0][-1] + 1]


def is_whole(span: Span) -> bool:
    """Whether spans are named with no index."""
    return not isinstance(span, At) and "[" not in "".join(span)
