"""The base model is frozen, so what it wrote is a constant: keep it while it fits, and write the rest again."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from kvlab.engine.cache import Cache
from kvlab.engine.disk_cache import DiskCache
from kvlab.engine.hardware import free_memory
from kvlab.engine.model import LanguageModel
from kvlab.errors import require_size
from kvlab.prompts.tokens import Tokens

_AUTO_FRACTION = 0.5  # of the device's free memory; the rest is for activations
_MAX_AUTO_CPU_BYTES = 3e9


class Store:
    """First come, first kept: epochs visit everything in turn, so evicting would only lose hits."""

    def __init__(self, memory_gb: float | str = 1.0, disk_cache: DiskCache | None = None) -> None:
        """With `memory_gb="auto"`, the budget follows the memory that is free at first use, after the weights load."""
        require_size("cache_gb", memory_gb)
        self.disk_cache = disk_cache
        self.max_bytes = None if isinstance(memory_gb, str) else memory_gb * 1e9
        self.used_bytes = 0
        self.kept: dict[Hashable, Any] = {}

    def get_free_bytes(self, device: torch.device) -> float:
        if self.max_bytes is None:
            self.max_bytes = _AUTO_FRACTION * free_memory(device)
            if device.type != "cuda":  # the system shares this memory
                self.max_bytes = min(self.max_bytes, _MAX_AUTO_CPU_BYTES)
        return self.max_bytes - self.used_bytes

    def clear(self) -> None:
        self.used_bytes = 0
        self.kept.clear()

    def keep[Written](self, lm: LanguageModel, key: Hashable, make: Callable[[], Written]) -> Written:
        if lm.writer is not lm.base:  # training changes what it would write
            return make()
        if (lm.writer, key) in self.kept:
            return self.kept[lm.writer, key]
        item: Any = make()
        if item.nbytes <= self.get_free_bytes(lm.device):
            self.used_bytes += item.nbytes
            self.kept[lm.writer, key] = item
        return item

    def write(self, lm: LanguageModel, prompts: Sequence[Tokens]) -> Cache:
        return self.keep(lm, tuple(prompts), lambda: self.write_through_disk(lm, prompts))

    def write_through_disk(self, lm: LanguageModel, prompts: Sequence[Tokens]) -> Cache:
        """Write `prompts`, sharing the result with other jobs but not keeping it in memory."""
        if self.disk_cache is None or lm.writer is not lm.base:
            return lm.write(prompts)
        return self.disk_cache.write(lm, prompts)
