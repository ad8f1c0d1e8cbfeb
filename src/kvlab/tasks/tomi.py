"""ToMi's stories (Le, Boureau and Nickel, 2019), in which someone moves an object."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

from kvlab.errors import KvlabError, require_choice
from kvlab.tasks.corpus import Corpus, split_files
from kvlab.tasks.examples import Example, Question, fingerprint
from kvlab.tasks.records import read_text

_LINE = re.compile(r"(?P<number>\d+)\s+(?P<text>[^?]+)(?P<asked>\?\s*(?P<answer>[^\W\d]\w*)?.*)?")
_MOVE = re.compile(r"\w+ moved the .+ to the (\w+)\.?")
_ROLES = {"beginning": "memory", "really": "reality", " think ": "second_order", " look for ": "first_order"}


class Story(NamedTuple):
    place: str
    lines: tuple[str, ...]
    answers: dict[str, str]  # by question


class Tomi(Corpus):
    """The one "moved" line is `op`, the lines before it `state`, and any after it `after`.

    In a donor the object starts in another container, so only questions about that first place differ.
    """

    donor_advice = "no question asks where the object was first"

    def __init__(self, path: str | Path, *, train_roles: Sequence[str] | None = None, **settings: Any) -> None:
        if isinstance(train_roles, str):
            raise KvlabError(f"task.train_roles must be a list, such as [{train_roles}].")
        for role in train_roles or ():
            require_choice("role", role, _ROLES.values())
        self.path, self.train_roles = path, train_roles
        super().__init__(**settings)

    def read(self) -> Mapping[str, list[Example]]:
        files = split_files(self.path, [".txt"])
        stories = {split: self._stories(split, file) for split, file in files.items()}
        return {split: list(self._examples_of(split, some)) for split, some in stories.items()}

    def floor(self, questions: Sequence[Question], view: str) -> float:
        """A story names two containers, and the move names one. Always giving the same one of them is a guess too."""
        floors = [super().floor(questions, view)]
        destination_share = fmean(question.answer == question.candidates[0] for question in questions)
        if view != "blocked":
            floors.append(destination_share)
        if view == "open":
            floors.append(1 - destination_share)
        return max(floors)

    def _stories(self, split: str, file: Path) -> list[Story]:
        """The format repeats a story, numbered from 1, for each of its questions."""
        stories: dict[tuple[str, ...], Story] = {}
        lines: list[str] = []
        last = 0
        for number, line in enumerate(read_text(file).split("\n"), 1):
            place = f"{file.name}, line {number}"
            if not line.strip():
                continue
            parsed = _LINE.fullmatch(" ".join(line.split()))
            if parsed is None or int(parsed["number"]) not in (1, last + 1):
                raise KvlabError(
                    f"{place}: ToMi numbers each story's lines 1, 2, 3, but this is {line[:60]!r}. "
                    "Use its .txt files as published."
                )
            last = int(parsed["number"])
            lines = [] if last == 1 else lines
            if not parsed["asked"]:
                lines.append(parsed["text"])
            elif not parsed["answer"]:
                self.unusable[f"{split} questions with no answer"] += 1
            else:
                story = stories.setdefault(tuple(lines), Story(place, tuple(lines), {}))
                question, answer = f"{parsed['text']}?", parsed["answer"]
                if story.answers.setdefault(question, answer) != answer:
                    if not self.keeps_file_order:
                        story.answers[question] = min(story.answers[question], answer)
                    self.unusable[f"{split} questions asked again with another answer"] += 1
        return list(stories.values())

    def _examples_of(self, split: str, stories: Sequence[Story]) -> Iterator[Example]:
        containers = sorted({answer for story in stories for answer in story.answers.values()})
        for story in stories:
            moves = [(at, move[1]) for at, line in enumerate(story.lines) if (move := _MOVE.fullmatch(line))]
            if len(moves) != 1 or moves[0][0] == 0:
                self.unusable[f"{split} stories without exactly one move after a state"] += 1
            else:
                answers = story.answers if self.keeps_file_order else dict(sorted(story.answers.items()))
                yield _example(story._replace(answers=answers), *moves[0], containers)


def _example(story: Story, move: int, destination: str, containers: Sequence[str]) -> Example:
    parts = {"state": story.lines[:move], "op": story.lines[move : move + 1], "after": story.lines[move + 1 :]}
    spans = {name: "".join(f"{line}\n" for line in lines) for name, lines in parts.items() if lines}
    unit, words = fingerprint(story.lines), set(re.findall(r"\w+", " ".join(story.lines)))
    origins = sorted(set(story.answers.values()) - {destination})
    absent = [each for each in containers if each not in words]
    changes = {origins[0]: Random(unit).choice(absent)} if len(origins) == 1 and absent else {}

    def changed(text: str) -> str:
        return re.sub(r"\w+", lambda word: changes.get(word[0], word[0]), text)

    candidates = tuple(f" {each}" for each in (destination, *origins, *changes.values()))
    questions = tuple(
        Question(text, f" {answer}", _role(text), candidates, f" {changed(answer)}" if changes else None, "In the")
        for text, answer in story.answers.items()
    )
    donor = {name: changed(text) for name, text in spans.items()} if changes else None
    return Example(story.place, spans, questions, donor, unit)


def _role(question: str) -> str:
    return next((role for words, role in _ROLES.items() if words in question), "other")
