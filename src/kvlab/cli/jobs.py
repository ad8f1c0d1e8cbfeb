"""The three commands. Each checks all that it can, and only then loads weights."""

import logging
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import file_digest
from pathlib import Path

import lightning
import transformers
from lightning.pytorch.callbacks import Callback, LambdaCallback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment

import kvlab
from kvlab.cli.objects import build
from kvlab.cli.revisions import get_pinned_revision, save_revision
from kvlab.cli.signals import get_launcher_handler
from kvlab.engine.adapter import AdapterSpec, StoredAdapter
from kvlab.engine.disk_cache import DiskCache
from kvlab.engine.hardware import choose_device
from kvlab.engine.loading import Blueprint, inspect
from kvlab.engine.model import LanguageModel
from kvlab.engine.ranks import Ranks
from kvlab.engine.store import Store
from kvlab.errors import KvlabError, require_count, require_flag, require_seed, require_size
from kvlab.files import FIGURES, PROGRESS, REPORT, RESULTS
from kvlab.interventions.base import Intervention
from kvlab.interventions.callback import AfterEachEpoch
from kvlab.interventions.ledger import Ledger
from kvlab.interventions.trial import Trial
from kvlab.regimes import checkpoints
from kvlab.reporting import figures, loggers
from kvlab.reporting.result import Result
from kvlab.runs import Settings, identity
from kvlab.tasks.base import Task
from kvlab.tasks.corpus import Corpus
from kvlab.tasks.file import FileTask
from kvlab.tasks.sources import Sources

type Trials = Sequence[tuple[Intervention, Trial]]
_FILE_TASKS = (FileTask, Corpus, Sources)
_AUTO_DISK_CACHE_GB = 20


