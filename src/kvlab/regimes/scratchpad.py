"""Train a model to write down its state after each step, or to give the final answer at once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvlab.engine.trees import Query
from kvlab.regimes.training import Training
from kvlab.tasks.base import Task
from kvlab.tasks.examples import Example, Question


class FinalAnswer(Training):
    """The adapter acts on every token, and nothing is hidden."""

    ROWS = "all"

    def __init__(self, **settings: Any) -> None:
        super().__init__("open", **settings)

    def queries_for(self, task: Task, example: Example, asked: Sequence[Question]) -> list[Query]:
        task.require_steps("A scratchpad regime")
        return [task.query(question, [question.answer]) for question in self.taught(task, example, asked)]

    def taught(self, task: Task, example: Example, asked: Sequence[Question]) -> list[Question]:
        return [task.without_steps(example, question) for question in asked]


class RunningState(FinalAnswer):
    """The same sequences, with every state written out before the answer."""

    def taught(self, task: Task, example: Example, asked: Sequence[Question]) -> list[Question]:
        states = [step.answer for step in example.steps]
        answers = [task.after_steps(example, question, states) for question in asked]
        if task.leads_are_given:
            return [task.after_steps(example, step, states[:at]) for at, step in enumerate(example.steps)] + answers
        # Leads are learned too, so that the model can write a whole scratchpad unaided.
        return [replace(asked[0], text="", answer="".join(step.text + step.answer for step in example.steps)), *answers]
