"""A stored run's settings, read as plain data, and what makes two runs the same job."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from kvlab.errors import KvlabError
from kvlab.files import CONFIG, RESULTS, read_versioned

type Settings = dict[str, Any]

# Where and how a run is made, not what it measures.
FREE = (
    *("device", "device_map", "cache_gb", "disk_cache_gb", "logger", "callbacks.checkpoint", "callbacks.progress"),
    *("regime.checkpoint_activations", "trainer.accelerator", "trainer.devices", "trainer.strategy"),
    "trainer.log_every_n_steps",
)
_BOOKKEEPING = ("format", "id", "resume", "command", "choices", "cpu_size")
_MADE_WITH = ("revision", "dtype", "data")  # what the settings can leave open
_CONFIG_NAME = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*")  # so it can't lead out of the config folders


def stored(run: str | Path) -> Settings:
    path = Path(run).expanduser() / CONFIG
    if not path.is_file():
        raise KvlabError(f"{run} is not a run's folder: it has no {CONFIG}. Give the folder that train.py printed.")
    settings = read_versioned(path, yaml.safe_load)
    choices = settings.get("choices")
    if not isinstance(choices, dict) or not all(_CONFIG_NAME.fullmatch(str(name)) for name in choices.values()):
        raise KvlabError(f"{path} is damaged: its choices are not names of configs. Copy the run again.")
    return settings


def flattened(settings: Settings, prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in settings.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def is_within(key: str, sections: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def binding(settings: Settings) -> Settings:
    """The settings that decide a run's results, by dotted key."""
    flat = flattened(settings).items()
    return {key: value for key, value in flat if value is not None and not is_within(key, FREE + _BOOKKEEPING)}


def identity(run: Path) -> Settings:
    """All that decided a finished run's results. One that tests a reader also depends on how that was trained."""
    settings, made = stored(run), read_versioned(run / RESULTS, json.loads).get("provenance", {})
    found = {group: settings["choices"].get(group) for group in ("model", "task", "regime", "intervention")}
    found |= binding(settings) | {key: made.get(key) for key in _MADE_WITH}
    if "training" in made:
        found |= {"run": None} | {f"run.{key}": value for key, value in made["training"].items()}
    return {key: value for key, value in found.items() if value is not None}
