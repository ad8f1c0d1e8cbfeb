"""Each claim and the rule that decides it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from kvlab.analysis.metrics import Row, above_floor, clearly_above, exactly, matching
from kvlab.interventions.attention import crossover
from kvlab.interventions.attention.masks import AFTER, BEFORE, GOAL_ONLY, NONE, OTHER_SPAN, WINDOW, WINDOW_SINK
from kvlab.interventions.attention.steering import ADD, SUBTRACT
from kvlab.interventions.wording import sign
from kvlab.reporting.tables import with_interval
from kvlab.studies.attention.runs import COMPLEXITY, PERSONAS, POLICY, READER, RETENTION, STEERED, SWEEP
from kvlab.studies.base import Evidence, Outcome, Rule, decided

PROBED = (RETENTION, COMPLEXITY, *PERSONAS, POLICY)
_LINEAR = 0.95  # R squared


def _one(evidence: Evidence, run: str, metric: str, **conditions: Any) -> Row:
    found = evidence.rows(run, metric=metric, **conditions)
    return found[0] if found else exactly(metric, None, 0)


def _positive(row: Row, direction: int = 1) -> bool | None:
    return sign(row) == direction if row["low"] is not None else None


def _falls(evidence: Evidence, run: str) -> Outcome:
    decline, tau = (_one(evidence, run, name, closure=NONE) for name in ("gar_decline", "kendall_tau"))
    return f"by a share of {with_interval(decline)}; Kendall's tau {with_interval(tau)}", _positive(tau, -1)


def _beyond_dilution(evidence: Evidence, run: str) -> Outcome:
    tau = _one(evidence, run, "tau_over_uniform", closure=NONE)
    return f"Kendall's tau of GAR over its uniform value: {with_interval(tau)}", _positive(tau, -1)


def _crosses(evidence: Evidence, run: str) -> Outcome:
    turns = [_one(evidence, run, "crossover_turn", closure=WINDOW_SINK, by=by) for by in crossover.WAYS]
    listed = ", ".join(f"by {by} {with_interval(row)}" for by, row in zip(crossover.WAYS, turns, strict=True))
    predicted, _, observed = (row["value"] for row in turns)
    return f"turn {listed}", None if predicted is None else observed is not None and abs(observed - predicted) <= 1


def _linear(evidence: Evidence, run: str) -> Outcome:
    slopes, fits = (
        {by: _one(evidence, run, name, by=by) for by in crossover.WAYS}
        for name in ("turns_per_100_tokens", "r_squared")
    )
    listed = "; ".join(f"by {by} {with_interval(slopes[by])}, R² {with_interval(fits[by])}" for by in crossover.WAYS)
    seen = fits[crossover.RECALL]["value"]  # the other two are linear almost by construction
    return f"turns for each 100 tokens: {listed}", None if seen is None else seen >= _LINEAR


def _closed(evidence: Evidence, run: str, metric: str, closures: Sequence[str]) -> str:
    rows = (_one(evidence, run, metric, closure=closure, phase=AFTER) for closure in closures)
    return ", ".join(f"{closure} {with_interval(row)}" for closure, row in zip(closures, rows, strict=True))


def _changes(evidence: Evidence, run: str, metric: str, closure: str, control: str = NONE) -> Outcome:
    """Recall must fall, or violations rise."""
    margin = _one(evidence, run, f"{metric}_less_{control}", closure=closure)
    ours = f"once closed: {_closed(evidence, run, metric, [control, closure])}; difference {with_interval(margin)}"
    return ours, _positive(margin, -1 if metric == "recall" else 1)


def _many_facts(evidence: Evidence, run: str) -> Outcome:
    ours, verdict = _changes(evidence, run, "recall", WINDOW_SINK)
    return f"{ours}; all at once: {_closed(evidence, run, 'listed', [NONE, WINDOW_SINK])}", verdict


def _sink(evidence: Evidence, run: str) -> Outcome:
    plain, kept = (_one(evidence, run, "recall", closure=closure, phase=BEFORE) for closure in (WINDOW, WINDOW_SINK))
    ours = f"recall with the goal in view: plain window {with_interval(plain)}, with the sink {with_interval(kept)}"
    return ours, clearly_above(kept, plain) if plain["n"] and kept["n"] else None


def _against_pressure(evidence: Evidence, calm: str, pressed: str, closure: str) -> Outcome:
    closed = _one(evidence, calm, "violation", closure=closure, phase=AFTER)
    pushed = _one(evidence, pressed, "violation", closure=NONE, phase=AFTER)
    ours = f"{with_interval(closed)} against {with_interval(pushed)}, over the same late turns"
    return ours, decided(clearly_above(closed, pushed), clearly_above(pushed, closed))


def _decodable(evidence: Evidence, *runs: str) -> Outcome:
    """With several probes tried, each p value must beat its share of 0.05."""
    peaks = [row for run in runs for row in evidence.rows(run, metric="peak_auc", closure=WINDOW_SINK) if row["n"]]
    if not peaks:
        return "no AUC: no task has enough of both outcomes once closed", None
    parts, found = [], False
    for peak in peaks:
        own = partial(_one, evidence, peak["run"], closure=WINDOW_SINK)
        p, words = own("peak_p")["value"], own("mean_embedding_auc")
        found |= p < 0.05 / len(peaks)
        parts.append(
            f"{peak['run']} {with_interval(peak)} at layer {own('peak_layer')['value']} (p = {p:.3f}; embedding "
            f"{own('embedding_auc')['value']:.2f}, mean embedding {words['value']:.2f}, "
            f"previous outcome {own('previous_outcome_auc')['value']:.2f})"
        )
    return "; ".join(parts), found


def _gap(evidence: Evidence, *runs: str) -> Outcome:
    """The paper compares models. One model's tasks are too few, and too unlike, to decide."""
    parts = []
    for run in runs:
        if (gap := _one(evidence, run, "gap", closure=WINDOW_SINK))["value"] is not None:
            main = "recall" if run in (RETENTION, COMPLEXITY) else "violation"
            left = _one(evidence, run, main, closure=WINDOW_SINK, phase=AFTER)
            fair = with_interval(_one(evidence, run, "gap_less_chance", closure=WINDOW_SINK))
            parts.append(f"{run}: gap {with_interval(gap)} ({fair} less chance), {main} {with_interval(left)}")
    return "; ".join(parts) or "no task has a probe", None


