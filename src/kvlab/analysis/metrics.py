"""Means with 95% intervals over independent units: the questions about one world count as one observation."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from kvlab.analysis.intervals import (
    ALPHA,
    SIGNED_RATE,
    UNBOUNDED,
    ValueRange,
    compute_mean_interval,
    compute_rate_interval,
    compute_ratio_interval,
)
from kvlab.errors import KvlabError

type Row = dict[str, Any]
# The keys of a metric row that are not conditions.
ESTIMATE = ("metric", "value", "low", "high", "n", "units", "floor", "sd", "min", "max")


class ClusteredMean(Metric):
    """Computes (mean, low, high), with NaN bounds for a single unit. A `value_range` of None means a rate."""

    values: list[Tensor]
    units: list[Tensor]

    def __init__(self, value_range: ValueRange | None, alpha: float = ALPHA) -> None:
        super().__init__(sync_on_compute=False)  # each process already has every row
        self.value_range, self.alpha = value_range, alpha
        self.add_state("values", [])
        self.add_state("units", [])

    def update(self, values: Tensor, units: Tensor) -> None:
        """`units` numbers the units from 0, with no gap."""
        self.values.append(values.double())
        self.units.append(units)

    def compute(self) -> Tensor:
        values, units = dim_zero_cat(self.values), dim_zero_cat(self.units).numpy()
        sizes = np.bincount(units)
        means, interval = np.bincount(units, values.numpy()) / sizes, (np.nan, np.nan)
        if len(sizes) > 1 and self.value_range is None:
            interval = compute_rate_interval(means, sizes, self.alpha)
        elif len(sizes) > 1 and self.value_range is not None:
            interval = compute_mean_interval(means, sizes, self.value_range, self.alpha)
        return values.new_tensor([values.mean(), *interval])


def estimate(
    rows: Iterable[Mapping[str, Any]], metric: str, value_range: ValueRange | None = None, alpha: float = ALPHA
) -> Row:
    """Summarize one field over the rows that have it, with an interval of level 1 - `alpha`.

    Without a `value_range`, True and False make a rate, and the integers -1, 0 and 1 a paired difference of rates.

    Raises:
        KvlabError: If a value is NaN or infinite.
    """
    having = [row for row in rows if row.get(metric) is not None]
    if not having:
        return {"metric": metric, "value": None, "low": None, "high": None, "n": 0, "units": 0}
    values, units = [row[metric] for row in having], _number_units(having)
    if not np.isfinite(values).all():
        raise KvlabError(f"The metric {metric} holds NaN or infinity. Use None for a missing value.")
    if value_range is None and not isinstance(values[0], bool | np.bool_):
        is_difference = all(isinstance(value, int) and abs(value) <= 1 for value in values)
        value_range = SIGNED_RATE if is_difference else UNBOUNDED
    mean = ClusteredMean(value_range, alpha)
    mean.update(torch.tensor(np.array(values, dtype=float)), torch.from_numpy(units))
    return _build_metric(metric, mean.compute().tolist(), units)


def _number_units(rows: Sequence[Mapping[str, Any]]) -> np.ndarray:
    indices: dict[Any, int] = {}
    return np.array([indices.setdefault(row["unit"], len(indices)) for row in rows])


def _build_metric(metric: str, value_and_bounds: Sequence[float], units: np.ndarray) -> Row:
    value, low, high = (None if np.isnan(number) else round(float(number), 6) for number in value_and_bounds)
    return {"metric": metric, "value": value, "low": low, "high": high, "n": len(units), "units": int(units.max()) + 1}


def exactly(metric: str, value: float | None, n: int) -> Row:
    """A count, or another figure with no interval."""
    rounded = value if value is None or isinstance(value, int) else round(float(value), 6)
    return {"metric": metric, "value": rounded, "low": None, "high": None, "n": n}


def rate_difference(rows: Sequence[Row], first: str, second: str) -> Row:
    """One rate less another that excludes it. The interval is exact if there is no third outcome, and wider if so."""
    one, other = estimate(rows, first), estimate(rows, second)
    ends = {"value": "value", "low": "high", "high": "low"}
    return one | {key: round(one[key] - other[end], 6) for key, end in ends.items() if one[key] is not None}


def share_of(rows: Sequence[Row], part: str, whole: str) -> Row:
    """The mean of one field over the mean of another. It has no interval if the latter may be 0."""
    units = _number_units(rows)
    sizes = np.bincount(units)
    parts, wholes = (np.bincount(units, [row[key] for row in rows]) for key in (part, whole))
    if not wholes.sum():
        return _build_metric(part, [np.nan] * 3, units)
    interval = compute_ratio_interval(parts / sizes, wholes / sizes, sizes) if len(sizes) > 1 else (np.nan, np.nan)
    return _build_metric(part, [parts.sum() / wholes.sum(), *interval], units)


def grouped(rows: Iterable[Row], by: Sequence[str]) -> dict[tuple[tuple[str, Any], ...], list[Row]]:
    groups: dict[tuple[tuple[str, Any], ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple((key, row[key]) for key in by if key in row), []).append(row)
    return groups


def summarize(
    rows: Iterable[Row], metrics: Sequence[str], by: Sequence[str], ranges: Mapping[str, ValueRange] | None = None
) -> list[Row]:
    """One metric row for each combination of the conditions in `by`, and each metric that its rows carry.

    `ranges` gives the possible values of bounded metrics that are not rates.
    """
    summary = []
    for conditions, group in grouped(rows, by).items():
        for metric in filter(group[0].__contains__, metrics):
            floors = [row["floor"] for row in group if metric == "accuracy" and row.get("floor") is not None]
            floor = {"floor": round(sum(floors) / len(floors), 6)} if floors else {}
            summary.append(estimate(group, metric, (ranges or {}).get(metric)) | floor | dict(conditions))
    return summary


def above_floor(row: Row) -> bool:
    """Guessing is ruled out only if the whole interval lies above the floor."""
    return row["low"] is not None and row["low"] > row["floor"]


def mostly(row: Row) -> bool:
    return above_floor(row | {"floor": 1 / 2})


def clearly_above(row: Row, other: Row) -> bool:
    """The two intervals don't meet."""
    return other["high"] is not None and above_floor(row | {"floor": other["high"]})


def matching(rows: Iterable[Row], **conditions: Any) -> list[Row]:
    return [row for row in rows if all(row.get(key) == value for key, value in conditions.items())]
