"""Run a study's commands in turn, skipping those that have finished, and merge what they found."""

import pkgutil
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.override_parser.types import Quote, QuotedString

from kvlab import conf, studies
from kvlab.cli.main import create_cache_directory, launch
from kvlab.cli.mistakes import exit_on_user_error
from kvlab.errors import KvlabError, require_choice
from kvlab.studies import BATCH_SETTINGS, key_of

if TYPE_CHECKING:
    from kvlab.studies.base import Run
    from kvlab.studies.folder import StudyFolder

_TRAINING_ONLY = ("regime", "trainer", "callbacks")
_CONVERSATION_ARGUMENTS = ("intervention=closure", "intervention=probe_steering")  # only these take batch_tokens
_SIZES = ("_size", "max_epochs", "task.turns", "task.reply_tokens")
_SET_BY_THE_STUDY = (
    "model",
    "task",
    "regime",
    "intervention",
    "experiment",
    "seed",
    "run",
    "resume",
    "with_base",
    "hydra.run.dir",
)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser("kvlab-study", description=__doc__)
    parser.add_argument("study", choices=[each.name for each in pkgutil.iter_modules(studies.__path__) if each.ispkg])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings for every run")
    parser.add_argument("--size", default="cpu", help="cpu or paper")
    parser.add_argument("--part", default="main", help="main, or one of the extras that --list shows")
    parser.add_argument("--models", help="model options, separated by commas; by default those of the size")
    parser.add_argument("--dir", type=Path, help="by default outputs/study-STUDY-SIZE")
    parser.add_argument("--list", action="store_true", help="print the commands of every part, and run nothing")
    with exit_on_user_error():
        _run(parser.parse_intermixed_args(arguments))


def _run(options: Namespace) -> None:
    from kvlab.reporting.tables import print_claims
    from kvlab.studies.folder import StudyFolder

    study = import_module(f"kvlab.studies.{options.study}").STUDY
    require_choice("size", options.size, study.models)
    models = options.models.split(",") if options.models else study.models[options.size]
    for model in models:
        require_choice("model", model, sorted(path.stem for path in Path(conf.__file__).parent.glob("model/*.yaml")))
        require_choice("part", options.part, dict.fromkeys(run.part for run in study.runs(options.size, model)))
    chosen = [run for model in models for run in study.runs(options.size, model) if run.part == options.part]
    _check_overrides(options.overrides, models, chosen)
    path = (options.dir or Path(f"outputs/study-{options.study}-{options.size}")).expanduser()
    if path.is_file():
        raise KvlabError(f"{path} is a file. Give the study a folder.")
    folder = StudyFolder(path, study, options.size)
    if options.list:
        for model in models:
            for run in study.runs(options.size, model):
                command = shlex.join(_arguments(run, model, path / model / run.name, options.overrides))
                print(f"{run.part}: python {run.command}.py {command}")
        return

    folder.check(models, options.part, options.overrides)
    try:
        for model in models:
            _run_part(folder, model, options.part, options.overrides)
    finally:
        sections = folder.merge() if path.exists() else []
    for section in sections:
        print_claims(section.model, section.claims)
    print(f"\nStudy:  {path}\nReport: {path / 'report.html'}")


def _run_part(folder: "StudyFolder", model: str, part: str, overrides: Sequence[str]) -> None:
    with folder.claimed(model), create_cache_directory() as cache_directory:
        runs = [run for run in folder.study.runs(folder.size, model) if run.part == part]
        for number, run in enumerate(runs, 1):
            is_done = folder.is_finished(model, run)
            print(f"\n== {model}, run {number} of {len(runs)}: {run.name}{' is finished' * is_done}", flush=True)
            if not is_done:
                with folder.running(model, run, overrides) as place:
                    launch(run.command, _arguments(run, model, place, overrides), cache_directory)


def _arguments(run: "Run", model: str, place: Path, overrides: Sequence[str]) -> list[str]:
    reader = f"run={_quoted(place.with_name(run.after))}" if run.after else f"model={model}"
    own = [each for each in overrides if run.command == "train" or key_of(each).split(".")[0] not in _TRAINING_ONLY]
    if not any(argument.startswith(_CONVERSATION_ARGUMENTS) for argument in run.arguments):
        own = [override for override in own if key_of(override) != "intervention.batch_tokens"]
    return [reader, *run.arguments, *own, f"hydra.run.dir={_quoted(place)}"]


def _check_overrides(overrides: Sequence[str], models: Sequence[str], runs: Sequence["Run"]) -> None:
    for override in overrides:
        if "=" not in override and not override.startswith("~"):
            raise KvlabError(f"{override!r} is no setting. Write KEY=VALUE, as in task.test_size=64.")
        if key_of(override) in _SET_BY_THE_STUDY:
            raise KvlabError(f"The study sets {key_of(override)} itself. Choose with --models, --part and --dir.")
        for run in runs if not key_of(override).endswith((*_SIZES, *BATCH_SETTINGS)) else ():
            if key_of(override) in map(key_of, run.arguments):
                raise KvlabError(f"{override} would undo a setting that defines the run {run.name}. Leave it out.")
        if key_of(override) == "model.name_or_path" and len(models) > 1:
            raise KvlabError("model.name_or_path would stand for every model of this size. Name one with --models.")


def _quoted(path: Path) -> str:
    return QuotedString(str(path).replace("${", r"\${"), Quote.double).with_quotes()
