"""A causal test of the probe: move the stream along its direction at the token that it reads, once closed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kvlab.analysis.decoding import decode, discriminants, why_no_probe
from kvlab.analysis.intervals import SIGNED_RATE
from kvlab.analysis.metrics import Row, estimate, exactly, matching, summarize
from kvlab.engine.conversation import Conversation
from kvlab.errors import require_choice
from kvlab.interventions.attention.episodic import OnEpisodes
from kvlab.interventions.attention.masks import AFTER, CLOSURES, WINDOW_SINK, ClosureMask
from kvlab.interventions.attention.talks import Talks
from kvlab.interventions.effects import UNEDITED, random_like
from kvlab.interventions.steer import checked_strengths
from kvlab.interventions.trial import Item, Lab, Trial
from kvlab.reporting import attention_figures as figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks.base import Task

REMOVE, ADD, SUBTRACT = "remove", "add", "subtract"
PROBE, RANDOM = "probe", "random"


@dataclass(frozen=True)
class Direction:
    layer: int
    unit: Tensor
    centre: Tensor  # the mean coordinate along it, for each question
    step: float  # successes' mean coordinate less failures', within a question


@dataclass(kw_only=True)
class ProbeSteering(OnEpisodes):
    """The layer and direction come from the validation episodes. Each control moves as far, in a random direction."""

    closure: str = WINDOW_SINK
    strengths: Sequence[float] = (1, 4)  # in units of the difference between successes and failures

    needs_fit = True

    def mask(self, task: Task) -> ClosureMask:
        return ClosureMask(self.closure, self.window_for(task))

    def check(self, trial: Trial) -> None:
        super().check(trial)
        require_choice("closure", self.closure, CLOSURES)
        self.strengths = checked_strengths(self.strengths)

    def measure(self, lab: Lab) -> Result:
        labels = self.mask(lab.trial.task).labels | {"intervention": self.name}
        parts = lab.each(f"{self.name}: fitting", self.groups(lab, lab.trial.fit), partial(self._observe, lab))
        stream, successes = (torch.cat([part[key] for part in parts]) for key in ("stream", "successes"))
        if reason := why_no_probe(successes.numpy()):
            missing = estimate([], "success") | labels | {"reason": reason}
            return Result([missing], findings=[f"There is no direction to test. On the validation split, {reason}."])
        found = decode(stream.float().numpy(), successes.numpy(), self.permutations, self.seed)
        direction = _fit(stream[:, :, found.peak].float(), successes, found.peak)
        tested = lab.each(self.name, self.groups(lab, lab.trial.test), partial(self._steer, lab, direction))
        rows = [row | labels for some in tested for row in some]
        ranges = {"change": SIGNED_RATE, "change_less_random": SIGNED_RATE}
        metrics = summarize(rows, ["success", *ranges], ["edit", "strength", "direction"], ranges)
        fitted = {"fit_auc": found.auc[found.peak], "fit_p": found.p_value(found.peak), "fit_layer": found.peak}
        metrics += [exactly(name, value, successes.numel()) for name, value in fitted.items()]
        metrics = [row | labels for row in metrics]
        drawings = {self.name: partial(figures.steered_successes, self.name)} if rows else {}
        return Result(metrics, rows, [_finding(metrics, found.peak)], drawings)

    def _reach(self, talks: Talks) -> tuple[Conversation, Tensor, Tensor]:
        talk = talks.before_last_turn(mask := self.mask(talks.task))
        stream, starts = talks.last_turn(talk)
        closed = [mask.phase(prompt, start) == AFTER for prompt, start in zip(talks.prompts, starts, strict=True)]
        return talk, stream, torch.tensor(closed)

    def _observe(self, lab: Lab, items: Sequence[Item]) -> dict[str, Any]:
        talk, stream, closed = self._reach(talks := Talks(lab, items))
        return {"stream": stream[closed], "successes": talks.successes(talk)[closed]}

    def _steer(self, lab: Lab, direction: Direction, items: Sequence[Item]) -> list[Row]:
        talk, stream, closed = self._reach(talks := Talks(lab, items))
        coordinates = stream[:, :, direction.layer].float() @ direction.unit
        random = torch.stack([random_like(direction.unit, self.seed, item.example.unit) for item in items])
        before = talks.successes(talk)
        rows = list(_rows(items, closed, {"edit": UNEDITED}, success=before))
        for labels, distances in self._edits(direction, coordinates):
            real, idle = (
                talks.successes(talk, direction.layer, distances[..., None] * way) for way in (direction.unit, random)
            )
            change, less = real.float() - before.float(), real.float() - idle.float()
            rows += _rows(
                items, closed, labels | {"direction": PROBE}, success=real, change=change, change_less_random=less
            )
            rows += _rows(items, closed, labels | {"direction": RANDOM}, success=idle, change=change - less)
        return rows

    def _edits(self, direction: Direction, coordinates: Tensor) -> Iterator[tuple[Row, Tensor]]:
        yield {"edit": REMOVE}, direction.centre - coordinates
        for edit, sign in ((ADD, 1), (SUBTRACT, -1)):
            for strength in self.strengths:
                yield (
                    {"edit": edit, "strength": strength},
                    torch.full_like(coordinates, sign * strength * direction.step),
                )


def _fit(states: Tensor, successes: Tensor, layer: int) -> Direction:
    unit = normalize(torch.from_numpy(discriminants(states.numpy(), successes[..., None].numpy())[0]).float(), dim=0)
    along = states @ unit
    shifts, outcomes = along - along.mean(0), successes.float() - successes.float().mean(0)
    return Direction(layer, unit, along.mean(0), float((shifts * outcomes).sum() / outcomes.square().sum()))


def _rows(items: Sequence[Item], closed: Tensor, labels: Row, **measures: Tensor) -> Iterator[Row]:
    for index in closed.nonzero()[:, 0].tolist():
        example = items[index].example
        for column, question in enumerate([each.text for each in items[index].questions] or [None]):
            row = {"example": example.name, "unit": example.unit, "question": question}
            yield row | labels | {name: values[index, column].item() for name, values in measures.items()}


def _finding(metrics: Sequence[Row], layer: int) -> str:
    if not (margins := matching(metrics, metric="change_less_random")):
        return "No test episode is closed at the last turn. Raise task.turns, or lower the window."
    listed = "; ".join(
        row["edit"] + f" at strength {row.get('strength')}" * ("strength" in row) + f" {with_interval(row)}"
        for row in margins
    )
    return f"The change in success under the probe's direction at layer {layer}, less a random one's: {listed}."
