"""The manual's Python runs, its commands compose, and its links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import tiny
from hydra import compose, initialize_config_module
from transformers import AutoTokenizer

import kvlab

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """As deep as the examples need, with the tokenizer that they were written for."""
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM)
    return tiny.save_model(tmp_path_factory.mktemp("docs"), "llama", tokenizer, num_hidden_layers=24)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, stand_in, monkeypatch):
    load, names = kvlab.load, {}
    monkeypatch.setattr(kvlab, "load", lambda _, **settings: load(stand_in, **settings))
    monkeypatch.chdir(ROOT)
    for block in blocks(page, "python"):
        exec(block, names)
    assert names["lm"].num_layers == 24


def test_commands_compose():
    lines = [line for page in PAGES for block in blocks(page, "bash") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"python \w+\.py", line)]
    assert len(commands) > 10
    with initialize_config_module("kvlab.conf", version_base="1.3"):
        for script, *overrides in commands:
            if "-m" in overrides:
                overrides = [override.split(",")[0] for override in overrides if override != "-m"]
            if overrides[0] == "--config-dir":
                overrides = [f"hydra.searchpath=[file://{ROOT / overrides[1]}]", *overrides[2:]]
            assert compose(script.removesuffix(".py"), overrides).task._target_


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("", "experiment=quick"), ("seed=1", "experiment=quick seed=1"), ("-m seed=0,1", None), ("task=code", None)],
)
def test_make_run_adds_the_quick_recipe_only_where_it_applies(arguments, expected):
    command = ["make", "--dry-run", "--no-print-directory", "--old-file=.venv/.installed", "run", f"ARGS={arguments}"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert output.partition("train.py")[2].split() == (expected or arguments).split()
