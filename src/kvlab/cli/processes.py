"""Run a job in this process, or in one process for each of its devices."""

import os
import signal
import sys
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from kvlab.cli.attempt import explained
from kvlab.cli.signals import exit_on_signals, get_launcher_handler
from kvlab.engine import hardware
from kvlab.engine.ranks import ALONE, Ranks
from kvlab.errors import KvlabError, require_choice, require_count
from kvlab.runs import Settings

_PATIENCE = timedelta(days=1)  # one process may work through a long batch while the others wait


def run(command: str, settings: Settings, folder: Path, in_sweep: bool, cache_directory: Path | None) -> None:
    count = _count(settings)
    if count == 1:
        from kvlab.cli import jobs

        jobs.Job(command, settings, folder, ALONE, in_sweep, cache_directory).run()
        return
    # Lightning's own launcher would type the command again in each process, and with it a whole sweep.
    ignores_sigterm = get_launcher_handler() is not None  # Slurm signals the workers too
    with TemporaryDirectory() as meeting:
        arguments = (
            ignores_sigterm,
            count,
            Path(meeting),
            max(1, torch.get_num_threads() // count),
            command,
            settings,
            folder,
            in_sweep,
            cache_directory,
        )
        workers = torch.multiprocessing.spawn(_work, arguments, count, join=False)
        try:
            while not workers.join(grace_period=5):
                pass
        except (ProcessExitedException, ProcessRaisedException) as error:
            causes = sorted(Path(meeting).glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
            raise KvlabError(causes[0].read_text("utf-8") if causes else f"A process died: {error}") from None
        finally:
            for process in workers.processes:
                (process.kill if ignores_sigterm else process.terminate)()
                process.join()


def _count(settings: Settings) -> int:
    trainer = settings.get("trainer") or {}
    count, strategy = trainer.get("devices", 1), trainer.get("strategy", "auto")
    require_choice("trainer.strategy", strategy, ["auto", "ddp"])
    if trainer.get("num_nodes", 1) != 1:
        raise KvlabError("A run uses one machine. Leave trainer.num_nodes out, and spread a sweep's jobs instead.")
    if count == 1:
        return 1
    kind = hardware.choose_device(settings["device"]).type
    if count == "auto":
        count = torch.cuda.device_count() if kind == "cuda" else 2
    require_count("trainer.devices (choose cards with CUDA_VISIBLE_DEVICES)", count)
    if count > 1 and (kind == "mps" or ":" in settings["device"] or settings.get("device_map")):
        raise KvlabError("Several processes need device=cpu or device=cuda, and no device_map. Leave out one of them.")
    if kind == "cuda" and count > torch.cuda.device_count():
        raise KvlabError(f"trainer.devices is {count}, but there are {torch.cuda.device_count()} cards. Lower it.")
    return count


def _work(
    index: int,
    ignores_sigterm: bool,
    count: int,
    meeting: Path,
    threads: int,
    command: str,
    settings: Settings,
    folder: Path,
    in_sweep: bool,
    cache_directory: Path | None,
) -> None:
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(count))  # Lightning reads them on import
    if ignores_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    torch.set_num_threads(threads)
    on_cuda = hardware.choose_device(settings["device"]).type == "cuda"
    if on_cuda:
        torch.cuda.set_device(index)
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if on_cuda else "gloo", (meeting / "store").as_uri(), _PATIENCE, count, index
    )
    from kvlab.cli import jobs

    try:
        with exit_on_signals():
            jobs.Job(command, settings, folder, Ranks(index, count), in_sweep, cache_directory).run()
    except Exception as error:
        (meeting / f"{index}.error").write_text(str(explained(error, command, folder)), "utf-8")
        sys.exit(1)
    torch.distributed.destroy_process_group()
