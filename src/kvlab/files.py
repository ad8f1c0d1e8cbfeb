"""Stored files: written whole or not at all, and read with their format checked."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import AcquireReturnProxy, FileLock, Timeout

from kvlab.errors import KvlabError

FORMAT = 1
CONFIG, RESULTS, ERROR = "config.yaml", "results.json", "error.txt"
MODEL, PROGRESS = "model_revision.json", "progress"
EXAMPLES, REPORT, FIGURES = "examples.jsonl", "report.html", "figures"
RESULT_FILES = (RESULTS, EXAMPLES, REPORT, FIGURES)
LOCK = ".kvlab.lock"


def require_absent(paths: Iterable[Path], advice: str) -> None:
    """Raise a `KvlabError` that ends with `advice` if any of `paths` exists, even as a broken link."""
    for path in filter(os.path.lexists, paths):
        raise KvlabError(f"{path} already exists, and is never overwritten. {advice}")


def sole_use(folder: Path, refusal: str) -> AcquireReturnProxy:
    """Hold a folder until the returned context ends, or refuse at once."""
    try:
        return FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise KvlabError(refusal) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft that takes the place of `path` once it is complete."""
    draft = path.with_name(f".{path.name}.kvlab-draft")
    try:
        yield draft
        with draft.open("r+b") as file:  # a network disk may report only now that it is full
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_versioned(path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
    """The content of a file that states its format, less that statement."""
    try:
        content = dict(parse(path.read_text(encoding="utf-8")))
        version = int(content.pop("format"))
    except (ValueError, TypeError, KeyError, RecursionError, yaml.YAMLError) as error:
        raise KvlabError(f"{path} is damaged or was not written by kvlab. Copy the run again.") from error
    require_readable(path, version)
    return content


def require_readable(path: Path, version: int) -> None:
    if version > FORMAT:
        raise KvlabError(f"{path} has format {version}, and this kvlab reads up to {FORMAT}. Upgrade kvlab.")
