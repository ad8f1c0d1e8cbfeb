"""Time several ways of doing one job, in turns, so that a drifting machine slows them all alike."""

import ctypes
import gc
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

from kvlab.engine.hardware import OneDnnLinear

KVLAB = "kvlab"
UNAIDED = "kvlab without oneDNN"


def ours_on(lm, job):
    """kvlab, and also without oneDNN's matmul where that is in use."""
    is_aided = any(isinstance(module, OneDnnLinear) for module in lm.model.modules())
    return {KVLAB: job} | ({UNAIDED: job} if is_aided else {})


def race(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, object]:
    """Print each one's median time, its range, its time over kvlab's, and its working memory. Return the outputs."""
    seconds, memory, outputs = {name: [] for name in contenders}, {}, {}
    for _ in range(rounds):
        for name, job in contenders.items():
            torch.backends.mkldnn.enabled = name != UNAIDED
            before, start = _reset_peak(), time.perf_counter()
            outputs[name] = job()
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            seconds[name].append(time.perf_counter() - start)
            memory[name] = max(memory.get(name, 0), _peak() - before)
    torch.backends.mkldnn.enabled = True
    for name, times in seconds.items():
        spread = f"({min(times):.3f} to {max(times):.3f})" if rounds > 1 else ""
        ratio = median(times) / median(seconds[KVLAB])
        print(f"  {name:<40}{median(times):8.3f} s {spread:<20}{ratio:5.2f}x {memory[name] / 1e9:6.2f} GB", flush=True)
    return outputs


def _reset_peak() -> int:
    """Memory is measured on a card, or on Linux."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _peak()


def _peak() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return (
        1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        if sys.platform == "linux"
        else 0
    )
