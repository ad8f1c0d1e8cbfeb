"""One checkpoint, replaced whole, from which training goes on as if it had never stopped."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch import callbacks, plugins

from kvlab.engine.tensors import load_plain, save_plain
from kvlab.errors import require_count

LAST = "checkpoints/last.ckpt"


class Checkpoint(callbacks.Checkpoint):
    """Saves after each epoch's validation, and every so many steps within an epoch."""

    def __init__(self, every_n_steps: int = 100) -> None:
        require_count("callbacks.checkpoint.every_n_steps", every_n_steps)
        self.every_n_steps = every_n_steps

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        has_stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        ends = trainer.is_last_batch or trainer.global_step == trainer.max_steps
        if has_stepped and not ends and trainer.global_step % self.every_n_steps == 0:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["should_stop"] = trainer.should_stop

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        trainer.should_stop = checkpoint.get("should_stop", False)

    def _save(self, trainer: Trainer) -> None:
        for logger in trainer.loggers:
            logger.save()
        trainer.save_checkpoint(Path(trainer.default_root_dir) / LAST, weights_only=False)


class WholeFiles(plugins.TorchCheckpointIO):
    """Lightning's own writer moves a file across disks, which a crash can cut short."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        save_plain(Path(path), checkpoint)

    def load_checkpoint(
        self, path: Any, map_location: Callable | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return open_checkpoint(Path(path))


def open_checkpoint(path: Path) -> dict[str, Any]:
    return load_plain(path, "Copy the run again, or delete this file to train from the start.")
