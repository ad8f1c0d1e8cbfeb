"""The runs under a folder, side by side. Only runs that differ in nothing but their seed are pooled."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvlab.analysis.comparisons import over_seeds
from kvlab.analysis.metrics import Row, grouped, matching
from kvlab.errors import KvlabError
from kvlab.files import CONFIG, ERROR, FIGURES, FORMAT, REPORT, RESULTS, read_versioned, write_json, write_text
from kvlab.reporting import figures, page
from kvlab.reporting.result import save_figures
from kvlab.reporting.tables import Table, conditions, metric_name, pivot, print_table, tabulated
from kvlab.runs import Settings, identity

_OWN = ("run", "seed", "settings")
_HEADLINES = (
    "accuracy",
    "report_accuracy",
    "own_answer",
    "donor_following",
    "effect",
    "edit_agreement",
    "flip_rate",
    "recall",
    "violation",
    "gar_decline",
)
_HEADER_WIDTH = 120


@dataclass(frozen=True)
class Finished:
    name: str
    seed: Any
    settings: Settings  # all that decides its results, but the seed
    metrics: list[Row]


class Comparison:
    def __init__(self, folder: Path) -> None:
        self.folder, self.left_out = folder, list[Row]()
        self.groups = _grouped(list(self._read()))
        if not self.groups:
            causes = "".join(f" {each['run']}: {each['reason']}" for each in self.left_out[:3])
            raise KvlabError(f"{folder} holds no finished run. Give the folder of a sweep, or one above it.{causes}")
        self.metrics = [
            row | {"run": run.name, "seed": run.seed, "settings": label}
            for label, runs in self.groups.items()
            for run in runs
            for row in run.metrics
        ]
        self.listed = [row for row in tabulated(self.metrics) if row["metric"] != "left_out"]
        self.keys = [key for key in {key: None for row in self.listed for key in conditions(row)} if key not in _OWN]
        self.spreads = [
            spread
            for some in grouped(self.listed, ["metric"]).values()
            for spread in over_seeds(some, ["settings", *self.keys])
        ]

    @property
    def tables(self) -> list[Table]:
        """A cell is the spread over seeds or, for a single seed, that run's own interval."""
        cell = ["metric", "settings", *self.keys]
        spreads = grouped((row | {"metric": row["metric"].removesuffix("_over_seeds")} for row in self.spreads), cell)
        cells = [
            spreads.get(key, [max(some, key=lambda row: row["n"])])[0] | _floor(some)
            for key, some in grouped(self.listed, cell).items()
        ]
        down = [key for key in self.keys if key != "intervention"]
        tables = []
        for some in grouped(cells, ["intervention", "metric"]).values():
            title = f"{some[0].get('intervention', 'recovery')}: {some[0]['metric']}"
            across, own = (
                ("settings", down)
                if sum(map(len, self.groups)) <= _HEADER_WIDTH and len(self.groups) <= 4
                else ("metric", ["settings", *down])
            )
            tables.append(pivot(title, some, own, across))
        return [self._runs_table(), *tables]

    def save(self, folder: Path) -> None:
        if (folder / RESULTS).exists():
            is_foreign = "comparison" not in read_versioned(folder / RESULTS, json.loads).get("provenance", {})
        else:
            is_foreign = any((folder / name).exists() for name in (CONFIG, REPORT, FIGURES))
        if is_foreign:
            raise KvlabError(
                f"{folder} holds results or figures of its own, which are never overwritten. Add --out FOLDER."
            )
        folder.mkdir(parents=True, exist_ok=True)
        groups = {
            label: {"runs": [run.name for run in runs], **runs[0].settings} for label, runs in self.groups.items()
        }
        provenance = {"comparison": groups, "left_out": self.left_out}
        write_json(
            folder / RESULTS, {"format": FORMAT, "provenance": provenance, "metrics": self.spreads + self.metrics}
        )
        drawn = {
            metric: figures.by_seed([row | {"name": _name(row)} for row in rows])
            for metric in _HEADLINES
            if (rows := [row for row in matching(self.listed, metric=metric) if row["value"] is not None])
        }
        write_text(
            folder / REPORT,
            page.comparison(self.folder.resolve().name, self.tables, save_figures(folder, drawn)),
        )

    def show(self) -> None:
        runs, *tables = self.tables
        for table in [each for each in tables if each.title.rpartition(" ")[2] in _HEADLINES] or tables:
            print_table(table)
        print_table(runs)

    def _read(self) -> Iterator[Finished]:
        first: dict[str, str] = {}
        for path in sorted(self.folder.rglob(CONFIG)):
            run, name = path.parent, path.parent.relative_to(self.folder).as_posix()
            if any(
                (above / CONFIG).exists() for above in run.parents if above.is_relative_to(self.folder)
            ):  # a logger's own
                continue
            try:
                found = _finished(run, name)
                twin = first.setdefault(repr([found.seed, sorted(found.settings.items())]), name)
                if twin != name:
                    raise KvlabError(f"It repeats {twin}, with the same settings and seed.")
                yield found
            except KvlabError as error:
                self.left_out.append({"run": name, "reason": str(error)})

    def _runs_table(self) -> Table:
        lines = [
            [label, ", ".join(str(run.seed) for run in runs), ", ".join(run.name for run in runs)]
            for label, runs in self.groups.items()
        ]
        lines += [[f"left out. {each['reason']}", "", each["run"]] for each in self.left_out]
        return Table("Runs", ["settings", "seeds", "folders"], lines, 2)


def _finished(run: Path, name: str) -> Finished:
    if not (run / RESULTS).exists():
        failure = (run / ERROR).read_text("utf-8").strip().splitlines()[-1:] if (run / ERROR).exists() else []
        raise KvlabError(f"It failed: {failure[0]}" if failure else "It has not finished.")
    settings = identity(run)
    seed = settings.pop("seed")
    if "run.seed" in settings and (own := settings.pop("run.seed")) != seed:
        settings["run.seed"] = own  # one reader on other examples is no further seed of training
    return Finished(name, seed, settings, read_versioned(run / RESULTS, json.loads)["metrics"])


def _grouped(runs: Sequence[Finished]) -> dict[str, list[Finished]]:
    """Each group is named by as few of its settings as tell it from the others."""
    runs = [replace(run, settings={key: str(value) for key, value in run.settings.items()}) for run in runs]
    keys = sorted(
        {key: None for run in runs for key in run.settings},
        key=lambda key: (key.removeprefix("run.").count("."), "_target_" in key),
    )
    telling: list[str] = []

    def count(chosen: Sequence[str]) -> int:
        return len({tuple(run.settings.get(key) for key in chosen) for run in runs})

    for key in keys:
        group = key.rpartition(".")[0]
        # Settings that follow from a chosen option add nothing to its name, but two that vary together are both shown.
        known = [each for each in telling if each == group or each in ("model", "task", "regime", "run.regime")]
        telling += [key] * (count([*known, key]) > count(known))
    groups: dict[str, list[Finished]] = {}
    for run in runs:
        label = " ".join(f"{key}={run.settings.get(key, 'null')}" for key in telling)
        groups.setdefault(label or "all", []).append(run)
    return groups


def _floor(rows: Sequence[Row]) -> Row:
    floors = [row["floor"] for row in rows if "floor" in row]
    return {"floor": sum(floors) / len(floors)} if floors else {}


def _name(row: Row) -> str:
    own = {key: value for key, value in row.items() if key not in _OWN}
    return f"{row['reader']}: {metric_name(own).replace(row['metric'] + '/', '')}"
