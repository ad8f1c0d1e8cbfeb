"""The study's verdict on each model, its tables and its figures."""

from collections.abc import Iterator
from dataclasses import replace

from kvlab.analysis.comparisons import over_seeds
from kvlab.analysis.metrics import Row, matching
from kvlab.interventions.scratchpad.register import RANDOM, SUBSPACE
from kvlab.interventions.scratchpad.state_edit import SELECTIVITIES
from kvlab.reporting import figures, plotting
from kvlab.reporting.plotting import Picture
from kvlab.reporting.tables import Table, pivot
from kvlab.studies.base import Conclusion, Evidence
from kvlab.studies.registers import claims
from kvlab.studies.registers.runs import FINAL, RUNNING, TASKS

_QUESTIONS = {"written": claims.written, "represented": claims.represented, "used": claims.used}
_MODELS = {"pretrained (base)": (RUNNING, True), FINAL: (FINAL, False), RUNNING: (RUNNING, False)}
_MODEL = ["task", "format", "reader"]


def conclude(evidence: Evidence) -> Conclusion:
    # A sweep measures the headline again.
    metrics = [row for row in evidence.metrics if "sweep" in row or not row["run"].endswith("_sweeps")]
    evidence = replace(evidence, metrics=metrics)
    seeds = _over_seeds(metrics)
    tables = [_verdicts(evidence), *_tables(matching(metrics, seed=0, layer=None), seeds)]
    return Conclusion(
        [rule.claim(evidence) for rule in claims.CLAIMS],
        metrics + seeds,
        [table for table in tables if table.lines],
        dict(_figures(matching(metrics, seed=0, format="upfront"))),
    )


def _verdicts(evidence: Evidence) -> Table:
    def cell(question: str, run: str, base: bool) -> str:
        if not evidence.has(run):
            return "not run"
        ours, holds = _QUESTIONS[question](evidence, run, base)
        return ("yes\n" if holds else "no\n") + ours.replace("], ", "]\n")

    lines = [
        [task, question, *(cell(question, f"{task}_{regime}", base) for regime, base in _MODELS.values())]
        for task in TASKS
        for question in _QUESTIONS
    ]
    return Table("Is the state written, represented and used?", ["task", "the state is", *_MODELS], lines, 2)


def _over_seeds(metrics: list[Row]) -> list[Row]:
    rows = matching(metrics, reader=RUNNING, format="upfront", moves=None, sweep=None)
    chosen = matching(rows, metric="accuracy", role="next_state")
    chosen += matching(rows, metric="edit_agreement", intervention="state_edit", edit=RANDOM)
    for metric in ("edit_agreement", *SELECTIVITIES):
        chosen += matching(rows, metric=metric, intervention="state_edit", edit=SUBSPACE)
    return over_seeds(chosen, ["metric", "intervention", *_MODEL, "role", "edit"])


def _tables(rows: list[Row], seeds: list[Row]) -> Iterator[Table]:
    edits = matching(rows, intervention="state_edit")
    selectivities = [row for row in edits if row["metric"] in SELECTIVITIES]
    yield pivot("Agreement with the edited state", matching(edits, metric="edit_agreement"), _MODEL, "edit")
    yield pivot("Selectivity", selectivities, ["metric", *_MODEL], "edit")
    yield pivot("An edit's norm over the natural difference", matching(edits, metric="norm_ratio"), _MODEL, "edit")
    for metric, title in (("accuracy", "Accuracy"), ("candidate_accuracy", "Accuracy of the phase, given the cell")):
        yield pivot(title, matching(rows, intervention="tracking", metric=metric), [*_MODEL, "moves"], "role")
    shares = matching(rows, metric="share_removed")
    yield pivot("Share of the effect that a cut removes", shares, ["task", "cut", "edges"], "source")
    own = [row for row in matching(rows, intervention="own_prefix") if row["metric"] != "left_out"]
    yield pivot(
        "On the model's own prefix", [{"edit": "before any edit"} | row for row in own], ["task", "metric"], "edit"
    )
    yield pivot("Over seeds: mean ± standard deviation (range)", seeds, ["metric", "role", "edit"], "task")
    yield pivot("Left out", matching(rows, metric="left_out"), ["run", "intervention", "reason"], "metric")


def _figures(rows: list[Row]) -> Iterator[tuple[str, Picture]]:
    if matching(rows, intervention="state_edit", sweep=None):
        yield "agreement", figures.agreement_by_edit("state_edit", rows, panel="task")
    for along in ("layer", "rank"):
        if matching(rows, sweep=along):
            yield f"by_{along}", figures.agreement_sweep("state_edit", along, rows, panel="task")
    if matching(rows, metric="share_removed"):
        yield "edges", figures.edges_by_layer("state_edges", rows, panel="task")
    if probed := [row | {"series": row["reader"]} for row in matching(rows, site="before_phase") if "layer" in row]:
        yield "probe", plotting.curve_panels(probed, "task", "layer", "phase read before it is written")
