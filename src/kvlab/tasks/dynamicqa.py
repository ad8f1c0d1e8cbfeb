"""DynamicQA (Marjanović et al., 2024): questions, Wikipedia passages, and entities to swap for the answers."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvlab.errors import require_choice
from kvlab.prompts.answer_matching import replace_answer
from kvlab.tasks.corpus import from_hub
from kvlab.tasks.documents import COUNTERFACTUAL, TRUE, Fact, mentions, relation_name, reworded, twin
from kvlab.tasks.examples import fingerprint
from kvlab.tasks.records import Record, read_records, single_spaced
from kvlab.tasks.sources import Sources

HUB_NAME = "copenlu/dynamicqa"
PARTS = ("static", "temporal", "disputable")
_FIELDS = ("question", "context", "obj", "replace_name")
_PLACEHOLDER = "[ENTITY]"
_GROUPS = 8  # stand in for relations, where the data names none


class DynamicQA(Sources):
    """Five documents for each record: two true, one counterfactual and two irrelevant."""

    def __init__(self, path: str | Path | None = None, part: str = "static", folds: int = 2, **settings: Any) -> None:
        require_choice("part of DynamicQA", part, PARTS)
        self.path, self.part = path, part
        super().__init__(folds=folds, **settings)

    def read(self) -> Iterator[Fact]:
        for place, fields in map(single_spaced, self._records()):
            question, passage, answer, other = (fields[name] for name in _FIELDS)
            if not (question and passage and answer and other):
                self.unusable["records with an empty field"] += 1
            elif not mentions(true := passage.replace(_PLACEHOLDER, answer), (answer,)):
                self.unusable["records whose passage does not hold the answer"] += 1
            else:
                # The answer may also stand where there is no placeholder.
                counterfactual = replace_answer(passage, (answer,), other).replace(_PLACEHOLDER, other)
                group = int(fingerprint(fields.get("subj") or question), 16) % _GROUPS
                relation = relation_name(fields.get("prop") or f"group {group}")
                texts = {TRUE: true, twin(TRUE): reworded(true), COUNTERFACTUAL: counterfactual}
                yield Fact(place, relation, question, (answer, *_aliases(fields)), (other,), texts)

    def _records(self) -> list[Record]:
        if self.path is None:
            splits = from_hub(HUB_NAME, self.part, f"{self.part}.csv")
            return read_records([record for split in splits.values() for record in split], _FIELDS, filled=False)
        path = Path(str(self.path)).expanduser()
        return read_records(path / f"{self.part}.csv" if path.is_dir() else path, _FIELDS, filled=False)


def _aliases(fields: dict[str, str]) -> list[str]:
    with suppress(ValueError, TypeError):  # the column is optional
        return [name for name in list.copy(json.loads(fields.get("possible_answers", ""))) if name.strip()]
    return []
