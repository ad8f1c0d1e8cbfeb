"""The commands, as typed."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from commands import ROOT, SMALL, command, config, metrics, refusal
from hydra import compose, initialize_config_module

import kvlab
from kvlab.analysis.metrics import matching

MOVES = ["task=file", f"task.path={ROOT / 'examples/moves.csv'}", "task.spans=[fact,move]"]


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    extras = ["seed=3", r"task.instruction='\${oc.env:HOME} <b>'", "intervention=knockout", "intervention.layers=1-2"]
    return command("train", tmp_path_factory.mktemp("train"), model, *SMALL, *extras)


def test_a_short_run_on_a_real_model(tmp_path):
    arguments = [sys.executable, ROOT / "train.py", "experiment=smoke", f"hydra.run.dir={tmp_path}", "logger=wandb"]
    done = subprocess.run(
        arguments, capture_output=True, text=True, stdin=subprocess.DEVNULL, cwd=tmp_path, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "op_only" in done.stdout and "floor" in done.stdout and "Epoch 2, validation" in done.stdout
    trained, base = (
        matching(metrics(tmp_path), metric="logit_diff", view="op_only", reader=name)[0] for name in ("trained", "base")
    )
    assert trained["value"] > base["value"] and trained["n"] == 32
    assert len(list(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))) == 1


def test_a_runs_folder(run):
    stored = json.loads((run / "results.json").read_text())
    assert stored["format"] == 1 and {"model", "revision", "dtype", "quantization", "seed", "versions"} <= set(
        stored["provenance"]
    )
    assert (
        len(matching(stored["metrics"], metric="accuracy", view="op_only", role="read_written", reader="trained")) == 1
    )
    examples = pd.read_json(run / "examples.jsonl", lines=True).query("reader == 'trained' and view == 'open'")
    summary = matching(stored["metrics"], metric="logit_diff", view="open", role="untouched", reader="trained")[0]
    assert examples.query("role == 'untouched'").logit_diff.mean() == pytest.approx(summary["value"], abs=1e-5)
    checkpoint = torch.load(run / "checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["global_step"] == 2 and len(checkpoint["state_dict"]) == 4 * 4 * 2
    assert all("lora_" in name and weight.dtype == torch.float32 for name, weight in checkpoint["state_dict"].items())
    log = pd.read_csv(run / "logs/metrics.csv")
    for name in (
        "accuracy/blocked/untouched",
        "payload/donor_following/op_only/read_written/transplant",
        "knockout/effect/op_only/read_written/knockout",
    ):
        assert log[f"val/{name}"].count() == 2
    assert (run / "figures/training.pdf").exists() and (run / "adapter/adapter_config.json").exists()


def test_evaluating_a_moved_run_gives_its_figures(run, tmp_path):
    again = command("evaluate", tmp_path / "again", f"run={shutil.copytree(run, tmp_path / 'moved')}")
    assert metrics(again) == metrics(run)
    assert config(again)["task"]["instruction"] == "${oc.env:HOME} <b>"


def test_a_run_stored_in_format_1_still_opens_whole(tmp_path, monkeypatch):
    """Never make this fixture again: it stands for the runs that users hold."""
    monkeypatch.chdir(ROOT / "tests/stored/format1")
    for now, then in zip(metrics(command("evaluate", tmp_path, "run=run")), metrics(Path("run")), strict=True):
        if then.get("edit") not in ("random", "unrelated") and then["metric"] in ("logit_diff", "effect"):
            assert now == pytest.approx(then, abs=1e-3)
    checkpoint = torch.load("run/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    adapter = kvlab.load("model", adapter="run", device="cpu").adapter.weights
    assert len(adapter) == len(checkpoint) == 16
    assert all(torch.equal(checkpoint["adapter." + name.replace(".", "/")], weight) for name, weight in adapter.items())


def test_overrides_go_on_top_of_a_run(run, tmp_path):
    resized = config(command("evaluate", tmp_path / "a", f"run={run}", "task.test_size=3"))
    assert (resized["task"]["test_size"], resized["task"]["val_size"], resized["seed"]) == (3, 4, 3)
    other = command("evaluate", tmp_path / "b", f"run={run}", "task=code", "task.test_size=4")
    assert "assert" in (other / "examples.jsonl").read_text() and matching(metrics(other), reader="trained")


def test_a_stored_config_is_never_acted_on(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "copy")
    stored = config(copy)
    stored["task"]["_target_"] = "collections.Counter"
    (copy / "config.yaml").write_text(yaml.safe_dump(stored))
    assert "used the class collections.Counter" in refusal(capsys, "evaluate", tmp_path / "out", f"run={copy}")


def test_the_same_seed_gives_the_same_results(model, tmp_path):
    one, same = (metrics(command("train", tmp_path / name, model, *SMALL, "regime=ord", "task=code")) for name in "ab")
    assert one == same


def test_the_mistral_command_as_typed(mistral_folder, tmp_path):
    typed = ["model=mistral7b", "task=boxes", "regime=isolation", f"model.name_or_path={mistral_folder}"]
    run = command("train", tmp_path / "run", *typed, *SMALL)
    assert json.loads((run / "results.json").read_text())["provenance"]["quantization"] == "nf4"
    assert json.loads((run / "adapter/kvlab.json").read_text())["layers"] == [0, 1, 2, 3]
    assert metrics(command("evaluate", tmp_path / "again", f"run={run}")) == metrics(run)


@pytest.mark.parametrize("name", ["transplant", "locate", "knockout", "steer"])
def test_intervening_on_a_run(run, name, tmp_path):
    found = matching(metrics(command("intervene", tmp_path, f"intervention={name}", f"run={run}")), metric="effect")
    assert {(row["intervention"], row["reader"]) for row in found} == {(name, "trained")}
    assert found[0]["view"] == "op_only" and (tmp_path / f"figures/{name}.png").exists()


def test_a_file_serves_all_three_commands(model, tmp_path):
    run = command("train", tmp_path / "run", model, *MOVES, "trainer.max_epochs=1")
    assert metrics(command("evaluate", tmp_path / "same", f"run={run}")) == metrics(run)
    copy = shutil.copy(ROOT / "examples/moves.csv", tmp_path / "copy.csv")
    assert metrics(command("evaluate", tmp_path / "copied", f"run={run}", f"task.path={copy}")) == metrics(run)
    base = metrics(command("intervene", tmp_path / "base", model, *MOVES, "intervention.span=move"))
    assert matching(metrics(run), metric="accuracy")[0]["n"] == 5 and matching(base, metric="effect")[0]["n"] == 24


@pytest.mark.parametrize(
    "arguments",
    [
        ["task=q8", "regime=running_state", "intervention=state_edit", "intervention.rank=2"],
        ["task=boxes", "regime=running_state", "task.chain_length=3"],
        ["task=code", "regime=final_answer", "task.chain_length=2"],
    ],
)
def test_a_scratchpad_run_is_tested_after_each_epoch_and_opens_again(model, arguments, tmp_path):
    run = command("train", tmp_path / "run", model, *SMALL, *arguments)
    assert metrics(command("evaluate", tmp_path / "again", f"run={run}")) == metrics(run)
    assert {row["reader"] for row in matching(metrics(run), role="next_state")} == {"trained", "base"}
    log = pd.read_csv(run / "logs/metrics.csv")
    assert log["val/tracking/accuracy/open/next_state"].count() == 2
    if "task=q8" in arguments:
        assert log["val/state_edit/effect/subspace"].dropna().nunique() == 2
        assert {row["rank"] for row in matching(metrics(run), metric="edit_agreement")} == {2}
        alone = command("evaluate", tmp_path / "alone", f"run={run}", "with_base=false")
        assert metrics(alone) == matching(metrics(run), reader="trained")


def test_a_reader_is_tested_on_a_transition_system_with_nothing_hidden(run, tmp_path):
    found = metrics(command("evaluate", tmp_path, f"run={run}", "task=d8", "intervention=tracking", *SMALL[:3]))
    assert {row["view"] for row in matching(found, intervention="tracking")} == {"open"}


def test_a_sweep_gives_each_job_a_folder(run, tmp_path):
    command("intervene", tmp_path, "-m", f"run={run}", "intervention.layers=1,2", f"hydra.sweep.dir={tmp_path}")
    assert [config(tmp_path / job)["intervention"]["layers"] for job in "01"] == [1, 2]
    assert metrics(tmp_path / "0") != metrics(tmp_path / "1")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("intervene", [*MOVES, "intervention.span=mve"], "moves.csv, line 4: There is no span 'mve'"),
        ("intervene", ["task=file"], "task.path has no value"),
        ("intervene", ["intervention.layers=[7]"], "layer 7 is out of range"),
        ("intervene", ["+intervention.layer=1"], "no setting 'layer'. Did you mean 'layers'"),
        ("intervene", ["intervention.recompute=no"], "must be true or false"),
        ("evaluate", ["intervention=payload", "interventions.payload.limit=2"], "Two interventions are named payload"),
        ("train", ["task=q8"], "no operation to isolate. Use regime=running_state or regime=final_answer."),
        ("train", [*MOVES, "regime=running_state"], "no steps to write down. Use regime=isolation or regime=ord or"),
        ("train", ["regime=final_answer", "task.chat=true"], "Leave task.chat=false"),
        ("intervene", ["intervention=state_edit"], "Use task=q8"),
        ("intervene", ["task=q8", "intervention=state_edit", "intervention.layer=4"], "layer 4 is out of range"),
        ("intervene", ["task=q8", "intervention=state_edit", "intervention.rank=33"], "rank of 32 or less"),
        ("intervene", ["task=q8", "intervention=state_edit", "+intervention.span=moves"], "no use for"),
        ("evaluate", ["task=transitions", "task.path=nowhere.yaml"], "nowhere.yaml can't be read"),
        ("evaluate", ["task=code", "task.num_variables=6"], "interventions.payload=null"),
        ("evaluate", ["run=nowhere"], "is not a run's folder"),
        ("evaluate", ["task.instruction='${x}'"], "meant as text"),
        ("train", ["regime.layers=2-9"], "layer 4 is out of range"),
        ("train", ["model=mistrl7b"], "no model 'mistrl7b'. Did you mean 'mistral7b'?"),
        ("train", ["-m", "regime=ord,isolaton"], "no regime 'isolaton'. Did you mean 'isolation'?"),
        ("train", ["modle=mistral7b"], "Did you mean 'model'?"),
        ("train", ["task=code", "task.test_siz=3"], "Did you mean 'task.test_size'?"),
        ("train", ["max_epochs=3"], "Did you mean 'trainer.max_epochs'?"),
        ("train", ["+trainer.max_epoch=3"], "Did you mean 'max_epochs'?"),
        ("train", ["trainer.max_epochs=two"], "trainer.max_epochs must be a whole number of 1 or more, not 'two'"),
        ("train", ["trainer.max_epochs=null"], "trainer.max_steps must be"),
        ("train", ["trainer.accumulate_grad_batches=0"], "must be a whole number of 1 or more"),
        ("train", ["regime.weight_decay=-1"], "must be 0 or more"),
        ("train", ["task=null"], "the name of one of its options"),
        ("train", ["interventions.payload=true"], "null to drop it"),
        ("intervene", ["intervention=null"], "needs an intervention"),
        ("train", ["trainer.gradient_clip_val=high"], "gradient_clip_val must be a number or null"),
        ("train", ["intervention.layers=3"], "Choose one first, with intervention=NAME"),
        ("train", ["seed=0,1"], "Add -m for a sweep"),
        ("train", ["task.instruction=Be (very) brief"], "with text in inner quotes"),
        ("train", ["task.operations=swap"], "as in 'task.operations=[swap]'"),
        ("train", ["model.dtype=flaot32"], "Did you mean 'float32'?"),
        ("train", ["trainer=ddp", "trainer.devices=[0,1]"], "CUDA_VISIBLE_DEVICES"),
        ("evaluate", ["regime=ord"], "evaluate.py takes no regime"),
        ("evaluate", ["task=persona", "task.temperature=hot"], "task.temperature must be a number"),
        ("train", ["task=persona"], "no questions to train on"),
        ("intervene", ["task=file", f"task.path={ROOT / 'examples/moves.csv'}"], "'task.spans=[state,op]'"),
        ("train", ["+trainer.precision=bf16-true"], "model.dtype"),
    ],
)
def test_mistakes_are_refused_before_weights_load(model, name, arguments, message, tmp_path, capsys, no_weights):
    said = refusal(capsys, name, tmp_path / "out", *arguments, model, f"hydra.sweep.dir={tmp_path / 'sweep'}")
    assert message in said and len(said.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_a_run_is_never_overwritten(run, model, capsys):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "never overwritten" in refusal(capsys, "train", run, model)
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_every_option_composes_and_only_cpu_sized_models_adapt_fewer_layers():
    with initialize_config_module("kvlab.conf", version_base="1.3"):
        for path in sorted((ROOT / "conf").glob("*/*.yaml")):
            if path.parent.name != "hydra":
                composed = compose("train", [f"{path.parent.name}={path.stem}"])
                is_sized = "SmolLM2" in composed.model.name_or_path and "scratchpad" not in composed.regime._target_
                assert (composed.regime.layers is None) != is_sized
        assert compose("train", ["model.name_or_path=Qwen/Qwen2.5-0.5B"]).regime.layers is None
        assert compose("train", ["model=mistral7b", "quantization=int8"]).quantization.kind == "int8"


@pytest.mark.parametrize(("logged_in", "mode"), [(True, "online"), (False, "offline")])
def test_wandb_goes_online_only_with_a_login_and_never_prompts(logged_in, mode, monkeypatch):
    from kvlab.reporting.loggers import Wandb

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr("wandb.login", lambda prompt, verify: logged_in or (prompt and pytest.fail("It would prompt.")))
    assert Wandb()._wandb_init["mode"] == mode  # no run is started
