"""Does an operation's cache hold only the variables that the operation reads or writes?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from kvlab.analysis.intervals import SIGNED_RATE
from kvlab.analysis.metrics import Row, above_floor, grouped, matching, summarize
from kvlab.errors import KvlabError
from kvlab.interventions import recovery, wording
from kvlab.interventions.trial import Lab, Trial
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.tasks.simulation import ROLES
from kvlab.tasks.worlds import Worlds

UNTOUCHED = "untouched"
_LEAST_VARIABLES = 5
_VERDICTS = {
    True: "The footprint holds: an addressed role is recovered, and untouched variables no better than by elimination.",
    False: "The footprint fails: untouched variables are recovered better than by elimination.",
    None: "The footprint is undecided: addressed variables are not clearly above both their floor and the others.",
}


@dataclass(kw_only=True)
class Footprint(recovery.Recovery):
    """A reader that knows the addressed values can rule them out, so the floor of `untouched` allows for that."""

    view: str | None = "op_only"

    def check(self, trial: Trial) -> None:
        task = trial.task
        if not isinstance(task, Worlds):
            raise KvlabError("footprint needs the role of each variable, so it runs on task=boxes or task=code.")
        if self.roles or self.views:
            raise KvlabError("footprint compares all roles under one view. Leave out roles and views.")
        if task.num_variables < _LEAST_VARIABLES:
            raise KvlabError(
                f"With {task.num_variables} variables, elimination gives away the untouched ones. "
                f"Use task.num_variables={_LEAST_VARIABLES} or more."
            )
        if trial.reader and UNTOUCHED not in trial.reader.roles:
            raise KvlabError(
                "footprint needs a reader trained on every role: a low score would only show what was never trained. "
                f"Train one with 'task.train_roles=[{','.join(ROLES)}]'."
            )

    def measure(self, lab: Lab) -> Result:
        rows = [row | {"intervention": self.name} for row in self.answers(lab, [lab.trial.view])]
        for untouched in grouped(matching(rows, role=UNTOUCHED), ["example"]).values():
            for row in matching(untouched, answer_in_view=None):
                row["floor"] = 1 / len(untouched)
        metrics = summarize(rows, recovery.METRICS, ["intervention", *recovery.CONDITIONS])
        ranges = {"addressed_less_untouched": SIGNED_RATE}
        metrics += summarize(_advantages(rows), list(ranges), ["intervention", "view"], ranges)
        finding = f"{recovery.finding(metrics, lab.trial.view)} {_VERDICTS[holds(metrics)]}"
        return Result(metrics, rows, [finding], {self.name: partial(figures.accuracy_by_role, self.name)})


def holds(metrics: Sequence[Row]) -> bool | None:
    """The rule that was set before any test. None is undecided."""
    recovered = {row["role"] for row in matching(metrics, metric="accuracy", answer_in_view=None) if above_floor(row)}
    if UNTOUCHED in recovered:
        return False
    is_ahead = any(wording.sign(row) > 0 for row in matching(metrics, metric="addressed_less_untouched"))
    return True if recovered and is_ahead else None


def _advantages(rows: Sequence[Row]) -> Iterator[Row]:
    for world in grouped(matching(rows, answer_in_view=None), ["example"]).values():
        addressed = [row["accuracy"] for row in world if row["role"] != UNTOUCHED]
        untouched = [row["accuracy"] for row in world if row["role"] == UNTOUCHED]
        if addressed and untouched:
            yield world[0] | {"addressed_less_untouched": fmean(addressed) - fmean(untouched)}
