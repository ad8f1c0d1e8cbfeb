"""Many jobs: launchers, W&B, the comparison of runs, and several processes for one job."""

import json
import os
import shutil
import subprocess
import sys
import weakref
from statistics import fmean, stdev

import pytest
import torch
import yaml
from commands import ROOT, command, config, logged, metrics, process, typed, wandb_records
from test_training import attached

import kvlab
from kvlab.analysis.metrics import matching
from kvlab.cli import report
from kvlab.cli.objects import build
from kvlab.engine import model as engine
from kvlab.engine.training_step import TrainingStep
from kvlab.regimes.reader import Ord

TINY = ["task.train_size=8", "task.val_size=2", "task.test_size=4", "trainer.max_epochs=2", "with_base=false"]
OPEN = {"metric": "logit_diff", "view": "open", "role": "untouched"}


@pytest.fixture(scope="module")
def sweep(model, tmp_path_factory):
    """Six jobs, of which the middle two fail once their model is loaded."""
    folder, models, alive = tmp_path_factory.mktemp("sweep"), [], []
    load = engine.load_weights

    def counting(blueprint):
        alive.append(sum(each() is not None for each in models))
        loaded = load(blueprint)
        models.append(weakref.ref(loaded.model.embed_tokens.weight))
        return loaded

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(engine, "load_weights", counting)
        patch.setattr(Ord, "configure_optimizers", lambda self: 1 / 0)
        swept = ["regime=isolation,ord,shuffled", "seed=0,1", "logger=wandb", "trainer.log_every_n_steps=1"]
        typed("train", "-m", model, *TINY, *swept, f"hydra.sweep.dir={folder}")
    return folder, alive, stop.value.code


def test_a_failed_job_loses_no_other_and_no_job_keeps_its_model(sweep):
    folder, alive, code = sweep
    assert [(folder / job / "results.json").exists() for job in "012345"] == [True, True, False, False, True, True]
    assert "At least one job failed" in code and "ZeroDivisionError" in (folder / "3/error.txt").read_text()
    assert alive == [0] * 6


def test_each_job_is_one_wandb_run(sweep):
    folder = sweep[0]
    runs = [wandb_records(path) for job in "012345" for (path,) in [folder.glob(f"{job}/wandb/offline-run-*/*.wandb")]]
    assert [each["exit"][0].exit_code for each in runs] == [0, 0, 1, 1, 0, 0]
    assert len({each["run"][0].run_id for each in runs}) == 6
    assert {each["run"][0].run_group for each in runs} == {f"{folder.parent.name}/{folder.name}"}
    assert "regime=shuffled seed=1" in runs[5]["run"][0].display_name
    given = {item.key: json.loads(item.value_json) for each in runs[5]["config"] for item in each.update}
    assert given["regime"] == config(folder / "5")["regime"] and given["seed"] == 1
    rows = logged(runs[1])
    assert [row["epoch"] for row in rows if "val/payload/effect/op_only/read_written/transplant" in row] == [0, 1]
    last = {key: value for row in rows for key, value in row.items()}
    assert last["test/trained/logit_diff/open/untouched"] == matching(metrics(folder / "1"), **OPEN)[0]["value"]
    assert {"train/loss", "results/all", "results/payload", "figures/payload", "figures/training"} <= set(last)
    (table,) = folder.glob("1/wandb/offline-run-*/files/media/table/results/all_*.json")
    assert len(json.loads(table.read_text())["data"]) == len(metrics(folder / "1"))


def compared(folder):
    report.main([str(folder)])
    return json.loads((folder / "results.json").read_text())


def test_the_report_gives_the_spread_over_seeds(sweep, tmp_path, capsys):
    folder = shutil.copytree(sweep[0], tmp_path / "sweep", ignore=shutil.ignore_patterns("wandb"))
    merged = compared(folder)
    spreads = matching(merged["metrics"], **OPEN | {"metric": "logit_diff_over_seeds"})
    for row, name, jobs in zip(spreads, ("regime=isolation", "regime=shuffled"), ("01", "45"), strict=True):
        values = [matching(metrics(folder / job), **OPEN)[0]["value"] for job in jobs]
        assert (row["settings"], row["n"]) == (name, 2)
        assert (row["value"], row["sd"]) == pytest.approx((fmean(values), stdev(values)), abs=1e-6)
    assert [(each["run"], "ZeroDivisionError" in each["reason"]) for each in merged["provenance"]["left_out"]] == [
        ("2", True),
        ("3", True),
    ]
    assert "regime=shuffled" in (folder / "report.html").read_text() and "±" in capsys.readouterr().out
    assert compared(folder) == merged
    with pytest.raises(SystemExit, match="never overwritten"):
        compared(folder / "0")


