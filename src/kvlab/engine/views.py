"""Views say what attention may see. A token always sees itself, and hidden tokens keep their positions."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from kvlab.engine.architecture import Indices
from kvlab.engine.conditions import Condition, Mask, Scope
from kvlab.errors import KvlabError, require_count
from kvlab.prompts.tokens import Span


@dataclass(frozen=True, eq=False)
class View(Condition):
    """Made by `hide`, `only`, `cut` and `window`. `a & b` blocks what either blocks."""

    description: str
    rules: tuple[Callable[[Scope], Mask], ...] = field(repr=False)

    def __and__(self, other: "View") -> "View":
        return View(f"{self.description} & {other.description}", self.rules + other.rules)

    def bind(self, scope: Scope) -> tuple[Mask, ...]:
        return tuple(rule(scope) for rule in self.rules)


def hide(span: Span, *, layers: Indices = None, heads: Indices = None) -> View:
    """No later token attends to the span."""
    if isinstance(span, list | tuple) and len(span) > 1:
        return hide(span[:1], layers=layers, heads=heads) & hide(span[1:], layers=layers, heads=heads)

    def rule(scope: Scope) -> Mask:
        members = _not_read_again(scope, scope.members(span))
        return _mask(scope, scope.running & ~members, members, layers, heads)

    return View(f"hide({span!r})", (rule,))


def only(span: Span, *, sink: bool = True) -> View:
    """Of the cache, only these spans and the sink are visible. In a write, any other span also sees itself."""

    def rule(scope: Scope) -> Mask:
        listed = np.zeros_like(scope.running) if span in ([], ()) else scope.members(span)
        hidden = ~(listed | (scope.positions == 0) & sink)
        if scope.is_write:
            return _mask(scope, scope.running, hidden, groups=np.where(listed, -1, _outer_spans(scope)))
        return _mask(scope, scope.running, _not_read_again(scope, hidden & scope.cached))

    return View(f"only({span!r})", (rule,))


def cut(span: Span, *, to: Span | None = None, layers: Indices = None, heads: Indices = None) -> View:
    """The tokens of `to` (by default, all that the call runs) don't attend to `span`."""

    def rule(scope: Scope) -> Mask:
        members = _not_read_again(scope, scope.members(span))
        return _mask(scope, scope.running_members(to, "to cut its attention"), members, layers, heads)

    return View(f"cut({span!r}, to={to!r})", (rule,))


def window(size: int, *, sink: bool = True, layers: Indices = None, span: Span | None = None) -> View:
    """Token i sees token j if i - j < size. The sink stays visible unless `sink=False`; with `span`, all else does."""
    require_count("A window's size", size)

    def rule(scope: Scope) -> Mask:
        limited = scope.positions >= int(sink) if span is None else scope.members(span)
        return _mask(scope, scope.running, limited, layers, distance=size)

    return View(f"window({size}, sink={sink}" + f", span={span!r}" * (span is not None) + ")", (rule,))


def _mask(
    scope: Scope,
    queries: np.ndarray,
    keys: np.ndarray,
    layers: Indices = None,
    heads: Indices = None,
    distance: int = 1,
    groups: np.ndarray | None = None,
) -> Mask:
    architecture = scope.network.architecture
    return Mask(queries, keys, architecture.layers(layers), architecture.heads(heads), distance, groups)


def _not_read_again(scope: Scope, hidden: np.ndarray) -> np.ndarray:
    if (hidden & scope.cached & scope.running).any():
        raise KvlabError(
            "With no text, the prompt's last token is read again, but the view hides it. "
            "Give some text to read, or leave that token visible."
        )
    return hidden


def _outer_spans(scope: Scope) -> np.ndarray:
    """Number each token's outermost span. In a chat that is the one inside a turn, or one stretch of the template."""
    groups = np.full_like(scope.positions, -1)
    for row, prompt in enumerate(scope.prompts):
        outer = [tuple(owner.split(".")[: 2 if prompt.roles else 1]) for owner in prompt.owners]
        numbers = {span: number for number, span in enumerate(set(outer))}
        groups[row, : len(outer)] = [numbers[span] for span in outer]
    return groups
