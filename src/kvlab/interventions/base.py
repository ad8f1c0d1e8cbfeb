"""What all interventions share: choosing examples, checking them, and turning scores into rows."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar

from kvlab.analysis.metrics import Row, exactly
from kvlab.engine.adapter import AdapterSpec
from kvlab.engine.architecture import Indices
from kvlab.engine.loading import Blueprint
from kvlab.engine.model import LanguageModel
from kvlab.engine.store import Store
from kvlab.engine.trees import Query, grow_tree
from kvlab.errors import KvlabError, require_choice, require_count, require_flag, require_seed
from kvlab.interventions.ledger import Ledger
from kvlab.interventions.trial import Item, Lab, Trial
from kvlab.interventions.wording import numbered
from kvlab.prompts.answer_matching import find_ambiguous_answers
from kvlab.prompts.tokens import Tokens, through
from kvlab.reporting.result import Result, SamplePrompt
from kvlab.tasks.base import Task
from kvlab.tasks.examples import Example, Question
from kvlab.tasks.splitting import exclude_shared_contexts, shuffle_by_content


@dataclass(kw_only=True)
class Intervention(ABC):
    """A subclass says how to `measure`, and may `check` its settings while that is still cheap."""

    name: str = ""  # in results; by default the class's
    span: str | Sequence[str] | None = None  # by default the task's operation
    view: str | None = None  # one of the task's; by default the one that the reader was trained under
    roles: Sequence[str] | None = None  # of the questions to ask; by default those that the task trains on
    limit: int | None = None  # the most examples to use from a split
    seed: int = 0

    subject: ClassVar[str] = "reader"  # what its findings are about
    unused: ClassVar[Sequence[str]] = ()  # of the settings above; with no view, nothing is hidden
    asks_every_role: ClassVar[bool] = False  # by default, also those that the task does not train on
    needs_questions: ClassVar[bool] = True
    talks_itself: ClassVar[bool] = False  # it has no use for the replies that a task would let the model give
    needs_donor: ClassVar[bool] = False
    needs_fit: ClassVar[bool] = False  # it chooses something on one split, and reports on another

    def __post_init__(self) -> None:
        self.name = self.name or re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()
        require_seed(self.seed)
        for setting in fields(self):
            if setting.type is bool:
                require_flag(setting.name, getattr(self, setting.name))

    def run(self, lm: LanguageModel, task: Task, split: str = "test") -> Result:
        if not (isinstance(lm, LanguageModel) and isinstance(task, Task)):
            raise KvlabError("Call run(lm, task), with lm from kvlab.load(...) and a task such as kvlab.FileTask(...).")
        return self.perform(
            lm, self.prepare(lm.blueprint, task, lm.adapter.spec if lm.adapter else None, split), Store()
        )

    def prepare(self, blueprint: Blueprint, task: Task, reader: AdapterSpec | None, split: str = "test") -> Trial:
        task.use_tokenizer(blueprint.tokenizer)
        for setting in self.unused:
            if getattr(self, setting) is not None:
                raise KvlabError(f"{self.name} has no use for intervention.{setting}. Leave it out.")
        own_view = reader.view if reader and "view" not in self.unused else "open"
        trial = Trial(blueprint, task, self.view or own_view, reader)
        require_choice("view", trial.view, task.views)
        if self.limit is not None:
            require_count("intervention.limit", self.limit)
        seen = set(reader.seen) if reader and split == "test" else set()
        fit, test = task.held_out(split, seen, self.needs_fit)
        trial.left_out["kept for training or validation"] = max(0, task.num_examples(split) - len(fit) - len(test))
        trial.left_out.update(task.unusable if split == "test" else ())
        for role in self.roles or ():
            require_choice("role", role, dict.fromkeys([*(task.train_roles or ()), *_roles(test)]))
        trial.ambiguous_answers = find_ambiguous_answers(task.list_answers(fit + test))
        if not task.is_randomly_ordered:
            fit, test = shuffle_by_content(fit, self.seed), shuffle_by_content(test, self.seed)
        example_count, unit_count = len(fit) + len(test), len({example.unit for example in fit + test})
        if self.needs_fit and self.needs_donor:
            fit, test = exclude_shared_contexts(fit, test)
            trial.left_out["that share a context across the fit and test sets"] = example_count - len(fit) - len(test)
        fit, test = self.select_examples(trial, fit, test)
        trial.fit, trial.test = self._choose(trial, fit, set()), self._choose(trial, test, seen)
        if self.needs_fit and unit_count == 1 < example_count:
            raise KvlabError(
                f"{self.name} fits on some contexts and tests on others, but all {example_count} examples share one "
                "context, or are each other's donors. Add examples with other contexts."
            )
        if not trial.test or (self.needs_fit and not trial.fit):
            reasons = "; ".join(f"{count} {reason}" for reason, count in (+trial.left_out).items())
            need = "two or more usable examples, to fit on some and test on others" if self.needs_fit else "an example"
            advice = " Give as donor_answer what the donor's text points to." * ("same answer" in reasons)
            raise KvlabError(f"{self.name} needs {need}. Left out: {reasons or 'none'}.{advice}")
        self.check(trial)
        return trial

    def perform(self, lm: LanguageModel, trial: Trial, store: Store, ledger: Ledger | None = None) -> Result:
        if not self.talks_itself:
            trial = replace(
                trial, fit=self._completed(lm, trial, trial.fit), test=self._completed(lm, trial, trial.test)
            )
        if lm.adapter is None:  # an adapter that was not trained on word ends is scored on the answer's tokens alone
            trial = replace(trial, fit=_match_replies(trial.fit), test=_match_replies(trial.test))
        result = self.measure(Lab(lm, trial, store, ledger or Ledger()))
        result.metrics += [self.left_out(reason, count) for reason, count in (+trial.left_out).items()]
        result.provenance = lm.blueprint.provenance() | {"seed": trial.task.seed}
        result.prompt = SamplePrompt.of(trial.test[0].prompt, trial.blueprint.tokenizer, trial.task.views)
        return result.labelled(
            "trained" if lm.adapter else "base", self.subject if lm.adapter or self.subject == "reader" else "model"
        )

    def check(self, trial: Trial) -> None:  # noqa: B027
        """Refuse bad settings. No weights are loaded yet."""

    @abstractmethod
    def measure(self, lab: Lab) -> Result: ...

    def left_out(self, reason: str, count: int) -> Row:
        return exactly("left_out", count, count) | {"reason": reason, "intervention": self.name}

    def own_span(self, trial: Trial) -> str | Sequence[str]:
        return trial.task.operation_span if self.span is None else self.span

    def site_in_words(self, trial: Trial, layers: Indices) -> str:
        where = "" if layers is None else f" in {numbered('layer', trial.blueprint.architecture.layers(layers))}"
        return f"{self.own_span(trial)!r}{where}"

    def donor_differs(self, trial: Trial, prompt: Tokens, donor: Tokens) -> bool:
        """Entries depend only on the tokens up to them, so an edit from a like donor would change nothing."""
        span = self.own_span(trial)
        return through(prompt, span) != through(donor, span)

    def select_examples(
        self, trial: Trial, fit: list[Example], test: list[Example]
    ) -> tuple[list[Example], list[Example]]:
        """Return the examples that can be compared with one another, before `limit` applies. Count out the others."""
        return fit, test

    def restated(self, example: Example, task: Task) -> Example | str:
        """The example as this intervention needs it, or the reason to leave it out."""
        return example

    def asks(self, question: Question, task: Task) -> bool:
        roles = self.roles or (None if self.asks_every_role else task.train_roles)
        return roles is None or question.role in roles

    def candidates(self, question: Question) -> list[str]:
        """The answers to score: the question's own, then the donor's."""
        return [question.answer, question.donor_answer or ""] if self.needs_donor else [question.answer]

    def encoded(self, example: Example, trial: Trial) -> Tokens:
        return trial.blueprint.tokenizer.encode(trial.task.prompt(example.spans), example.name)

    def _completed(self, lm: LanguageModel, trial: Trial, items: Sequence[Item]) -> list[Item]:
        examples = trial.task.completed(lm, [item.example for item in items])
        return [
            item if example is item.example else replace(item, example=example, prompt=self.encoded(example, trial))
            for item, example in zip(items, examples, strict=True)
        ]

    def _build_query(self, trial: Trial, question: Question) -> Query:
        answers = [question.answer.strip(), (question.donor_answer or "").strip()]
        query = trial.task.query(question, self.candidates(question))
        return replace(query, exact=query.exact or not trial.ambiguous_answers.isdisjoint(answers))

    def _choose(self, trial: Trial, examples: Sequence[Example], seen: Collection[str]) -> list[Item]:
        task, tokenizer = trial.task, trial.blueprint.tokenizer
        items: list[Item] = []
        for given in examples:
            example = self.restated(given, task)
            if isinstance(example, str):
                trial.left_out[example] += 1
                continue
            questions = [question for question in example.questions if self.asks(question, task)]
            reason = None if questions or not self.needs_questions else "with no question of the chosen roles"
            if self.needs_donor and not reason:
                reason = _donor_problem(example, questions, task, seen)
                differing = [question for question in questions if question.donor_answer != question.answer]
                if not reason:
                    trial.left_out["questions with the same answer in the donor"] += len(questions) - len(differing)
                questions = differing
            if reason or len(items) == self.limit:
                trial.left_out[reason or "beyond intervention.limit"] += 1
                continue
            prompt = self.encoded(example, trial)
            donor = None
            if self.needs_donor and example.donor:
                donor = tokenizer.encode(task.prompt(example.donor), f"The donor of {example.name}")
                if not self.donor_differs(trial, prompt, donor):
                    trial.left_out["whose donor is the same up to the end of the span"] += 1
                    continue
            queries = tuple(self._build_query(trial, question) for question in questions)
            # Both refuse a bad example now, by name.
            if queries:
                grow_tree(tokenizer, prompt, queries)
            prompt.positions([span for visible in task.views.values() for span in visible or ()])
            others = {
                name: tokenizer.encode(task.prompt(spans), f"The {name} donor of {example.name}")
                for name, spans in example.other_donors.items()
            }
            items.append(Item(example, tuple(questions), queries, prompt, donor, others))
        return items


def _match_replies(items: Sequence[Item]) -> list[Item]:
    return [
        replace(item, queries=tuple(replace(query, matches_reply=True) for query in item.queries)) for item in items
    ]


def _roles(examples: Sequence[Example]) -> list[str]:
    return [question.role for example in examples for question in example.questions]


def _donor_problem(example: Example, questions: Sequence[Question], task: Task, seen: Collection[str]) -> str | None:
    if example.donor is None:
        return f"with no donor ({task.donor_advice})"
    if any(question.donor_answer is None for question in questions):
        raise KvlabError(f"{example.name}: there is a donor, but the field 'donor_answer' is missing or empty. Add it.")
    if all(question.donor_answer == question.answer for question in questions):
        return "whose donor has the same answer"
    return "whose donor was met in training" if task.donor_was_seen(example, seen) else None
