"""Is there one direction in a span's entries that moves the answer to the donor's?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kvlab.analysis.metrics import Row, matching, summarize
from kvlab.engine.architecture import Indices
from kvlab.engine.cache import Cache
from kvlab.errors import KvlabError, require_choice
from kvlab.interventions import effects, wording
from kvlab.interventions.base import Intervention
from kvlab.interventions.effects import random_like
from kvlab.interventions.trial import Batch, Lab, Trial
from kvlab.reporting import figures
from kvlab.reporting.result import Result

MAIN = "steer"
_MAX_STRENGTH = 1_000_000
_CANCELLED = 0.02  # of one example's difference; bf16 rounding leaves about half of this


@dataclass(kw_only=True)
class Steer(Intervention):
    """Fit the mean of donor less recipient on one split and add it on another, beside a random direction as long."""

    strengths: Sequence[float] = (1.0, 2.0, 4.0)  # in units of the mean difference; the first is the headline
    layers: Indices = None
    kv_heads: Indices = None
    parts: str = "v"
    recompute: bool = False

    needs_donor = True
    needs_fit = True

    def check(self, trial: Trial) -> None:
        trial.blueprint.architecture.layers(self.layers)
        trial.blueprint.architecture.kv_heads(self.kv_heads)
        require_choice("part to steer", self.parts, ["k", "v"])
        self.strengths = checked_strengths(self.strengths)
        trial.require_visible(self.own_span(trial), unless=self.recompute)

    def measure(self, lab: Lab) -> Result:
        span = self.own_span(lab.trial)
        differences = [
            batch.donor.mean(span, self.parts) - batch.cache.mean(span, self.parts)
            for batch in lab.batches(lab.trial.fit, f"{self.name}: fit")
        ]
        direction = torch.cat(differences).mean(0)
        if direction.norm() < _CANCELLED * differences[0][0].norm():
            raise KvlabError(
                "The differences between donors and recipients cancel, so there is no direction to add. "
                "Keep only the rows that point one way, or use a transplant."
            )
        rows = effects.on_test_split(lab, self.name, lambda batch: self._variants(lab, batch, direction), MAIN)
        metrics = summarize(rows, effects.METRICS, ["intervention", "view", "role", "edit", "strength"])
        strength, site = self.strengths[0], self.site_in_words(lab.trial, self.layers)
        findings = [
            f"With a direction fitted on {len(lab.trial.fit)} other examples added to {site}, "
            f"at the first strength ({strength}), "
            + wording.against_unedited(metrics, row, "get the donor's answer")
            + wording.verdict(metrics, MAIN, wording.DONOR_DIRECTIONS, role=row["role"], strength=strength)
            + wording.never_answers(matching(rows, role=row["role"]))
            for row in matching(metrics, metric="donor_following", edit=MAIN, strength=strength)
        ]
        draw = partial(figures.effect_curves, self.name, f"Steering {site}", "strength")
        return Result(metrics, rows, findings, {self.name: draw})

    def _variants(self, lab: Lab, batch: Batch, direction: Tensor) -> Iterator[tuple[Row, Cache]]:
        # Each example draws its own random direction, so that the control's interval covers that draw too.
        random = random_like(direction, self.seed, batch.items[0].example.content_hash, len(batch.items))
        add = partial(
            batch.cache.add, layers=self.layers, kv_heads=self.kv_heads, parts=self.parts, recompute=self.recompute
        )
        for strength in self.strengths:
            for edit, vector in ((MAIN, direction), ("random", random)):
                yield {"edit": edit, "strength": strength}, add(self.own_span(lab.trial), vector, strength=strength)


def checked_strengths(given: object) -> Sequence[float]:
    strengths = [given] if isinstance(given, int | float) else given
    is_numbers = isinstance(strengths, list | tuple) and all(
        isinstance(strength, int | float) and abs(strength) <= _MAX_STRENGTH for strength in strengths
    )
    if not (isinstance(strengths, Sequence) and is_numbers and 0 < len(set(strengths)) == len(strengths)):
        raise KvlabError(
            f"strengths is a list of different numbers within ±{_MAX_STRENGTH:,}, such as [1,2,4]; not {given!r}."
        )
    return strengths
