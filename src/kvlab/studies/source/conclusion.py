"""Pool the folds, and draw the study's tables and figures."""

from collections.abc import Iterator
from dataclasses import replace

from kvlab.analysis.metrics import Row, grouped, matching
from kvlab.interventions.source import trace
from kvlab.interventions.source.report import Report
from kvlab.interventions.source.steering import AnswerSteering
from kvlab.reporting import figures
from kvlab.reporting.plotting import Picture
from kvlab.reporting.tables import Table, pivot
from kvlab.studies.base import Conclusion, Evidence
from kvlab.studies.source.claims import CLAIMS, STRENGTH
from kvlab.studies.source.runs import BASE, FACTS
from kvlab.tasks.documents import REPORTS

_SUMMARIES = {each.name: each.summary for each in (Report(), trace.SourceTrace(), AnswerSteering())}


def conclude(evidence: Evidence) -> Conclusion:
    """A row with no `fold` is over all the folds that have finished. A fold's own are kept if there are several."""
    pooled = list(_pooled(evidence))
    is_rotated = any(row["fold"] for row in evidence.metrics)
    own = [row for row in evidence.metrics if is_rotated or row["metric"] == "left_out"]
    evidence = replace(evidence, metrics=pooled + own)
    shown = [row | {"reader": _shown(row["reader"])} for row in evidence.metrics]
    return Conclusion(
        [rule.claim(evidence) for rule in CLAIMS],
        evidence.metrics,
        [table for table in _tables(shown) if table.lines],
        dict(_figures(matching(shown, task=FACTS, fold=None))),
    )


def _shown(reader: str) -> str:
    return "untrained model" if reader == BASE else f"{reader} reporter (trained)"


def _pooled(evidence: Evidence) -> Iterator[Row]:
    """Folds share no fact, so their examples add up."""
    for conditions, alike in grouped(evidence.metrics, ["reader", "task", "seed", "intervention"]).items():
        name, runs = alike[0]["intervention"], dict.fromkeys(row["run"] for row in alike)
        rows = [row for run in runs for row in matching(evidence.examples(run), intervention=name)]
        yield from (row | dict(conditions) | {"folds": len(runs)} for row in _SUMMARIES[name](rows))


def _tables(metrics: list[Row]) -> Iterator[Table]:
    rows = matching(metrics, fold=None)
    reports, edits = (matching(rows, intervention=name) for name in ("report", "source_trace"))
    by_reader = {
        "Eligibility": (matching(reports, metric="funnel"), ["step"]),
        "Reports": ([row for row in reports if not {"step", "wording", "evidence"} & set(row)], ["metric"]),
        "Accuracy by wording": (matching(reports, metric="wording_accuracy"), ["wording"]),
        'The share that report "context"': (matching(reports, metric="says_context"), ["evidence"]),
        "Reports that flip": (matching(edits, metric="flip_rate", to=trace.BOTH), ["edit", "strength"]),
        "Flips each way": (
            [row for row in edits if row.get("to") in REPORTS and row["metric"] == "flip_rate"],
            ["edit", "strength", "to"],
        ),
        "Share of the transplant's effect": (matching(edits, metric="share_of_effect"), ["edit"]),
        "Flips by wording": (matching(edits, metric="wording_flip_rate"), ["edit", "wording"]),
    }
    for title, (some, down) in by_reader.items():
        yield pivot(title, some, ["task", *down], "reader")
    quoted = [row for row in edits if row["metric"] in trace.READ_BACK]
    yield pivot("Read-back check, by the model itself", quoted, ["task", "reader", "to", "edit"], "metric")
    steered = matching(rows, intervention="answer_steering")
    yield pivot("Steering while the model answers", steered, ["to", "edit", "strength"], "metric")
    folds = [row for row in matching(metrics, metric="report_accuracy", task=FACTS) if "fold" in row]
    yield pivot("Report accuracy by fold", folds, ["fold"], "reader")
    yield pivot("Left out", matching(metrics, metric="left_out"), ["run", "intervention", "reason"], "metric")


def _figures(rows: list[Row]) -> Iterator[tuple[str, Picture]]:
    def has(intervention: str, metric: str, key: str) -> bool:
        return any(row["n"] and key in row for row in matching(rows, intervention=intervention, metric=metric))

    if has("report", "says_context", "evidence"):
        yield "reports", figures.reports_by_evidence("report", rows)
    if has("source_trace", "flip_rate", "edit"):
        yield "flips", figures.flips_by_edit("source_trace", STRENGTH, rows)
    if has("source_trace", "flip_rate", "strength"):
        yield "strength", figures.flips_by_strength("source_trace", rows)
    if has("answer_steering", "flip_rate", "strength"):
        yield "steering", figures.steered_answers("answer_steering", rows)
