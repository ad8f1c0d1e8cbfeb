"""The examples of one intervention: chosen, counted and tokenized before any weights load."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from tqdm.auto import tqdm

from kvlab.analysis.metrics import Row
from kvlab.engine import views
from kvlab.engine.adapter import AdapterSpec
from kvlab.engine.cache import Cache
from kvlab.engine.conditions import Condition
from kvlab.engine.loading import Blueprint
from kvlab.engine.model import LanguageModel
from kvlab.engine.scoring import require_finite
from kvlab.engine.store import Store
from kvlab.engine.trees import Query
from kvlab.interventions.ledger import Ledger
from kvlab.prompts.spans import SINK
from kvlab.prompts.tokens import Tokens, select
from kvlab.tasks.base import Task
from kvlab.tasks.examples import Example, Question

_BATCH_EXAMPLES = 64
_BATCH_TOKENS = 8192


@dataclass(frozen=True)
class Item:
    example: Example
    questions: tuple[Question, ...]
    queries: tuple[Query, ...]  # the first candidate of each is its answer
    prompt: Tokens
    donor: Tokens | None
    other_donors: Mapping[str, Tokens]


@dataclass
class Trial:
    blueprint: Blueprint
    task: Task
    view: str
    reader: AdapterSpec | None = None
    fit: list[Item] = field(default_factory=list)  # to choose or fit on
    test: list[Item] = field(default_factory=list)  # to report on
    left_out: Counter[str] = field(default_factory=Counter)
    ambiguous_answers: set[str] = field(default_factory=set)  # they differ from another only in case or punctuation

    @cached_property
    def items(self) -> list[Item]:
        return self.fit + self.test

    def viewed(self, name: str | None = None) -> tuple[Condition, ...]:
        visible = self.task.views[name or self.view]
        return () if visible is None else (views.only(visible),)

    def require_visible(self, span: str | Sequence[str], unless: bool = False) -> None:
        """An edit that the reader can't see would report a zero that means nothing."""
        visible = self.task.views[self.view]
        for item in self.items:
            chosen = select([item.prompt], span)[0]
            if not (unless or visible is None or set(chosen) & set(item.prompt.positions([SINK, *visible]))):
                item.prompt.fail(f"The view {self.view} hides {span!r}, so no edit of it can show. Use view=open.")


@dataclass
class Batch[ItemT: Item]:
    items: Sequence[ItemT]
    write: Callable[[Sequence[Tokens]], Cache]

    @cached_property
    def cache(self) -> Cache:
        return self.write([item.prompt for item in self.items])

    @cached_property
    def donor(self) -> Cache:
        return self.write([item.donor for item in self.items if item.donor is not None])

    def other_donor(self, name: str) -> Cache:
        return self.write([item.other_donors[name] for item in self.items])

    @property
    def queries(self) -> list[tuple[Query, ...]]:
        return [item.queries for item in self.items]

    @cached_property
    def asked(self) -> list[tuple[Item, Question]]:
        """In the order of the rows of a score."""
        return [(item, question) for item in self.items for question in item.questions]

    @cached_property
    def labels(self) -> list[Row]:
        return [
            {
                "example": item.example.name,
                "unit": item.example.unit,
                "question": question.text,
                "answer": question.answer,
                "role": question.role,
            }
            | ({"answer_prefix": question.answer_prefix} if question.answer_prefix else {})
            for item, question in self.asked
        ]


@dataclass(frozen=True)
class Lab:
    """A trial, with the model that runs it."""

    lm: LanguageModel
    trial: Trial
    store: Store
    ledger: Ledger = field(default_factory=Ledger)

    def over[ItemT: Item, Found](
        self, items: Sequence[ItemT], doing: str, work: Callable[[Batch[ItemT]], Found], copies: int = 1
    ) -> list[Found]:
        """What `work` finds in each batch. A resumed run skips finished batches, and several processes share them."""
        return self.each(doing, _by_length(items, copies), lambda group: work(self._batch(group)))

    def rows[ItemT: Item](
        self, items: Sequence[ItemT], doing: str, work: Callable[[Batch[ItemT]], Iterable[Row]], copies: int = 1
    ) -> list[Row]:
        return [row for some in self.over(items, doing, lambda batch: list(work(batch)), copies) for row in some]

    def each[ItemT: Item, Found](
        self, doing: str, groups: Iterable[Sequence[ItemT]], work: Callable[[Sequence[ItemT]], Found]
    ) -> list[Found]:
        def identity(group: Sequence[Item]) -> object:
            return self._model, [(item.prompt.ids, item.donor and item.donor.ids, item.queries) for item in group]

        shown = self._shown(list(groups), doing)
        return self.ledger.map((partial(identity, group), partial(work, group)) for group in shown)

    def batches[ItemT: Item](self, items: Sequence[ItemT], doing: str, copies: int = 1) -> Iterator[Batch[ItemT]]:
        """For work that every process, and every attempt, does in full."""
        return map(self._batch, self._shown(_by_length(items, copies), doing))

    @cached_property
    def _model(self) -> object:
        weights = self.lm.adapter.weights.values() if self.lm.adapter else ()
        return self.lm.dtype, self.lm.base.weight_fingerprint, [each.detach()[:2, :2].tolist() for each in weights]

    def _batch[ItemT: Item](self, items: Sequence[ItemT]) -> Batch[ItemT]:
        return Batch(items, self._write)

    def _write(self, prompts: Sequence[Tokens]) -> Cache:
        cache = self.store.write(self.lm, prompts)
        require_finite(cache.entries[-1].values, self.lm.dtype)  # an overflow in any earlier layer reaches these
        return cache

    def _shown[ItemT: Item](self, groups: Sequence[Sequence[ItemT]], doing: str) -> Iterator[Sequence[ItemT]]:
        hidden = None if self.ledger.ranks.is_first else True
        with tqdm(total=sum(map(len, groups)), desc=doing, unit="example", leave=False, disable=hidden) as progress:
            for group in groups:
                yield group
                progress.update(len(group))


def _by_length[ItemT: Item](items: Sequence[ItemT], copies: int) -> list[list[ItemT]]:
    """Neighbours have like lengths and often a prefix in common. Each item takes `copies` of its prompt's room."""
    groups: list[list[ItemT]] = []
    for item in sorted(items, key=lambda item: (len(item.prompt), item.prompt.ids)):
        if not groups or len(groups[-1]) >= min(_BATCH_EXAMPLES, _BATCH_TOKENS // (copies * len(item.prompt))):
            groups.append([])
        groups[-1].append(item)
    return groups
