"""Figures drawn from metric rows alone, so that results.json holds every plotted number."""

from collections.abc import Sequence

from matplotlib.patches import Rectangle

from kvlab.analysis.metrics import Row, matching
from kvlab.analysis.windows import Window
from kvlab.reporting import plotting as plot
from kvlab.reporting.plotting import Picture

_EFFECT = "effect (nats)"
_AGREEMENT = "next states that follow the edit"


def accuracy_by_view(metrics: Sequence[Row]) -> Picture:
    rows = matching(metrics, metric="accuracy", answer_in_view=None, intervention=None)
    return plot.rate_panels(rows, "{} questions", "role", "view", "reader", "accuracy")


def accuracy_by_role(name: str, metrics: Sequence[Row]) -> Picture:
    rows = matching(metrics, metric="accuracy", answer_in_view=None, intervention=name)
    return plot.rate_panels(rows, "view {}", "view", "role", "reader", "accuracy", width=5.0)


def accuracy_by_layer(name: str, title: str, metrics: Sequence[Row]) -> Picture:
    rows = [row for row in matching(metrics, intervention=name, metric="accuracy") if "layer" in row]
    figure, (axes,) = plot.panels(1, width=5.5)
    plot.curves(axes, [row | {"series": "probe"} for row in matching(rows, reader=rows[0]["reader"])], "layer")
    axes.axhline(rows[0]["floor"], color="black", ls="dashed", lw=1, label="guessing floor")
    axes.set(ylabel="accuracy", ylim=(0, 1.03), title=plot.plain(title))
    return plot.with_legend(figure, axes)


def routing_shares(name: str, metrics: Sequence[Row]) -> Picture:
    rows = [
        row | {"outcome": row["outcome"].replace("_", "\n"), "edit": f"donor: {row['edit'].replace('_', ' ')}"}
        for row in matching(metrics, intervention=name, metric="share")
    ]
    return plot.rate_panels(rows, "{} reader", "reader", "outcome", "edit", "share of answers", width=4.0)


def effect_and_controls(name: str, title: str, metrics: Sequence[Row]) -> Picture:
    rows = matching(metrics, intervention=name, layer=None)
    shown = "donor_following" if matching(rows, metric="donor_following") else "own_answer"
    figure, panels = plot.panels(2, width=4.0)
    for axes, metric, label in zip(panels, (shown, "effect"), (shown.replace("_", " "), _EFFECT), strict=True):
        some = [row | {"series": _series(row, rows)} for row in matching(rows, metric=metric)]
        plot.bars(axes, some, "edit", "series")
        axes.set_ylabel(label)
    figure.suptitle(plot.plain(title), fontsize=11)
    panels[0].set_ylim(0, 1.03)
    panels[1].axhline(0, color="black", lw=0.8)
    return plot.with_legend(figure, panels[0])


def effect_curves(name: str, title: str, along: str, metrics: Sequence[Row]) -> Picture:
    rows = [row for row in matching(metrics, intervention=name, metric="effect") if along in row]
    figure, (axes,) = plot.panels(1, width=5.5)
    plot.curves(axes, [row | {"series": f"{row['edit']}: {_series(row, rows)}"} for row in rows], along)
    axes.axhline(0, color="black", lw=0.8)
    axes.set(ylabel=_EFFECT, title=plot.plain(title))
    return plot.with_legend(figure, axes)


def token_map(
    name: str,
    title: str,
    metric: str,
    labels: Sequence[str],
    layers: Sequence[int],
    window: Window | None,
    metrics: Sequence[Row],
) -> Picture:
    rows = [row for row in matching(metrics, intervention=name, metric=metric) if "token" in row]
    cells = {
        (row["token"], layers.index(row["layer"])): row["value"] for row in matching(rows, reader=rows[0]["reader"])
    }
    scale = _EFFECT if metric == "effect" else "gradient estimate (nats)"
    figure, axes = plot.heat_map(
        cells, [f"{plot.plain(label)}  {at}" for at, label in enumerate(labels)], layers, scale
    )
    axes.set(ylabel="token (* varies)", xlabel=axes.get_xlabel() + " (box: the chosen window)" * bool(window))
    axes.set_title(plot.plain(title), fontsize=11)
    if window is not None:
        corner = (window.layers.start - 0.5, window.tokens.start - 0.5)
        axes.add_patch(Rectangle(corner, len(window.layers), len(window.tokens), fill=False, lw=1.5, clip_on=False))
    return figure


def head_map(name: str, title: str, edit: str, metrics: Sequence[Row]) -> Picture:
    rows = [row for row in matching(metrics, intervention=name, metric="effect", edit=edit) if "head" in row]
    rows = matching(rows, reader=rows[0]["reader"], role=rows[0]["role"])
    heads, layers = sorted(plot.distinct(rows, "head")), sorted(plot.distinct(rows, "layer"))
    cells = {(heads.index(row["head"]), layers.index(row["layer"])): row["value"] for row in rows}
    figure, axes = plot.heat_map(cells, [str(head) for head in heads], layers, _EFFECT)
    axes.set(ylabel="query head", title=plot.plain(f"{title}, {rows[0]['role']} questions"))
    return figure


def agreement_by_edit(name: str, metrics: Sequence[Row], panel: str = "intervention") -> Picture:
    rows = [
        row | {"edit": row["edit"].replace("_", "\n")}
        for row in matching(metrics, intervention=name, metric="edit_agreement", sweep=None)
    ]
    return plot.rate_panels(rows, f"{{}}, layer {rows[0]['layers']}", panel, "edit", "reader", _AGREEMENT, width=5.5)


