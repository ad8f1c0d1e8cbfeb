"""Compare runs: question by question, cell by cell, or over seeds."""

from collections.abc import Sequence
from statistics import fmean, stdev

import pandas as pd

from kvlab.analysis.metrics import Row, estimate, grouped

_QUESTION = ("unit", "example", "question", "answer_prefix")


def paired_difference(first: Sequence[Row], second: Sequence[Row], metric: str, by: Sequence[str] = _QUESTION) -> Row:
    """The first score less the second, over the questions that both were asked."""
    differences = [own | {metric: own[metric] - other[metric]} for own, other in _pairs(first, second, by)]
    return estimate(differences, metric)


def correlation(first: Sequence[Row], second: Sequence[Row], by: Sequence[str]) -> Row:
    """Pearson's r between two sweeps. Their cells are not independent, so it has no interval."""
    values = pd.DataFrame([(own["value"], other["value"]) for own, other in _pairs(first, second, by)], columns=[0, 1])
    value = values.corr().iloc[0, 1]
    return {"value": None if pd.isna(value) else round(float(value), 6), "low": None, "high": None, "n": len(values)}


def over_seeds(rows: Sequence[Row], by: Sequence[str]) -> list[Row]:
    """The mean and spread of each condition that has two or more seeds."""
    spreads = []
    for conditions, group in grouped(rows, by).items():
        values = list({row["seed"]: row["value"] for row in group if row["value"] is not None}.values())
        if len(values) > 1:
            spread = {"value": fmean(values), "sd": stdev(values), "min": min(values), "max": max(values)}
            spreads.append(
                dict(conditions)
                | {"metric": f"{group[0]['metric']}_over_seeds", "low": None, "high": None, "n": len(values)}
                | {key: round(number, 6) for key, number in spread.items()}
            )
    return spreads


def _pairs(first: Sequence[Row], second: Sequence[Row], by: Sequence[str]) -> list[tuple[Row, Row]]:
    others = grouped(second, by)
    return [(own, other) for key, (own,) in grouped(first, by).items() for other in others.get(key, ())]
