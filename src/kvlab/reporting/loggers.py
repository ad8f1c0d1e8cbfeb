"""Loggers that survive a resumed run, and what every logger gets at the end."""

import csv
import os
import re
from hashlib import blake2b
from io import BytesIO
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from PIL import Image

from kvlab.analysis.metrics import ESTIMATE
from kvlab.reporting.result import Result
from kvlab.reporting.tables import metric_name, tables, tabulated

_MAX_WANDB_NAME_LENGTH = 128


class Csv(CSVLogger):
    """Lightning's own would delete an earlier attempt's rows. Steps that are taken again stand once."""

    def __init__(self, save_dir: str, name: str = "logs", version: str = "") -> None:
        super().__init__(save_dir, name, version)
        path, self._earlier = Path(self.log_dir) / "metrics.csv", set()
        for row in list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else ():
            if None not in row.values():  # as a line has that a crash cut short
                cells = {key: value for key, value in row.items() if value and key != "step"}
                self.experiment.log_metrics(cells, int(row["step"]))
                self._earlier.add((int(row["step"]), frozenset(cells)))
        self.save()

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if (step, frozenset(metrics)) not in self._earlier:
            super().log_metrics(metrics, step)


class Wandb(WandbLogger):
    """Online if the user is logged in, and offline otherwise. It never waits at a prompt."""

    def __init__(self, offline: bool = False, **settings: Any) -> None:
        import wandb

        wants_online = not offline and os.environ.get("WANDB_MODE", "online") == "online"
        online = wants_online and wandb.login(prompt=False, verify=False)
        if settings.get("group"):
            settings["group"] = _shorten_name(str(settings["group"]))
        disabled = os.environ.get("WANDB_MODE") == "disabled"
        super().__init__(mode="disabled" if disabled else "online" if online else "offline", **settings)

    def close(self, succeeded: bool) -> None:
        self.experiment.finish(exit_code=0 if succeeded else 1)


def log_result(logger: Logger, result: Result) -> None:
    rows = [row for row in tabulated(result.metrics) if row["value"] is not None]
    logger.log_metrics({f"test/{row['reader']}/{metric_name(row)}": row["value"] for row in rows})
    if isinstance(logger, WandbLogger):
        columns = list({key: None for row in result.metrics for key in row})
        cells = [
            [row.get(key) if key in ESTIMATE else _as_text(row.get(key)) for key in columns] for row in result.metrics
        ]
        logger.log_table("results/all", columns, cells)
        for table in tables(result.metrics):
            logger.log_table("results/" + re.sub(r"\W+", "_", table.title), table.header, table.lines)
        for name, figure in result.figures.items():
            logger.log_image(f"figures/{name}", [Image.open(BytesIO(figure.encoded("png")))])


def _shorten_name(name: str) -> str:
    """Fit W&B's limit. A hash keeps long names distinct."""
    if len(name) <= _MAX_WANDB_NAME_LENGTH:
        return name
    suffix = f"-{blake2b(name.encode(), digest_size=4).hexdigest()}"
    return name[: _MAX_WANDB_NAME_LENGTH - len(suffix)] + suffix


def _as_text(condition: object) -> str | None:
    """A W&B column has one type, and a condition may not."""
    return None if condition is None else str(condition)
