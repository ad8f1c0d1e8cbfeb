"""Build objects from settings. Like Hydra's `instantiate`, but no text is taken for an interpolation."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import UnionType
from typing import Any, Union, get_args, get_origin

from hydra.utils import get_object
from lightning.fabric.utilities.exceptions import MisconfigurationException

from kvlab.errors import KvlabError, unknown
from kvlab.runs import Settings

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", type(None): "null"}

if sys.version_info >= (3, 14):  # an annotation may name what was never imported
    from annotationlib import Format

    _signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _signature = inspect.signature


def build(node: Settings, place: str, **extra: Any) -> Any:
    """`place` is the node's key, for errors."""
    arguments = {
        key: build(value, f"{place}.{key}") if isinstance(value, dict) and "_target_" in value else value
        for key, value in node.items()
        if key != "_target_"
    }
    target = _target(node.get("_target_"), place)
    parameters, takes_any = _parameters(target)
    for name, value in arguments.items():
        if name not in parameters and not takes_any:
            raise KvlabError(f"{place}: {unknown('setting', name, sorted(parameters))}")
        if name in parameters and name not in extra:
            _check_kind(f"{place}.{name}", value, parameters[name].annotation)
    try:
        return target(**arguments | extra)
    except (MisconfigurationException, ValueError) as error:
        if isinstance(error, KvlabError) or not target.__module__.startswith("lightning"):
            raise
        raise KvlabError(f"{place}: {error}") from error


def _target(name: Any, place: str) -> Callable[..., Any]:
    try:
        return name if callable(name) else get_object(str(name))
    except (ImportError, ValueError) as error:
        raise KvlabError(
            f"{place}._target_={name} can't be imported ({error.__cause__ or error}). "
            "Put its module in the folder that --config-dir names, or install it."
        ) from error


def _parameters(target: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """A class that takes any keyword is taken to pass them to its parent."""
    makers = [vars(each)["__init__"] for each in getattr(target, "__mro__", [])[:-1] if "__init__" in vars(each)]
    found: dict[str, inspect.Parameter] = {}
    for maker in makers or [target]:
        listed = _signature(maker).parameters.values()
        found = {each.name: each for each in listed if each.kind != each.VAR_KEYWORD and each.name != "self"} | found
        if all(each.kind != each.VAR_KEYWORD for each in listed):
            return found, False
    return found, True


def _check_kind(key: str, value: Any, annotation: Any) -> None:
    kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    fits = type(value) in kinds or (type(value) is int and float in kinds)
    if all(kind in _KINDS for kind in kinds) and not fits:
        named = [_KINDS[kind] for kind in kinds if not (kind is int and float in kinds)]
        raise KvlabError(f"{key} must be {' or '.join(named)}, not {value!r}.")
    if not isinstance(value, list | tuple) and _is_list(kinds, value):
        raise KvlabError(f"{key} must be a list, as in '{key}=[{value}]'.")


def _is_list(kinds: tuple[Any, ...], value: Any) -> bool:
    others = [kind for kind in kinds if getattr(get_origin(kind), "__name__", "") != "Sequence"]
    return len(others) < len(kinds) and (not others or (others == [type(None)] and value is not None))
