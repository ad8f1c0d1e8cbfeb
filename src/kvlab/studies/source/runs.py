"""The study's commands. Each fold holds out other relations, and has reporters of its own."""

from collections.abc import Iterator
from dataclasses import replace

from kvlab.studies.base import Run
from kvlab.tasks.dynamicqa import PARTS

MODELS = {"cpu": ("smollm2_360m",), "paper": ("olmo3_7b", "qwen3_8b", "olmo3_32b", "qwen3_32b")}
BASE, ISOLATION, ORD = READERS = ("base", "isolation", "ord")
FACTS = "facts"
_FOLDS = range(4)
_STRENGTHS = "intervention.strengths=[1,0.5,2,4]"  # the claims are about the first
_TRACE, _STEERING = ((f"intervention={name}", _STRENGTHS) for name in ("source_trace", "answer_steering"))
_NO_BASE = "with_base=false"


def runs(size: str, model: str) -> list[Run]:
    if size == "paper":  # these models have reports of their own
        parts = {"main": [run for fold in _FOLDS for run in _untrained(fold)], "reporters": list(_reporters(0))}
    else:
        first, *others = ([*_untrained(fold), *_reporters(fold)] for fold in _FOLDS)
        parts = {"main": first, "folds": [run for some in others for run in some]}
    for part in PARTS:
        parts[part] = [_dynamicqa(part, reader) for reader in ([BASE] if size == "paper" else [BASE, ORD])]
    return [replace(run, part=part) for part, some in parts.items() for run in some]


def _untrained(fold: int) -> Iterator[Run]:
    task, labels = ("task=facts", f"task.fold={fold}"), {"reader": BASE, "task": FACTS, "fold": fold}
    yield Run(f"base{fold}", "evaluate", (*task, *_TRACE), labels)
    yield Run(f"steering{fold}", "intervene", (*task, *_STEERING), labels)


def _reporters(fold: int) -> Iterator[Run]:
    for reader in (ISOLATION, ORD):
        name, labels = f"{reader}{fold}", {"reader": reader, "task": FACTS, "fold": fold}
        yield Run(name, "train", ("task=facts", f"task.fold={fold}", f"regime={reader}", _NO_BASE), labels)
        yield Run(f"{name}_trace", "intervene", _TRACE, labels, name)


def _dynamicqa(part: str, reader: str) -> Run:
    arguments, labels = ("task=dynamicqa", f"task.part={part}", *_TRACE, _NO_BASE), {"reader": reader, "task": part}
    return Run(
        f"{part}_{reader}", "evaluate", arguments, labels | {"fold": 0}, None if reader == BASE else f"{reader}0"
    )
