"""The jobs of a sweep write each batch of prompts once, and get the results of separate runs."""

import errno
import tempfile
from collections import Counter

import pytest
import torch
from commands import command, metrics, typed
from prompts import DONORS, MINE

import kvlab
from kvlab.engine.disk_cache import DiskCache

SIZES = ["task.train_size=8", "task.val_size=2", "task.test_size=4", "trainer.max_epochs=1", "with_base=false"]


@pytest.fixture
def write_counts(monkeypatch):
    """Count how often each batch of prompts is computed."""
    counts, write = Counter(), kvlab.LanguageModel.write

    def count_write(lm, prompts):
        counts[tuple(prompt.ids for prompt in prompts)] += 1
        return write(lm, prompts)

    monkeypatch.setattr(kvlab.LanguageModel, "write", count_write)
    return counts


def encode_prompts(lm, prompts):
    return [lm.blueprint.tokenizer.encode(prompt) for prompt in prompts]


def test_three_job_sweep_writes_its_prompts_once(model, write_counts, tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    overrides = [model, *SIZES, "device=cpu"]
    typed("train", "-m", *overrides, "regime=isolation,ord,shuffled", f"hydra.sweep.dir={tmp_path / 'sweep'}")
    assert set(write_counts.values()) == {1}
    assert sum(len(batch) == 8 for batch in write_counts) == 1
    assert not list(temporary_directory.glob("kvlab-caches-*"))
    assert metrics(tmp_path / "sweep/1") == metrics(command("train", tmp_path / "single", *overrides, "regime=ord"))


def test_other_weights_dtypes_and_tokens_never_hit(lm, folder_of, write_counts, tmp_path):
    disk_cache = DiskCache(tmp_path, 1e9)
    others = [kvlab.load(folder_of("llama", seed=1), dtype="float32", device="cpu")]
    others.append(kvlab.load(folder_of("llama"), dtype="bfloat16", device="cpu"))
    cases = [(model, encode_prompts(lm, prompts)) for model in (lm, *others) for prompts in (MINE, DONORS)]
    misses, hits = ([disk_cache.write(*case) for case in cases] for _ in range(2))
    assert list(write_counts.values()) == [3, 3]
    for miss, hit in zip(misses, hits, strict=True):
        assert torch.equal(hit.keys("op"), miss.keys("op"))
        assert torch.equal(hit.values("op"), miss.values("op"))


def test_size_limit_keeps_the_first_batch(lm, write_counts, tmp_path):
    batches = [encode_prompts(lm, prompts) for prompts in (MINE, DONORS)]
    disk_cache = DiskCache(tmp_path, 1.2 * lm.write(batches[0]).nbytes)
    write_counts.clear()
    for batch in batches * 2:
        disk_cache.write(lm, batch)
    assert list(write_counts.values()) == [1, 2]
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= disk_cache.max_bytes


def test_full_disk_only_ends_the_sharing(lm, write_counts, tmp_path, monkeypatch):
    def fail_midway(tensors, path):
        path.write_bytes(b"truncated")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("kvlab.engine.disk_cache.save_file", fail_midway)
    for _ in range(2):
        DiskCache(tmp_path, 1e9).write(lm, encode_prompts(lm, MINE))
    assert list(write_counts.values()) == [2]
