"""A user's own examples, one flat record each."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from kvlab.errors import KvlabError, require_count, unknown
from kvlab.tasks.base import SPLIT_NAMES, SPLITS, Task
from kvlab.tasks.examples import Example, Question, fingerprint, hash_context
from kvlab.tasks.records import Record, field_name, read_records
from kvlab.tasks.splitting import shuffle_by_content, split_in_halves
from kvlab.tasks.transcripts import Transcripts

_VAL_SHARE, _TEST_SHARE = 0.1, 0.2


class FileTask(Task):
    """`spans` names the fields that make the context, one line each; `question` and `answer` follow.

    `donor_<field>` gives a donor's text where it differs, and `donor_answer` its answer. `path` may also be a list of
    dicts, a DataFrame or a Dataset. An isolated reader sees `operation_span`, by default the last.
    """

    whole_word = True
    donor_advice = "fill in donor_<field> and donor_answer"

    def __new__(cls, path: Any = None, spans: Any = None, *, seed: int = 0, **settings: Any) -> Any:
        """With no spans, the records are chat transcripts."""
        if spans is None and path is not None:
            if settings.get("instruction"):
                raise KvlabError("Transcripts are read as they are. Leave out task.instruction, or give task.spans.")
            return Transcripts(path, seed=seed)
        return super().__new__(cls)

    def __init__(
        self,
        path: str | Path | pd.DataFrame | Iterable[Mapping[str, Any]],
        spans: Sequence[str] | None = None,
        *,
        operation_span: str | None = None,
        max_candidates: int = 16,
        keeps_file_order: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        require_count("task.max_candidates", max_candidates, least=2)
        self.spans = [str(name) for name in ([spans] if isinstance(spans, str) else spans or ())]
        columns = [field_name(name) for name in self.spans]
        if not columns or len(set(columns)) < len(columns) or {"question", "answer"} & set(columns):
            raise KvlabError("task.spans lists the context's fields once each, without question or answer: [state,op].")
        if self.instruction and "instruction" in self.spans:
            raise KvlabError("Both task.instruction and a field are called instruction. Use one of them.")
        self.operation_span = operation_span or self.spans[-1]
        self.max_candidates, self.keeps_file_order = max_candidates, keeps_file_order

        records = read_records(path, [*columns, "question", "answer"])
        self._answers = sorted({record.fields["answer"].strip() for record in records})
        self.rows = _group_mirrored([self._example(record) for record in records])
        # A row is known by its context and by its fields, so that other spans of the same file don't make it new.
        self._marks = {
            row.name: (hash_context(row.spans), fingerprint(sorted(filter(_is_own, record.fields.items()))))
            for row, record in zip(self.rows, records, strict=True)
        }
        self._stated_splits = any(record.fields.get("split") for record in records)
        self._splits = [_stated_split(record) for record in records] if self._stated_splits else self._draw_splits()
        first_split: dict[str, str] = {}
        for row, split in zip(self.rows, self._splits, strict=True):
            if first_split.setdefault(row.unit, split) != split:
                raise KvlabError(
                    f"{row.name}: this context is also in the split {first_split[row.unit]}. Keep it in one."
                )

    def make_examples(self, split: str) -> list[Example]:
        examples = [row for row, its in zip(self.rows, self._splits, strict=True) if its == split]
        if not examples:
            fix = f"Give some rows split={split}." if self._stated_splits else "Give at least three different contexts."
            raise KvlabError(f"The data has no {split} rows. {fix}")
        return examples if self.keeps_file_order else shuffle_by_content(examples)

    def list_answers(self, examples: Sequence[Example]) -> Collection[str]:
        return super().list_answers(self.rows)

    def training_fingerprints(self) -> list[str]:
        return sorted(
            {mark for split in ("train", "val") for row in self.examples(split) for mark in self._marks[row.name]}
        )

    def held_out(self, split: str, seen: Collection[str], with_fit: bool) -> tuple[list[Example], list[Example]]:
        """Outside training, every row that the reader never met is a test row, unless the file states splits."""
        if split != "test":
            return super().held_out(split, seen, with_fit)
        pool = self.examples("test") if self._stated_splits else self.rows
        unseen = [row for row in pool if not any(mark in seen for mark in self._marks[row.name])]
        if not unseen:
            raise KvlabError("This reader met every one of these rows in training. Give it a file with new rows.")
        if with_fit and self._stated_splits and "val" in self._splits:
            return self.examples("val"), unseen
        return split_in_halves(unseen) if with_fit else ([], unseen)

    def num_examples(self, split: str) -> int:
        return len(self.rows) if split == "test" else super().num_examples(split)

    def donor_was_seen(self, example: Example, seen: Collection[str]) -> bool:
        return example.donor is not None and hash_context(example.donor) in seen

    def _example(self, record: Record) -> Example:
        place, fields = record
        for name in fields:
            if name.startswith("donor_") and name.removeprefix("donor_") not in fields:
                own = [name for name in fields if not name.startswith("donor_")]
                raise KvlabError(
                    f"{place}: {name!r} is the donor's text for no field. {unknown('field', name[6:], own)}"
                )
        if fields.get("donor_question", "") not in ("", fields["question"]):
            raise KvlabError(f"{place}: the field 'donor_question' differs, but a donor is asked the same question.")
        spans = {name: fields[field_name(name)] + "\n" for name in self.spans}
        changed = {name: text + "\n" for name in self.spans if (text := fields.get(f"donor_{field_name(name)}"))}
        answer, donor_answer = fields["answer"].strip(), fields.get("donor_answer", "").strip()

        drawn = Random(fingerprint(spans)).sample(self._answers, min(self.max_candidates, len(self._answers)))
        words = list(dict.fromkeys(filter(None, [answer, donor_answer, *drawn])))[: self.max_candidates]
        prefix = fields.get("answer_prefix", "")
        space = "" if self.chat and not prefix else " "
        candidates = tuple(space + word for word in words)
        question = Question(
            fields["question"],
            space + answer,
            "all",
            candidates,
            space + donor_answer if donor_answer else None,
            prefix,
        )
        return Example(place, spans, (question,), {**spans, **changed} if changed else None, hash_context(spans))

    def _draw_splits(self) -> list[str]:
        """By context, and the same for every seed."""
        units = sorted({row.unit for row in self.rows}, key=fingerprint)
        tests, vals = (max(1, round(share * len(units))) for share in (_TEST_SHARE, _VAL_SHARE))
        order = ["test"] * tests + ["val"] * vals + ["train"] * len(units)
        split_of = dict(zip(units, order, strict=False))
        return [split_of[row.unit] for row in self.rows]


def _is_own(field: tuple[str, str]) -> bool:
    return field[0] != "split" and not field[0].startswith("donor_")


def _group_mirrored(rows: list[Example]) -> list[Example]:
    """Two rows that are each other's donor are one observation, not two."""
    pairs = {(row.unit, hash_context(row.donor)) for row in rows if row.donor}
    linked = DisjointSet(row.unit for row in rows)
    for own, other in pairs:
        if (other, own) in pairs:
            linked.merge(own, other)
    names = {unit: first for group in linked.subsets() for first in [min(group)] for unit in group}
    return [replace(row, group=names[row.unit]) for row in rows]


def _stated_split(record: Record) -> str:
    name = record.fields.get("split", "").strip().casefold()
    if name not in SPLIT_NAMES:
        raise KvlabError(f"{record.place}: {unknown('split', name, SPLITS)}")
    return SPLIT_NAMES[name]
