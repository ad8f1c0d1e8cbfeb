"""Does the model write the right states, and does it reach the right answer with and without them?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from kvlab.analysis.metrics import Row, matching, summarize
from kvlab.engine.cache import Cache
from kvlab.engine.trees import Query, grow_tree
from kvlab.interventions import recovery
from kvlab.interventions.base import Intervention
from kvlab.interventions.scratchpad.lines import own_states
from kvlab.interventions.trial import Batch, Item, Lab, Trial
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks.base import Task
from kvlab.tasks.examples import Question

NEXT_STATE, ALL_STATES, ANSWER, DIRECT_ANSWER = ROLES = ("next_state", "all_states", "answer", "direct_answer")

type Asked = Sequence[Sequence[tuple[str, Question]]]  # for each prompt, questions with their part in the results


@dataclass(kw_only=True)
class Tracking(Intervention):
    """`next_state` follows true states, `answer` follows the model's own, and `direct_answer` follows none."""

    subject: ClassVar[str] = "model"
    unused = ("span", "view")

    def check(self, trial: Trial) -> None:
        trial.task.require_steps(self.name)
        for item in trial.test:
            queries = [_query(trial.task, question) for _, question in _given_true_states(trial.task, item)]
            grow_tree(trial.blueprint.tokenizer, item.prompt, queries)

    def measure(self, lab: Lab) -> Result:
        task, items = lab.trial.task, lab.trial.test
        floors = dict.fromkeys(
            [ANSWER, DIRECT_ANSWER], task.floor([q for item in items for q in item.questions], "open")
        )
        if steps := [step for item in items for step in item.example.steps if step.candidates]:
            floors[NEXT_STATE] = task.floor(steps, "open")
        rows = [
            row | {"intervention": self.name, "view": "open", "floor": floors.get(row["role"])}
            for row in lab.rows(items, self.name, partial(self._rows, lab))
        ]
        rows.sort(key=lambda row: ROLES.index(row["role"]))
        metrics = summarize(rows, recovery.METRICS, ["intervention", "view", "role"])
        shares = [with_interval(matching(metrics, metric="accuracy", role=role)[0]) for role in ROLES]
        finding = (
            "After true states, it writes {} of next states right, and left to itself all states of {} of sequences. "
            "Its answer is right in {} after its own states, and in {} with none."
        ).format(*shares)
        return Result(metrics, rows, [finding], {self.name: partial(figures.accuracy_by_role, self.name)})

    def _rows(self, lab: Lab, batch: Batch) -> Iterator[Row]:
        task, items = lab.trial.task, batch.items
        scored = _scored(lab, batch.cache, items, [_given_true_states(task, item) for item in items])
        right = [all(row["accuracy"] for row in matching(rows, role=NEXT_STATE)) for rows in scored]
        written = own_states(lab.lm, batch.cache, [item.example.steps for item in items], right)
        if wrong := [index for index, is_right in enumerate(right) if not is_right]:
            asked = [_answers(task, items[index], written[index]) for index in wrong]
            again = _scored(lab, batch.cache[wrong], [items[index] for index in wrong], asked)
            for index, rows in zip(wrong, again, strict=True):
                scored[index] = [row for row in scored[index] if row["role"] != ANSWER] + rows
        for item, rows, states in zip(items, scored, written, strict=True):
            expected = [step.answer for step in item.example.steps]
            yield from rows
            outcome = {"answer": "".join(expected), "written": "".join(states), "accuracy": states == expected}
            yield {"example": item.example.name, "unit": item.example.unit, "role": ALL_STATES} | outcome


def _given_true_states(task: Task, item: Item) -> list[tuple[str, Question]]:
    example = item.example
    states = [step.answer for step in example.steps]
    return [
        *((NEXT_STATE, task.after_steps(example, step, states[:at])) for at, step in enumerate(example.steps)),
        *_answers(task, item, states),
        *((DIRECT_ANSWER, task.without_steps(example, question)) for question in item.questions),
    ]


def _answers(task: Task, item: Item, states: Sequence[str]) -> list[tuple[str, Question]]:
    return [(ANSWER, task.after_steps(item.example, question, states)) for question in item.questions]


def _query(task: Task, question: Question) -> Query:
    return task.query(question, question.choices)


def _scored(lab: Lab, cache: Cache, items: Sequence[Item], asked: Asked) -> list[list[Row]]:
    queries = [[_query(lab.trial.task, question) for _, question in some] for some in asked]
    scores = next(lab.lm.score_many([cache], queries))
    outcomes = recovery.outcomes(lab, scores, [question for some in asked for _, question in some])
    return [
        [
            {"example": item.example.name, "unit": item.example.unit, "role": role}
            | {"question": question.text, "answer": question.answer}
            | next(outcomes)
            for role, question in some
        ]
        for item, some in zip(items, asked, strict=True)
    ]
