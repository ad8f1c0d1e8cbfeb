"""Chat prompts: a model's template laid around the users' text, which never passes through it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from kvlab.errors import KvlabError, require_choice
from kvlab.prompts import chat_template
from kvlab.prompts.chat_template import THINK_END, THINK_START
from kvlab.prompts.spans import TEMPLATE, Piece, Text, flatten

type End = Literal["reply", "open", "closed"]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which one they read
UNSUPPORTED_KEYS = ("tool_calls", "function_call", "refusal", "audio")
_THINK_TAG = re.compile(rf"\s*(?:{THINK_START}|{THINK_END})\s*")


@dataclass(frozen=True)
class Chat:
    messages: tuple[Mapping[str, Any], ...]
    end: End
    is_direct_answer: bool = False


def chat(messages: Sequence[Mapping[str, Text]], end: End | None = None) -> Chat:
    """Make a prompt from turns with `role` and `content`; a content may be a dict of spans.

    Turns are the spans `system`, `user1`, `assistant1` and so on. `end` is "reply" (the template starts the model's
    turn; the default unless the assistant spoke last), "closed" (the last turn ends) or "open" (it goes on).
    """
    if not messages or not all(isinstance(turn, Mapping) and {"role", "content"} <= set(turn) for turn in messages):
        raise KvlabError("A chat is a list of one or more dicts, each with 'role' and 'content'.")
    for turn in messages:
        require_choice("role", turn["role"], ["system", "user", "assistant"])
        for key in filter(turn.get, UNSUPPORTED_KEYS):
            raise KvlabError(f"A turn has {key!r}, which can't be read. Write it as text in 'content'.")
    end = end or ("closed" if messages[-1]["role"] == "assistant" else "reply")
    require_choice("chat end", end, ["reply", "open", "closed"])
    return Chat(tuple(messages), end)


def open_answer(text: Text, messages: Sequence[Mapping[str, Text]] = ()) -> Chat:
    """Return `messages` and an open assistant turn that starts with `text`, after any thinking block has closed."""
    return replace(chat([*messages, {"role": "assistant", "content": text}], "open"), is_direct_answer=True)


class _Segment(NamedTuple):
    """The text that one placeholder stands for."""

    turn: int
    pieces: list[Piece]
    is_reasoning: bool = False  # a template may drop it


class Rendered(NamedTuple):
    pieces: list[Piece]
    roles: tuple[str, ...]
    closing: str


def render(tokenizer: Any, prompt: Chat, history: tuple[str, ...] = (), closing: str = "") -> Rendered:
    """Spell out a chat, or the part of it that follows the turns in `history` and their `closing` text."""
    new_roles = tuple(turn["role"] for turn in prompt.messages)
    if history and not closing and history[-1] == new_roles[0]:
        history, resumes = history[:-1], True
    else:
        resumes = False
    roles = history + new_roles
    segments: list[_Segment] = []
    messages = []
    for turn, role in enumerate(roles):
        if turn >= len(history):
            messages.append(_mask_message(tokenizer, prompt.messages[turn - len(history)], roles, turn, segments))
        elif role != "system":  # Mistral's template moves it to the latest turn, but the cache holds it where it was
            messages.append({"role": role, "content": _add_segment(segments, _Segment(turn, []))})
    slots, tail = chat_template.render_placeholders(tokenizer, messages, prompt.end == "reply")
    required = [number for number, segment in enumerate(segments) if not segment.is_reasoning]
    if sorted(slot.number for slot in slots if not segments[slot.number].is_reasoning) != required:
        raise KvlabError("This model's chat template drops or repeats a turn. Put the system text in a user turn.")

    pieces: list[Piece] = []
    for before, number, keeps_left, keeps_right in slots:
        turn, content, is_reasoning = segments[number]
        if turn < len(history):
            continue
        continues = resumes and not pieces
        stays_open = prompt.end == "open" and turn == len(roles) - 1 and not is_reasoning
        if stays_open and prompt.is_direct_answer:
            opening = chat_template.get_answer_opening(tokenizer)
            before = opening.direct_answer if before == opening.completed_turn else before
        if not continues:
            name = f"{TEMPLATE}.before_{_turn_name(roles, turn)}"
            pieces.append(Piece(name, before if pieces else _after(closing, before)))
        pieces += _trim(content, left=not (keeps_left or continues), right=not (keeps_right or stays_open))
    tail = "" if prompt.end == "open" else tail
    if tail:
        pieces.append(Piece(f"{TEMPLATE}.after_{_turn_name(roles, len(roles) - 1)}", tail))
    return Rendered(pieces, roles, tail)


def with_system(tokenizer: Any, messages: Sequence[Mapping[str, Text]]) -> list[Mapping[str, Text]]:
    """The system text opens the first user turn, as its span `system`, unless the template leaves it in place."""
    if [turn["role"] for turn in messages[:2]] != ["system", "user"] or _keeps_system(tokenizer):
        return list(messages)
    system, user, *later = messages
    return [{"role": "user", "content": [{"system": system["content"]}, "\n\n", user["content"]]}, *later]


def _mask_message(
    tokenizer: Any, message: Mapping[str, Any], roles: tuple[str, ...], turn: int, segments: list[_Segment]
) -> dict[str, str]:
    """Replace the text of `message` with placeholders, and append what they stand for to `segments`.

    The tags of a thinking block stay, so that the template can drop or reformat the block.
    """
    name, masked = _turn_name(roles, turn), {"role": roles[turn], "content": ""}
    pieces = list(flatten(message["content"], name))
    text, start = "".join(piece.text for piece in pieces), 0
    if roles[turn] == "assistant":
        for key in filter(message.get, REASONING_KEYS):
            reasoning = _trim(list(flatten(message[key], name)), left=True, right=True)
            masked[key] = _add_segment(segments, _Segment(turn, reasoning, True))
        for tag in _THINK_TAG.finditer(text) if THINK_END in text and THINK_END in str(tokenizer.chat_template) else ():
            if tag.start() > start:
                reasoning = list(_slice_pieces(pieces, start, tag.start()))
                masked["content"] += _add_segment(segments, _Segment(turn, reasoning, True))
            masked["content"] += tag[0]
            start = tag.end()
    masked["content"] += _add_segment(segments, _Segment(turn, list(_slice_pieces(pieces, start, len(text)))))
    return masked


def _add_segment(segments: list[_Segment], segment: _Segment) -> str:
    segments.append(segment)
    return chat_template.make_placeholder(len(segments) - 1)


def _slice_pieces(pieces: Sequence[Piece], start: int, stop: int) -> Iterator[Piece]:
    """Yield every piece, reduced to the characters from `start` to `stop` of the joined text."""
    for span, text in pieces:
        yield Piece(span, text[max(0, start) : max(0, stop)])
        start, stop = start - len(text), stop - len(text)


def _keeps_system(tokenizer: Any) -> bool:
    try:
        slots, _ = chat_template.render_roles(tokenizer, ["system", "user", "assistant", "user"], True)
    except KvlabError:
        return False
    return [slot.number for slot in slots] == [0, 1, 2, 3]


def _turn_name(roles: tuple[str, ...], turn: int) -> str:
    role, count = roles[turn], roles[: turn + 1].count(roles[turn])
    return role if (role, count) == ("system", 1) else f"{role}{count}"


def _after(written: str, template: str) -> str:
    if not template.startswith(written):
        raise KvlabError(
            f"The cache ends with the template text {written!r}, but the next turn needs {template!r}. "
            "Write the earlier turns with kvlab.chat(..., end='open')."
        )
    return template[len(written) :]


def _trim(pieces: list[Piece], left: bool, right: bool) -> list[Piece]:
    for wanted, order, strip in ((left, 1, str.lstrip), (right, -1, str.rstrip)):
        for index in range(len(pieces))[::order] if wanted else ():
            pieces[index] = pieces[index]._replace(text=strip(pieces[index].text))
            if pieces[index].text:
                break
    return pieces
