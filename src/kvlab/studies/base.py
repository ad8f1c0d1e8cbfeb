"""What a study is made of. Each one is a package beside this file that defines `STUDY`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvlab.analysis.metrics import Row, matching
from kvlab.reporting.plotting import Picture
from kvlab.reporting.tables import Table

MAIN = "main"


@dataclass(frozen=True)
class Run:
    """One command. `labels` are added to its metric rows; a `reader` among them names its trained reader."""

    name: str
    command: str
    arguments: Sequence[str]
    labels: Mapping[str, Any]
    after: str | None = None  # the run whose reader it uses
    part: str = MAIN


class Claim(NamedTuple):
    text: str
    paper: str  # as reported; empty for a question of our own
    ours: str | None  # None until its runs have finished
    holds: bool | None = None  # None is undecided


@dataclass(frozen=True)
class Evidence:
    """One model's finished runs."""

    folder: Path
    metrics: list[Row]
    finished: Sequence[str]

    def rows(self, run: str, **conditions: Any) -> list[Row]:
        return matching(self.metrics, run=run, **conditions)

    def examples(self, run: str) -> list[Row]:
        with (self.folder / run / "examples.jsonl").open(encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]

    def has(self, *runs: str) -> bool:
        return set(runs) <= set(self.finished)


type Outcome = tuple[str, bool | None]  # our figures in words, and the verdict


def decided(yes: bool, no: bool) -> bool | None:
    return True if yes else False if no else None


class Rule(NamedTuple):
    text: str
    paper: str
    judge: Callable[..., Outcome]  # takes the evidence and `runs`
    runs: Sequence[str]

    def claim(self, evidence: Evidence) -> Claim:
        outcome = self.judge(evidence, *self.runs) if evidence.has(*self.runs) else (None, None)
        return Claim(self.text, self.paper, *outcome)


@dataclass(frozen=True)
class Conclusion:
    claims: list[Claim]
    metrics: list[Row]  # the runs' own, and those that take more than one run
    tables: list[Table]
    figures: dict[str, Picture]


@dataclass(frozen=True)
class Study:
    title: str
    paper: str
    models: Mapping[str, Sequence[str]]  # by size
    runs: Callable[[str, str], list[Run]]  # for a size and a model, each after the run that it uses
    conclude: Callable[[Evidence], Conclusion]
