"""How a prompt is spelled: nested named spans, flattened into pieces of text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kvlab.errors import KvlabError

SINK = "sink"
TEMPLATE = "template"
_MAX_DEPTH = 100

# A list joins text and named parts: {"op": ["Swap ", {"source": "A"}, " and ", {"target": "B"}]}.
type Text = str | Mapping[str, Text] | Sequence[Text]


class Piece(NamedTuple):
    span: str  # the dotted path of the innermost span
    text: str


def flatten(text: Text, path: str = "", depth: int = 0) -> Iterator[Piece]:
    if depth > _MAX_DEPTH:
        raise KvlabError(f"The prompt is nested more than {_MAX_DEPTH} levels deep. Flatten its spans.")
    if isinstance(text, str):
        if not path:
            raise KvlabError(f"The text {text!r} belongs to no span. Give it a name: {{'name': {text!r}}}.")
        yield Piece(path, text)
    elif isinstance(text, Mapping):
        if set(text) == {"role", "content"} and text["role"] in ("system", "user", "assistant"):
            raise KvlabError("This looks like a chat turn. Wrap the list of turns in kvlab.chat(...).")
        for name, inner in text.items():
            _check_name(name, top_level=not path)
            yield from flatten(inner, f"{path}.{name}" if path else name, depth + 1)
    elif isinstance(text, list | tuple):
        for inner in text:
            yield from flatten(inner, path, depth + 1)
    else:
        where = f"The span {path!r}" if path else "A prompt"
        raise KvlabError(f"{where} must be text or a dict of spans, not {type(text).__name__} ({text!r}).")


def lineage(path: str) -> list[str]:
    """A span and those that hold it, outermost first: 'op.source' gives 'op' and 'op.source'."""
    parts = path.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _check_name(name: object, top_level: bool) -> None:
    if not isinstance(name, str) or not all(name.split(".")) or "[" in name or "]" in name:
        raise KvlabError(f"{name!r} can't name a span. Use a non-empty string with no square brackets.")
    if top_level and name.split(".")[0] in (SINK, TEMPLATE):
        raise KvlabError(f"The span name {name!r} is kept for kvlab's own tokens. Choose another name.")
