"""From Hydra's config to plain settings, with a stored run's filled in.

A stored config is only ever data: its interpolations and `_target_`s are never acted on.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from kvlab.errors import KvlabError
from kvlab.files import FORMAT
from kvlab.runs import FREE, Settings, flattened, is_within, stored
from kvlab.studies import key_of

_RUN_GROUPS = ("model", "quantization", "task")
_GROUPS = (*_RUN_GROUPS, "regime", "intervention", "trainer", "logger", "callbacks")
_INTERVENTIONS = files("kvlab.conf") / "intervention"
_MOVED = ("model.name_or_path", "task.path", "run")


def groups_of_run(command: str, arguments: Sequence[str]) -> list[str]:
    """Overrides that let Hydra compose `run=DIR task.path=...` against that run's task, not the default one."""
    typed = _typed(arguments)
    key = "resume" if "resume" in typed else "run"
    if typed.get(key, "null") == "null" or (command, key) == ("train", "run"):
        return []
    run = typed[key].strip("'\"")
    first = _stored_for(command, run if Path(run).exists() else run.split(",")[0], key)
    if key == "run":
        return _choose(first["choices"], _RUN_GROUPS, typed)
    return _choose(first["choices"], _GROUPS, typed) + ["hydra.run.dir=."] * ("hydra.run.dir" not in typed)


def users_folders() -> list[str]:
    """Those named by --config-dir."""
    return [source.path for source in HydraConfig.get().runtime.config_sources if source.schema == "file"]


@contextmanager
def composing(folders: Sequence[str]) -> Iterator[None]:
    """A launcher's process has no Hydra of its own."""
    if GlobalHydra.instance().is_initialized():
        yield
        return
    with initialize_config_module("kvlab.conf", version_base="1.3"):
        for folder in folders:
            GlobalHydra.instance().config_loader().get_sources().append(FileConfigSource("command-line", folder))
        yield


def resolve(command: str, config: DictConfig, seeded: Sequence[str]) -> Settings:
    hydra = HydraConfig.get()
    typed: Any = OmegaConf.to_container(hydra.overrides.task, resolve=False)
    overrides = [override for override in typed if override not in seeded]
    if config.resume is not None:
        settings, choices = _resumed(command, str(config.resume), overrides)
    elif config.get("run") is not None:
        settings, choices = _on_top_of_run(command, str(config.run), overrides)
    else:
        settings, choices = _plain(config), dict(hydra.runtime.choices)
    _drop_namesake(settings, choices.get("intervention"), _typed(overrides))
    for key in [key for key, value in flattened(settings).items() if value == "???"]:
        raise KvlabError(f"{key} has no value. Add {key}=... to the command.")
    # A stored run must find these from any working directory.
    for section, key in ((settings["model"], "name_or_path"), (settings["task"], "path"), (settings, "run")):
        if section.get(key) and (path := Path(str(section[key])).expanduser()).exists():
            section[key] = str(path.resolve())
    if "project" in (logger := settings.get("logger") or {}):
        named = [each for each in overrides if key_of(each).split(".")[0] not in ("logger", "resume")]
        logger["name"] = logger.get("name") or " ".join(named) or command
        if hydra.mode == RunMode.MULTIRUN:
            logger["group"] = logger.get("group") or "/".join(Path(hydra.sweep.dir).resolve().parts[-2:])
    del settings["resume"]
    return {
        "format": FORMAT,
        "command": command,
        "choices": {group: choices.get(group) for group in _GROUPS},
        **settings,
    }


def _drop_namesake(settings: Settings, chosen: str | None, typed: dict[str, str]) -> None:
    """The chosen intervention replaces the task's own of that name, unless that would lose a typed setting."""
    name = (settings.get("intervention") or {}).get("name", chosen)
    if name in (settings.get("interventions") or {}) and not any(f"interventions.{name}." in key for key in typed):
        settings["interventions"][name] = None


def _on_top_of_run(command: str, run: str, overrides: Sequence[str]) -> tuple[Settings, dict[str, Any]]:
    before, typed = stored(run), _typed(overrides)
    groups = _RUN_GROUPS + ("intervention",) * (command == "evaluate")
    seed = [] if "seed" in typed else [f"seed={int(before['seed'])}"]
    settings, choices = _composed(command, [*_choose(before["choices"], groups, typed), *seed, *overrides])
    inherited = {group: group for group in groups} | {"interventions": "task"}
    for section, group in inherited.items():
        if section in settings and choices.get(group) == before["choices"].get(group):
            settings[section] = _overlay(section, settings[section], before.get(section), typed)
    return settings, choices


