"""The error that kvlab raises for anything a user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_COUNT = 1_000_000  # examples or tokens to generate
MAX_STEPS = 2_000  # operations, moves or turns of one example
MAX_SEED = 2**32 - 1  # NumPy's limit
_MAX_LISTED_NAMES = 100


class KvlabError(ValueError):
    """Bad input. The message names the cause and the fix, and the commands print it with no traceback."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Word the message for a name that does not exist."""
    names = list(known)
    nearest = get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"There is no {kind} {name!r}.{hint} Choose from: {format_names(names)}."


def require_choice(kind: str, name: object, known: Iterable[str]) -> None:
    names = list(known)
    if name not in names:
        raise KvlabError(unknown(kind, name, names))


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise KvlabError(f"{name} must be true or false, not {value!r}.")


def require_count(name: str, value: object, least: int = 1, most: int = 2**31 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise KvlabError(f"{name} must be a whole number of {least} or more, not {value!r}.")
    if value > most:
        raise KvlabError(f"{name} is {value}, but the limit is {most:,}. Lower it.")


def require_seed(seed: object) -> None:
    require_count("seed", seed, least=0, most=MAX_SEED)


def format_names(names: Iterable[str]) -> str:
    """Join `names` for an error message, and abbreviate a long list."""
    names = list(names)
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def require_size(name: str, value: object) -> None:
    if value != "auto" and (isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0):
        raise KvlabError(f"{name} must be auto or a number of GB, 0 or more, not {value!r}.")
