"""GSM8K's worked problems (Cobbe et al., 2021): does a step's cache hold the numbers that the step reads?"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from kvlab.tasks.corpus import Corpus, from_hub, split_files
from kvlab.tasks.examples import Example, Question, fingerprint
from kvlab.tasks.records import Record, read_records

HUB_NAME = "openai/gsm8k"
_FIELDS = ("question", "answer")
_NOTE = re.compile(r"<<([^<>=]*)=[^<>]*>>")
_NUMERAL = re.compile(r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+")
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")


class Gsm8k(Corpus):
    """Each step with a <<...>> note is an example: the problem and earlier steps are `state`, and the step, with its
    numerals blanked, is `op`. It is asked for each operand of the note that the state holds."""

    donor_advice = "GSM8K has none"

    def __init__(self, path: str | Path | None = None, **settings: Any) -> None:
        self.path = path
        super().__init__(**settings)

    def read(self) -> Mapping[str, list[Example]]:
        if self.path is None:
            sources = from_hub(HUB_NAME, "main", "train.jsonl and test.jsonl")
        else:
            sources = split_files(self.path, [".jsonl", ".csv", ".tsv"])
        records = {split: read_records(source, _FIELDS, filled=False) for split, source in sources.items()}
        return {split: list(self._examples_of(split, some)) for split, some in records.items()}

    def floor(self, questions: Sequence[Question], view: str) -> float:
        """A later token can know which numbers occur, and their order. Steps favour the latest, or the first."""
        if view == "blocked":
            return super().floor(questions, view)
        places: dict[str, Counter[int]] = {}
        for question in questions:
            at = question.candidates.index(question.answer)
            places.setdefault(question.answer_prefix, Counter()).update([at, at - len(question.candidates)])
        by_place = sum(max(counts.values()) for counts in places.values()) / len(questions)
        return max(by_place, super().floor(questions, view))

    def _examples_of(self, split: str, records: Sequence[Record]) -> Iterator[Example]:
        met = set()
        if not self.keeps_file_order:  # which of a repeated problem's solutions is used must not depend on the order
            records = sorted(records, key=lambda record: record.fields["answer"])
        for place, fields in records:
            problem, solution = (fields[name].strip() for name in _FIELDS)
            if not (problem and solution):
                self.unusable[f"{split} records with an empty field"] += 1
            elif not _NOTE.search(solution):
                self.unusable[f"{split} records with no calculation note"] += 1
            elif problem in met:
                self.unusable[f"{split} records that repeat a problem"] += 1
            else:
                met.add(problem)
                yield from self._steps(split, place, problem, solution)

    def _steps(self, split: str, place: str, problem: str, solution: str) -> Iterator[Example]:
        state = f"{problem}\n"
        steps = [line.strip() for line in solution.partition("####")[0].splitlines() if line.strip()]
        for number, step in enumerate(steps, 1):
            notes, text = _NOTE.findall(step), _NOTE.sub("", step) + "\n"
            questions = _questions(notes[0], state) if len(notes) == 1 else ()
            if questions:
                spans = {"state": state, "op": _NUMERAL.sub("_", text)}
                yield Example(f"{place}, step {number}", spans, questions, group=fingerprint(problem))
            else:
                reason = "that read no number from the text before" if len(notes) == 1 else "without exactly one note"
                self.unusable[f"{split} steps {reason}"] += 1
            state += text


def _questions(calculation: str, state: str) -> tuple[Question, ...]:
    """The state's last use of a number gives its spelling, and its place among the candidates."""
    spelled: dict[Decimal, str] = {}
    for numeral in reversed(_NUMERAL.findall(state)):
        spelled.setdefault(_value(numeral), f" {numeral}")
    candidates = tuple(reversed(spelled.values()))
    operands = zip(_ORDINALS, map(_value, _NUMERAL.findall(calculation)), strict=False)
    return tuple(
        Question("Which numbers does that step use?", spelled[value], "read", candidates, None, f"The {ordinal} is")
        for ordinal, value in operands
        if value in spelled
    )


def _value(numeral: str) -> Decimal:
    return Decimal(numeral.replace(",", ""))