def agreement_sweep(name: str, along: str, metrics: Sequence[Row], panel: str = "intervention") -> Picture:
    rows = matching(metrics, intervention=name, metric="edit_agreement", sweep=along)
    rows = [row | {"series": f"{row['edit']}: {row['reader']}"} for row in rows]
    return plot.curve_panels(rows, panel, along, _AGREEMENT, doubling=along == "rank")


def phase_by_layer(name: str, metrics: Sequence[Row]) -> Picture:
    rows = [row | {"series": row["reader"]} for row in matching(metrics, intervention=name) if "layer" in row]
    return plot.curve_panels(rows, "site", "layer", "probe accuracy")


def edges_by_layer(name: str, metrics: Sequence[Row], panel: str = "reader") -> Picture:
    rows = [row for row in matching(metrics, intervention=name, metric="share_removed") if "layer" in row]
    rows = [
        row | {"series": f"from the {row['source']} token" + f", head {row.get('head')}" * ("head" in row)}
        for row in rows
    ]
    return plot.curve_panels(rows, panel, "layer", "share of the effect removed", is_rate=False)


def reports_by_evidence(name: str, metrics: Sequence[Row]) -> Picture:
    rows = [
        row | {"evidence": row["evidence"].replace("counterfactual_", "counterf.\n"), "panel": "the document"}
        for row in matching(metrics, intervention=name, metric="says_context")
    ]
    return plot.rate_panels(rows, "by {}", "panel", "evidence", "reader", 'share that report "context"', width=6.5)


def flips_by_edit(name: str, strength: float, metrics: Sequence[Row]) -> Picture:
    rows = [row for row in matching(metrics, intervention=name, metric="flip_rate", to="both") if row["n"]]
    rows = [row | {"edit": row["edit"].replace("_", "\n")} for row in rows if row.get("strength", strength) == strength]
    return plot.rate_panels(rows, "{}", "intervention", "edit", "reader", "share of reports that flip", width=11.0)


def flips_by_strength(name: str, metrics: Sequence[Row]) -> Picture:
    rows = [
        row | {"series": f"{row['edit']}: {row['reader']}", "to": f"to {row['to']}"}
        for row in matching(metrics, intervention=name, metric="flip_rate")
        if "strength" in row and row["to"] != "both"
    ]
    return plot.curve_panels(rows, "to", "strength", "share of reports that flip")


def steered_answers(name: str, metrics: Sequence[Row]) -> Picture:
    outcomes = {"flip_rate": "changes sides", "damaged": "damaged"}
    rows = [
        row | {"series": f"{row['edit']}: {outcomes[row['metric']]}", "to": f"towards {row['to']}"}
        for row in matching(metrics, intervention=name)
        if row["metric"] in outcomes and row["n"]
    ]
    return plot.curve_panels(matching(rows, reader=rows[0]["reader"]), "to", "strength", "share of answers")


def training_curves(losses: Sequence[float], history: Sequence[Row], _: Sequence[Row]) -> Picture:
    figure, (left, right) = plot.panels(2, width=4.0)
    left.plot(range(1, len(losses) + 1), losses, color=plot.COLORS[-1], lw=0.6)
    left.set(xlabel="batch", ylabel="training loss (nats a token)")
    accuracies = matching(history, metric="accuracy", answer_in_view=None, intervention=None)
    rows = [row | {"series": f"{row['view']}, {row['role']}"} for row in accuracies if row["role"] != "untouched"]
    followed = [row for row in matching(history, metric="donor_following", edit="transplant") if "role" in row]
    rows += [row | {"series": f"{row['intervention']} (donor's answer), {row['role']}"} for row in followed]
    rows += [row | {"series": row["role"]} for row in matching(history, metric="accuracy", intervention="tracking")]
    rows += [row | {"series": f"reports, {row['view']}"} for row in matching(history, metric="report_accuracy")]
    for edit in ("subspace", "random"):
        agreed = matching(history, metric="edit_agreement", edit=edit)
        rows += [row | {"series": f"{row['intervention']}: follows a {edit} edit"} for row in agreed]
    plot.curves(right, rows, "epoch")
    right.set(ylabel="validation: share right", ylim=(0, 1.03))
    return plot.with_legend(figure, right)


def by_seed(rows: Sequence[Row]) -> Picture:
    """One line for each `name`, one colour for each group of `settings`, and one dot for each run."""
    names, groups = plot.distinct(rows, "name"), plot.distinct(rows, "settings")
    figure = Picture(figsize=(7.6, min(60, 1.4 + len(names) * (0.16 + 0.06 * len(groups)))), layout="constrained")
    axes = figure.subplots()
    for index, group in enumerate(groups):
        some, shift = matching(rows, settings=group), 0.7 * ((index + 0.5) / len(groups) - 0.5)
        style: Row = {"color": plot.COLORS[index % len(plot.COLORS)], "marker": "osD^v"[index // len(plot.COLORS) % 5]}
        places = [names.index(row["name"]) + shift for row in some]
        axes.plot(plot.estimates(some)[0], places, ls="", ms=4, alpha=0.7, label=plot.plain(group), **style)
    axes.set_yticks(range(len(names)), list(map(plot.plain, names)), fontsize=8)
    axes.set(xlabel=f"{rows[0]['metric']}: one dot for each seed", ylim=(len(names) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    return plot.with_legend(figure, axes)


def _series(row: Row, rows: Sequence[Row]) -> str:
    return row["reader"] + (f", {row['role']}" if len(plot.distinct(rows, "role")) > 1 else "")
