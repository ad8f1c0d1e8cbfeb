"""The goal accessibility ratio (GAR): the share of a reply's attention that goes to the goal."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from scipy.stats import kendalltau
from torch import Tensor

from kvlab.analysis.intervals import FRACTION, SIGNED_RATE, ValueRange
from kvlab.analysis.metrics import Row, estimate, grouped, matching, summarize
from kvlab.interventions.attention.masks import NONE, ClosureMask
from kvlab.prompts.tokens import Tokens
from kvlab.reporting.tables import with_interval

MASK = ("closure", "window")
_TREND = ("gar_decline", "kendall_tau", "falls", "tau_over_uniform")
_RANGES = {
    "gar": FRACTION,
    "uniform_gar": FRACTION,
    "gar_decline": ValueRange(high=1),
    "kendall_tau": SIGNED_RATE,
    "tau_over_uniform": SIGNED_RATE,
}


def measured(mask: ClosureMask, prompt: Tokens, reply: Sequence[int], mass: Tensor) -> Row:
    """`mass` is [layers, heads]. A reply with no token has no GAR."""
    row: Row = {"gar": None, "uniform_gar": None}
    if reply:
        row = {"gar": float(mass.mean()), "uniform_gar": mask.uniform_share(prompt, reply)}
    if reply and mask.closure == NONE:
        row["gar_by_head"] = mass.double().round(decimals=7).tolist()
    return row


def summary(rows: Sequence[Row]) -> list[Row]:
    """`rows` hold one reply each."""
    curves = summarize(sorted(rows, key=lambda row: row["turn"]), ["gar", "uniform_gar"], [*MASK, "turn"], _RANGES)
    trends = [_trend(turns) for turns in grouped(rows, [*MASK, "example"]).values()]
    return (
        curves + summarize(trends, _TREND, MASK, _RANGES) + list(_maps([row for row in rows if "gar_by_head" in row]))
    )


def finding(metrics: Sequence[Row]) -> str:
    """`metrics` are those of one mask."""
    curve, even = ([row for row in matching(metrics, metric=name) if row["n"]] for name in ("gar", "uniform_gar"))
    if not curve:
        return "Every reply is empty, so there is no GAR."
    first, last = (
        f"{curve[at]['value']:.3f} at turn {curve[at]['turn']} (n = {curve[at]['n']}, uniform {even[at]['value']:.3f})"
        for at in (0, -1)
    )
    tau, relative = (with_interval(matching(metrics, metric=name)[0]) for name in ("kendall_tau", "tau_over_uniform"))
    return f"GAR is {first}, and {last}. Kendall's tau is {tau}; as a share of uniform attention, {relative}."


def _trend(turns: Sequence[Row]) -> Row:
    """One conversation's Mann-Kendall test. A longer context alone dilutes attention, so the ratio gets one too."""
    row = {key: turns[0][key] for key in (*MASK, "unit")} | dict.fromkeys(_TREND)
    spoken = [turn for turn in turns if turn["gar"] is not None]
    gars = [turn["gar"] for turn in spoken]
    if len(set(gars)) > 1:
        tau, p = kendalltau(range(len(gars)), gars)
        row |= {"kendall_tau": float(tau), "falls": bool(tau < 0 and p < 0.05)}
        row["gar_decline"] = 1 - gars[-1] / gars[0] if gars[0] else None
    if len(set(ratios := [turn["gar"] / turn["uniform_gar"] for turn in spoken if turn["uniform_gar"]])) > 1:
        row["tau_over_uniform"] = float(kendalltau(range(len(ratios)), ratios).statistic)
    return row


def _maps(rows: Sequence[Row]) -> Iterator[Row]:
    """By turn and layer, and by layer and head."""
    if not rows:
        return
    labels, layers = {key: rows[0][key] for key in MASK}, rows[0]["gar_by_head"]
    for layer in range(len(layers)):
        for turns in grouped(rows, ["turn"]).values():
            means = [{"unit": row["unit"], "layer_gar": fmean(row["gar_by_head"][layer])} for row in turns]
            yield estimate(means, "layer_gar", FRACTION) | labels | {"turn": turns[0]["turn"], "layer": layer}
        for head in range(len(layers[0])):
            cells = [{"unit": row["unit"], "head_gar": row["gar_by_head"][layer][head]} for row in rows]
            yield estimate(cells, "head_gar", FRACTION) | labels | {"layer": layer, "head": head}
