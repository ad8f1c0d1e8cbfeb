"""No command replaces or deletes a user's file, and each ends cleanly."""

import errno
import shutil
import signal
from pathlib import Path

import pytest
import torch
from commands import ROOT, SMALL, command, process, refusal, typed
from scripted import INPUTS
from test_crashes import strike

import kvlab
from kvlab.cli import report
from kvlab.interventions.recovery import Recovery
from kvlab.regimes.training import Training
from kvlab.reporting.loggers import Wandb

USER_TEXT = "written by the user\n"
EVALUATION = ["task.test_size=2", "interventions.payload=null"]


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(USER_TEXT)
    return path


@pytest.mark.parametrize(
    "name",
    [
        *("examples.jsonl", "report.html", "error.txt", "progress/notes.txt", "figures/recovery.png"),
        *("logs/metrics.csv", "adapter/adapter_config.json", "checkpoints/last.ckpt", "results.json"),
    ],
)
def test_run_refuses_a_directory_with_a_file_that_it_would_write(name, model, tmp_path, capsys, no_weights):
    path = write_user_file(tmp_path / name)
    message = refusal(capsys, "train", tmp_path, model, *SMALL)
    assert f"{name.split('/')[0]}" in message
    assert "never overwritten" in message
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]
    assert path.read_text() == USER_TEXT


def test_run_keeps_other_files_even_if_they_appear_during_it(model, tmp_path, monkeypatch):
    paths = [write_user_file(tmp_path / name) for name in ("data.csv", ".lock", ".results.json.draft")]
    strike(monkeypatch, Recovery, "measure", 1, lambda: paths.append(write_user_file(tmp_path / "progress/notes.txt")))
    command("evaluate", tmp_path, model, *EVALUATION)
    assert [path.read_text() for path in paths] == [USER_TEXT] * 4


@pytest.mark.parametrize("name", ["examples.jsonl", "report.html", "figures/recovery.pdf"])
def test_result_save_refuses_to_overwrite(name, lm, tmp_path):
    path = write_user_file(tmp_path / name)
    with pytest.raises(kvlab.KvlabError, match="never overwritten"):
        kvlab.Recovery().run(lm, kvlab.Boxes(test_size=2)).save(tmp_path)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]


def test_sweep_and_comparison_refuse_to_overwrite(model, tmp_path, capsys):
    paths = [write_user_file(tmp_path / name) for name in ("multirun.yaml", "figures/accuracy.png")]
    sweep = ["evaluate", "-m", model, *EVALUATION, f"hydra.sweep.dir={tmp_path}"]
    assert "multirun.yaml exists" in refusal(capsys, *sweep, how=typed)
    command("evaluate", tmp_path / "run", model, *EVALUATION)
    assert "never overwritten" in refusal(capsys, [str(tmp_path)], how=report.main)
    assert [path.read_bytes() for path in paths] == [USER_TEXT.encode()] * 2


def test_unusable_directory_gets_a_message(model, tmp_path, capsys, monkeypatch):
    assert "can't be used" in refusal(capsys, "evaluate", write_user_file(tmp_path / "file") / "run", model)

    def refuse_write(path, *args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "write_text", refuse_write)
    assert "Read-only file system" in refusal(capsys, "evaluate", tmp_path / "run", model)


@pytest.mark.parametrize(
    ("override", "message"),
    [(f"seed={2**70}", "limit is 4,294,967,295"), ("task.names=" + "[" * 3000 + "]" * 3000, "nested too deeply")],
    ids=["seed", "nesting"],
)
def test_extreme_override_gets_a_message(override, message, model, tmp_path, capsys, no_weights):
    assert message in refusal(capsys, "train", tmp_path, model, override)


def test_training_output_ends_with_the_report_path(model, tmp_path):
    output = process("train", model, *SMALL, f"hydra.run.dir={tmp_path}").communicate()[0]
    assert output.splitlines()[-1] == f"Report: {tmp_path / 'report.html'}"


def test_training_leaves_sigterm_to_a_launcher_that_handles_it(model, tmp_path, monkeypatch):
    received = []
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    strike(monkeypatch, Training, "training_step", 1, lambda: signal.raise_signal(signal.SIGTERM))
    try:
        command("train", tmp_path, model, *SMALL)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert received == [signal.SIGTERM]
    assert (tmp_path / "results.json").exists()


def test_wandb_groups_fit_the_limit_and_stay_distinct(tmp_path):
    groups = {Wandb(save_dir=str(tmp_path), group="x" * 200 + suffix)._wandb_init["group"] for suffix in "ab"}
    assert [len(group) for group in groups] == [128, 128]


def test_early_checkpoint_of_a_file_task_resumes_in_file_order(tmp_path):
    """The stored run was trained on donor-ring.csv before examples were ordered by content, for one of two epochs."""
    stored = ROOT / "tests/stored/format1"
    run = shutil.copytree(stored / "file_run", tmp_path / "run")
    typed("train", f"resume={run}", f"model.name_or_path={stored / 'model'}", f"task.path={INPUTS / 'donor-ring.csv'}")
    checkpoint = torch.load(run / "checkpoints/last.ckpt")
    assert (checkpoint["global_step"], checkpoint["keeps_file_order"]) == (8, True)
