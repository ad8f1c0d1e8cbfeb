"""The parts that figures are made of: panels, bars, curves and heat maps of metric rows."""

from collections.abc import Sequence
from functools import cache
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kvlab.analysis.metrics import Row, matching

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")  # safe for colour blindness
_MOST_LABELS = 80


class Picture(Figure):
    """A figure that shows in a notebook without pyplot."""

    def encoded(self, kind: str) -> bytes:
        buffer = BytesIO()
        with rc_context({"pdf.fonttype": 42}):  # venues refuse Type 3 fonts
            self.savefig(buffer, format=kind, dpi=200, bbox_inches="tight")  # or a label may be cut off
        return buffer.getvalue()

    def titled(self, title: str) -> "Picture":
        self.suptitle(plain(title))
        return self

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.encoded("png"), {"width": round(self.get_figwidth() * 100)}


def panels(count: int, width: float = 3.4, **shared: Any) -> tuple[Picture, list[Axes]]:
    figure = Picture(figsize=(width * count + 0.4, 3.3), layout="constrained")
    row_of_axes = list(figure.subplots(1, count, squeeze=False, **shared)[0])
    for axes in row_of_axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row_of_axes


def with_legend(figure: Picture, *all_axes: Axes) -> Picture:
    named = {
        label: handle for axes in all_axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    labels = list(named)
    figure.legend(
        list(named.values()),
        labels,
        loc="outside lower center",
        ncols=min(2 if max(map(len, labels), default=0) > 20 else 4, len(labels)) or 1,
        frameon=False,
    )
    return figure


def rate_panels(
    rows: Sequence[Row], title: str, panel: str, along: str, series: str, scale: str, width: float = 3.4
) -> Picture:
    """Bars from 0 to 1 with their guessing floors, in one panel for each value of the condition `panel`."""
    names = distinct(rows, panel) or ["all"]
    figure, row_of_axes = panels(len(names), width, sharey=True)
    for axes, name in zip(row_of_axes, names, strict=True):
        some = matching(rows, **{panel: name})
        places = bars(axes, some, along, series, distinct(rows, series))
        if floors := {places.index(row[along]): row["floor"] for row in some if "floor" in row}:
            at = np.array(list(floors))
            axes.hlines(list(floors.values()), at - 0.45, at + 0.45, "black", "dashed", label="guessing floor", lw=1)
        axes.set(title=plain(title.format(name)), ylim=(0, 1.03))
    row_of_axes[0].set_ylabel(scale)
    return with_legend(figure, *row_of_axes)


def curve_panels(
    rows: Sequence[Row], panel: str, along: str, scale: str, doubling: bool = False, is_rate: bool = True
) -> Picture:
    """A curve for each `series`, in one panel for each value of the condition `panel`."""
    names = distinct(rows, panel)
    figure, row_of_axes = panels(len(names), 4.4 if len(names) > 1 else 6.0, sharey=True)
    for axes, name in zip(row_of_axes, names, strict=True):
        curves(axes, matching(rows, **{panel: name}), along)
        axes.set_title(plain(name).replace("_", " "))
        if doubling:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
    row_of_axes[0].set(ylabel=scale, ylim=(-0.03, 1.03) if is_rate else None)
    return with_legend(figure, *row_of_axes)


def bars(axes: Axes, rows: Sequence[Row], along: str, series: str, palette: Sequence[Any] = ()) -> list[Any]:
    """`palette` lists the series of a whole figure, so that each keeps its colour in every panel."""
    places, groups = distinct(rows, along), distinct(rows, series)
    for index, group in enumerate(groups):
        some, width = matching(rows, **{series: group}), 0.8 / len(groups)
        value, low, high = estimates(some)
        centres = [places.index(row[along]) - 0.4 + (index + 0.5) * width for row in some]
        errors = np.clip([value - low, high - value], 0, None).tolist()
        color = COLORS[(palette or groups).index(group) % len(COLORS)]
        axes.bar(centres, value, width, yerr=errors, color=color, label=plain(group))
    axes.set_xticks(range(len(places)), [plain(place).replace(r"\n", "\n") for place in places], fontsize=9)
    return places


def curves(axes: Axes, rows: Sequence[Row], along: str) -> None:
    for index, series in enumerate(distinct(rows, "series")):
        some, color = sorted(matching(rows, series=series), key=lambda row: row[along]), COLORS[index % len(COLORS)]
        places, (value, low, high) = [row[along] for row in some], estimates(some)
        axes.plot(places, value, "o-", color=color, markersize=3, label=plain(series))
        axes.fill_between(places, low, high, color=color, alpha=0.15, lw=0)
    axes.set_xlabel(along)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def heat_map(
    cells: dict[tuple[int, int], float], labels: Sequence[str], layers: Sequence[int], scale: str, signed: bool = True
) -> tuple[Picture, Axes]:
    grid = np.full((len(labels), len(layers)), np.nan)
    for cell, value in cells.items():
        grid[cell] = value
    figure = Picture(figsize=(7.2, 1.6 + 0.2 * min(len(labels), _MOST_LABELS)), layout="constrained")
    axes, reach = figure.subplots(), np.nanmax(np.abs(grid)) or 1.0
    colors = colormaps["RdBu_r" if signed else "Blues"].with_extremes(bad="#cccccc")
    figure.colorbar(axes.imshow(grid, cmap=colors, vmin=-reach * signed, vmax=reach, aspect="auto"), label=scale)
    down, across = -(-len(labels) // _MOST_LABELS), -(-len(layers) // 16)
    axes.set_yticks(range(0, len(labels), down), labels[::down], fontsize=9)
    axes.set_xticks(range(0, len(layers), across), [str(layer) for layer in layers[::across]])
    axes.set_xlabel("layer" + " (grey: not measured)" * bool(np.isnan(grid).any()))
    return figure, axes


def estimates(rows: Sequence[Row]) -> np.ndarray:
    return np.array([[row[key] for row in rows] for key in ("value", "low", "high")], dtype=float)


def distinct(rows: Sequence[Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows if key in row))


@cache
def _drawable() -> set[int]:
    return set(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())


def plain(text: object) -> str:
    """No mathematics between dollar signs, and an escape for any character that the font lacks."""
    shown = (each if ord(each) in _drawable() and each.isprintable() else ascii(each)[1:-1] for each in str(text))
    return "".join(shown).replace("$", r"\$")
