"""Run a model's chat template on placeholders, so that the users' text never passes through it."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from jinja2 import TemplateError

from kvlab.errors import KvlabError

THINK_START, THINK_END = "<think>", "</think>"
# An em space on each side shows whether the template trims a turn's content.
_PROBE = "\u2003"
_PLACEHOLDER = re.compile(f"({_PROBE}?)\ufdd0(\\d+)\ufdd1({_PROBE}?)")
_FIXED_DATE = datetime(2024, 7, 26)
# Llama 3.2 and SmolLM3 would insert today's date, and Qwen3 would open a thinking block.
_TEMPLATE_SETTINGS = {"date_string": "26 Jul 2024", "enable_thinking": False}
# transformers passes only plain data to a template, so a macro stands in for its function of this name.
_DATE_FIELDS = {f"%{code}": _FIXED_DATE.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpSTxXyYZ"}
_DATE_FIELDS |= {"%-d": str(_FIXED_DATE.day), "%-m": str(_FIXED_DATE.month)}
_DATE_FILTERS = "".join(f" | replace({code!r}, {text!r})" for code, text in _DATE_FIELDS.items())
_DATE_MACRO = "{% macro strftime_now(format) %}{{ format" + _DATE_FILTERS + " }}{% endmacro %}{{ '' }}"


class Slot(NamedTuple):
    """A placeholder as the template has rendered it."""

    preceding_text: str
    number: int
    keeps_left_space: bool
    keeps_right_space: bool


class AnswerOpening(NamedTuple):
    """Three versions of the template's text between a user's last word and the assistant's first."""

    generation_prompt: str
    completed_turn: str
    direct_answer: str  # starts with `generation_prompt`, and leaves no thinking block open


def make_placeholder(number: int) -> str:
    return f"{_PROBE}\ufdd0{number}\ufdd1{_PROBE}"


def render_placeholders(
    tokenizer: Any, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool
) -> tuple[list[Slot], str]:
    """Return the slots of `messages` in rendered order, and the text after the last one."""
    turns = tuple(tuple(message.items()) for message in messages)
    parts = _PLACEHOLDER.split(_apply_template(tokenizer, turns, add_generation_prompt))
    groups = (parts[index : index + 4] for index in range(0, len(parts) - 1, 4))
    return [Slot(text, int(number), bool(left), bool(right)) for text, left, number, right in groups], parts[-1]


def render_roles(tokenizer: Any, roles: Sequence[str], add_generation_prompt: bool) -> tuple[list[Slot], str]:
    """Render one placeholder for each of `roles`, numbered from 0."""
    messages = [{"role": role, "content": make_placeholder(number)} for number, role in enumerate(roles)]
    return render_placeholders(tokenizer, messages, add_generation_prompt)


def get_answer_opening(tokenizer: Any) -> AnswerOpening:
    generation_prompt = render_roles(tokenizer, ["user"], True)[1]
    completed_turn = render_roles(tokenizer, ["user", "assistant"], False)[0][-1].preceding_text
    direct_answer = completed_turn if completed_turn.startswith(generation_prompt) else generation_prompt
    if direct_answer.rstrip().endswith(THINK_START):
        direct_answer = f"{direct_answer.removesuffix('\n')}\n\n{THINK_END}\n\n"
    return AnswerOpening(generation_prompt, completed_turn, direct_answer)


@lru_cache(maxsize=256)
def _apply_template(tokenizer: Any, turns: tuple[tuple[tuple[str, str], ...], ...], add_generation_prompt: bool) -> str:
    if not tokenizer.chat_template:
        raise KvlabError("This model has no chat template. Use plain spans (task.chat=false), or an instruct model.")
    template = tokenizer.get_chat_template()
    try:
        return tokenizer.apply_chat_template(
            list(map(dict, turns)),
            chat_template=_DATE_MACRO + template if "strftime_now" in template else template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **_TEMPLATE_SETTINGS,
        )
    except TemplateError as error:
        raise KvlabError(f"This model's chat template refuses these turns: {error}") from error