@pytest.mark.parametrize(
    ("file", "keys", "value", "groups"),
    [
        ("config.yaml", ["regime", "learning_rate"], 0.5, ["regime.learning_rate=0.0002", "regime.learning_rate=0.5"]),
        ("config.yaml", ["task", "instruction"], "<b>", None),
        ("results.json", ["provenance", "dtype"], "float16", None),
        ("results.json", ["provenance", "data"], "edited since", None),
        ("config.yaml", ["logger", "project"], "elsewhere", ["all"]),
    ],
)
def test_runs_whose_settings_differ_are_never_pooled(sweep, file, keys, value, groups, tmp_path):
    for job, name in ("0a", "1b", "0c"):
        shutil.copytree(sweep[0] / job, tmp_path / name, ignore=shutil.ignore_patterns("wandb"))
    content = (json.loads if "json" in file else yaml.safe_load)((tmp_path / "b" / file).read_text())
    content[keys[0]][keys[1]] = value
    (tmp_path / "b" / file).write_text(json.dumps(content) if "json" in file else yaml.safe_dump(content))
    merged = compared(tmp_path)
    labels = list(merged["provenance"]["comparison"])
    assert labels == groups if groups else len(labels) == 2
    assert {row["n"] for row in merged["metrics"] if "sd" in row} == ({2} if groups == ["all"] else set())
    assert "repeats a" in merged["provenance"]["left_out"][0]["reason"]
    assert "=<b>" not in (tmp_path / "report.html").read_text()


def test_joblib_tests_several_readers_and_only_like_ones_are_pooled(sweep, tmp_path):
    runs = ",".join(str(sweep[0] / job) for job in "014")
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", f"hydra.sweep.dir={tmp_path}"]
    job = process("evaluate", "-m", f"run={runs}", "with_base=false", *launcher)
    output = job.communicate()[0]
    assert job.returncode == 0, output
    assert matching(metrics(tmp_path / "2"), **OPEN)[0] == pytest.approx(
        matching(metrics(sweep[0] / "4"), **OPEN)[0], abs=0.05
    )
    groups = compared(tmp_path)["provenance"]["comparison"]
    assert {label: each["runs"] for label, each in groups.items()} == {
        "run.regime=isolation": ["0", "1"],
        "run.regime=shuffled": ["2"],
    }


def test_a_sweep_through_submitits_local_executor(model, tmp_path):
    job = process(
        "evaluate", "-m", model, "task.test_size=0,3", "hydra/launcher=submitit_local", f"hydra.sweep.dir={tmp_path}"
    )
    output = job.communicate()[0]
    assert job.returncode == 1 and "task.test_size must be" in output and "Traceback" not in output, output
    assert matching(metrics(tmp_path / "1"), **OPEN)[0]["n"] == 3 and (tmp_path / "0/error.txt").exists()


