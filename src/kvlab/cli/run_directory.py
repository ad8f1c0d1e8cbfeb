"""Keep a command from replacing files that kvlab did not write."""

import sys
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from kvlab.files import CONFIG, ERROR, MODEL, PROGRESS, RESULT_FILES, require_absent
from kvlab.runs import Settings

_TRAINING_OUTPUTS = ("adapter", "checkpoints")
_ADVICE = "Choose another hydra.run.dir."


def check_new_run_directory(directory: Path, settings: Settings) -> None:
    """Raise a `KvlabError` if a new run with `settings` would write to an existing path in `directory`."""
    names = [CONFIG, ERROR, MODEL, PROGRESS, *RESULT_FILES]
    if settings["command"] == "train":
        names += _TRAINING_OUTPUTS
    logger = settings.get("logger") or {}
    if logger and "project" not in logger:  # W&B creates a new directory for each run
        log_directory = Path(str(logger.get("name") or ""), str(logger.get("version") or ""))
        names += [str(log_directory / name) for name in ("metrics.csv", "hparams.yaml")]
    require_absent([directory / name for name in names], _ADVICE)


class SweepDirectoryCheck(Callback):
    """Hydra writes multirun.yaml before any job starts."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        path = Path(config.hydra.sweep.dir) / "multirun.yaml"
        if path.is_file() and b"config_sources:" not in path.read_bytes():
            # Hydra would turn an exception into a warning.
            sys.exit(f"Error: {path} exists, and kvlab did not write it. Choose another hydra.sweep.dir.")
