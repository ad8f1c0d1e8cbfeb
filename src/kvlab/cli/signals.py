"""What SIGINT and SIGTERM do to a job."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Ctrl-C and SIGTERM unwind the job, so that its logger is closed, and end a sweep too.

    A handler that a launcher has installed is left alone.
    """
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if _is_main_thread()}
    for number, handler in handlers.items():
        if handler in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, _raise_exit)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def get_launcher_handler() -> Any:
    """Return the launcher's SIGTERM handler, or None.

    Slurm sends SIGTERM first when it preempts a job. submitit ignores that, and requeues the job on a later signal.
    """
    handler = signal.getsignal(signal.SIGTERM)
    return None if handler in (signal.SIG_DFL, _raise_exit) or not _is_main_thread() else handler


def _raise_exit(number: int, _: Any) -> None:
    raise SystemExit(128 + number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
