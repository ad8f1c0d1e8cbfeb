"""One attempt at a job: claim its folder, run it, and say how it ended. A failure keeps none of its memory."""

import atexit
import errno
import gc
import secrets
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from kvlab.cli import mistakes, settings
from kvlab.cli.run_directory import check_new_run_directory
from kvlab.cli.signals import exit_on_signals
from kvlab.errors import KvlabError
from kvlab.files import CONFIG, ERROR, LOCK, RESULTS, sole_use, write_text
from kvlab.runs import Settings, binding, flattened, stored

_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


def run(
    command: str, seeded: list[str], study_cache_directory: Path | None, sweep_cache_directory: Path, config: DictConfig
) -> None:
    hydra = HydraConfig.get()
    own, in_sweep = Path(hydra.runtime.output_dir), hydra.mode == RunMode.MULTIRUN
    folder = own if config.resume is None else Path(str(config.resume)).expanduser().resolve()
    sys.path += [path for path in settings.users_folders() if path not in sys.path]
    cache_directory = study_cache_directory or (sweep_cache_directory if in_sweep else None)
    failure = None
    try:
        resolved = settings.resolve(command, config, seeded)
        mistakes.refuse_secrets(flattened(resolved))
        if _is_finished(folder, resolved, in_sweep, config.resume is not None):
            print(f"{folder} is finished.")
            return
        with _claimed(folder, resolved, in_sweep, config.resume is not None), _stopping(command, folder):
            _import_torch_and_all().run(command, resolved, folder, in_sweep, cache_directory)
    except (KvlabError, OSError) as error:
        failure = str(explained(error, command, folder))
    finally:
        with suppress(OSError):  # only if it is empty
            if own != Path.cwd():
                own.rmdir()
    # The error's frames hold the model, and Hydra keeps every error until its sweep ends.
    gc.collect()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()
    if failure is not None and in_sweep:
        print(f"Failed: {folder}: {failure}", file=sys.stderr, flush=True)
        raise KvlabError(f"At least one job failed. {folder}: {failure}")
    if failure is not None:
        sys.exit(f"Error: {failure}")  # Hydra would put a line of its own before an exception


def explained(error: Exception, command: str, folder: Path) -> KvlabError:
    """Anything unforeseen keeps its traceback."""
    if isinstance(error, KvlabError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return KvlabError(f"The disk is full ({error.strerror}). Make room, then: {_resuming(command, folder)}")
    if message := mistakes.explain_path_error(error):
        return KvlabError(message)
    if isinstance(error, MemoryError) or any(words in str(error).lower() for words in _MEMORY):
        training = (
            ", or task.batch_size (and raise trainer.accumulate_grad_batches as much), "
            "or set regime.checkpoint_activations=true"
        )
        return KvlabError(
            f"Out of memory. Lower cache_gb{training * (command == 'train')}. For conversations, lower "
            "intervention.batch_tokens. If the weights are what fills it, use quantization=nf4 or device_map=auto."
        )
    return KvlabError("".join(traceback.format_exception(error)).rstrip())


def _import_torch_and_all() -> ModuleType:
    """Imports make a million lasting objects, which the collector would search again and again."""
    is_first = "torch" not in sys.modules
    gc.disable()
    try:
        from kvlab.cli import jobs, processes  # noqa: F401
    finally:
        gc.enable()
    if is_first:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or else nanobind reports the frozen objects as leaks
    return processes


def _is_finished(folder: Path, resolved: Settings, in_sweep: bool, resumes: bool) -> bool:
    if not (folder / RESULTS).exists() or not (resumes or (folder / CONFIG).exists()):
        return False
    if resumes or (in_sweep and binding(stored(folder)) == binding(resolved)):
        return True
    raise _taken(folder)


@contextmanager
def _claimed(folder: Path, resolved: Settings, in_sweep: bool, resumes: bool) -> Iterator[None]:
    """A folder with an unfinished run of the same job is taken up again, as when a scheduler requeues it."""
    with sole_use(folder, f"Another process is running {folder}. Wait for it, or choose another hydra.run.dir."):
        try:
            before = stored(folder) if (folder / CONFIG).exists() else None
            if before is not None and not resumes and binding(before) != binding(resolved):
                raise _taken(folder)
            if before is None:
                check_new_run_directory(folder, resolved)
            with _recorded(folder, resolved, before, in_sweep):
                yield
        finally:
            (folder / LOCK).unlink(missing_ok=True)


@contextmanager
def _recorded(folder: Path, resolved: Settings, before: Settings | None, in_sweep: bool) -> Iterator[None]:
    resolved["id"] = str((before or {}).get("id") or secrets.token_hex(8))
    there = {*folder.iterdir(), folder / CONFIG}
    text = yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True)
    try:
        if before is None:
            write_text(folder / CONFIG, text)
        (folder / ERROR).unlink(missing_ok=True)
        yield
        write_text(folder / CONFIG, text)  # only now, so that a mistyped path never replaces the right one
    except Exception as error:
        failure = explained(error, resolved["command"], folder)
        if failure is error and not (in_sweep or before) and set(folder.iterdir()) <= there:
            (folder / CONFIG).unlink()  # a mistake made nothing, so the folder is free again
        else:
            with suppress(OSError):
                write_text(folder / ERROR, f"{failure}\n")
        raise failure from None


@contextmanager
def _stopping(command: str, folder: Path) -> Iterator[None]:
    try:
        with exit_on_signals():
            yield
    except SystemExit:
        print(f"\nStopped. To go on: {_resuming(command, folder)}", file=sys.stderr)
        raise


def _resuming(command: str, folder: Path) -> str:
    return f"python {command}.py resume={folder}"


def _taken(folder: Path) -> KvlabError:
    return KvlabError(f"{folder} already holds a run, and is never overwritten. Choose another hydra.run.dir.")
