"""The direction of the trace: supporting less irrelevant, in the entries after the document."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from kvlab.engine.architecture import Indices
from kvlab.errors import KvlabError, require_count
from kvlab.interventions.source import groups
from kvlab.interventions.source.groups import OnSources
from kvlab.interventions.steer import checked_strengths
from kvlab.interventions.trial import Lab, Trial
from kvlab.tasks.dialogue import AFTER_DOCUMENT
from kvlab.tasks.documents import IRRELEVANT, TRUE

DIRECTION, RANDOM_DIRECTION = "direction", "random_direction"
NO_DIRECTION = "No training fact gives a pair with identical answers, so there is no direction to add."


@dataclass(kw_only=True)
class WithDirections(OnSources):
    strengths: Sequence[float] = (1.0, 0.5, 2.0, 4.0)  # in units of the mean difference; the first is the headline
    layers: Indices = None
    fit_size: int = 48  # the most training facts to fit on

    needs_fit: ClassVar[bool] = True

    def check(self, trial: Trial) -> None:
        if trial.blueprint.architecture.layers(self.layers) == (0,):
            raise KvlabError(
                "Layer 0's entries depend on their own tokens alone, so it has no trace. Add later layers."
            )
        require_count("intervention.fit_size", self.fit_size)
        self.strengths = checked_strengths(self.strengths)
        trial.fit = trial.fit[: self.fit_size]


def fit(lab: Lab) -> dict[str, Tensor]:
    """For keys and values, [layers, KV heads, head dim]; nothing if there is no pair. No source question is asked."""
    differences: dict[str, list[Tensor]] = {}
    for group in groups.groups(lab, lab.trial.fit, "fitting directions"):
        for part in "kv" if (rows := group.paired()) else "":
            true, irrelevant = (group[kind].cache.mean(AFTER_DOCUMENT, part) for kind in (TRUE, IRRELEVANT))
            differences.setdefault(part, []).append((true - irrelevant)[rows])
    return {part: torch.cat(some).mean(0) for part, some in differences.items()}
