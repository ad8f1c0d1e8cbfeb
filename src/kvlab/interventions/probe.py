"""Can a linear probe read the answer from a span's entries? A cheap way to choose a format before training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from kvlab.analysis.intervals import ALPHA
from kvlab.analysis.metrics import Row, above_floor, estimate, matching, summarize
from kvlab.analysis.probes import FOLDS, held_out_predictions
from kvlab.engine.adapter import AdapterSpec
from kvlab.engine.architecture import Indices
from kvlab.engine.cache import PARTS
from kvlab.engine.loading import Blueprint
from kvlab.errors import KvlabError, require_choice
from kvlab.interventions import wording
from kvlab.interventions.base import Intervention
from kvlab.interventions.floors import VisibleText
from kvlab.interventions.trial import Lab, Trial
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks.base import Task


@dataclass(kw_only=True)
class Probe(Intervention):
    """It is for making choices, so it cross-validates inside `split` and never touches the test split."""

    layers: Indices = None
    parts: str = "v"
    split: str = "val"

    def prepare(self, blueprint: Blueprint, task: Task, reader: AdapterSpec | None, split: str = "test") -> Trial:
        require_choice("split for a probe", self.split, ["val", "train"])
        return super().prepare(blueprint, task, reader, self.split)

    def check(self, trial: Trial) -> None:
        trial.blueprint.architecture.layers(self.layers)
        require_choice("part", self.parts, PARTS[1:])
        for item in trial.test:
            item.prompt.positions(self.own_span(trial))
            if len(item.questions) > 1:
                item.prompt.fail(
                    f"A probe predicts one answer, but {len(item.questions)} questions are asked. Leave one, as with "
                    "'task.operations=[copy]' 'intervention.roles=[written]'."
                )
        answers = {item.questions[0].answer for item in trial.test}
        if len({item.example.unit for item in trial.test}) < FOLDS or len(answers) < 2:
            raise KvlabError(
                f"A probe needs {FOLDS} or more examples and two answers in the {self.split} split. "
                "Add examples, or use intervention.split=train."
            )

    def measure(self, lab: Lab) -> Result:
        trial, means, labels = lab.trial, [], []
        for batch in lab.batches(trial.test, self.name):
            means.append(batch.cache.mean(self.own_span(trial), self.parts).flatten(2).float().cpu())
            labels += batch.labels
        features = torch.cat(means).numpy()
        asked = [(item, item.questions[0]) for item in trial.test]
        floor = VisibleText(trial, "op_only" if "op_only" in trial.task.views else "open").compute_floor(asked)

        def probed(layers: Sequence[int]) -> list[Row]:
            answers, units = ([row[key] for row in labels] for key in ("answer", "unit"))
            guesses = held_out_predictions(np.hstack([features[:, layer] for layer in layers]), answers, units)
            conditions = {"floor": floor, "intervention": self.name, "split": self.split}
            return [
                row | {"accuracy": guess == row["answer"]} | conditions
                for row, guess in zip(labels, guesses, strict=True)
            ]

        layers = trial.blueprint.architecture.layers(self.layers)
        rows = probed(layers) + [row | {"layer": layer} for layer in layers for row in probed([layer])]
        metrics = summarize(rows, ["accuracy"], ["intervention", "split", "layer"])
        (together,) = matching(metrics, layer=None)
        best = max(metrics[1:], key=lambda row: row["value"])
        best_rows = matching(rows, layer=best["layer"])
        corrected = estimate(best_rows, "accuracy", alpha=ALPHA / len(layers)) | {"floor": floor}
        ending = f"No single layer beats the floor after correcting for {len(layers)} layers."
        if above_floor(corrected):
            ending = f"Alone, {wording.numbered('layer', [best['layer']])} does best, with {best['value']:.2f}."
        site = self.site_in_words(trial, self.layers)
        finding = f"A probe on {site} gives {with_interval(together)} of answers (floor {floor:.2f}). {ending}"
        draw = partial(figures.accuracy_by_layer, self.name, f"Probe on {site}")
        return Result(metrics, rows, [finding], {self.name: draw})