@dataclass
class Job:
    command: str
    settings: Settings
    folder: Path
    ranks: Ranks
    in_sweep: bool
    cache_directory: Path | None  # shared with the other jobs of a sweep or a study

    def run(self) -> None:
        _quiet_libraries()
        with ExitStack() as self._closing:
            if self.in_sweep:  # there a mistake is logged too, since nobody is watching
                _ = self.logger
            require_seed(self.settings["seed"])
            require_flag("with_base", self.settings.get("with_base", False))
            self.store = Store(self.settings["cache_gb"], self._build_disk_cache())
            self._finish(self._train() if self.command == "train" else self._apply())

    @cached_property
    def task(self) -> Task:
        build_task = partial(build, self.settings["task"], "task", seed=self.settings["seed"])
        task, checkpoint_path = build_task(), self.folder / checkpoints.LAST
        if self.command == "train" and checkpoint_path.exists():
            # A checkpoint without this key took its examples in the order of the file, and must go on that way.
            keeps_file_order = checkpoints.open_checkpoint(checkpoint_path).get("keeps_file_order", True)
            if keeps_file_order and isinstance(task, _FILE_TASKS):
                return build_task(keeps_file_order=True)
        return task

    @cached_property
    def blueprint(self) -> Blueprint:
        settings = self.settings
        place = {"device": settings["device"], "device_map": settings["device_map"]}
        node = {"_target_": inspect, **settings["model"], "revision": get_pinned_revision(self.folder, settings)}
        return build(node, "model", quantization=settings["quantization"]["kind"], **place)

    @cached_property
    def logger(self) -> Logger | None:
        has_one = self.settings.get("logger") and self.ranks.is_first
        return self._closing.enter_context(self._logging()) if has_one else None

    def _build_disk_cache(self) -> DiskCache | None:
        require_size("disk_cache_gb", size_gb := self.settings["disk_cache_gb"])
        if size_gb == "auto":  # a GPU writes a cache faster than a disk returns it
            size_gb = 0 if choose_device(self.settings["device"]).type == "cuda" else _AUTO_DISK_CACHE_GB
        # A job on another machine, as under Slurm, has no such directory.
        if size_gb and self.cache_directory is not None and self.cache_directory.is_dir():
            return DiskCache(self.cache_directory, size_gb * 1e9)
        return None

    def _train(self) -> Result:
        settings, task, interventions = self.settings, self.task, self._interventions()
        regime = build(settings["regime"], "regime")
        spec = regime.prepare(self.blueprint, task)
        validation, test = (self._prepare(interventions, spec, split) for split in ("val", "test"))
        after_each_epoch = AfterEachEpoch(validation, self.store, Ledger(ranks=self.ranks))
        trainer, last = self._trainer(after_each_epoch), self.folder / checkpoints.LAST
        trainer.logger = self.logger
        base = self._load_model()
        lightning.seed_everything(settings["seed"], verbose=False)
        reader = regime.attach(base, self.store, self.ranks)
        trainer.fit(regime, datamodule=task, ckpt_path=last if last.exists() else None)
        if self.ranks.is_first:
            reader.adapter.save(self.folder / "adapter", self.blueprint)
        self.store.clear()
        result = self._perform(test, [reader] + [base] * settings["with_base"])
        curves = partial(figures.training_curves, regime.losses, after_each_epoch.history)
        return result + Result([], drawings={"training": curves})

    def _apply(self) -> Result:
        run, _, interventions = self.settings["run"], self.task, self._interventions()
        stored = None if run is None else StoredAdapter.open(Path(str(run)).expanduser(), self.blueprint)
        trials = self._prepare(interventions, stored.spec if stored else None, "test")
        _ = self.logger
        base = self._load_model()
        with_base = stored is not None and self.settings.get("with_base", False)
        return self._perform(trials, [base.with_adapter(stored)] + [base] * with_base)

    def _load_model(self) -> LanguageModel:
        blueprint = self.blueprint
        if self.ranks.is_first:
            save_revision(self.folder, blueprint.revision)
            if blueprint.quantization != "none":
                print(f"{blueprint.quantized_share:.0%} of the weights are quantized, in {blueprint.quantization}.")
        return LanguageModel(blueprint)

    def _trainer(self, after_each_epoch: AfterEachEpoch) -> lightning.Trainer:
        node, device, count = self.settings["trainer"], self.blueprint.device, self.ranks.count
        if str(node.get("precision", 32)) not in ("32", "32-true"):
            raise KvlabError("trainer.precision would round the adapter and RoPE. Set model.dtype=bfloat16 instead.")
        for name, least in {"max_epochs": 1, "accumulate_grad_batches": 1, "log_every_n_steps": 0}.items():
            if node.get(name) is not None:
                require_count(f"trainer.{name}", node[name], least)
        if node.get("max_steps", -1) != -1 or node.get("max_epochs") is None:
            require_count("trainer.max_steps", node.get("max_steps"))
        listed = self.settings.get("callbacks") or {}
        callbacks: list[Callback] = [after_each_epoch]
        if (handler := get_launcher_handler()) is not None:  # Lightning's own would exit before the job is requeued
            callbacks.append(LambdaCallback(on_train_start=lambda *_: signal.signal(signal.SIGTERM, handler)))
        callbacks += [build(callback, f"callbacks.{name}") for name, callback in listed.items() if callback]
        return build(
            node,
            "trainer",
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" and count == 1 else count,
            strategy="auto" if count == 1 else "ddp",
            use_distributed_sampler=False,
            plugins=[LightningEnvironment(), checkpoints.WholeFiles()],  # and not Slurm's: kvlab starts the processes
            logger=False,
            callbacks=callbacks,
            enable_checkpointing=node.get("enable_checkpointing", bool(listed.get("checkpoint"))),
            default_root_dir=self.folder,
        )

    def _interventions(self) -> list[Intervention]:
        listed = {} if self.command == "intervene" else self.settings.get("interventions") or {}
        for key in [key for key, node in listed.items() if node and not isinstance(node, dict)]:
            raise KvlabError(
                f"interventions.{key} takes settings, as in interventions.{key}.limit=8, or null to drop it."
            )
        nodes = {f"interventions.{key}": {"name": key, **node} for key, node in listed.items() if node}
        nodes["intervention"] = self.settings.get("intervention") or {}
        chosen = [build(node, place, seed=self.settings["seed"]) for place, node in nodes.items() if node]
        if self.command == "intervene" and not chosen:
            raise KvlabError("intervene.py needs an intervention. For accuracy alone, use evaluate.py.")
        names = [each.name for each in chosen]
        for name in {name for name in names if names.count(name) > 1}:
            raise KvlabError(
                f"Two interventions are named {name}. Change interventions.{name}, or add ++intervention.name=..."
            )
        return chosen

    def _prepare(self, interventions: Sequence[Intervention], reader: AdapterSpec | None, split: str) -> Trials:
        """Training and evaluating always measure accuracy first, in the way that suits the task and the model."""
        task = self.task
        is_scratchpad = reader and reader.writes and task.measured_by == "Recovery"
        accuracy = getattr(kvlab, "Tracking" if is_scratchpad else task.measured_by)(seed=task.seed)
        if self.command != "intervene" and accuracy.name not in [each.name for each in interventions]:
            interventions = [accuracy, *interventions]
        return [(each, each.prepare(self.blueprint, task, reader, split)) for each in interventions]

    def _perform(self, trials: Trials, readers: Sequence[LanguageModel]) -> Result:
        ledger = Ledger(self.folder / PROGRESS, self.ranks)
        return sum(
            (each.perform(lm, trial, self.store, ledger) for each, trial in trials for lm in readers), Result([])
        )

    def _finish(self, result: Result) -> None:
        if not self.ranks.is_first:
            return
        choices, model = self.settings["choices"], Path(self.settings["model"]["name_or_path"]).name
        doing = {"train": f"{choices['regime']} training", "evaluate": "evaluation"}.get(self.command)
        if (data := Path(str(self.settings["task"].get("path")))).is_file():
            with data.open("rb") as file:
                result.provenance["data"] = file_digest(file, "sha256").hexdigest()[:16]
        if (run := self.settings.get("run")) and (Path(run) / RESULTS).exists():
            result.provenance["training"] = identity(Path(run))
        if self.logger is not None:  # first, since a finished run is not opened again
            loggers.log_result(self.logger, result)
        title = f"{model}, {choices['task']}: {doing or choices['intervention']}"
        result.save(self.folder, title, was_interrupted=(self.folder / FIGURES).exists())  # figures are written first
        Ledger(self.folder / PROGRESS).delete_batches()
        result.show()
        print(f"\nRun:    {self.folder}\nReport: {self.folder / REPORT}")

    @contextmanager
    def _logging(self) -> Iterator[Logger]:
        node, succeeded = self.settings["logger"], False
        same_run = {"id": node.get("id") or self.settings["id"]} if "project" in node else {}
        logger = build(node, "logger", save_dir=str(self.folder), **same_run)
        try:
            logger.log_hyperparams(self.settings)
            yield logger
            succeeded = True
        finally:
            logger.finalize("success" if succeeded else "failed")
            if isinstance(logger, loggers.Wandb):
                logger.close(succeeded)


def _quiet_libraries() -> None:
    """Drop advice that doesn't apply: the base model is meant to be in eval mode, and kvlab starts its processes."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for advice in ("smaller than the logging interval", "LeafSpec", "GPU available but", "exists and is not empty"):
        warnings.filterwarnings("ignore", f".*{advice}")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