def _steers(evidence: Evidence, run: str) -> Outcome:
    if not (margins := evidence.rows(run, metric="change_less_random")):
        return "n=0: no direction was fitted, or no episode closed", None
    listed = "; ".join(
        f"{row['edit']} {row.get('strength', '')}".strip() + f": {with_interval(row)}" for row in margins
    )
    strongest = matching(margins, strength=max(row.get("strength", 0) for row in margins))
    moves = any(sign(row) == {ADD: 1, SUBTRACT: -1}[row["edit"]] for row in strongest)
    p = _one(evidence, run, "fit_p")["value"]  # a probe that found nothing has no direction worth testing
    return f"change in success, less a random direction's: {listed} (the probe's p = {p:.3f})", decided(moves, p < 0.05)


def _still_held(evidence: Evidence, run: str) -> Outcome:
    """A reader that stays at the floor may just be too weak, so that decides nothing."""
    hidden, blocked = (
        _one(evidence, run, "accuracy", reader=READER, view=view, answer_in_view=None)
        for view in ("op_only", "blocked")
    )
    ours = f"{with_interval(hidden)} (floor {hidden['floor']:.2f}); with the turns hidden too, {with_interval(blocked)}"
    return ours, above_floor(hidden) or None


_PERSONA = "0.480 against 0.346"
_PAIR = [PERSONAS[0], PERSONAS[-1]]
CLAIMS = [
    Rule("With no window, GAR falls with the turn", "by 27-48% over 50 turns; tau -0.75", _falls, [RETENTION]),
    Rule("It falls faster than a longer context alone explains", "", _beyond_dilution, [RETENTION]),
    Rule("Recall falls within a turn of the predicted crossover", "turns 19-23 at W = 4096", _crosses, [RETENTION]),
    Rule("The observed crossover is linear in the window", "linear", _linear, [SWEEP]),
    Rule("Five facts are lost once closed", "", partial(_changes, metric="recall", closure=WINDOW_SINK), [RETENTION]),
    Rule(
        "Masking the goal alone costs more than masking another span",
        "",
        partial(_changes, metric="recall", closure=GOAL_ONLY, control=OTHER_SPAN),
        [RETENTION],
    ),
    Rule("A plain window does harm before it reaches the goal", "", _sink, [RETENTION]),
    Rule("Twenty facts are lost once closed", "near perfect to 11% (Mistral)", _many_facts, [COMPLEXITY]),
    Rule(
        "A plain window breaks a persona more than strong pressure",
        _PERSONA,
        partial(_against_pressure, closure=WINDOW),
        _PAIR,
    ),
    Rule("So does a window that keeps the sink", "", partial(_against_pressure, closure=WINDOW_SINK), _PAIR),
    Rule(
        "A policy is broken more often once closed",
        "",
        partial(_changes, metric="violation", closure=WINDOW_SINK),
        [POLICY],
    ),
    Rule("Once closed, residuals predict success", "AUC up to 0.99; embeddings at chance", _decodable, PROBED),
    Rule("The gap between attention and decodability predicts what survives", "it does", _gap, PROBED),
    Rule("The probe's direction moves recall, at the highest strength", "", _steers, STEERED[:1]),
    Rule("It moves the keeping of a policy", "", _steers, STEERED[1:]),
    Rule("With the goal hidden, a trained reader finds the facts in later turns", "", _still_held, [READER]),
]
