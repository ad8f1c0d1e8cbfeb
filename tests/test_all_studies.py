"""Every run of every study takes a step on a tiny model."""

import json

import corpora
import pytest
import tiny
from planted import plant_answers
from test_facts import records, write_dynamicqa
from test_studies import SMALL, refusal, results
from transformers import AutoTokenizer

from kvlab import DynamicQA
from kvlab.analysis.metrics import matching
from kvlab.cli.study import main
from kvlab.reporting.plotting import Picture
from kvlab.studies.record import STUDY


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch):
    monkeypatch.setattr("sys.argv", ["kvlab-study"])
    monkeypatch.setattr(Picture, "encoded", lambda self, kind: b"")  # drawing would take most of the time


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    """Two layers each, with real tokenizers."""
    folder = tmp_path_factory.mktemp
    tokenizers = {"llama": AutoTokenizer.from_pretrained(tiny.SMOLLM), "mistral": tiny.mistral_tokenizer(folder("t"))}
    return {
        family: tiny.save_model(folder(family), family, tokenizer, num_hidden_layers=2, sliding_window=None)
        for family, tokenizer in tokenizers.items()
    }


@pytest.mark.parametrize(
    ("model", "family", "quantization"),
    [("llama1b", "llama", "none"), ("llama8b", "llama", "nf4"), ("mistral7b", "mistral", "nf4")],
)
def test_every_run_of_the_papers_size_takes_a_step(model, family, quantization, families, tmp_path):
    data = {"tomi": corpora.write_tomi(tmp_path), "gsm8k": corpora.write_gsm8k(tmp_path)}
    runs, folder = STUDY.runs("paper", model), tmp_path / "study"
    for part in dict.fromkeys(run.part for run in runs):
        options = ["--size", "paper", "--models", model, "--part", part, "--dir", str(folder)]
        path = [f"task.path={data[part]}"] if part in data else []
        main(["record", *options, f"model.name_or_path={families[family]}", *SMALL, *path])

    merged = results(folder)
    made = {run["folder"]: run["quantization"] for run in merged["provenance"]["runs"]}
    assert len(made) == len(runs) and made[f"{model}/isolation"] == quantization != made[f"{model}/quantization"]
    assert [claim["text"] for claim in merged["claims"] if claim["ours"] is None] == [
        "With all layers adapted, the site is the same"
    ]
    followed = matching(merged["metrics"], metric="donor_following", intervention="payload", reader="isolation")
    assert [(row["seed"], row["edit"]) for row in matching(followed, task="boxes")] == [
        (seed, "transplant") for seed in (0, 1, 2)
    ]
    options[options.index("--part") + 1] = "tomi"
    message = refusal(*options, f"model.name_or_path={families[family]}", *SMALL, "task.path=elsewhere")
    assert "without task.path=elsewhere" in message
    for run in runs:
        if run.command == "train":
            assert json.loads((folder / model / run.name / "adapter/kvlab.json").read_text())["layers"] == [0, 1]


@pytest.mark.parametrize(("model", "family"), [("qwen_coder7b", "qwen2"), ("mistral7b_base", "mistral")])
def test_every_run_of_the_registers_study_takes_a_step(model, family, families, folder_of, tmp_path):
    parts = ["main", "interleaved", "unnumbered", "seeds"] if family == "qwen2" else ["main"]
    path = families.get(family) or folder_of(family)
    for part in parts:
        options = ["--size", "paper", "--models", model, "--part", part, "--dir", str(tmp_path)]
        main(["registers", *options, f"model.name_or_path={path}", *SMALL, "task.val_size=6"])
    merged = results(tmp_path)
    assert sum(claim["ours"] is None for claim in merged["claims"]) == (0 if "unnumbered" in parts else 4)
    assert not any(claim["holds"] for claim in merged["claims"] if "models don't" not in claim["text"])
    rows = matching(merged["metrics"], metric="edit_agreement", edit="subspace", intervention="state_edit", sweep=None)
    assert [(row["task"], row["reader"]) for row in matching(rows, seed=0, format="upfront")] == [
        (task, reader) for task in ("q8", "d8") for reader in ("running_state", "base", "final_answer")
    ]
    assert "written, represented and used" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("size", "model", "family", "template", "parts"),
    [
        ("cpu", "smollm2_360m", "llama", "smollm2", ["main", "static"]),
        ("paper", "qwen3_32b", "qwen3", "qwen3", ["main"]),
        ("paper", "olmo3_7b", "olmo3", "olmo3_instruct", ["disputable"]),
    ],
)
def test_the_source_study_takes_a_step(size, model, family, template, parts, tmp_path, monkeypatch):
    tokenizer = tiny.small_tokenizer()
    tokenizer.chat_template = tiny.chat_template(template)
    settings = [f"model.name_or_path={tiny.save_model(tmp_path / 'model', family, tokenizer)}", "trainer.max_epochs=1"]
    settings += ["task.train_size=2", "task.val_size=1", "task.test_size=2"]
    for part in parts:
        path = part != "main" and write_dynamicqa(tmp_path / "part.csv", records(part == "disputable"))
        plant_answers(monkeypatch, path and DynamicQA(path))
        options = ["--size", size, "--models", model, "--part", part, "--dir", str(tmp_path / "study")]
        main(["source", *options, *settings, *[f"task.path={path}"] * bool(path)])
    merged = results(tmp_path / "study")
    facts = matching(merged["metrics"], metric="funnel", step="facts", intervention="report", fold=None)
    assert {(row["task"], row["reader"]): row["value"] for row in facts} == {
        "llama": {("facts", "base"): 2, ("facts", "isolation"): 2, ("facts", "ord"): 2}
        | {("static", "base"): 2, ("static", "ord"): 2},
        "qwen3": {("facts", "base"): 8},
        "olmo3": {("disputable", "base"): 2},
    }[family]
    assert not any(claim["paper"] for claim in merged["claims"] if not claim["text"].startswith("Untrained"))


@pytest.mark.parametrize(
    ("size", "model", "family", "turns"), [("cpu", "smollm2_360m", "llama", 8), ("paper", "mistral7b", "mistral", 2)]
)
def test_the_attention_study_takes_a_step(size, model, family, turns, families, tmp_path):
    settings = [
        f"model.name_or_path={families[family]}",
        f"task.turns={turns}",
        "task.reply_tokens=2",
        "trainer.max_epochs=1",
    ]
    settings += ["task.train_size=2", "task.val_size=2", "task.test_size=2"]
    main(["attention", "--size", size, "--models", model, "--dir", str(tmp_path), *settings])
    merged = results(tmp_path)
    closed = matching(merged["metrics"], metric="recall", run="retention", phase="after")
    assert [row["closure"] for row in closed] == ["none", "window", "window_sink", "goal", "other_span"]
    assert {(row["window"], row["n"] > 0) for row in closed} == {(160, True) if size == "cpu" else (4096, False)}
    assert all(claim["ours"] for claim in merged["claims"])
    assert not any(claim["holds"] for claim in merged["claims"][2:])  # a random model has nothing to lose
