"""Train a reader on a frozen writer's caches."""

from collections.abc import Sequence
from random import Random
from typing import Any

from kvlab.engine.trees import Query
from kvlab.errors import KvlabError
from kvlab.regimes.training import Training
from kvlab.tasks.base import Task
from kvlab.tasks.examples import Example, Question


class ReaderTraining(Training):
    """The adapter acts on the question and answer alone."""

    ROWS = "read"

    def queries_for(self, task: Task, example: Example, asked: Sequence[Question]) -> list[Query]:
        return [task.query(question, [question.answer]) for question in asked]


class Isolation(ReaderTraining):
    """The reader sees the instruction and the operation, and none of the state, but for `open_share` of examples."""

    def __init__(self, view: str = "op_only", open_share: float = 0.0, **settings: Any) -> None:
        super().__init__(view, **settings)
        if isinstance(open_share, bool) or not (isinstance(open_share, int | float) and 0 <= open_share <= 1):
            raise KvlabError(f"regime.open_share is a share from 0 to 1, such as 0.25, not {open_share!r}.")
        self.open_share = open_share

    def shown_open(self, task: Task) -> set[int]:
        count = len(task.lessons())
        return set(Random(f"{task.seed} open").sample(range(count), round(self.open_share * count)))


class Shuffled(ReaderTraining):
    """A control: each example's questions are asked of another one's cache, which says nothing of their answers."""

    def __init__(self, view: str = "op_only", **settings: Any) -> None:
        super().__init__(view, **settings)

    def contexts(self, task: Task) -> Sequence[Example]:
        by_unit = {example.unit: example for example in task.lessons()}
        if len(by_unit) < 2:
            raise KvlabError("regime=shuffled needs two or more different training contexts. Add examples.")
        order = Random(f"{task.seed} shuffled").sample(list(by_unit), len(by_unit))
        following = dict(zip(order, order[1:] + order[:1], strict=True))
        return [by_unit[following[example.unit]] for example in task.lessons()]


class Ord(ReaderTraining):
    """Ordinary training: the same examples and schedule, with nothing hidden."""

    def __init__(self, view: str = "open", **settings: Any) -> None:
        super().__init__(view, **settings)
