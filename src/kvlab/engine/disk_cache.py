"""KV caches on disk, for the jobs of a sweep or a study that write the same batch of prompts."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from kvlab.engine.cache import Cache
from kvlab.engine.entries import split_layers
from kvlab.engine.model import LanguageModel
from kvlab.prompts.tokens import Tokens

_MAX_FREE_SPACE_FRACTION = 0.5


@dataclass(frozen=True)
class DiskCache:
    """Keeps the batches that come first, up to `max_bytes`. The caller creates and deletes `directory`."""

    directory: Path
    max_bytes: float

    def write(self, lm: LanguageModel, prompts: Sequence[Tokens]) -> Cache:
        """Return `lm.write(prompts)` for a frozen writer, from disk if any job has stored it.

        The key is the whole batch, since a batch's shape affects rounding. So a hit equals a miss bit for bit.
        """
        identity = [lm.blueprint.provenance(), lm.base.sample, [prompt.ids for prompt in prompts]]
        path = self.directory / f"{sha256(json.dumps(identity).encode()).hexdigest()}.safetensors"
        with FileLock(path.with_suffix(".lock")):  # a parallel job waits for this batch instead of computing it
            if path.exists():
                entries = split_layers(load_file(path)["entries"].to(lm.device))
                return Cache.from_entries(prompts, entries, lm.writer, lm.blueprint.tokenizer)
            cache = lm.write(prompts)
            with suppress(OSError, SafetensorError):  # a full disk only ends the sharing
                self._save(cache, path)
            return cache

    def _save(self, cache: Cache, path: Path) -> None:
        with FileLock(self.directory / "size.lock"):
            used_bytes = sum(file.stat().st_size for file in self.directory.iterdir())
            available_bytes = used_bytes + shutil.disk_usage(self.directory).free
            if used_bytes + cache.nbytes > min(self.max_bytes, _MAX_FREE_SPACE_FRACTION * available_bytes):
                return
            stacked = torch.stack([layer.part(part) for layer in cache.entries for part in "kv"])
            save_file({"entries": stacked}, partial_path := self.directory / "partial")
            partial_path.replace(path)
