"""Short messages for what was typed wrongly, and no secret in any setting."""

import errno
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from hydra import compose
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf

from kvlab.cli import settings
from kvlab.errors import KvlabError, unknown
from kvlab.runs import flattened
from kvlab.studies import key_of

_SECRET_KEY = re.compile(r"(^|[._+])(token|api_?key|password|secret)$", re.IGNORECASE)
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bwandb_v\d_\w{30,}|://[^/\s:]+:[^/\s@]+@")
_SECRET_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")
_PATH_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


def refuse_secrets(values: Mapping[str, Any]) -> None:
    """Every setting is stored, logged and reported, so a secret must not become one."""
    known = [secret for name in _SECRET_VARIABLES if len(secret := os.environ.get(name, "")) >= 8]
    for key, value in values.items():
        is_named = _SECRET_KEY.search(key) and value not in (None, "", "null")
        if is_named or _SECRET_TEXT.search(f"{key} {value}") or any(secret in f"{key} {value}" for secret in known):
            shown = key if value and re.fullmatch(r"[\w.+]{1,29}", key) else "A setting"
            raise KvlabError(
                f"{shown} holds an access token or password, which would be stored with the run. "
                "Run `hf auth login` or `wandb login` instead, or set HF_TOKEN or WANDB_API_KEY."
            )


def explain_path_error(error: Exception) -> str | None:
    """Return a message for a path that can't be used, or None for any other `error`."""
    if isinstance(error, OSError) and error.errno in _PATH_ERRORS and error.filename:
        return f"{error.filename} can't be used ({error.strerror}). Choose a writable output directory."
    return None


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """End the command with a one-line message for bad input or an unusable path."""
    try:
        yield
    except KvlabError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if message := explain_path_error(error):
            sys.exit(f"Error: {message}")
        raise


def explain(error: HydraException, command: str, arguments: Sequence[str]) -> str:
    first = str(error).strip().partition("\n")[0]
    if isinstance(error, OverrideParseException):
        return (
            f"{error.override} is no setting that can be read. Write KEY=VALUE, with text in inner quotes, "
            "as in \"task.instruction='Be brief, please.'\"."
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return unknown(group, name, error.options)
    if found := re.match(r"Could not override '(.+?)'|Error merging override \W*([\w.]+)", first):
        return _unknown_key(found[1] or found[2], command, arguments)
    if "Ambiguous value" in first:
        return f"{first}. Add -m for a sweep, write a list as [a,b], or put text in inner quotes: \"KEY='a, b'\"."
    return first


def _unknown_key(key: str, command: str, arguments: Sequence[str]) -> str:
    folders = [after for before, after in pairwise(arguments) if before in ("-cd", "--config-dir")]
    with settings.composing(folders):
        groups = GlobalHydra.instance().config_loader().list_groups("")
        chosen = [each.split(",")[0] for each in arguments if key_of(each) in groups and key_of(each) != key]
        try:
            config: Any = OmegaConf.to_container(compose(command, chosen, return_hydra_config=True))
        except HydraException as error:
            return str(error).strip().partition("\n")[0]
    own = [group for group in config["hydra"]["runtime"]["choices"] if "@" not in group]
    if key in groups and key not in own:
        return f"{command}.py takes no {key}. Its groups are: {', '.join(each for each in own if '/' not in each)}."
    known = [*own, *flattened(config)]
    section = key.rpartition(".")[0]
    beside = [
        name for name in known if name.rpartition(".")[0] == section and "/" not in name and "_target_" not in name
    ]
    if not section and (deeper := [name for name in known if name.endswith(f".{key}") and "hydra" not in name]):
        return f"There is no setting {key!r}. Did you mean {deeper[0]!r}?"
    if section in own and not beside:
        return f"{key} needs a {section} to belong to. Choose one first, with {section}=NAME."
    message = unknown("setting", key, beside or known)
    return message + f" To add one that is not listed, write +{key}=..." if beside else message.split(" Choose from")[0]
