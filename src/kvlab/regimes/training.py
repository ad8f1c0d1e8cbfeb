"""What every regime shares: the adapter, the training examples, the loss and the schedule."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import batched
from math import inf, isfinite
from time import perf_counter
from typing import Any, ClassVar, Self

import torch
from lightning import LightningModule
from torch import Tensor, nn
from tqdm.auto import tqdm

from kvlab.engine.adapter import ATTENTION_TARGETS, AdapterSpec
from kvlab.engine.architecture import Indices
from kvlab.engine.hardware import format_dtype
from kvlab.engine.loading import Blueprint
from kvlab.engine.model import LanguageModel
from kvlab.engine.ranks import ALONE, Ranks
from kvlab.engine.store import Store
from kvlab.engine.training_features import TrainingExample, TrainingFeatures
from kvlab.engine.training_step import TrainingStep
from kvlab.engine.trees import Query, grow_tree
from kvlab.errors import KvlabError, require_choice, require_count
from kvlab.files import FORMAT
from kvlab.prompts.tokenizer import SpanTokenizer
from kvlab.tasks.base import Task
from kvlab.tasks.examples import Example, Question, fingerprint

_REGIMES = {"read": ("isolation", "ord", "blocked", "shuffled"), "all": ("running_state", "final_answer")}
_WRITE_TOKENS = 4096  # prompts are written about this many tokens at a time
_LOSS_READ_INTERVAL = 10  # batches. Reading a loss waits for the GPU.


class Training(LightningModule, ABC):
    """Call `prepare`, which needs no weights, and then `attach`.

    Only the adapter's weights belong to this module. So checkpoints hold nothing else, and Lightning never casts or
    moves the base model or puts it in train mode.
    """

    ROWS: ClassVar[str]  # that the adapter acts on
    BETAS = (0.9, 0.95)

    def __init__(
        self,
        view: str,
        rank: int = 16,
        alpha: float = 32,
        targets: Sequence[str] = ATTENTION_TARGETS,
        layers: Indices = None,
        learning_rate: float = 2e-4,
        weight_decay: float = 0.01,
        warmup_steps: int = 10,
        decay_share: float = 1 / 3,
        checkpoint_activations: bool = False,
        optimizer: str = "adamw",
    ) -> None:
        super().__init__()
        require_choice("regime.optimizer", optimizer, ["adamw", "muon"])
        require_count("regime.warmup_steps", warmup_steps, least=0)
        for name, number in {"learning_rate": learning_rate, "alpha": alpha, "decay_share": decay_share}.items():
            if not (isinstance(number, int | float) and 0 < number < inf):
                raise KvlabError(f"regime.{name} must be a number above 0, not {number!r}.")
        if not 0 <= weight_decay < inf:
            raise KvlabError(f"regime.weight_decay must be 0 or more, not {weight_decay!r}.")
        self.view, self.rank, self.alpha, self.targets, self.layers = view, rank, alpha, targets, layers
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.warmup_steps, self.decay_share = warmup_steps, decay_share
        self.checkpoint_activations, self.optimizer_name = checkpoint_activations, optimizer
        self.losses: list[float] = []
        self._unread_losses: list[tuple[int, Tensor]] = []  # with their steps

    def prepare(self, blueprint: Blueprint, task: Task) -> AdapterSpec:
        fitting = [rows for rows, fits in {"read": task.has_operation, "all": task.has_steps}.items() if fits]
        if not fitting:
            raise KvlabError(
                "This task has no questions to train on. Use task=retention, or task=file with task.spans."
            )
        if self.ROWS not in fitting:
            names = " or ".join(f"regime={name}" for rows in fitting for name in _REGIMES[rows])
            lack = "operation to isolate" if task.has_steps else "steps to write down"
            raise KvlabError(f"This regime does not fit this task, which has no {lack}. Use {names}.")
        task.use_tokenizer(blueprint.tokenizer)
        require_choice("view", self.view, task.views)
        self.task, layers = task, blueprint.architecture.layers(self.layers)
        present = {question.role for example in task.lessons() for question in example.questions}
        roles = sorted(present.intersection(task.train_roles or present))
        self.spec = AdapterSpec(
            layers, self.rank, self.alpha, self.targets, self.ROWS, self.view, roles, task.training_fingerprints()
        )
        self.spec.check(blueprint.architecture)
        self.visible = task.views[self.view]
        self._encode(blueprint.tokenizer)
        return self.spec

    @abstractmethod
    def queries_for(self, task: Task, example: Example, asked: Sequence[Question]) -> list[Query]:
        """What is read after the prompt. The loss is on each query's one candidate."""

    def contexts(self, task: Task) -> Sequence[Example]:
        """For each training example, the one whose cache its questions are asked of."""
        return task.lessons()

    def shown_open(self, task: Task) -> set[int]:
        """The training examples that are read with nothing hidden."""
        return set()

    def attach(self, base: LanguageModel, store: Store, ranks: Ranks = ALONE) -> LanguageModel:
        """Add a new adapter to `base`, and return the model that training will change."""
        if self.task.write_lessons(base):
            self._encode(base.blueprint.tokenizer)
        self.lm, self.store, self.ranks = base.with_adapter(self.spec), store, ranks
        self.lm.reader.recomputes = self.checkpoint_activations
        assert self.lm.adapter is not None
        self.adapter = nn.ParameterDict(
            {name.replace(".", "/"): weight for name, weight in self.lm.adapter.weights.items()}
        )
        return self.lm

    def on_train_start(self) -> None:
        for weight, state in self.trainer.optimizers[0].state.items():  # Lightning restores it all to one device
            state |= {name: tensor.to(weight.device) for name, tensor in state.items()}
        self.step_function = TrainingStep(self.build_features(self.trainer.progress_bar_callback is not None))
        self.store.used_bytes += self.step_function.features.nbytes

    def on_train_end(self) -> None:
        self._read_losses()
        self.store.used_bytes -= self.step_function.features.nbytes
        del self.step_function

    def build_features(self, show_progress: bool = False) -> TrainingFeatures:
        """Compute the features of this process's examples, as far as they fit the store."""
        local_indices = range(self.ranks.index, len(self.examples), self.ranks.count)
        max_bytes = self.store.get_free_bytes(self.lm.device)
        features = TrainingFeatures(self.lm, self.examples, local_indices, max_bytes, self.task.batch_size)
        indices = features.resident_indices
        chunk_size = max(1, _WRITE_TOKENS // max(len(example.prompt) for example in self.examples))
        disable = not (show_progress and self.ranks.is_first)
        with tqdm(total=len(indices), desc="Writing caches", unit="prompt", mininterval=1, disable=disable) as progress:
            for chunk in batched(indices, chunk_size):
                start_time = perf_counter()
                features.write_examples(chunk, partial(self.store.write_through_disk, self.lm))
                # A GPU's first step is eager, so it says little about the later ones.
                if not disable and chunk[0] == indices[0] and self.lm.device.type == "cpu":
                    self._print_expected_time(features, chunk, perf_counter() - start_time)
                progress.update(len(chunk))
        return features

    def training_step(self, batch: list[int], batch_index: int) -> Tensor:
        """Every answer token weighs alike, however the examples fall into batches, accumulated steps and processes."""
        total = self._summed_loss(self._own_share(batch))
        loss = self.ranks.compute_sum(total) / (len(batch) * self.tokens_per_example)
        self._unread_losses.append((self.global_step, loss))
        is_last = self.trainer.is_last_batch or self.global_step + 1 == self.trainer.max_steps
        if is_last or len(self._unread_losses) == _LOSS_READ_INTERVAL:  # so that validation never sees NaN weights
            self._read_losses()
        self.log("train/loss", loss, batch_size=len(batch))
        accumulated = self.trainer.accumulate_grad_batches
        whole = accumulated * self.task.batch_size
        examples = min(whole, len(self.examples) - batch_index // accumulated * whole)
        return total * (accumulated * self.ranks.count) / (examples * self.tokens_per_example)  # Lightning averages

    def configure_optimizers(self) -> Any:
        optimizer = self._build_optimizer()
        trainer, warmup, decay_share = self.trainer, self.warmup_steps, self.decay_share

        def factor(step: int) -> float:
            # Asking for the length at step 0 would start the batches before a checkpoint has said where they stood.
            left = 1 - step / trainer.estimated_stepping_batches if step else 1.0
            return min(1.0, (step + 1) / max(1, warmup), left / decay_share)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._read_losses()
        if not all(weight.isfinite().all() for weight in self.parameters()):
            raise KvlabError(f"The weights are not finite at step {self.global_step}. Lower regime.learning_rate.")
        checkpoint |= {"format": FORMAT, "losses": self.losses, "lessons": self._identity, "base": self.lm.base.sample}
        checkpoint |= {"weight_fingerprint": self.lm.base.weight_fingerprint}
        checkpoint |= {"keeps_file_order": self.task.keeps_file_order}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        shapes = [
            {name: each.shape for name, each in some.items()} for some in (self.state_dict(), checkpoint["state_dict"])
        ]
        weights = checkpoint.get("base", self.lm.base.sample), checkpoint.get("weight_fingerprint")
        same_model = shapes[0] == shapes[1] and self.lm.base.has_weights(*weights)
        if not same_model or checkpoint.get("lessons", self._identity) != self._identity:
            raise KvlabError(
                "The checkpoint was trained on another model or other examples. Restore those, or start a new run."
            )
        self.losses += checkpoint.get("losses", [])

    def to(self, *place: Any, **settings: Any) -> Self:
        """Lightning moves a module before and after `fit`, but each weight must stay beside its layer."""
        return self

    def cpu(self) -> Self:
        return self

    @cached_property
    def _identity(self) -> str:
        """The examples, before any model has completed them."""
        return fingerprint([(example.spans, example.questions) for example in self.task.examples("train")])

    def _print_expected_time(self, features: TrainingFeatures, chunk: Sequence[int], write_seconds: float) -> None:
        """Extrapolate from the time to write the examples in `chunk`, and from one discarded step on them."""
        trainer, example_count = self.trainer, len(self.examples) / self.ranks.count
        batch, start_time = chunk[: self.task.batch_size], perf_counter()
        TrainingStep(features).compute_loss(batch)
        step_seconds = perf_counter() - start_time
        batch_count = (trainer.estimated_stepping_batches - self.global_step) * trainer.accumulate_grad_batches
        visit_count = batch_count * min(example_count, self.task.batch_size / self.ranks.count)
        resident_count = len(features.resident_indices)
        write_count = resident_count + visit_count * (1 - resident_count / example_count)
        seconds = write_count * write_seconds / len(chunk) + visit_count * step_seconds / len(batch)
        tqdm.write(f"Expected training time: about {max(1, seconds / 60):.0f} min, plus validation and tests.")

    def _build_optimizer(self) -> torch.optim.Optimizer:
        weights, rate, decay = list(self.parameters()), self.learning_rate, self.weight_decay
        if self.optimizer_name == "muon":
            return torch.optim.Muon(weights, rate, decay, momentum=self.BETAS[0], adjust_lr_fn="match_rms_adamw")
        return torch.optim.AdamW(weights, rate, self.BETAS, weight_decay=decay, fused=True)

    def _read_losses(self) -> None:
        """Move the pending losses to `self.losses`, and stop the run if one is not finite."""
        if not self._unread_losses:
            return
        steps, losses = zip(*self._unread_losses, strict=True)
        self._unread_losses.clear()
        for step, loss in zip(steps, torch.stack(losses).tolist(), strict=True):
            if not isfinite(loss):
                fix = "Lower regime.learning_rate."
                if self.lm.dtype == torch.float16:
                    fix = "float16 may have overflowed: set model.dtype=bfloat16, or lower regime.learning_rate."
                raise KvlabError(f"The loss is {loss} at step {step}, in {format_dtype(self.lm.dtype)}. {fix}")
            self.losses.append(loss)

    def _own_share(self, batch: Sequence[int]) -> list[int]:
        """An even share, and as far as can be of the examples that this process has written."""
        index, count = self.ranks.index, self.ranks.count
        by_writer = sorted(batch, key=lambda example: example % count)
        return by_writer[len(batch) * index // count : len(batch) * (index + 1) // count]

    def _summed_loss(self, indices: Sequence[int]) -> Tensor:
        if not indices:  # the other processes still wait for a gradient
            return 0 * torch.stack([weight.sum() for weight in self.parameters()]).sum()
        return self.step_function.compute_loss(indices)

    def _encode(self, tokenizer: SpanTokenizer) -> None:
        task, roles = self.task, self.spec.roles
        self.opened = self.shown_open(task)
        self.examples: list[TrainingExample] = []
        for index, (example, context) in enumerate(zip(task.lessons(), self.contexts(task), strict=True)):
            prompt = tokenizer.encode(task.prompt(context.spans), context.name)
            prompt.positions(self.visible or ())
            asked = [each for each in example.questions if each.role in roles]
            if not asked:
                raise KvlabError(
                    f"{example.name}: No question has one of the roles {task.train_roles}. Add to task.train_roles."
                )
            tree = grow_tree(tokenizer, prompt, self.queries_for(task, example, asked), whole=self.spec.writes)
            self.examples.append(TrainingExample(prompt, tree, None if index in self.opened else self.visible))
        self.tokens_per_example = sum(len(example.tree.targets) for example in self.examples) / len(self.examples)
