"""Entry points. Torch is imported only once a job starts."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, update_wrapper
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import hydra
from hydra.errors import HydraException

from kvlab.cli import attempt, mistakes, settings
from kvlab.cli.signals import exit_on_signals
from kvlab.errors import KvlabError


def train() -> None:
    launch("train", sys.argv[1:])


def evaluate() -> None:
    launch("evaluate", sys.argv[1:])


def intervene() -> None:
    launch("intervene", sys.argv[1:])


@contextmanager
def create_cache_directory() -> Iterator[Path]:
    """Yield a private temporary directory in which jobs share KV caches. SIGTERM deletes it too."""
    with exit_on_signals(), TemporaryDirectory(prefix="kvlab-caches-", ignore_cleanup_errors=True) as directory:
        yield Path(directory)


@mistakes.exit_on_user_error()
def launch(command: str, arguments: Sequence[str], study_cache_directory: Path | None = None) -> None:
    """Run a command as if it were typed."""
    try:
        mistakes.refuse_secrets({each.partition("=")[0]: each.partition("=")[2] for each in arguments})
        arguments = [re.sub(r"^(logger|intervention)=null$", r"\1=none", each) for each in arguments]
        seeded = settings.groups_of_run(command, arguments)
        at = next((index for index, word in enumerate(arguments) if word.startswith(("run=", "resume="))), 0)
        sys.argv[1:] = typed = [*arguments[:at], *seeded, *arguments[at:]]  # Hydra reads them from nowhere else
        # With HYDRA_FULL_ERROR, Hydra raises and doesn't print.
        with create_cache_directory() as sweep_cache_directory, patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
            job = partial(attempt.run, command, seeded, study_cache_directory, sweep_cache_directory)
            update_wrapper(job, attempt.run)
            hydra.main(config_path="pkg://kvlab.conf", config_name=command, version_base="1.3")(job)()
    except RecursionError:
        sys.exit("Error: A setting or a config file is nested too deeply. Flatten it.")
    except ValueError as error:
        if isinstance(error, KvlabError) or "Config group override" not in str(error):
            raise
        sys.exit("Error: A group takes the name of one of its options, and not null or a number. --help lists them.")
    except HydraException as error:
        sys.exit(f"Error: {mistakes.explain(error, command, typed)}")
