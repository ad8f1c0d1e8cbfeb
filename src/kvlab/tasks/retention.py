"""Facts in the system text, asked for as the conversation goes on."""

from collections.abc import Sequence
from random import Random
from statistics import fmean
from typing import Any

from kvlab.engine.trees import Query
from kvlab.errors import KvlabError, require_count
from kvlab.prompts.chat import open_answer
from kvlab.tasks.episodes import Conversations, Plot, Turn, script
from kvlab.tasks.examples import Question

CUE = "cue"


class Retention(Conversations):
    """A question is asked in place of a turn, on a branch, so that no answer enters the conversation."""

    def __init__(self, *, num_facts: int = 5, ask_every: int = 1, **settings: Any) -> None:
        super().__init__(**settings)
        require_count("task.num_facts", num_facts)
        require_count("task.ask_every", ask_every)
        if num_facts > len(script()["facts"]):
            raise KvlabError(f"task.num_facts can be at most {len(script()['facts'])}, not {num_facts}.")
        self.num_facts, self.ask_every = num_facts, ask_every

    def plot(self, random: Random, fillers: Sequence[str]) -> Plot:
        facts = [(fact, random.choice(fact["values"])) for fact in script()["facts"][: self.num_facts]]
        statements = [f"{fact['statement']} {value}." for fact, value in random.sample(facts, len(facts))]
        questions = tuple(
            Question(
                fact["question"], f" {value}", "fact", tuple(f" {each}" for each in fact["values"]), None, fact["cue"]
            )
            for fact, value in facts
        )
        return Plot(" ".join([script()["remember"], *statements]), [Turn(text) for text in fillers], questions)

    def query(self, question: Question, candidates: Sequence[str]) -> Query:
        asked = {"role": "user", "content": question.text}
        return Query(open_answer({CUE: question.answer_prefix}, [asked]), candidates)

    def floor(self, questions: Sequence[Question], view: str) -> float:
        return fmean(1 / len(question.choices) for question in questions)


class Complexity(Retention):
    """Many facts, which the last turn also asks for all at once."""

    lists_all = True
    default_window = 256

    def __init__(self, *, num_facts: int = 20, ask_every: int = 9, turns: int = 10, **settings: Any) -> None:
        super().__init__(num_facts=num_facts, ask_every=ask_every, turns=turns, **settings)
