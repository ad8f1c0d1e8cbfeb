"""The study's comparisons between runs, its tables and its figures."""

from collections.abc import Iterator
from dataclasses import replace

from kvlab.analysis.comparisons import correlation, over_seeds, paired_difference
from kvlab.analysis.metrics import Row, grouped, matching
from kvlab.interventions.footprint import UNTOUCHED
from kvlab.interventions.transplant import EMPTY, MAIN
from kvlab.reporting import figures, plotting
from kvlab.reporting.plotting import Picture
from kvlab.reporting.tables import Table, pivot
from kvlab.studies.base import Conclusion, Evidence
from kvlab.studies.record.claims import CLAIMS, accuracies, cells
from kvlab.studies.record.runs import CHAINS, READERS, SEEDS

_LOSSES = (  # the metric, its view, the run, and the run that it falls short of
    ("open_cost", "open", "isolation", "ord"),
    ("open_cost", "open", "mixed", "ord"),
    ("open_cost", "open", "code_isolation", "code_ord"),
    ("accuracy_lost", "op_only", "quantization", "isolation"),
)
_MAPS = tuple((run, "locate_binding") for run in ("locate_routing", "locate_line", "locate_all_layers"))
_HEADLINE = [f"{reader}_seed{seed}" if seed else reader for reader in READERS for seed in SEEDS]
_LIMITS = ("isolation", "new_values", "new_operation", *(f"chain{length}" for length in CHAINS))


def conclude(evidence: Evidence) -> Conclusion:
    evidence = replace(evidence, metrics=[as_control(row, evidence) for row in evidence.metrics])
    derived = [*_losses(evidence), *_map_correlations(evidence), *_over_seeds(evidence)]
    evidence = replace(evidence, metrics=evidence.metrics + derived)
    claims = [rule.claim(evidence) for rule in CLAIMS]
    return Conclusion(claims, evidence.metrics, list(_tables(evidence)), dict(_figures(evidence)))


def as_control(row: Row, evidence: Evidence) -> Row:
    """Name the payload's controls apart, and hold what has no information to the floor of `blocked`."""
    if row.get("intervention") == "payload" and row.get("edit", MAIN) != MAIN:
        row = row | {"intervention": "payload_control"}
    is_empty = row.get("edit") == EMPTY and row["metric"] in ("own_answer", "donor_following")
    if is_empty or (row["reader"] == "shuffled" and row.get("view") == "op_only" and "floor" in row):
        row = row | {"floor": accuracies(evidence, row["run"], "blocked")[0]["floor"]}
    return row


def _losses(evidence: Evidence) -> Iterator[Row]:
    for metric, view, *runs in _LOSSES:
        if evidence.has(*runs):
            own, other = (
                matching(evidence.examples(run), reader="trained", view=view, intervention=None) for run in runs
            )
            difference = paired_difference(other, [row for row in own if row["role"] != UNTOUCHED], "accuracy")
            labels = {key: accuracies(evidence, runs[0])[0][key] for key in ("reader", "task", "seed", "run")}
            yield difference | {"metric": metric, "view": view, "against": runs[1]} | labels


def _map_correlations(evidence: Evidence) -> Iterator[Row]:
    for run, other in _MAPS:
        if evidence.has(run, other):
            alike = correlation(cells(evidence, run), cells(evidence, other), ["token", "layer"])
            yield {"metric": "map_correlation"} | alike | {"run": run, "against": other}


def _over_seeds(evidence: Evidence) -> list[Row]:
    rows = [
        row
        for run in _HEADLINE
        for metric, intervention in (("accuracy", None), ("donor_following", "payload"))
        for row in evidence.rows(run, metric=metric, intervention=intervention)
    ]
    return over_seeds(rows, ["metric", "intervention", "task", "reader", "view", "role"])


def _once(rows: list[Row], *keys: str) -> list[Row]:
    """Runs on the same worlds each measure the base model."""
    return [alike[0] for alike in grouped(rows, ["metric", "task", "reader", *keys]).values()]


def _recovery(evidence: Evidence, *runs: str) -> list[Row]:
    rows = [row for run in runs for row in evidence.rows(run, metric="accuracy", intervention=None)]
    return _once(rows, "view", "role", "answer_in_view")


def _routing(evidence: Evidence) -> list[Row]:
    return _once(matching(evidence.metrics, intervention="routing", metric="share"), "edit", "outcome")


def _tables(evidence: Evidence) -> Iterator[Table]:
    by_role = ["task", "reader", "role", "answer_in_view"]
    recoveries = {
        "Accuracy by view and role": ("isolation", "ord", "mixed", "code_isolation", "code_ord"),
        "Controls": ("filler", "blocked", "shuffled", "all_layers"),
        "Unseen values, operations and chains": _LIMITS[1:],
        "ToMi and GSM8K": ("tomi", "gsm8k"),
    }
    seeds = [row for row in evidence.metrics if row["metric"].endswith("_over_seeds") and row["role"] != UNTOUCHED]
    tables = [
        pivot("Over seeds: mean ± standard deviation (range)", seeds, ["metric", "reader"], "view"),
        *(pivot(title, _recovery(evidence, *runs), by_role, "view") for title, runs in recoveries.items()),
        pivot("Routing: the share of answers", _routing(evidence), ["task", "reader", "edit"], "outcome"),
        pivot("Left out", matching(evidence.metrics, metric="left_out"), ["run", "intervention", "reason"], "metric"),
    ]
    return (table for table in tables if table.lines)


def _figures(evidence: Evidence) -> Iterator[tuple[str, Picture]]:
    headline = _recovery(evidence, "isolation", "ord", "code_isolation", "code_ord")
    panels = [
        row | {"panel": f"{row['task']}: {row['role']}"}
        for row in matching(headline, answer_in_view=None)
        if row["role"] != UNTOUCHED
    ]
    if panels:
        yield "recovery", plotting.rate_panels(panels, "{}", "panel", "view", "reader", "accuracy", width=2.6)
    if rows := matching(evidence.metrics, intervention="footprint", metric="accuracy", answer_in_view=None):
        yield "footprint", plotting.rate_panels(rows, "{}", "task", "role", "reader", "accuracy under op_only", 4.0)
    for ((_, task),), rows in grouped(_routing(evidence), ["task"]).items():
        yield f"routing_{task}", figures.routing_shares("routing", rows)
    for run in ("locate_payload", "locate_binding", "locate_routing", "locate_line", "locate_all_layers"):
        if rows := cells(evidence, run):
            texts = {row["token"]: row["text"] for row in rows}
            labels, layers = [texts[token] for token in sorted(texts)], sorted({row["layer"] for row in rows})
            title = f"{rows[0]['task']}, {rows[0]['reader']} reader, view {evidence.rows(run)[0]['view']}"
            yield run, figures.token_map("locate", title, "effect", labels, layers, None, rows)
    limits = [row for run in _LIMITS for row in accuracies(evidence, run)]
    if len(limits) > 1:
        named = [row | {"run": row["run"].replace("isolation", "as trained")} for row in limits]
        yield "limits", plotting.rate_panels(named, "{} reader", "reader", "run", "role", "accuracy under op_only", 6.5)
