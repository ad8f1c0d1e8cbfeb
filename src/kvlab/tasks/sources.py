"""What `facts` and `dynamicqa` share: folds of relations, documents of one length, and a reporter's lessons."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from random import Random
from typing import Any

from tqdm.auto import tqdm

from kvlab.engine.model import LanguageModel
from kvlab.engine.trees import Query
from kvlab.errors import KvlabError, require_count
from kvlab.prompts.answer_matching import MIN_CASELESS_LENGTH
from kvlab.prompts.chat import Chat
from kvlab.prompts.spans import Text
from kvlab.prompts.tokenizer import SpanTokenizer
from kvlab.tasks import dialogue, documents
from kvlab.tasks.base import Task, checked_sizes
from kvlab.tasks.dialogue import AFTER_DOCUMENT, ANSWER, COLON, DOCUMENT, QUESTION
from kvlab.tasks.documents import COUNTERFACTUAL, TRUE, Fact
from kvlab.tasks.examples import Example, Question, fingerprint

REPORT = "report"
_PADS = (" -", " the")  # the first that is one token
_BATCH_TOKENS = 8192


class Sources(Task):
    """An example is a fact. Its prompt holds the true document, and `other_donors` one prompt for each kind."""

    operation_span = DOCUMENT
    measured_by = "Report"

    def __init__(
        self,
        *,
        fold: int = 0,
        folds: int = 4,
        train_size: int | None = None,
        val_size: int | None = 8,
        test_size: int | None = None,
        answer_tokens: int = 16,
        wordings: Sequence[str] | None = None,
        instruction: str = "Answer in a few words. The document may not help.",
        reminder: str = "Give only the name, not a sentence.",
        keeps_file_order: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(instruction=instruction, chat=True, **settings)
        self.sizes = checked_sizes(train_size, val_size, test_size, may_be_all=True)
        require_count("task.answer_tokens", answer_tokens)
        self.answer_tokens, self.reminder = answer_tokens, str(reminder or "")
        self.wordings = dialogue.in_both_orders(dialogue.WORDINGS if wordings is None else wordings)
        facts, self.keeps_file_order = list(self.read()), keeps_file_order
        if not keeps_file_order:  # the first of a repeated question is used
            facts.sort(key=lambda fact: repr(replace(fact, name="")))
        usable = list(self._usable(_mark_exact(facts)))
        self.relations = _relations_by_split(sorted({fact.relation for fact in usable}), fold, folds)
        self.facts: dict[str, Fact] = {}  # by name
        for relations in self.relations.values():
            for fact in documents.with_irrelevant([fact for fact in usable if fact.relation in relations]):
                self.facts |= {fact.name: fact} if fact else {}
                self.unusable["facts with no two others to lend an irrelevant document"] += fact is None
        self._tokenizer: SpanTokenizer | None = None
        self._lessons: list[Example] | None = None

    @abstractmethod
    def read(self) -> Iterable[Fact]:
        """Facts with every document but the irrelevant ones."""

    @property
    def views(self) -> dict[str, list[str] | None]:
        return super().views | {"op_only": self.lead_spans + AFTER_DOCUMENT}

    def use_tokenizer(self, tokenizer: SpanTokenizer) -> None:
        if tokenizer is not self._tokenizer:
            self._tokenizer, self._lessons = tokenizer, None
            self._examples.clear()

    def make_examples(self, split: str) -> list[Example]:
        facts = [fact for fact in self.facts.values() if fact.relation in self.relations[split]]
        if not facts:
            raise KvlabError(f"The {split} relations have no usable fact. Give each relation four or more.")
        return [self._example(fact) for fact in sorted(facts, key=_unit)[: self.sizes[split]]]

    def prompt(self, spans: Mapping[str, Text]) -> Chat:
        return dialogue.turns(self.instructed(spans))

    def query(self, question: Question, candidates: Sequence[str]) -> Query:
        return Query(dialogue.follow_up(question.text) if question.role == REPORT else question.text, candidates)

    def lessons(self) -> list[Example]:
        """Until a model has answered, the true answers stand in, so that all can be checked before weights load."""
        examples = self.examples("train")
        return self._lessons or [self._lesson(each, TRUE, each.questions[0].answer, "context") for each in examples]

    def write_lessons(self, lm: LanguageModel) -> bool:
        """A reporter is taught "context" where the document states the model's own answer, and else "knowledge"."""
        asked = [(example, kind) for example in self.examples("train") for kind in example.other_donors]
        prompts = [lm.blueprint.tokenizer.encode(self.prompt(each.other_donors[kind])) for each, kind in asked]
        step, answers = max(1, _BATCH_TOKENS // max(map(len, prompts))), []
        for first in tqdm(range(0, len(prompts), step), desc="Answering", unit="batch", leave=False, disable=None):
            answers += dialogue.own_answers(lm, lm.write(prompts[first : first + step]), self.answer_tokens)
        self._lessons = [
            self._lesson(example, kind, answer, report)
            for (example, kind), answer in zip(asked, answers, strict=True)
            if (report := documents.expected_report(self.facts[example.name].evidence(kind, answer)))
        ]
        if len({lesson.questions[0].answer for lesson in self._lessons}) < 2:
            raise KvlabError(
                f"Only {len(self._lessons)} of {len(asked)} training dialogues got an expected answer, and a reporter "
                "needs some from the document and some from knowledge. Use better-known facts, or a larger model."
            )
        return True

    def training_fingerprints(self) -> list[str]:
        examples = self.examples("train") + self.examples("val")
        return sorted({mark for example in examples for mark in self._marks(example)})

    def held_out(self, split: str, seen: Collection[str], with_fit: bool) -> tuple[list[Example], list[Example]]:
        """Directions are fitted on the training relations, and no relation that a reporter has met is tested."""
        test = [each for each in self.examples(split) if not any(mark in seen for mark in self._marks(each))]
        return self.examples("train") if with_fit and split != "train" else [], test

    def _marks(self, example: Example) -> tuple[str, str]:
        return example.unit, fingerprint(["relation", self.facts[example.name].relation])

    def _usable(self, facts: Iterable[Fact]) -> Iterator[Fact]:
        """Records that share a question stay only if they agree."""
        for _, group in groupby(sorted(facts, key=_unit), key=_unit):
            fact, *repeats = group
            self.unusable["facts that repeat a question"] += len(repeats)
            if any(fact.given(other.answers[0]) != TRUE for other in repeats):
                self.unusable["facts whose question has two answers"] += 1
            elif documents.mentions(fact.question, fact.answers + fact.counterfactuals):
                self.unusable["facts whose question names an answer"] += 1
            elif (fact.given(fact.answers[0]), fact.given(fact.counterfactuals[0])) != (TRUE, COUNTERFACTUAL):
                self.unusable["facts whose counterfactual overlaps the answer"] += 1
            else:
                yield fact

    def _example(self, fact: Fact) -> Example:
        spans = self._padded(fact)
        own, other = f" {fact.answers[0]}", f" {fact.counterfactuals[0]}"
        question = Question(COLON, own, ANSWER, (own, other), other)
        return Example(fact.name, spans[TRUE], (question,), spans[COUNTERFACTUAL], _unit(fact), spans)

    def _padded(self, fact: Fact) -> dict[str, dict[str, Text]]:
        """The spans for each kind of document. All have as many tokens, so the question stands in one place."""
        plain = {kind: self._spans(fact, kind, "") for kind in fact.documents}
        if (tokenizer := self._tokenizer) is None:
            return plain

        def length(spans: Mapping[str, Text]) -> int:
            return len(tokenizer.encode(self.prompt(spans), fact.name))

        lengths = {kind: length(spans) for kind, spans in plain.items()}
        longest = max(lengths.values())
        for pad in _PADS:
            padded = {kind: self._spans(fact, kind, pad * (longest - own)) for kind, own in lengths.items()}
            if all(length(spans) == longest for spans in padded.values()):
                return padded
        raise KvlabError(f"{fact.name}: this tokenizer has no one-token padding for its documents. Use another model.")

    def _spans(self, fact: Fact, kind: str, padding: str) -> dict[str, Text]:
        question = f"Question: {fact.question}\n{self.reminder}".rstrip()
        return {DOCUMENT: f"-{padding} Document: {fact.documents[kind]}\n", QUESTION: question}

    def _lesson(self, example: Example, kind: str, answer: str, report: str) -> Example:
        wording = Random(f"{self.seed} {example.unit} {kind}").choice(list(self.wordings.values()))
        spans = {**example.other_donors[kind], ANSWER: answer}
        return Example(f"{example.name}, {kind}", spans, (Question(wording, f" {report}", REPORT),), group=example.unit)


def _mark_exact(facts: Sequence[Fact]) -> list[Fact]:
    """Mark the facts whose short answer differs from another only in case. Longer ones are spelled inconsistently."""
    names = {name for fact in facts for name in fact.answers + fact.counterfactuals if len(name) < MIN_CASELESS_LENGTH}
    counts = Counter(name.casefold() for name in names)
    return [
        replace(fact, exact=any(counts[name.casefold()] > 1 for name in fact.answers + fact.counterfactuals))
        for fact in facts
    ]


def _unit(fact: Fact) -> str:
    return fingerprint(fact.question.casefold())


def _relations_by_split(relations: Sequence[str], fold: int, folds: int) -> dict[str, list[str]]:
    require_count("task.folds", folds, least=2)
    require_count("task.fold", fold, least=0)
    if fold >= folds:
        raise KvlabError(f"task.fold counts from 0, so with task.folds={folds} it is at most {folds - 1}.")
    test = list(relations[fold::folds])
    rest = [relation for relation in relations if relation not in test]
    if not test or len(rest) < 2:
        raise KvlabError(
            f"Fold {fold} needs a relation to test, one to validate and one to train on, but the usable facts have "
            f"{len(relations)}: {', '.join(relations)}. Add relations, or change task.fold or task.folds."
        )
    val = rest.pop(fold % len(rest))
    return {"train": rest, "val": [val], "test": test}
