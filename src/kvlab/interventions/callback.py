"""Run interventions on the validation split after each epoch."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning import Callback, Trainer
from tqdm.auto import tqdm

from kvlab.analysis.metrics import Row
from kvlab.engine.store import Store
from kvlab.interventions.base import Intervention
from kvlab.interventions.ledger import Ledger
from kvlab.interventions.trial import Trial
from kvlab.reporting.tables import metric_name, tabulated


class AfterEachEpoch(Callback):
    def __init__(self, trials: Sequence[tuple[Intervention, Trial]], store: Store, ledger: Ledger) -> None:
        self.trials, self.store, self.ledger = trials, store, ledger
        self.history: list[Row] = []

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        epoch = trainer.current_epoch + 1
        named: dict[str, float] = {}
        for intervention, trial in self.trials:
            result = intervention.perform(pl_module.lm, trial, self.store, self.ledger)
            rows = [row for row in tabulated(result.metrics) if row["value"] is not None]
            named |= {f"val/{metric_name(row)}": float(row["value"]) for row in rows}
            self.history += [row | {"epoch": epoch} for row in rows]
            for finding in result.findings[: trainer.is_global_zero]:
                tqdm.write(f"Epoch {epoch}, validation. {finding}")
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in named.items()})
        for logger in trainer.loggers:  # at once, and not after the checkpoint as `log` would
            logger.log_metrics(named | {"epoch": trainer.current_epoch}, trainer.global_step - 1)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history += state_dict["history"]
