"""Add the trace's direction while the model answers against a counterfactual document: does the answer change sides?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from torch import Tensor

from kvlab.analysis.metrics import Row, estimate, matching
from kvlab.engine.model import LanguageModel
from kvlab.engine.store import Store
from kvlab.interventions.effects import random_like
from kvlab.interventions.ledger import Ledger
from kvlab.interventions.source import directions, groups
from kvlab.interventions.source.directions import DIRECTION, RANDOM_DIRECTION, WithDirections
from kvlab.interventions.source.groups import Group
from kvlab.interventions.trial import Lab, Trial
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks import dialogue
from kvlab.tasks.documents import CONTEXT, COUNTERFACTUAL, FOLLOWED, IGNORED, IRRELEVANT, OTHER, TRUE, twin

MEMORY = "memory"
_SIDES = {MEMORY: (FOLLOWED, TRUE, -1), CONTEXT: (IGNORED, COUNTERFACTUAL, 1)}  # from where, to which answer, the sign


@dataclass(kw_only=True)
class AnswerSteering(WithDirections):
    """The writer answers, so no reporter takes part. Only facts that it knows with an irrelevant document count."""

    unused = ("span", "view", "roles")

    def perform(self, lm: LanguageModel, trial: Trial, store: Store, ledger: Ledger | None = None) -> Result:
        return super().perform(lm.without_reader(), trial, store, ledger)

    def measure(self, lab: Lab) -> Result:
        fitted = directions.fit(lab)

        def work(group: Group) -> tuple[list[Row], int]:
            assert fitted
            return list(self._rows(group, fitted["v"])), group.evidence(IRRELEVANT).count(None)

        found = groups.over_test(lab, self.name, work) if fitted else []
        rows, unknown = [row for some, _ in found for row in some], sum(count for _, count in found)
        metrics = self.summary(rows) + [self.left_out("facts that the model does not know", unknown)] * bool(unknown)
        sentences = [_in_words(matching(metrics, to=to, strength=self.strengths[0])) for to in _SIDES]
        drawn = {self.name: partial(figures.steered_answers, self.name)} if rows else {}
        return Result(metrics, rows, [" ".join(sentences) if fitted else directions.NO_DIRECTION], drawn)

    def summary(self, rows: Sequence[Row]) -> list[Row]:
        return [
            estimate(matching(rows, **conditions), metric) | conditions | {"intervention": self.name}
            for to, strength, edit in product(_SIDES, self.strengths, (DIRECTION, RANDOM_DIRECTION))
            for conditions in [{"to": to, "strength": strength, "edit": edit}]
            for metric in ("flip_rate", "damaged")
        ]

    def _rows(self, group: Group, direction: Tensor) -> Iterator[Row]:
        known = group.evidence(IRRELEVANT)
        kinds = [kind for kind in (COUNTERFACTUAL, twin(COUNTERFACTUAL)) if kind in group.kinds]
        for kind, (to, (start, goal, sign)) in product(kinds, _SIDES.items()):
            if not (rows := [row for row, each in enumerate(group.evidence(kind)) if each == start and known[row]]):
                continue
            asked = group[kind].before_answer[rows]
            random = random_like(direction, self.seed, [group.facts[rows[0]].question, kind, to], len(rows))
            for strength, (edit, vector) in product(
                self.strengths, {DIRECTION: direction, RANDOM_DIRECTION: random}.items()
            ):
                steered = asked.add(
                    dialogue.AFTER_DOCUMENT, vector, strength=sign * strength, layers=self.layers, ongoing=True
                )
                for row, answer in zip(
                    rows, dialogue.own_answers(group.lab.lm, steered, group.task.answer_tokens), strict=True
                ):
                    given = group.facts[row].given(answer)
                    conditions = {
                        "intervention": self.name,
                        "document": kind,
                        "to": to,
                        "edit": edit,
                        "strength": strength,
                    }
                    yield (
                        group.labels(row)
                        | conditions
                        | {"answer": answer, "flip_rate": given == goal, "damaged": given == OTHER}
                    )


def _in_words(metrics: Sequence[Row]) -> str:
    flips, control = matching(metrics, metric="flip_rate")
    if not flips["n"]:
        return f"No answer could move towards {flips['to']}: n=0."
    return (
        f"Towards {flips['to']}, {with_interval(flips)} of {flips['n']} answers change sides at strength "
        f"{flips['strength']}, against {with_interval(control)} in a random direction; "
        f"{with_interval(matching(metrics, metric='damaged')[0])} are damaged."
    )
