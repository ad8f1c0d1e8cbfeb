"""The study's tables and figures."""

from collections.abc import Iterator

from kvlab.analysis.metrics import Row, matching
from kvlab.reporting import attention_figures, figures
from kvlab.reporting.plotting import Picture
from kvlab.reporting.tables import Table, pivot, tabulated
from kvlab.studies.attention.claims import CLAIMS, PROBED
from kvlab.studies.attention.runs import READER, RETENTION, STEERED, SWEEP
from kvlab.studies.base import Conclusion, Evidence

_PROBE = (
    *("peak_auc", "peak_layer", "onset_layer", "peak_p", "shuffled_auc", "shuffled_peak_auc"),
    *("embedding_auc", "mean_embedding_auc", "previous_outcome_auc", "gap", "gap_less_chance"),
)


def conclude(evidence: Evidence) -> Conclusion:
    claims, tables = [rule.claim(evidence) for rule in CLAIMS], [table for table in _tables(evidence) if table.lines]
    return Conclusion(claims, evidence.metrics, tables, dict(_figures(evidence)))


def _tables(evidence: Evidence) -> Iterator[Table]:
    rows = tabulated(evidence.metrics)
    main = [row for row in rows if row["run"] != SWEEP]

    def of(*metrics: str, among: list[Row] = main) -> list[Row]:
        return [row for row in among if row["metric"] in metrics]

    by_phase = {
        "Recall": "recall",
        "Recall among the candidates": "candidate_recall",
        "Recall of facts that a visible reply repeats": "recall_if_repeated",
        "Facts listed when all are asked for at once": "listed",
        "Violations": "violation",
        "Violations where a visible reply keeps the rule": "violation_if_repeated",
        "Violations where none does": "violation_if_not_repeated",
        "Violations by a judge (model-labelled)": "judged_violation",
    }
    for title, metric in by_phase.items():
        yield pivot(title, of(metric), ["run", "closure"], "phase")
    trends = matching(of("gar_decline", "kendall_tau", "falls", "tau_over_uniform"), closure="none")
    yield pivot("The trend of GAR with no mask", trends, ["run"], "metric")
    crossings = [row for row in of("crossover_turn", among=rows) if row["run"] in (RETENTION, SWEEP)]
    yield pivot("The crossover turn, by each way of telling", crossings, ["run", "closure", "window"], "by")
    fits = of("turns_per_100_tokens", "intercept", "r_squared", among=rows)
    yield pivot("The crossover against the window", fits, ["by"], "metric")
    yield pivot("Probes of the last turn's outcome", of(*_PROBE), ["run", "closure", "reason"], "metric")
    steered = [row for row in rows if "edit" in row]
    yield pivot("Moving along the probe's direction", steered, ["run", "edit", "strength", "direction"], "metric")
    read = matching(of("accuracy", "candidate_accuracy", "logit_diff"), run=READER)
    yield pivot("The isolation reader", read, ["reader", "view", "answer_in_view"], "metric")


def _figures(evidence: Evidence) -> Iterator[tuple[str, Picture]]:
    for run in filter(evidence.has, (*PROBED, SWEEP)):
        rows = evidence.rows(run)
        wanted = ["closure_crossover"] if run == SWEEP else ["closure", "closure_probe"]
        for name, draw in attention_figures.of_closure("closure", rows[0]["window"], rows).items():
            if name in wanted or run == RETENTION:
                yield name.replace("closure", run), draw(rows).titled(run.replace("_", ", pressure: "))
    for run in STEERED:
        if evidence.rows(run, metric="change"):
            yield run, attention_figures.steered_successes("probe_steering", evidence.rows(run)).titled(run)
    if evidence.has(READER):
        yield READER, figures.accuracy_by_view(evidence.rows(READER))
