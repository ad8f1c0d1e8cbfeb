"""The training progress bar."""

import sys
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import TQDMProgressBar


class Progress(TQDMProgressBar):
    def __init__(self) -> None:
        super().__init__(refresh_rate=1 if sys.stdout.isatty() else 64)  # a log file keeps every redraw

    def on_train_epoch_start(self, trainer: Trainer, *given: Any) -> None:
        super().on_train_epoch_start(trainer, *given)
        self.train_progress_bar.set_description(f"Epoch {trainer.current_epoch + 1} of {trainer.max_epochs}")

    def get_metrics(self, trainer: Trainer, pl_module: Any) -> dict[str, Any]:
        """Show the last loss that the regime has read. Logging it with `prog_bar` would synchronize at every step."""
        metrics = {name: value for name, value in super().get_metrics(trainer, pl_module).items() if name != "v_num"}
        if pl_module.losses:
            metrics["train/loss"] = pl_module.losses[-1]
        return metrics
