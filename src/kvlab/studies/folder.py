"""A study's folder: one for each model with its runs, and one results.json and report over all that have finished."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any

from filelock import FileLock

from kvlab.errors import KvlabError
from kvlab.files import CONFIG, FIGURES, FORMAT, LOCK, REPORT, RESULTS, read_versioned, sole_use, write_json, write_text
from kvlab.reporting import page
from kvlab.reporting.result import save_figures
from kvlab.runs import FREE, is_within, stored
from kvlab.studies import BATCH_SETTINGS, key_of
from kvlab.studies.base import Evidence, Run, Study
from kvlab.tasks.examples import fingerprint

_RECORD = "study.json"
_FREE = (*FREE, "callbacks")
_OWN_TO_A_PART = ("task.path",)


@dataclass(frozen=True)
class StudyFolder:
    path: Path
    study: Study
    size: str

    def finished(self, model: str) -> list[Run]:
        return [run for run in self.study.runs(self.size, model) if self.is_finished(model, run)]

    def is_finished(self, model: str, run: Run) -> bool:
        """A run no longer counts once the reader that it used has given way to another."""
        has_results = (self.path / model / run.name / RESULTS).exists()
        return has_results and self._record(model, run).get("reader") == self._reader(model, run)

    def check(self, models: Sequence[str], part: str, overrides: Sequence[str]) -> None:
        """Skipping a finished run is right only if it is the run that would be made now."""
        if (self.path / _RECORD).exists():
            is_foreign = read_versioned(self.path / _RECORD, json.loads) != self._identity
        else:
            is_foreign = any((self.path / name).exists() for name in (RESULTS, REPORT, FIGURES))
        if is_foreign:
            raise KvlabError(f"{self.path} holds the results of another run, study or size. Choose another folder.")
        for model in models:
            for run in self.finished(model):
                record = self._record(model, run)
                free = _FREE + BATCH_SETTINGS + (() if run.part == part else _OWN_TO_A_PART)
                then = _binding(record["arguments"] + record["overrides"], free)
                now = _binding([*run.arguments, *overrides], free)
                if then != now:
                    changes = [f"with {each}" for each in then if each not in now]
                    changes += [f"without {each}" for each in now if each not in then]
                    raise KvlabError(
                        f"{self.path / model / run.name} was made {' and '.join(changes) or 'otherwise'}. "
                        "Give the same settings again, or choose another folder."
                    )

    @contextmanager
    def claimed(self, model: str) -> Iterator[None]:
        (self.path / model).mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / LOCK):
            write_json(self.path / _RECORD, {"format": FORMAT, **self._identity})
        with sole_use(self.path / model, f"Another process is running this study in {self.path / model}. Wait for it."):
            yield

    @contextmanager
    def running(self, model: str, run: Run, overrides: Sequence[str]) -> Iterator[Path]:
        """Yield the run's folder. An earlier attempt at the same run goes on, and any other is moved aside."""
        folder = self.path / model / run.name
        has_files = folder.exists() and any(file.name != _RECORD for file in folder.iterdir())
        if has_files:
            self._record(model, run)  # refuses a directory that the study did not make
        if has_files and not self._can_go_on(model, run, overrides):
            aside = (folder.with_name(f"{run.name}.old{number}") for number in count(1))
            folder.rename(next(name for name in aside if not name.exists()))
        folder.mkdir(exist_ok=True)
        record: dict[str, Any] = {"format": FORMAT, "arguments": run.arguments, "overrides": overrides, "minutes": None}
        record["reader"] = self._reader(model, run)
        write_json(folder / _RECORD, record)
        start = monotonic()
        yield folder
        write_json(folder / _RECORD, record | {"minutes": round((monotonic() - start) / 60, 1)})

    def merge(self) -> list[page.StudySection]:
        """Write results.json, figures/ and report.html anew from the finished runs of every model."""
        with FileLock(self.path / LOCK):
            models = sorted(folder.name for folder in self.path.iterdir() if folder.is_dir())
            sections = [self._section(model) for model in models if self.finished(model)]
            if sections:
                write_text(self.path / REPORT, page.study_report(self.study.title, self.study.paper, sections))
                runs = [run for section in sections for run in section.runs]
                content = {
                    "format": FORMAT,
                    "provenance": {**self._identity, "runs": runs},
                    "claims": [claim for section in sections for claim in section.claims],
                    "metrics": [row for section in sections for row in section.metrics],
                }
                write_json(self.path / RESULTS, content)
        return sections

    @property
    def _identity(self) -> dict[str, str]:
        return {"study": self.study.title, "size": self.size}

    def _section(self, model: str) -> page.StudySection:
        finished, metrics, runs = self.finished(model), [], []
        for run in finished:
            found = read_versioned(self.path / model / run.name / RESULTS, json.loads)
            labels = {**run.labels, "seed": found["provenance"]["seed"], "run": run.name}
            metrics += [
                row | labels | ({"reader": "base"} if row["reader"] == "base" else {}) for row in found["metrics"]
            ]
            described = {"folder": f"{model}/{run.name}", "command": run.command, "after": run.after}
            runs.append(described | self._record(model, run) | found["provenance"])
        conclusion = self.study.conclude(Evidence(self.path / model, metrics, [run.name for run in finished]))
        figures = {f"{model}_{name}": figure for name, figure in conclusion.figures.items()}
        return page.StudySection(
            runs[0]["model"],
            [claim._asdict() | {"model": model} for claim in conclusion.claims],
            conclusion.tables,
            save_figures(self.path, figures),
            runs,
            [row | {"model": model} for row in conclusion.metrics],
        )

    def _can_go_on(self, model: str, run: Run, overrides: Sequence[str]) -> bool:
        folder = self.path / model / run.name
        if (folder / RESULTS).exists() or not (folder / _RECORD).exists():
            return False
        if (
            run.after
            and (folder / CONFIG).exists()
            and stored(folder)["run"] != str(folder.with_name(run.after).resolve())
        ):
            return False  # the study has moved
        record = self._record(model, run)
        then, now = (
            _binding(record["arguments"] + record["overrides"], _FREE),
            _binding([*run.arguments, *overrides], _FREE),
        )
        return then == now and record.get("reader") == self._reader(model, run)

    def _reader(self, model: str, run: Run) -> str | None:
        if run.after is None:
            return None
        path = self.path / model / run.after / RESULTS
        return fingerprint(read_versioned(path, json.loads)["metrics"]) if path.exists() else "missing"

    def _record(self, model: str, run: Run) -> dict[str, Any]:
        path = self.path / model / run.name / _RECORD
        if not path.exists():
            raise KvlabError(f"{path.parent} holds a run that this study did not make. Move it away.")
        return read_versioned(path, json.loads)


def _binding(arguments: Sequence[str], free: Sequence[str]) -> dict[str, None]:
    """The settings that take effect, whatever their order."""
    last = {key_of(argument): argument for argument in arguments}
    return {argument: None for key, argument in last.items() if not is_within(key, tuple(free))}