def _resumed(command: str, run: str, overrides: Sequence[str]) -> tuple[Settings, dict[str, Any]]:
    before, typed = _stored_for(command, run, "resume"), _typed(overrides)
    for key in typed:
        if not (is_within(key, (*FREE, *_MOVED, "resume")) or key == "trainer" or key.endswith("._target_")):
            raise KvlabError(f"{key} can't change when a run is resumed: it would be another run. Leave it out.")
    settings, choices = _composed(command, [*_choose(before["choices"], _GROUPS, typed), *overrides])
    if "trainer" in typed:  # its options differ only in these
        typed |= {f"trainer.{key}": "" for key in ("accelerator", "devices", "strategy")}
        before["trainer"] = {key: value for key, value in before["trainer"].items() if f"trainer.{key}" not in typed}
    if "trainer.accelerator" in typed:
        typed["device"] = ""
    if "interventions" in before:
        settings.setdefault("interventions", {})
    for section in settings.keys() & before.keys() - (typed.keys() - {"trainer"}):
        settings[section] = _overlay(section, settings[section], before[section], typed)
    return settings, choices


def _overlay(key: str, fresh: Any, before: Any, typed: dict[str, str]) -> Any:
    if key in typed and "." in key:
        return fresh
    if not (isinstance(fresh, dict) and isinstance(before, dict)):
        is_edited = any(name.startswith(f"{key}.") for name in typed)
        return fresh if is_edited or "_target_" in str(before) else before
    if before.get("_target_") != fresh.get("_target_") and f"{key}._target_" not in typed:
        if is_within(key, FREE):
            return fresh
        raise _untrusted(key, before)
    if "resume" in typed:  # it takes all that the run had, and no more
        added = {name: _trusted(f"{key}.{name}", node) for name, node in before.items() if name not in fresh}
        kept = [name for name in fresh if name in before or any(is_within(each, (f"{key}.{name}",)) for each in typed)]
        own = {name: _overlay(f"{key}.{name}", fresh[name], before.get(name), typed) for name in kept}
        return own | added | {name: fresh[name] for name in ["_target_"] if name in fresh}
    safe = [name for name in before if name != "_target_" and (name in fresh or "_target_" not in str(before[name]))]
    return fresh | {name: _overlay(f"{key}.{name}", fresh.get(name), before[name], typed) for name in safe}


def _trusted(key: str, node: Any) -> Any:
    """Plain values, and kvlab's own interventions."""
    named = [value for name, value in flattened({key: node}).items() if name.endswith("_target_")]
    own = re.findall(r"_target_: (\S+)", "".join(path.read_text() for path in _INTERVENTIONS.iterdir()))
    if len(named) != str(node).count("_target_") or any(name not in own for name in named):
        raise _untrusted(f"+{key}", node)
    return node


def _untrusted(key: str, node: Any) -> KvlabError:
    name = node.get("_target_") if isinstance(node, dict) else node
    return KvlabError(f"This run used the class {name}. To trust it, add {key}._target_=... yourself.")


def _stored_for(command: str, run: str, key: str) -> Settings:
    before = stored(run)
    own = before.get("command", "train" if "regime" in before else "evaluate" if command == "train" else command)
    if key == "resume" and own != command:
        raise KvlabError(f"{run} was started by {own}.py. Resume it with that command.")
    return before


def _composed(command: str, overrides: Sequence[str]) -> tuple[Settings, dict[str, Any]]:
    with composing(users_folders()):
        config = compose(command, list(overrides), return_hydra_config=True)
    settings = _plain(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
    return settings, dict(config.hydra.runtime.choices)


def _choose(choices: dict[str, Any], groups: Sequence[str], typed: dict[str, str]) -> list[str]:
    return [f"{group}={choices[group]}" for group in groups if group not in typed and choices.get(group)]


def _typed(arguments: Sequence[str]) -> dict[str, str]:
    return {key_of(argument): argument.partition("=")[2] for argument in arguments}


def _plain(config: DictConfig) -> Settings:
    try:
        return OmegaConf.to_container(config, resolve=True)  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise KvlabError(f"{error.full_key}: {cause}. If ${{...}} is meant as text, write \\${{...}}.") from error
