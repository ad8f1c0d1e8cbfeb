"""The phase register: a subspace of the residual stream at the phase token, and what edits in it do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kvlab.analysis.metrics import Row
from kvlab.analysis.subspaces import orthonormal, project
from kvlab.engine.adapter import AdapterSpec
from kvlab.engine.loading import Blueprint
from kvlab.engine.residual import ResidualEdit, add_residual
from kvlab.engine.scoring import Scores
from kvlab.errors import KvlabError, require_count
from kvlab.interventions.base import Intervention
from kvlab.interventions.scratchpad.cases import MOVE_SWAP, PHASE, SAME_MOVE, Case, Cases, phase_line
from kvlab.interventions.trial import Batch, Item, Lab, Trial
from kvlab.tasks.base import Task
from kvlab.tasks.transitions import Transitions

SUBSPACE, RANDOM, ORTHOGONAL, WHOLE = "subspace", "random", "orthogonal", "whole_residual"
_DEPTH = 12 / 28  # the paper's layer, as a share of its model's


@dataclass(kw_only=True)
class AtPhase(Intervention):
    """An intervention at the phase token of a transition system. It fits on the validation split."""

    layer: int | None = None  # the stream entering it; by default at 12/28 of the depth

    subject: ClassVar[str] = "model"
    unused = ("span", "view", "roles")
    needs_fit: ClassVar[bool] = True

    def prepare(self, blueprint: Blueprint, task: Task, reader: AdapterSpec | None, split: str = "test") -> Trial:
        if not isinstance(task, Transitions):
            raise KvlabError(f"{self.name} needs states with a phase. Use task=q8, task=d8 or task=transitions.")
        task.require_steps(self.name)
        if self.layer is not None:
            require_count("intervention.layer", self.layer, least=0)
            blueprint.architecture.layers(self.layer)
        return super().prepare(blueprint, task, reader, split)

    def own_layer(self, trial: Trial) -> int:
        return round(_DEPTH * trial.blueprint.architecture.num_layers) if self.layer is None else self.layer


@dataclass(kw_only=True)
class RegisterEdit(AtPhase):
    rank: int = 16

    def tests(self, task: Task) -> Sequence[str]:
        return [SAME_MOVE]

    def check(self, trial: Trial) -> None:
        """Also turns the trial's examples into cases."""
        require_count("intervention.rank", self.rank)
        if 2 * self.rank > (size := trial.blueprint.architecture.hidden_size):
            raise KvlabError(f"The orthogonal control needs a rank of {size // 2} or less. Lower intervention.rank.")
        cases = Cases(trial, self.seed)

        def made(items: Sequence[Item], test: str) -> list[Item]:
            return list(filter(None, (cases.any_step(item.example, test) for item in items)))

        items, trial.fit, trial.test = trial.test, made(trial.fit, SAME_MOVE), []
        for test in self.tests(trial.task):
            trial.test += (some := made(items, test))
            trial.left_out[f"with no step that suits the {test} test"] = len(items) - len(some)
        if not trial.fit or not of_test(trial.test, SAME_MOVE):
            raise KvlabError(
                "In these sequences no change of phase changes the next state, so an edit can't show. "
                "Give some cell two phases that lead to different states, or skip it: interventions.state_edit=null."
            )

    def site(self, trial: Trial) -> Row:
        """The conditions of the headline rows. There is one direction at most for each calibration pair."""
        rank = min(self.rank, len(trial.fit))
        return {"intervention": self.name, "layers": str(self.own_layer(trial)), "rank": rank}


class Register:
    """For each layer, the directions of the SVD of donors' residuals less recipients', the strongest first."""

    def __init__(self, lab: Lab, layers: Sequence[int], seed: int) -> None:
        self.lm, layers = lab.lm, sorted(set(layers))
        batches = lab.batches(of_test(lab.trial.fit, SAME_MOVE), "calibrating")
        pairs = torch.cat([self._differences(batch.items, layers) for batch in batches])
        self.bases = dict(zip(layers, orthonormal(pairs.transpose(0, 1)), strict=True))
        self.noise = torch.randn(pairs[:, 0].shape, generator=torch.Generator().manual_seed(seed))

    def differences(self, batch: Batch[Case], layers: Sequence[int]) -> dict[int, Tensor]:
        """By layer, [cases, hidden]."""
        own, layers = None, sorted(set(layers))
        if batch.items[0].test != MOVE_SWAP:  # the cache is then the origin's, up to the phase
            reading = self.lm.read(batch.cache, [phase_line(case.own.phase) for case in batch.items], residuals=PHASE)
            own = reading.residuals[PHASE][:, layers]
        return dict(zip(layers, self._differences(batch.items, layers, own).unbind(1), strict=True))

    def shift(self, edit: str, difference: Tensor, layer: int, rank: int) -> Tensor:
        """What an edit adds to each residual. A control has the real edit's rank and, case by case, its norm."""
        if edit == WHOLE:
            return difference
        basis, noise = self.bases[layer][:rank], self.noise[:rank]
        real = project(difference, basis)
        if edit == SUBSPACE:
            return real
        other = orthonormal(noise if edit == RANDOM else noise - project(noise, basis))
        return normalize(project(difference, other), dim=-1) * real.norm(dim=-1, keepdim=True)

    def _differences(self, cases: Sequence[Case], layers: Sequence[int], own: Tensor | None = None) -> Tensor:
        donors = self.lm.residuals([case.donor for case in cases if case.donor], PHASE, layers)
        own = self.lm.residuals([case.origin for case in cases], PHASE, layers) if own is None else own
        return (donors - own)[:, :, 0].cpu()


def at_phase(shift: Tensor, layer: int) -> ResidualEdit:
    return add_residual(PHASE, shift, layers=layer)


def of_test(items: Sequence[Item], test: str) -> list[Case]:
    return [case for case in items if isinstance(case, Case) and case.test == test]


def lead(scores: Scores) -> Tensor:
    """In nats, how far the edited state's successor leads the unedited one's."""
    return (scores.logprobs[:, 0] - scores.logprobs[:, 1]).cpu()


def outcomes(batch: Batch[Case], scores: Scores) -> Iterator[Row]:
    columns = zip(batch.items, batch.labels, scores.logprobs.argmax(1).tolist(), scores.greedy.tolist(), strict=True)
    for case, labels, best, greedy in columns:
        row = {key: labels[key] for key in ("example", "unit", "question", "answer")}
        row |= {"step": case.step, "donor_answer": f" {case.candidates[0]}", "chosen": f" {case.candidates[best]}"}
        if case.rival is None:
            yield row | {"edit_agreement": best == 0, "written_agreement": greedy[0], "own_answer": greedy[1]}
        else:
            follows_rival = case.candidates[best].phase == case.rival
            yield row | {"test": case.test, "follows_target": best == 0, "follows_rival": follows_rival}
