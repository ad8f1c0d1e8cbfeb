"""The study runner, and every run of each study on tiny models."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest
import yaml
from filelock import FileLock
from hydra import compose, initialize_config_module

from kvlab.analysis.metrics import matching
from kvlab.cli.study import main
from kvlab.studies import record
from kvlab.studies.record import STUDY

SMALL = ["task.train_size=4", "task.val_size=10", "task.test_size=3", "trainer.max_epochs=1", "task.batch_size=4"]


def results(folder):
    return json.loads((folder / "results.json").read_text())


def refusal(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["record", *map(str, arguments)])
    return str(stop.value.code)


@pytest.fixture(autouse=True)
def _own_arguments(monkeypatch):
    monkeypatch.setattr("sys.argv", ["kvlab-study"])


def test_every_run_of_the_cpu_size_composes(capsys):
    main(["record", "--list"])
    lines = capsys.readouterr().out.splitlines()
    runs = {run.name: run for run in STUDY.runs("cpu", "smollm2_360m")}
    assert len(lines) == len(runs) == len(STUDY.runs("cpu", "smollm2_360m"))
    with initialize_config_module("kvlab.conf", version_base="1.3"):
        for line, run in zip(lines, runs.values(), strict=True):
            _, _, script, *overrides = shlex.split(line)
            assert compose(script.removesuffix(".py"), overrides).model.name_or_path.endswith("360M-Instruct")
            assert run.after is None or runs[run.after].part == run.part


def shorten(patch):
    def runs(size, model):
        return [run for run in STUDY.runs(size, model) if run.name in ("isolation", "ord", "filler")]

    patch.setattr(record, "STUDY", replace(STUDY, runs=runs))
    patch.setattr("sys.argv", ["kvlab-study"])


@pytest.fixture(scope="module")
def settings(folder_of):
    return [f"model.name_or_path={folder_of('llama')}", *SMALL]


@pytest.fixture(scope="module")
def first(settings, tmp_path_factory):
    """A finished study, in a folder whose name needs quoting."""
    folder = tmp_path_factory.mktemp("study") / "Ada's study, (1)"
    with pytest.MonkeyPatch.context() as patch:
        shorten(patch)
        main(["record", "--dir", str(folder), *settings])
    return folder


@pytest.fixture
def moved(first, tmp_path, monkeypatch):
    shorten(monkeypatch)
    return shutil.copytree(first, tmp_path / "moved")


def test_rows_are_the_runs_own_with_labels(first):
    merged = matching(results(first)["metrics"], metric="logit_diff", view="open", role="read_written", task="boxes")
    assert [row["reader"] for row in merged] == ["isolation", "base", "ord", "base"]
    (own,) = matching(
        results(first / "smollm2_360m/ord")["metrics"],
        **{key: merged[2][key] for key in ("metric", "view", "role")},
        reader="trained",
    )
    assert merged[2] == own | {"reader": "ord", "task": "boxes", "seed": 0, "run": "ord", "model": "smollm2_360m"}
    page = (first / "report.html").read_text()
    assert "isolation 0.75-1.00" in page and "not run" in page and 'href="smollm2_360m/ord/report.html"' in page
    assert (first / "figures/smollm2_360m_recovery.pdf").stat().st_size


def test_finished_runs_are_skipped(first, moved, settings, no_weights):
    (moved / "results.json").unlink()
    main(["record", "--dir", str(moved), *reversed(settings), "cache_gb=1"])
    assert results(moved) == results(first)


def test_an_interrupted_run_is_resumed(first, moved, settings):
    (moved / "smollm2_360m/ord/results.json").unlink()
    saved = (moved / "smollm2_360m/ord/checkpoints/last.ckpt").stat().st_mtime_ns
    (moved / "smollm2_360m/filler/results.json").unlink()
    main(["record", "--dir", str(moved), *settings])
    assert results(moved)["metrics"] == results(first)["metrics"]
    assert (moved / "smollm2_360m/ord/checkpoints/last.ckpt").stat().st_mtime_ns == saved


def test_a_run_is_made_again_once_its_reader_has_changed(moved, settings):
    stored = results(moved / "smollm2_360m/isolation")
    stored["metrics"][0]["value"] = 0.123
    (moved / "smollm2_360m/isolation/results.json").write_text(json.dumps(stored))
    main(["record", "--dir", str(moved), *settings])
    assert [folder.name for folder in moved.glob("*/*.old*")] == ["filler.old1"]


def test_a_failed_run_stops_the_study_and_keeps_the_rest(moved, settings, monkeypatch):
    shutil.rmtree(moved / "smollm2_360m/filler")
    monkeypatch.setattr("kvlab.cli.jobs.Job.run", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in refusal("--dir", moved, *settings)
    assert {row["run"] for row in results(moved)["metrics"]} == {"isolation", "ord"}


def test_study_takes_the_settings_that_running_out_of_memory_asks_for(moved, settings):
    shutil.rmtree(moved / "smollm2_360m/ord")
    smaller = ["task.batch_size=2", "trainer.accumulate_grad_batches=8", "intervention.batch_tokens=1024"]
    main(["record", "--dir", str(moved), *settings, *smaller])
    assert yaml.safe_load((moved / "smollm2_360m/ord/config.yaml").read_text())["task"]["batch_size"] == 2


def test_paper_size_attention_study_takes_fewer_batch_tokens(capsys):
    main(["attention", "--size", "paper", "--list", "intervention.batch_tokens=1024"])
    for line in capsys.readouterr().out.splitlines():
        assert ("intervention.batch_tokens=1024" in line) == ("intervene.py" in line)


def test_other_settings_are_never_mixed_in(moved, settings, no_weights):
    message = refusal("--dir", moved, *settings, "task.test_size=4")
    assert "with task.test_size=3 and without task.test_size=4" in message
    assert "another run, study or size" in refusal("--dir", moved, "--size", "paper")
    assert "another run, study or size" in refusal("--dir", moved / "smollm2_360m/ord")


def test_a_report_that_is_not_the_studys_is_never_overwritten(tmp_path, no_weights):
    (tmp_path / "report.html").write_text("mine")
    assert "Choose another folder" in refusal("--dir", tmp_path) and len(list(tmp_path.iterdir())) == 1


def test_two_processes_cannot_share_a_model(moved, settings):
    with FileLock(moved / "smollm2_360m/.kvlab.lock"):
        assert "Another process" in refusal("--dir", moved, *settings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "papr"], "Did you mean 'paper'"),
        (["--part", "seed"], "Did you mean 'seeds'"),
        (["--models", "mistral"], "Did you mean 'mistral7b'"),
        (["seed=1"], "The study sets seed itself"),
        (["task.operations=[swap]"], "defines the run routing_code_isolation"),
        (["seeds"], "Write KEY=VALUE"),
        (["--size", "paper", "model.name_or_path=x"], "Name one with --models"),
    ],
)
def test_mistakes_make_no_folder(arguments, message, tmp_path):
    assert message in refusal("--dir", tmp_path / "study", *arguments)
    assert not (tmp_path / "study").exists()
