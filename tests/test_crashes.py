"""A run that is stopped at any point ends as an unbroken one does."""

import resource
import shutil
import signal
import time

import pandas as pd
import pytest
import torch
import yaml
from commands import ROOT, command, config, logged, metrics, process, refusal, typed, wandb_records
from filelock import FileLock

from kvlab.interventions import trial
from kvlab.interventions.recovery import Recovery
from kvlab.regimes.training import Training
from kvlab.reporting.plotting import Picture

# Five batches an epoch, the last of them short, and so three steps.
RAGGED = [
    *("task.train_size=14", "task.batch_size=3", "task.val_size=2", "task.test_size=5", "interventions.payload=null"),
    *("trainer.max_epochs=2", "trainer.accumulate_grad_batches=2", "trainer.log_every_n_steps=1", "with_base=false"),
    "callbacks.checkpoint.every_n_steps=1",
]
RESULT_FILES = ("results.json", "examples.jsonl", "adapter/adapter_model.safetensors", "figures/training.png")


def same_files(one, other, names=RESULT_FILES):
    for name in names:
        assert (one / name).read_bytes() == (other / name).read_bytes(), name


def strike(patch, owner, method, at, blow):
    """Call `blow` just before the `at`th call of a method. Return the list of calls."""
    original, calls = getattr(owner, method), []

    def struck(*arguments, **settings):
        calls.append(arguments)
        if len(calls) == at:
            blow()
        return original(*arguments, **settings)

    patch.setattr(owner, method, struck)
    return calls


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def _hears_ctrl_c():
    """A shell starts a background job deaf to it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def plotted(monkeypatch):
    """A figure's file holds its lines' numbers: drawing would take most of the time."""

    def numbers(figure, kind):
        return repr([line.get_xydata().tolist() for axes in figure.axes for line in axes.lines]).encode()

    monkeypatch.setattr(Picture, "encoded", numbers)


@pytest.fixture
def unbroken(model, plotted, tmp_path_factory, _made={}):  # noqa: B006
    return _made.get(model) or _made.setdefault(
        model, command("train", tmp_path_factory.mktemp("whole"), model, *RAGGED)
    )


@pytest.mark.parametrize(
    ("owner", "method", "at", "batches_left"),
    [
        *((Training, "training_step", at, left) for at, left in {1: 10, 2: 10, 3: 8, 5: 6, 6: 5, 9: 3}.items()),
        *((Recovery, "measure", at, left) for at, left in {1: 6, 2: 1, 3: 0}.items()),
    ],
)
def test_ctrl_c_at_any_step(model, unbroken, owner, method, at, batches_left, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        strike(patch, owner, method, at, ctrl_c)
        assert "resume=" in refusal(capsys, "train", tmp_path / "run", model, *RAGGED)
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    batches = strike(monkeypatch, Training, "training_step", 0, None)
    typed("train", f"resume={moved}")
    same_files(moved, unbroken)
    assert len(batches) == batches_left and not (tmp_path / "run").exists()
    logs = [pd.read_csv(run / "logs/metrics.csv") for run in (moved, unbroken)]
    pd.testing.assert_frame_equal(*logs, check_like=True)


def test_real_signals_and_one_wandb_run(model, tmp_path):
    settings = [model, *RAGGED, "trainer.max_epochs=14", "logger=wandb"]
    whole, run = process("train", *settings, f"hydra.run.dir={tmp_path / 'whole'}"), tmp_path / "run"
    last, arguments = run / "checkpoints/last.ckpt", [*settings, f"hydra.run.dir={run}"]
    for number, code in {signal.SIGKILL: -9, signal.SIGTERM: 143, signal.SIGINT: 130}.items():
        before = last.exists() and last.stat().st_mtime_ns
        job = process("train", *arguments)
        while job.poll() is None and (last.exists() and last.stat().st_mtime_ns) == before:
            time.sleep(0.01)
        job.send_signal(number)
        output = job.communicate()[0]
        assert job.returncode == code and "Traceback" not in output and not (run / "results.json").exists(), output
        arguments = [f"resume={run}"]
    for job in (whole, process("train", *arguments)):
        output = job.communicate()[0]
        assert job.returncode == 0, output
    same_files(run, tmp_path / "whole")
    attempts = [wandb_records(path) for path in sorted(run.glob("wandb/offline-run-*/*.wandb"))[1:]]
    assert {each["run"][0].run_id for each in attempts} == {config(run)["id"]}
    assert [each["exit"][0].exit_code for each in attempts] == [1, 1, 0]
    assert min(row["trainer/global_step"] for row in logged(attempts[-1]) if "train/loss" in row) > 0


def test_a_full_disk_leaves_the_last_good_checkpoint(model, unbroken, tmp_path, monkeypatch, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    strike(
        monkeypatch, Training, "training_step", 7, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, limits[1]))
    )
    try:
        message = refusal(capsys, "train", tmp_path, model, *RAGGED)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "The disk is full" in message and [path.name for path in (tmp_path / "checkpoints").iterdir()] == [
        "last.ckpt"
    ]
    assert torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["global_step"] == 3
    same_files(command("train", tmp_path, model, *RAGGED), unbroken)  # the same command goes on, as a requeued job does
    assert not (tmp_path / "error.txt").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["intervention=transplant"],
        ["intervention=routing", "task.num_variables=5"],
        ["task=q8", "intervention=state_edit", "intervention.rank=2"],
        [
            "task=persona",
            "task.turns=2",
            "intervention=closure",
            "intervention.batch_tokens=1",
            "intervention.closures=[goal]",
        ],
    ],
)
def test_an_intervention_keeps_its_finished_batches(model, arguments, plotted, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trial, "_BATCH_EXAMPLES", 2)
    settings = [model, *arguments, "task.test_size=6", "task.val_size=4"]
    with monkeypatch.context() as patch:
        saved = strike(patch, torch, "save", 0, None)
        whole = command("intervene", tmp_path / "whole", *settings)
    with monkeypatch.context() as patch:
        strike(patch, torch, "save", 3, ctrl_c)
        refusal(capsys, "intervene", tmp_path / "run", *settings)
    again = strike(monkeypatch, torch, "save", 0, None)
    typed("intervene", f"resume={tmp_path / 'run'}")
    same_files(tmp_path / "run", whole, RESULT_FILES[:2])
    assert len(again) == len(saved) - 2 > 0 and not (tmp_path / "run/progress").exists()


@pytest.fixture
def stopped(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("results.json", "adapter"))


def test_a_finished_run_is_left_as_it_is(unbroken, capsys, no_weights):
    before = {path: path.stat().st_mtime_ns for path in unbroken.rglob("*")}
    typed("train", f"resume={unbroken}")
    assert "is finished" in capsys.readouterr().out
    assert before == {path: path.stat().st_mtime_ns for path in unbroken.rglob("*")}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_what_a_resumed_run_refuses(stopped, model, tmp_path, capsys, no_weights):
    def refused(*arguments, name="train"):
        return refusal(capsys, name, f"resume={stopped}", *arguments, how=typed)

    assert "regime.rank can't change" in refused("regime.rank=2")
    assert "started by train.py" in refused(name="evaluate")
    assert "never overwritten" in refusal(capsys, "train", stopped, model, *RAGGED, "seed=1")
    with FileLock(stopped / ".kvlab.lock"):
        assert "Another process" in refused()
    last = stopped / "checkpoints/last.ckpt"
    whole = torch.load(last, weights_only=True)
    last.write_bytes(last.read_bytes()[:-200])
    assert "last.ckpt is damaged" in refused()
    torch.save(whole | {"format": 2}, last)
    assert "has format 2" in refused()
    torch.save(whole | {"extra": Trap(tmp_path / "ran")}, last)
    assert "more than tensors and plain data" in refused() and not (tmp_path / "ran").exists()


def test_a_resumed_config_is_never_acted_on(stopped, tmp_path, capsys, no_weights):
    trap = {"_target_": "logging.FileHandler", "filename": str(tmp_path / "ran")}
    (tmp_path / "trap.yaml").write_text(yaml.safe_dump(trap))
    whole, outside = config(stopped), "../" * 12 + str(tmp_path / "trap").lstrip("/")
    for changes, message in [
        ({"regime": trap}, "used the class logging.FileHandler"),
        ({"callbacks": whole["callbacks"] | {"own": trap}}, "add +callbacks.own._target_="),
        ({"regime": trap, "choices": whole["choices"] | {"regime": outside}}, "not names of configs"),
        ({"cache_gb": "${oc.env:HOME}"}, "not '${oc.env:HOME}'"),
    ]:
        (stopped / "config.yaml").write_text(yaml.safe_dump(whole | changes))
        assert message in refusal(capsys, "train", f"resume={stopped}", how=typed)
    assert not (tmp_path / "ran").exists()


def test_changed_data_is_not_trained_on_from_an_old_checkpoint(model, plotted, tmp_path, capsys):
    data = shutil.copy(ROOT / "examples/moves.csv", tmp_path / "moves.csv")
    run = command(
        "train",
        tmp_path / "run",
        model,
        "task=file",
        f"task.path={data}",
        "task.spans=[fact,move]",
        "trainer.max_epochs=1",
    )
    (run / "results.json").unlink()
    data.write_text(data.read_text().replace(" the ", " a "))
    assert "other examples" in refusal(capsys, "train", f"resume={run}", how=typed)


def test_another_model_is_refused_and_a_refusal_changes_no_setting(stopped, folder_of, capsys):
    before = config(stopped)
    for path, message in {folder_of("llama", seed=1): "trained on another model", stopped: "can't be found"}.items():
        assert message in refusal(capsys, "train", f"resume={stopped}", f"model.name_or_path={path}", how=typed)
    assert config(stopped) == before


def test_a_run_resumes_with_what_was_added_to_it_and_removed(model, plotted, tmp_path):
    changes = [
        "~trainer.gradient_clip_val",
        "+intervention@interventions.cut=knockout",
        "+trainer.limit_train_batches=2",
    ]
    before = config(command("train", tmp_path, model, *RAGGED, *changes))
    (tmp_path / "results.json").unlink()
    typed("train", f"resume={tmp_path}", "trainer=cpu", "logger=null")
    moved = {"device": "cpu", "trainer": before["trainer"] | {"accelerator": "cpu"}, "logger": {}, "choices": None}
    assert config(tmp_path) | {"choices": None} == before | moved


def test_quick_recipe_resumes_with_its_optimizer(model, plotted, tmp_path, monkeypatch):
    expected = command("train", tmp_path / "expected", model, "experiment=quick", *RAGGED)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        strike(patch, Training, "training_step", 8, ctrl_c)
        command("train", tmp_path / "run", model, "experiment=quick", *RAGGED)
    typed("train", f"resume={tmp_path / 'run'}")
    same_files(tmp_path / "run", expected)
    assert config(tmp_path / "run")["regime"]["optimizer"] == "muon"


def test_batches_of_another_reader_are_not_taken_over(model, unbroken, tmp_path, monkeypatch, capsys):
    other = command("train", tmp_path / "other", model, *RAGGED, "regime.learning_rate=0.01")
    with monkeypatch.context() as patch:
        strike(patch, Picture, "encoded", 1, ctrl_c)
        refusal(capsys, "evaluate", tmp_path / "out", f"run={unbroken}", "with_base=false")
    typed("evaluate", f"resume={tmp_path / 'out'}", f"run={other}")
    assert metrics(tmp_path / "out") == metrics(other) != metrics(unbroken)


def test_a_checkpoint_stored_in_format_1_is_resumed(plotted, tmp_path, monkeypatch):
    stored = ROOT / "tests/stored/format1"
    monkeypatch.chdir(
        shutil.copytree(stored, tmp_path / "copy", ignore=shutil.ignore_patterns("results.json", "adapter"))
    )
    typed("train", "resume=run")
    same_files(tmp_path / "copy/run", stored / "run", ["adapter/adapter_model.safetensors"])


def test_a_loss_that_is_not_finite_stops_the_run(model, tmp_path, capsys):
    assert "Lower regime.learning_rate" in refusal(
        capsys, "train", tmp_path, model, *RAGGED, "regime.learning_rate=1e30"
    )
    last = torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)
    assert all(weight.isfinite().all() for weight in last["state_dict"].values())
    assert not (tmp_path / "results.json").exists() and "learning_rate" in (tmp_path / "error.txt").read_text()


def test_running_out_of_memory_names_the_setting(model, tmp_path, monkeypatch, capsys):
    strike(monkeypatch, Training, "training_step", 1, lambda: torch.empty(2**58, dtype=torch.uint8))
    assert "Out of memory. Lower cache_gb, or task.batch_size" in refusal(capsys, "train", tmp_path, model, *RAGGED)


@pytest.mark.parametrize(
    "argument",
    ["+model.token=abc", "+logger.api_key=abc", "task.instruction=${oc.env:HF_TOKEN}", f"model.revision=hf_{'x' * 34}"],
)
def test_no_token_is_stored_or_shown(model, argument, tmp_path, monkeypatch, capsys, no_weights):
    monkeypatch.setenv("HF_TOKEN", "not-a-real-token")
    message = refusal(capsys, "train", tmp_path, "-m", model, argument, f"hydra.sweep.dir={tmp_path}")
    stored = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert "hf auth login" in message
    assert not any(secret in message + stored for secret in ("abc", "not-a-real-token", "x" * 34))
