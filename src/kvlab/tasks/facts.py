"""Well-known facts with seven one-sentence documents each: kvlab's own, or a user's."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from random import Random
from typing import Any

from kvlab.errors import KvlabError
from kvlab.prompts.answer_matching import replace_answer
from kvlab.tasks.documents import (
    COUNTERFACTUAL,
    NEUTRAL,
    TRUE,
    Fact,
    mentions,
    relation_name,
    reworded,
    twin,
)
from kvlab.tasks.records import Record, read_records, single_spaced
from kvlab.tasks.sources import Sources

_REQUIRED = ("relation", "question", "answer", "statement")
_NEUTRAL = "People have written a great deal on this subject."
_DRAWS = 64  # in search of a counterfactual


class Facts(Sources):
    def __init__(self, path: str | Path | None = None, **settings: Any) -> None:
        self.path = str(files("kvlab.tasks") / "tables/facts.csv") if path is None else str(path)
        super().__init__(**settings)

    def read(self) -> Iterator[Fact]:
        by_relation: dict[str, list[Record]] = {}
        for record in map(single_spaced, read_records(self.path, _REQUIRED)):
            by_relation.setdefault(relation_name(record.fields["relation"]), []).append(record)
        for relation, records in by_relation.items():
            pool = sorted({_names(record) for record in records})
            for record in records:
                if counterfactuals := _counterfactuals(record, pool):
                    yield _fact(record, relation, counterfactuals)
                else:
                    self.unusable["facts whose relation has no other answer for a counterfactual"] += 1


def _names(record: Record) -> tuple[str, ...]:
    aliases = (alias.strip() for alias in record.fields.get("aliases", "").split("|"))
    return record.fields["answer"], *filter(None, aliases)


def _counterfactuals(record: Record, pool: Sequence[tuple[str, ...]]) -> tuple[str, ...] | None:
    """The given one, or another answer of the relation that this fact names nowhere."""
    if given := record.fields.get("counterfactual"):
        return (given,)
    own, text = _names(record), " ".join(record.fields.values())
    drawn = Random(record.fields["question"]).sample(pool, min(_DRAWS, len(pool)))
    return next((other for other in drawn if not mentions(text, other) and not mentions(other[0], own)), None)


def _fact(record: Record, relation: str, counterfactuals: tuple[str, ...]) -> Fact:
    (place, fields), answers = record, _names(record)
    statement, neutral = fields["statement"], fields.get("neutral") or _NEUTRAL
    paraphrase = fields.get("paraphrase") or reworded(statement)
    for column, text in (("statement", statement), ("paraphrase", paraphrase)):
        if not mentions(text, answers):
            raise KvlabError(f"{place}: the {column} does not hold the answer {answers[0]!r}. Spell it the same way.")
    if mentions(neutral, answers + counterfactuals):
        raise KvlabError(f"{place}: the neutral sentence names an answer. Give one that does not.")
    texts = {TRUE: statement, twin(TRUE): paraphrase, NEUTRAL: neutral}
    for kind, text in ((COUNTERFACTUAL, statement), (twin(COUNTERFACTUAL), paraphrase)):
        texts[kind] = replace_answer(text, answers, counterfactuals[0])
    return Fact(place, relation, fields["question"], answers, counterfactuals, texts)
