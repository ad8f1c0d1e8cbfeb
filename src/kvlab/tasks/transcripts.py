"""A user's own chat transcripts, one on each line."""

import reprlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kvlab.errors import KvlabError, format_names, unknown
from kvlab.prompts.chat import REASONING_KEYS, UNSUPPORTED_KEYS
from kvlab.tasks.base import Task
from kvlab.tasks.examples import Example, fingerprint
from kvlab.tasks.record_values import is_missing
from kvlab.tasks.records import check_length, field_name, read_objects

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_SYSTEM_KEYS = ("system", "system_prompt", "instructions")
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_FOR_A_TABLE = "For a table of examples, name its context's fields instead, as in 'task.spans=[state,op]'."


@dataclass(frozen=True, kw_only=True)
class Transcript(Example):
    messages: tuple[Mapping[str, str], ...]
    goal: str  # some of its text; empty is the system message


class Transcripts(Task):
    """Each record has `messages` with `role` and `content`, and perhaps a `goal`. All are tested."""

    has_operation = False
    measured_by = "Gar"

    def __init__(self, path: str | Path | pd.DataFrame | Iterable[Mapping[str, Any]], *, seed: int = 0) -> None:
        super().__init__(chat=True, seed=seed)
        if isinstance(path, str | Path) and Path(path).suffix.lower() in (".csv", ".tsv"):
            raise KvlabError(f"Transcripts come as JSON Lines, one on each line. {_FOR_A_TABLE}")
        self.transcripts: list[Example] = [_transcript(*each) for each in read_objects(path)]

    @property
    def views(self) -> dict[str, list[str] | None]:
        return {"open": None}

    def make_examples(self, split: str) -> list[Example]:
        return self.transcripts

    def held_out(self, split: str, seen: Collection[str], with_fit: bool) -> tuple[list[Example], list[Example]]:
        return [], self.transcripts


def _transcript(place: str, item: Any) -> Transcript:
    fields = _named(place, item)
    if not isinstance(fields.get("messages"), list) or not fields["messages"]:
        raise KvlabError(
            f"{place}: a transcript needs 'messages', a list of turns with 'role' and 'content'. "
            f"This record has: {format_names(fields)}. {_FOR_A_TABLE}"
        )
    messages = tuple(_message(f"{place}, message {number}", each) for number, each in enumerate(fields["messages"], 1))
    _refuse_fields(place, fields, ("tools", "functions"))
    for key in _SYSTEM_KEYS:
        system = {"role": "system", "content": _text(f"{place}, {key}", fields.get(key))}
        if system["content"] and system != messages[0]:
            messages = (system, *messages)
    goal = _text(f"{place}, goal", fields.get("goal"))
    return Transcript(place, {}, (), group=fingerprint(messages), messages=messages, goal=goal)


def _message(place: str, item: Any) -> dict[str, str]:
    fields = _named(place, item)
    _refuse_fields(place, fields, UNSUPPORTED_KEYS)
    if not {"role", "content"} <= set(fields):
        raise KvlabError(f"{place}: a turn needs 'role' and 'content'. This one has: {format_names(fields)}.")
    role = field_name(_text(place, fields["role"]))
    if role not in _ROLES:
        raise KvlabError(
            f"{place}: {unknown('role', role, _ROLES)} Write tool calls and results as text in such turns."
        )
    reasoning = {key: text for key in REASONING_KEYS if (text := _text(f"{place}, {key}", fields.get(key)))}
    return {"role": _ROLES[role], "content": _text(place, fields["content"])} | reasoning


def _refuse_fields(location: str, fields: Mapping[str, Any], names: Iterable[str]) -> None:
    for name in filter(fields.get, names):
        raise KvlabError(f"{location}: {name!r} can't be read yet. Write it as text in a 'content', and drop {name!r}.")


def _text(place: str, content: Any) -> str:
    """Chat APIs store text as a string, or as a list of typed parts."""
    if isinstance(content, list):
        content = "\n".join(_read_part(place, part) for part in content)
    if not isinstance(content, str | None):
        raise KvlabError(f"{place}: only text can be read, as a string or as parts with 'text'. Remove the rest.")
    check_length(place, "content", content or "")
    return (content or "").replace("\r\n", "\n").strip()


def _read_part(location: str, part: Any) -> str:
    fields = _named(location, {"text": part} if isinstance(part, str) else part)
    if fields.get("type") not in _TEXT_TYPES or not isinstance(fields.get("text"), str):
        kind = reprlib.repr(fields.get("type") or "unknown")
        raise KvlabError(f"{location}: only text can be read, and a part has the type {kind} or no 'text'. Remove it.")
    return fields["text"]


def _named(place: str, item: Any) -> dict[str, Any]:
    """Missing values become None, and arrays, as pandas reads them from Parquet, become lists."""
    if not isinstance(item, Mapping):
        raise KvlabError(f"{place}: this must be an object of named fields, not a {type(item).__name__}.")
    return {
        field_name(name): None if is_missing(value) else value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in item.items()
    }
