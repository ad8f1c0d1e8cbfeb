"""The figures of conversations, drawn from metric rows alone."""

from collections.abc import Callable, Sequence
from functools import partial

from kvlab.analysis.metrics import Row, matching
from kvlab.reporting import plotting as plot
from kvlab.reporting.plotting import Picture

type Drawings = dict[str, Callable[[Sequence[Row]], Picture]]


def of_gar(name: str, metrics: Sequence[Row], window: int | None = None) -> Drawings:
    drawings: Drawings = {f"{name}_by_turn": partial(gar_by_turn, name, window)}
    if matching(metrics, metric="head_gar"):
        drawings[f"{name}_by_layer"] = partial(gar_map, name, "layer_gar", "turn")
        drawings[f"{name}_by_head"] = partial(gar_map, name, "head_gar", "head")
    return drawings


def of_closure(name: str, window: int, metrics: Sequence[Row]) -> Drawings:
    drawings: Drawings = {name: partial(outcome_by_turn, name, window)}
    drawings |= {key.replace(name, f"{name}_gar", 1): draw for key, draw in of_gar(name, metrics, window).items()}
    if matching(metrics, metric="r_squared"):
        drawings[f"{name}_crossover"] = partial(crossover_by_window, name)
    if matching(metrics, metric="probe_auc"):
        drawings[f"{name}_probe"] = partial(probe_by_layer, name)
    return drawings


def outcome_by_turn(name: str, window: int, metrics: Sequence[Row]) -> Picture:
    rows = _own(name, metrics, window=window)
    figure, (axes,) = plot.panels(1, width=6.0)
    main = "recall" if matching(rows, metric="recall") else "violation"
    shown: list[Row] = [row | {"series": _masked(row)} for row in matching(rows, metric=main) if "turn" in row]
    plot.curves(axes, shown, "turn")
    if shown and "floor" in shown[0]:
        axes.axhline(shown[0]["floor"], color="black", ls="dashed", lw=1, label="guessing floor")
    _mark_closing(axes, rows)
    axes.set(ylabel=main, ylim=(-0.03, 1.03), title=f"window of {window} tokens")
    return plot.with_legend(figure, axes)


def gar_by_turn(name: str, window: int | None, metrics: Sequence[Row]) -> Picture:
    rows = _own(name, metrics, **({} if window is None else {"window": window}))
    figure, (axes,) = plot.panels(1, width=6.0)
    measured = [row | {"series": _masked(row)} for row in matching(rows, metric="gar")]
    plot.curves(axes, measured, "turn")
    even = sorted(matching(rows, metric="uniform_gar", closure=measured[0]["closure"]), key=lambda row: row["turn"])
    label = f"uniform attention, {_masked(measured[0])}"
    axes.plot([row["turn"] for row in even], plot.estimates(even)[0], color="black", ls="dashed", lw=1, label=label)
    _mark_closing(axes, rows)
    axes.set(ylabel="GAR")
    axes.set_ylim(bottom=0)
    return plot.with_legend(figure, axes)


def gar_map(name: str, metric: str, down: str, metrics: Sequence[Row]) -> Picture:
    rows = _own(name, metrics, metric=metric)
    places, layers = (sorted(plot.distinct(rows, key)) for key in (down, "layer"))
    cells = {(places.index(row[down]), row["layer"]): row["value"] for row in rows}
    figure, axes = plot.heat_map(cells, [str(place) for place in places], layers, "GAR", signed=False)
    axes.set(ylabel=down, title="with no mask")
    return figure


def crossover_by_window(name: str, metrics: Sequence[Row]) -> Picture:
    rows = _own(name, metrics, metric="crossover_turn", closure="window_sink")
    figure, (axes,) = plot.panels(1, width=5.5)
    plot.curves(axes, [row | {"series": f"by {row['by']}"} for row in rows], "window")
    axes.set(xlabel="window (tokens)", ylabel="crossover turn")
    return plot.with_legend(figure, axes)


def probe_by_layer(name: str, metrics: Sequence[Row]) -> Picture:
    rows = _own(name, metrics)
    curves = [row | {"series": "probe"} for row in matching(rows, metric="probe_auc")]
    closures = plot.distinct(curves, "closure")
    figure, panels = plot.panels(len(closures), width=3.6 if len(closures) > 1 else 5.5, sharey=True)
    lines = {"shuffled_peak_auc": ("dashed", "shuffles' peak, 95%"), "mean_embedding_auc": ("dotted", "mean embedding")}
    for axes, closure in zip(panels, closures, strict=True):
        plot.curves(axes, matching(curves, closure=closure), "layer")
        for metric, (style, label) in lines.items():
            axes.axhline(
                matching(rows, metric=metric, closure=closure)[0]["value"], c="black", ls=style, lw=1, label=label
            )
        axes.set(title=closure, ylim=(0, 1.03), xlabel="layer (0: the embedding)")
    panels[0].set_ylabel("AUC")
    return plot.with_legend(figure, panels[0])


def steered_successes(name: str, metrics: Sequence[Row]) -> Picture:
    rows = [
        row | {"edit": row["edit"] + f"\n{row.get('strength')}x" * ("strength" in row)}
        for row in _own(name, metrics, metric="success")
    ]
    unedited, *edited = rows
    figure = plot.rate_panels(edited, "closure: {}", "closure", "edit", "direction", "success", width=6.0)
    figure.axes[0].axhline(unedited["value"], color="black", ls="dashed", lw=1)
    figure.axes[0].set_xlabel("dashed: unedited")
    return figure


def _masked(row: Row) -> str:
    return "no mask" if row["closure"] == "none" else row["closure"]


def _own(name: str, metrics: Sequence[Row], **conditions: object) -> list[Row]:
    """Those of the first reader."""
    rows = matching(metrics, intervention=name, **conditions)
    return matching(rows, reader=rows[0].get("reader"))


def _mark_closing(axes: plot.Axes, rows: Sequence[Row]) -> None:
    for row in [row for row in matching(rows, metric="crossover_turn", by="tokens") if row["n"]][:1]:
        axes.axvline(row["value"], color="grey", ls="dotted", label=f"a window of {row['window']} closes")
