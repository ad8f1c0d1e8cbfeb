"""The accuracy that a reader reaches with no knowledge: by guessing, or by copying a candidate from visible text."""

from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean

from kvlab.analysis.intervals import FRACTION
from kvlab.analysis.metrics import estimate
from kvlab.interventions.trial import Item, Trial
from kvlab.prompts.answer_matching import find_ambiguous_answers, find_answer
from kvlab.tasks.examples import Question


class VisibleText:
    """The text of each test prompt that one view shows."""

    def __init__(self, trial: Trial, view: str) -> None:
        self.task, self.view = trial.task, view
        spans, tokenizer = trial.task.views[view], trial.blueprint.tokenizer
        self._texts = {
            item.example.name: tokenizer.decode(
                item.prompt.ids if spans is None else [item.prompt.ids[index] for index in item.prompt.positions(spans)]
            )
            for item in trial.test
        }

    def reveals_answer(self, item: Item, question: Question) -> bool:
        """Return whether the view hides something, but shows the answer. Such a question is counted apart."""
        return self.task.views[self.view] is not None and question.answer in self._list_candidates(item, question)

    def compute_floor(self, asked: Sequence[tuple[Item, Question]]) -> float:
        """Return the task's guessing floor, or the accuracy of a copying rule that clearly exceeds it.

        The rules take the first visible candidate, the last one, or any one at random.
        """
        rows = []
        for item, question in asked:
            hits = [candidate == question.answer for candidate in self._list_candidates(item, question)] or [False]
            rows.append({"unit": item.example.unit, "first": hits[0], "last": hits[-1], "random": fmean(hits)})
        guessing_floor = self.task.floor([question for _, question in asked], self.view)
        floors = [guessing_floor]
        for rule in ("first", "last", "random"):
            accuracy = estimate(rows, rule, FRACTION if rule == "random" else None)
            if accuracy["value"] == 1 or (accuracy["low"] or 0) > guessing_floor:
                floors.append(accuracy["value"])
        return max(floors)

    def _list_candidates(self, item: Item, question: Question) -> list[str]:
        return _list_occurrences(self._texts[item.example.name], tuple(sorted(question.choices)))


@lru_cache(maxsize=4096)
def _list_occurrences(text: str, candidates: tuple[str, ...]) -> list[str]:
    """Return `candidates` in the order in which they occur in `text`, with repeats."""
    ambiguous = find_ambiguous_answers(candidates)
    occurrences = [
        (start, candidate)
        for candidate in candidates
        for start, _ in find_answer(text, candidate, exact=candidate.strip() in ambiguous)
    ]
    return [candidate for _, candidate in sorted(occurrences)]
