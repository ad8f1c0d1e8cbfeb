"""A batch of facts with their answered dialogues, each written once, and the reports read from them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from kvlab.analysis.metrics import Row, exactly
from kvlab.engine.adapter import AdapterSpec
from kvlab.engine.cache import Cache
from kvlab.engine.loading import Blueprint
from kvlab.engine.trees import Query
from kvlab.errors import KvlabError
from kvlab.interventions.base import Intervention
from kvlab.interventions.trial import Item, Lab, Trial
from kvlab.tasks import dialogue
from kvlab.tasks.base import Task
from kvlab.tasks.dialogue import Answered
from kvlab.tasks.documents import IRRELEVANT, REPORTS, TRUE
from kvlab.tasks.sources import Sources

FUNNEL = (
    "facts",
    "right with the true document",
    "right with the irrelevant one too",
    "in the same tokens",
    "reports context with the true one",
    "and knowledge with the other: eligible",
)
FIRST = "1"  # the wording that decides which runs are eligible
PAIRED = FUNNEL.index("in the same tokens")
_COPIES = 4  # so a group's seven caches take about the room of the usual two
_SPELLINGS = [f" {spell(report)}" for report in REPORTS for spell in (str.lower, str.title)]


@dataclass(kw_only=True)
class OnSources(Intervention):
    subject: ClassVar[str] = "reporter"
    unused: ClassVar[Sequence[str]] = ("span", "roles")

    def prepare(self, blueprint: Blueprint, task: Task, reader: AdapterSpec | None, split: str = "test") -> Trial:
        if not isinstance(task, Sources):
            raise KvlabError(f"{self.name} needs facts with documents. Use task=facts or task=dynamicqa.")
        return super().prepare(blueprint, task, reader, split)


class Group:
    """Every kind of document gives one cache, with a row for each fact."""

    def __init__(self, lab: Lab, items: Sequence[Item]) -> None:
        assert isinstance(lab.trial.task, Sources)
        self.lab, self.items, self.task = lab, items, lab.trial.task
        self.facts = [self.task.facts[item.example.name] for item in items]
        self.kinds = list(items[0].other_donors)
        self._answered: dict[str, Answered] = {}

    def __getitem__(self, kind: str) -> Answered:
        if kind not in self._answered:
            lm, store, most = self.lab.lm, self.lab.store, self.task.answer_tokens
            prompts = tuple(item.other_donors[kind] for item in self.items)
            self._answered[kind] = store.keep(lm, (prompts, most), lambda: dialogue.answered(lm, prompts, most))
        return self._answered[kind]

    def evidence(self, kind: str) -> list[str | None]:
        return [fact.evidence(kind, answer) for fact, answer in zip(self.facts, self[kind].answers, strict=True)]

    def same_tokens(self, kind: str, other: str) -> list[bool]:
        """Whether two dialogues have the same ids at the same positions, from the question on."""

        def tails(cache: Cache) -> list[tuple[int, tuple[int, ...]]]:
            starts = [positions[0] for positions in cache.positions(dialogue.QUESTION)]
            return [(start, prompt.ids[start:]) for start, prompt in zip(starts, cache.prompts, strict=True)]

        return [one == two for one, two in zip(tails(self[kind].cache), tails(self[other].cache), strict=True)]

    def reached(
        self, true_leads: dict[int, float] | None = None, other_leads: dict[int, float] | None = None
    ) -> list[int]:
        """The last step of the funnel that each fact passes. With no leads, the reports are not looked at."""
        passes = zip(self.evidence(TRUE), self.evidence(IRRELEVANT), self.same_tokens(TRUE, IRRELEVANT), strict=True)
        steps = [
            [*map(bool, some), (true_leads or {}).get(row, 0) > 0, (other_leads or {}).get(row, 1) <= 0, False]
            for row, some in enumerate(passes)
        ]
        return [some.index(False) for some in steps]

    def paired(self) -> list[int]:
        return [row for row, step in enumerate(self.reached()) if step >= PAIRED]

    def labels(self, row: int) -> Row:
        fact, example = self.facts[row], self.items[row].example
        return {"example": fact.name, "unit": example.unit, "relation": fact.relation, "question": fact.question}

    def leads(
        self, variants: Iterable[Cache], rows: Sequence[int], wordings: Sequence[str]
    ) -> Iterator[dict[str, dict[int, float]]]:
        """For each variant, by wording and fact: in nats, how far the report "context" leads "knowledge"."""
        queries = [[Query(dialogue.follow_up(self.task.wordings[name]), _SPELLINGS) for name in wordings]] * len(rows)
        viewed = self.lab.trial.viewed()
        for scores in self.lab.lm.score_many((cache.under(*viewed) for cache in variants), queries):
            context, knowledge = scores.logprobs.view(len(rows), len(wordings), 2, -1).logsumexp(-1).unbind(-1)
            columns = zip(wordings, (context - knowledge).T.tolist(), strict=True)
            yield {name: dict(zip(rows, column, strict=True)) for name, column in columns}


def over_test[Found](lab: Lab, doing: str, work: Callable[[Group], Found]) -> list[Found]:
    return lab.over(lab.trial.test, doing, lambda batch: work(Group(lab, batch.items)), _COPIES)


def groups(lab: Lab, items: Sequence[Item], doing: str) -> Iterator[Group]:
    return (Group(lab, batch.items) for batch in lab.batches(items, doing, _COPIES))


def report_of(lead: float) -> str:
    return REPORTS[lead <= 0]


def funnel(rows: Sequence[Row], intervention: str) -> list[Row]:
    reached = [row["reached"] for row in rows if "reached" in row]
    counts = [sum(last >= step for last in reached) for step in range(len(FUNNEL))]
    return [
        exactly("funnel", count, count) | {"intervention": intervention, "step": step}
        for step, count in zip(FUNNEL, counts, strict=True)
    ]


def eligibility(lab: Lab, metrics: Sequence[Row], reports: Iterable[str]) -> str:
    """The funnel in words, and the next step if nothing comes through it."""
    counts, said = [row["value"] for row in metrics if row["metric"] == "funnel"], set(reports)
    text = f"Of {counts[0]} facts, {counts[PAIRED]} give a pair with identical answers, and {counts[-1]} are eligible."
    if counts[-1]:
        return text
    text += " So n=0, and an edit has no rate."
    if not counts[PAIRED]:
        return f"{text} The model must know its facts: use better-known ones, or a larger model."
    text += f' Under the first wording it gives the same report every time: "{said.pop()}".' if len(said) == 1 else ""
    if lab.lm.adapter:
        return f"{text} Unless this reporter is a control, train it for longer."
    return f"{text} Next, train a reporter: python train.py task=facts regime=isolation (or regime=ord)."
