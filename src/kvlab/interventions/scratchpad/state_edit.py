"""With the text unchanged, move the residual at a phase token to another phase: does the next state follow?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from kvlab.analysis.intervals import NON_NEGATIVE
from kvlab.analysis.metrics import Row, grouped, matching, mostly, rate_difference, summarize
from kvlab.errors import KvlabError, require_count
from kvlab.interventions import wording
from kvlab.interventions.effects import UNEDITED
from kvlab.interventions.scratchpad import register
from kvlab.interventions.scratchpad.cases import CONFLICT, MOVE_SWAP, SAME_MOVE, Case
from kvlab.interventions.scratchpad.register import ORTHOGONAL, RANDOM, SUBSPACE, WHOLE, Register, RegisterEdit
from kvlab.interventions.trial import Batch, Lab, Trial
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks.base import Task

RETYPED = "retyped"
SELECTIVITIES = (f"{MOVE_SWAP}_selectivity", f"{CONFLICT}_selectivity")
_METRICS = ("edit_agreement", "written_agreement", "own_answer", "effect", "effect_less_control", "norm_ratio")
_EDITS = (SUBSPACE, RANDOM, ORTHOGONAL, WHOLE, RETYPED, UNEDITED)

type Place = tuple[Row, str, int, int]  # its conditions, the edit, the layer and the rank


@dataclass(kw_only=True)
class StateEdit(RegisterEdit):
    sweep_layers: bool = False
    sweep_ranks: Sequence[int] = ()

    def tests(self, task: Task) -> Sequence[str]:
        """A donor's future can only conflict if the donor has seen its next move."""
        return [SAME_MOVE, MOVE_SWAP] + [CONFLICT] * (not task.leads_are_given)

    def check(self, trial: Trial) -> None:
        super().check(trial)
        if not isinstance(self.sweep_ranks, list | tuple | range):
            raise KvlabError(f"intervention.sweep_ranks is a list such as [1,2,4], not {self.sweep_ranks!r}.")
        for rank in self.sweep_ranks:
            require_count("A rank in intervention.sweep_ranks", rank)

    def measure(self, lab: Lab) -> Result:
        trial = lab.trial
        fitted = Register(lab, [layer for _, _, layer, _ in self._places(trial, SAME_MOVE)], self.seed)
        work = partial(self._rows, lab, fitted=fitted)
        rows = [
            row
            for test in self.tests(trial.task)
            for row in lab.rows(register.of_test(trial.test, test), f"{self.name}: {test}", work)
        ]
        rows.sort(key=lambda row: _EDITS.index(row["edit"]))
        by = ["intervention", "edit", "layers", "rank", "sweep", "layer"]
        metrics = summarize(
            [row for row in rows if "edit_agreement" in row], _METRICS, by, {"norm_ratio": NON_NEGATIVE}
        )
        for test in self.tests(trial.task)[1:]:
            for conditions, group in (grouped(matching(rows, test=test), by) or {(): []}).items():
                selectivity = rate_difference(group, "follows_target", "follows_rival")
                labels = dict(conditions) or self.site(trial) | {"edit": SUBSPACE}
                metrics.append(selectivity | {"metric": f"{test}_selectivity"} | labels)
        drawn = {self.name: partial(figures.agreement_by_edit, self.name)}
        for sweep in dict.fromkeys(row["sweep"] for row in metrics if "sweep" in row):
            drawn[f"{self.name}_by_{sweep}"] = partial(figures.agreement_sweep, self.name, sweep)
        return Result(metrics, rows, [_finding(matching(metrics, sweep=None))], drawn)

    def _places(self, trial: Trial, test: str) -> list[Place]:
        """The real edit comes before its controls."""
        site, layer = self.site(trial), self.own_layer(trial)
        places = [(site, edit, layer, site["rank"]) for edit in (SUBSPACE, RANDOM, ORTHOGONAL, WHOLE)]
        if test != SAME_MOVE:
            return [place for place in places if place[1] != ORTHOGONAL]
        layers = trial.blueprint.architecture.layers() if self.sweep_layers else ()
        swept = [("layer", each, site["rank"]) for each in layers]
        swept += [("rank", layer, rank) for rank in sorted({min(rank, len(trial.fit)) for rank in self.sweep_ranks})]
        return places + [
            ({"intervention": self.name, "sweep": sweep, "layer": layer, "rank": rank}, edit, layer, rank)
            for sweep, layer, rank in swept
            for edit in (SUBSPACE, RANDOM)
        ]

    def _rows(self, lab: Lab, batch: Batch[Case], fitted: Register) -> Iterator[Row]:
        test, site = batch.items[0].test, self.site(lab.trial)
        places = self._places(lab.trial, test)
        differences = fitted.differences(batch, [layer for _, _, layer, _ in places])
        shifts = [fitted.shift(edit, differences[layer], layer, rank) for _, edit, layer, rank in places]
        variants = [
            batch.cache.under(register.at_phase(by, place[2])) for by, place in zip(shifts, places, strict=True)
        ]
        unedited, *edited = lab.lm.score_many([batch.cache, *variants], batch.queries)
        (retyped,) = lab.lm.score_many([batch.cache], [[case.retyped] for case in batch.items])

        yield from (row | site | {"edit": UNEDITED} for row in register.outcomes(batch, unedited))
        real = register.lead(unedited)
        for (conditions, edit, layer, _), shift, scores in zip(
            [*places, (site, RETYPED, 0, 0)], [*shifts, None], [*edited, retyped], strict=True
        ):
            lead = register.lead(scores)
            real = lead if edit == SUBSPACE else real
            columns = {"effect": lead - register.lead(unedited)}
            if edit in (RANDOM, ORTHOGONAL):
                columns["effect_less_control"] = real - lead
            if shift is not None:
                columns["norm_ratio"] = shift.norm(dim=-1) / differences[layer].norm(dim=-1)
            numbers = {name: column.tolist() for name, column in columns.items()}
            for index, row in enumerate(register.outcomes(batch, scores)):
                yield row | conditions | {"edit": edit} | {name: column[index] for name, column in numbers.items()}


def is_used(metrics: Sequence[Row]) -> bool:
    """The next state follows the edit more often than not, beyond the controls, and by the move that is due.

    Agreement alone is not enough: a model that copies the last phase agrees wherever a move keeps the phase.
    """
    (agreement,) = matching(metrics, metric="edit_agreement", edit=SUBSPACE)
    margins = matching(metrics, metric="effect_less_control")
    margins += [row for name in SELECTIVITIES for row in matching(metrics, metric=name, edit=SUBSPACE) if row["n"]]
    swaps = matching(margins, metric=SELECTIVITIES[0])
    return bool(swaps) and mostly(agreement) and all(wording.sign(row) > 0 for row in margins)


def _finding(metrics: Sequence[Row]) -> str:
    agreement = {row["edit"]: row for row in matching(metrics, metric="edit_agreement")}
    real = agreement[SUBSPACE]
    selectivities = ", ".join(
        f"{name.replace('_', ' ')} {with_interval(row)}"
        for name in SELECTIVITIES
        for row in matching(metrics, metric=name, edit=SUBSPACE)
    )
    return (
        f"After a rank-{real['rank']} edit at layer {real['layers']}, {with_interval(real)} of next states follow the "
        f"edited state, against {agreement[RANDOM]['value']:.2f} after a random edit and "
        f"{agreement[UNEDITED]['value']:.2f} with none; {selectivities}. "
        + ("So the written state is used." if is_used(metrics) else "That does not show that the state is used.")
    )
