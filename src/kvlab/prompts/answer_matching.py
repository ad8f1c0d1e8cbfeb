"""The one rule for whether a text gives an answer.

An answer must not begin or end inside a word or a number, so `12` is not in `12,000`, nor `Anne` in `Anne-Marie`.
Letter case, Unicode composition and punctuation around a plain answer are ignored, unless the match is `exact`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from unicodedata import normalize

import regex

MIN_CASELESS_LENGTH = 4  # a shorter capitalized answer, such as In or US, is also a common word

# These scripts have no space between words, or before a suffix, so any of their characters may end an answer.
_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar")
_LETTER = r"[\w--[{}\u30fc]]".format("".join(rf"\p{{{script}}}" for script in _UNSPACED_SCRIPTS))
_HYPHEN = r"[\-\u2010\u2011]"
# Zero-width patterns for a position that is no boundary.
_INSIDE_WORD = rf"(?<={_LETTER})(?={_LETTER})|(?<=\d)(?=[.,:/]\d)|(?<=\d[.,:/])(?=\d)"
_INSIDE_COMPOUND = (
    rf"{_INSIDE_WORD}|(?<={_LETTER})(?={_HYPHEN}{_LETTER})|(?<={_LETTER}{_HYPHEN})(?={_LETTER})|(?<=[\-\u2212.])(?=\d)"
)
_INSIDE_WORD_PATTERN = regex.compile(_INSIDE_WORD, regex.V1)
_INSIDE_COMPOUND_PATTERN = regex.compile(_INSIDE_COMPOUND, regex.V1)
_NON_WORD_RUN = re.compile(r"\W*")
_PUNCTUATED_ANSWER = regex.compile(
    r"""([("'\u201c\u2018\[]*)(\w(?:[\w '\u2019.,\-]*\w)?)([.,;:!?)"'\u201d\u2019\]\u3002\uff0c]*)"""
)
_POSSIBLE_CONTINUATIONS = ("a", "0")
_PARTIAL_CHARACTER = "\ufffd"  # the decoding of a token that holds only some bytes of a character


def find_answer(
    text: str, answer: str, *, exact: bool = False, in_compounds: bool = False
) -> Iterator[tuple[int, int]]:
    """Yield the start and stop index of each occurrence of `answer` in the NFC form of `text`.

    Args:
        in_compounds: Also count `Paris` in `Paris-based`, as a check for a leaked answer must.
    """
    text, (opening, required, closing) = normalize("NFC", text), _split_answer(answer.strip(), exact)
    if not required or required.casefold() not in text.casefold():
        return
    is_inside = (_INSIDE_WORD_PATTERN if in_compounds else _INSIDE_COMPOUND_PATTERN).match
    is_common_word = len(required) < MIN_CASELESS_LENGTH and not required.islower()
    for match in re.finditer(f"(?=({re.escape(required)}))", text, re.NOFLAG if exact else re.IGNORECASE):
        start, stop = match.span(1)
        has_wrong_case = is_common_word and match[1] != required and not _NON_WORD_RUN.fullmatch(text, 0, start)
        if not (has_wrong_case or is_inside(text, start) or is_inside(text, stop)):
            start -= len(opening) if text.endswith(opening, 0, start) else 0
            yield start, stop + (len(closing) if text.startswith(closing, stop) else 0)


def contains_answer(text: str, answers: Sequence[str], *, exact: bool = False, in_compounds: bool = False) -> bool:
    return any(any(find_answer(text, answer, exact=exact, in_compounds=in_compounds)) for answer in answers)


def replace_answer(text: str, answers: Sequence[str], replacement: str) -> str:
    """Replace every occurrence of `answers` in `text`, including those in hyphenated compounds."""
    text, kept_parts, position = normalize("NFC", text), [], 0
    occurrences = [bounds for answer in answers for bounds in find_answer(text, answer, in_compounds=True)]
    for start, stop in sorted(occurrences, key=lambda bounds: (bounds[0], -bounds[1])):
        if start >= position:
            kept_parts.append(text[position:start])
            position = stop
    return replacement.join([*kept_parts, text[position:]])


def match_reply(reply: str, answer: str, *, exact: bool = False, is_complete: bool = True) -> bool | None:
    """Return whether `reply` starts with `answer`. Leading spaces are ignored.

    Unless `is_complete`, the reply may go on, and the result is None while it depends on the text to come.
    """
    opening, expected, _ = _split_answer(answer.lstrip(" "), exact)
    reply = reply.lstrip(" ").removeprefix(opening)
    reply, expected = (normalize("NFC", text if exact else text.casefold()) for text in (reply, expected))
    if not is_complete:
        reply = reply.rstrip(_PARTIAL_CHARACTER)
    if not reply.startswith(expected):
        return None if not is_complete and normalize("NFD", expected).startswith(normalize("NFD", reply)) else False
    if is_inside_word(reply, len(expected)):
        return False
    may_continue = any(is_inside_word(reply + suffix, len(expected)) for suffix in _POSSIBLE_CONTINUATIONS)
    return None if may_continue and not is_complete else True


def is_inside_word(text: str, index: int) -> bool:
    """Return whether the position before `text[index]` lies inside a word or a number."""
    return _INSIDE_COMPOUND_PATTERN.match(text, index) is not None


def find_ambiguous_answers(answers: Iterable[str]) -> set[str]:
    """Return the stripped `answers` that differ from another only in case or punctuation. They need `exact`."""
    keys = {answer: _split_answer(answer, False)[1].casefold() for answer in map(str.strip, answers)}
    counts = Counter(key for _, key in {(normalize("NFC", answer), key) for answer, key in keys.items()})
    return {answer for answer, key in keys.items() if counts[key] > 1}


@lru_cache(maxsize=2**14)
def _split_answer(answer: str, exact: bool) -> tuple[str, str, str]:
    """Return the optional opening punctuation of `answer`, its required text, and its optional closing punctuation."""
    answer = normalize("NFC", answer)
    match = None if exact else _PUNCTUATED_ANSWER.fullmatch(answer)
    return (match[1], match[2], match[3]) if match else ("", answer, "")
