"""kvlab as users install it, in a new environment outside the checkout. `make test-install` runs this file."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    home = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "venv", home / "env"], check=True)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        words = [home / "env/bin" / program, *arguments]
        done = subprocess.run(words, cwd=home, env=variables, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run.home = home
    return run


def installed_files(shell):
    listed = shell("python", "-c", "from importlib.metadata import files; print(*files('kvlab'), sep='\\n')")
    return {name for name in listed.splitlines() if name.startswith("kvlab/") and not name.endswith(".pyc")}


def test_every_command_from_a_wheel(shell, model):
    subprocess.run(["git", "clone", "--quiet", ROOT, shell.home / "source"], check=True)
    shell("pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./source")
    tracked = subprocess.check_output(["git", "ls-files", "src/kvlab", "conf"], cwd=shell.home / "source", text=True)
    shutil.rmtree(shell.home / "source")
    shell("pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", *shell.home.glob("dist/*.whl"))
    assert installed_files(shell) == {f"kvlab/{name.removeprefix('src/kvlab/')}" for name in tracked.splitlines()}

    assert "op_only" in shell("kvlab-train", "experiment=smoke", "hydra.run.dir=runs/train")
    shell("kvlab-evaluate", "run=runs/train", "task.test_size=2", "hydra.run.dir=runs/evaluate")
    shell(
        "kvlab-intervene",
        model,
        "task=retention",
        "intervention=knockout",
        "task.test_size=2",
        "hydra.run.dir=runs/own",
    )
    shell("kvlab-report", "runs")
    assert len(json.loads((shell.home / "runs/results.json").read_text())["provenance"]["comparison"]) == 3
    assert "task=retention" in shell("kvlab-study", "attention", "--list")


def test_a_git_url_installs_the_same_files(shell):
    from_wheel = installed_files(shell)
    shell("pip", "uninstall", "--yes", "kvlab")
    shell("pip", "install", "--no-compile", f"git+{ROOT.as_uri()}")
    assert installed_files(shell) == from_wheel and "Examples" in shell("kvlab-train", "--help")