def test_the_slurm_preset_runs_a_job_under_a_stand_in_scheduler(model, tmp_path):
    stand_ins = {
        "sbatch": '(SLURM_JOB_ID=7 SLURM_NTASKS=1 bash "$1"; touch "$0.ended") &>"$0.log" & sleep 1; echo job 7',
        "srun": 'while [[ $1 != *python* ]]; do shift; done; "$@"',
        "sacct": 'echo "JobID|State"; [[ -e ${0%/*}/sbatch.ended ]] && echo "7|COMPLETED" || echo "7|RUNNING"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    launcher = ["hydra/launcher=slurm", "hydra.launcher.partition=short", f"hydra.sweep.dir={tmp_path / 'out'}"]
    job = process("train", "-m", model, *TINY, *launcher, env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    output = job.communicate()[0]
    assert job.returncode == 0 and matching(metrics(tmp_path / "out/0"), **OPEN), output
    (script,) = (path.read_text() for path in tmp_path.glob("out/.submitit/7/*.sh"))
    assert "--gres=gpu:1" in script and "--partition=short" in script and "--time=720" in script


# Three steps, the last on one example, which leaves one of two processes with none.
EXACT = ["task.train_size=13", "task.val_size=2", "trainer.max_epochs=1", "trainer.gradient_clip_val=null"]
EXACT += ["model.dtype=float32", "task.test_size=70", "interventions.payload=null", "with_base=false"]


def gradients(run):
    """Adam's running mean of them."""
    state = torch.load(run / "checkpoints/last.ckpt", weights_only=True)["optimizer_states"][0]["state"]
    return torch.cat([each["exp_avg"].flatten() for each in state.values()])


@pytest.fixture(scope="module")
def plain(model, tmp_path_factory):
    return command("train", tmp_path_factory.mktemp("plain"), model, *EXACT, "task.batch_size=6")


@pytest.mark.parametrize(
    "arguments",
    [
        ["task.batch_size=6", "trainer=ddp"],
        ["task.batch_size=2", "trainer.accumulate_grad_batches=3"],
        ["task.batch_size=6", "regime.checkpoint_activations=true"],
    ],
    ids=lambda arguments: arguments[-1],
)
def test_gradients_are_unchanged_and_each_example_counts_once(model, plain, arguments, tmp_path):
    run = command("train", tmp_path, model, *EXACT, *arguments)
    assert (gradients(run) - gradients(plain)).norm() < 1e-4 * gradients(plain).norm()
    for own, expected in zip(metrics(run), metrics(plain), strict=True):
        assert own == pytest.approx(expected, abs=1e-3)
    rows = [json.loads(line) for line in (run / "examples.jsonl").read_text().splitlines()]
    assert len(rows) == len({(row["example"], row["question"], row["view"]) for row in rows}) == 70 * 3 * 3


def test_checkpointing_keeps_fewer_activations(lm):
    regime = Ord()
    reader = attached(regime, lm, kvlab.Boxes(train_size=1))
    step = TrainingStep(regime.build_features())
    batch = step.features.build_batch([0], pads_to_bucket=False)
    kept = {False: [], True: []}
    for reader.reader.recomputes, tensors in kept.items():
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor, own=tensors: own.append(0) or tensor, lambda x: x):
            step.run_forward(batch)
    assert len(kept[True]) < len(kept[False]) / 5


def test_a_device_map_that_offloads_layers_changes_nothing(folder_of, lm):
    places = {f"model.layers.{layer}": "disk" if layer % 2 else "cpu" for layer in range(4)}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    spread = kvlab.load(folder_of("llama"), dtype="float32", device="cpu", device_map=places)
    assert spread.model.model.layers[1].mlp.up_proj.weight.is_meta
    task = kvlab.Boxes(test_size=3)
    for own, expected in zip(*(kvlab.Transplant().run(each, task).metrics for each in (spread, lm)), strict=True):
        assert own == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["train", "evaluate", "intervene"])
def test_help_lists_groups_and_examples_without_loading_torch(name):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / f"{name}.py", "--help"], capture_output=True, text=True, check=True
    )
    assert "task: boxes" in done.stdout and "python train.py -m" in done.stdout and "shared" not in done.stdout
    assert "| torch" not in done.stderr.replace("  ", "")


def test_a_task_and_an_intervention_from_outside_the_package(model, tmp_path, monkeypatch):
    """The example of docs/extending.md."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    own = ["--config-dir", ROOT / "examples/extension"]
    run = command("train", tmp_path / "run", *own, model, "task=visits", "trainer.max_epochs=1")
    found = metrics(command("intervene", tmp_path / "out", *own, f"run={run}", "intervention=mean_ablation"))
    assert matching(metrics(run), metric="accuracy", view="op_only", reader="trained")[0]["n"] == 32
    assert matching(found, metric="effect", intervention="mean_ablation", reader="trained")[0]["value"] != 0
    page = (ROOT / "docs/extending.md").read_text()
    for path in (ROOT / "examples/extension").rglob("*.[py][ya]*"):
        assert path.suffix == ".pyc" or path.read_text() in page


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_an_own_class_may_annotate_with_a_name_that_only_a_type_checker_imports():
    class Own:
        def __init__(self, size: int, tokenizer: Unimported | None = None):  # noqa: F821
            self.size = size

    assert build({"_target_": Own, "size": 3, "tokenizer": "any"}, "task").size == 3
    with pytest.raises(kvlab.KvlabError, match=r"task\.size must be a whole number"):
        build({"_target_": Own, "size": "three"}, "task")
