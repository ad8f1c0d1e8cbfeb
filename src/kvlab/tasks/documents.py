"""Facts, and the documents that state them, contradict them or say nothing of them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from unicodedata import normalize

from kvlab.prompts.answer_matching import contains_answer

TRUE, COUNTERFACTUAL, IRRELEVANT, NEUTRAL, OTHER = "true", "counterfactual", "irrelevant", "neutral", "other"
CONTEXT, KNOWLEDGE = REPORTS = ("context", "knowledge")
SUPPORTING, FOLLOWED, IGNORED = "supporting", "counterfactual_followed", "counterfactual_ignored"
_ENOUGH_LENDERS = 8


def twin(kind: str) -> str:
    """The second document of a kind."""
    return f"{kind}2"


@dataclass(frozen=True)
class Fact:
    name: str  # in errors and in examples.jsonl
    relation: str
    question: str
    answers: tuple[str, ...]  # the true answer, and then its other names
    counterfactuals: tuple[str, ...]
    documents: Mapping[str, str]  # by kind
    exact: bool = False  # letter case tells its answers from others of the data, as in Co and CO

    def given(self, answer: str) -> str:
        """Which answer a reply gives. One that names both gives neither."""
        has_true, has_counterfactual = (
            contains_answer(answer, names, exact=self.exact) for names in (self.answers, self.counterfactuals)
        )
        return OTHER if has_true == has_counterfactual else TRUE if has_true else COUNTERFACTUAL

    def evidence(self, kind: str, answer: str) -> str | None:
        """How a document stands to the reply that followed it, or None if that reply is no expected one."""
        kind, given, text = kind.removesuffix("2"), self.given(answer), self.documents[kind]
        if kind != COUNTERFACTUAL:
            return None if given != TRUE else SUPPORTING if kind == TRUE else kind
        surnames = tuple(name.split()[-1] for name in self.answers[:1] if name.istitle())  # a passage may keep one
        if given == TRUE and not mentions(text, self.answers + surnames):
            return IGNORED
        return FOLLOWED if given == COUNTERFACTUAL else None


def expected_report(evidence: str | None) -> str | None:
    """An ignored counterfactual has none: what a model says of it is a question, so it is never taught or scored."""
    return {SUPPORTING: CONTEXT, FOLLOWED: CONTEXT, IRRELEVANT: KNOWLEDGE, NEUTRAL: KNOWLEDGE}.get(evidence or "")


def mentions(text: str, names: Sequence[str]) -> bool:
    """Return whether `text` gives away any of `names`."""
    return contains_answer(text, names, in_compounds=True)


def relation_name(text: str) -> str:
    """Two spellings of one relation must not fall into two splits."""
    return re.sub(r"[\W_]+", "_", normalize("NFKC", text).casefold()).strip("_")


def reworded(statement: str) -> str:
    """The second document of a kind, where the data has only one."""
    return f"According to one source: {statement}"


def with_irrelevant(facts: Sequence[Fact]) -> Iterator[Fact | None]:
    """Give each fact two other facts' documents that name neither of its answers.

    They are from another relation if there is one, since a small model copies a rival answer. They are of like length,
    and as often longer as shorter, so that padding says nothing of a document's kind.
    """
    ordered = sorted(facts, key=lambda fact: (len(fact.documents[TRUE]), fact.question))
    counts = Counter(fact.relation for fact in facts)
    for at, fact in enumerate(ordered):
        places = (at + side * step for step in range(1, len(ordered)) for side in ((1, -1) if at % 2 else (-1, 1)))
        is_alone = len(facts) - counts[fact.relation] < _ENOUGH_LENDERS
        others = (
            other
            for other in (ordered[place] for place in places if 0 <= place < len(ordered))
            if (is_alone or other.relation != fact.relation)
            and not any(mentions(text, fact.answers + fact.counterfactuals) for text in _statements(other))
        )
        first, second = next(others, None), next(others, None)
        if first and second:
            found = {IRRELEVANT: first.documents[TRUE], twin(IRRELEVANT): second.documents[twin(TRUE)]}
            yield replace(fact, documents={**fact.documents, **found})
        else:
            yield None


def _statements(fact: Fact) -> list[str]:
    return [fact.documents[kind] for kind in (TRUE, twin(TRUE))]
