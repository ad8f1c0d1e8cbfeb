"""Findings in words."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from kvlab.analysis.intervals import ALPHA
from kvlab.analysis.metrics import Row, estimate, grouped, matching
from kvlab.interventions.effects import UNEDITED
from kvlab.reporting.tables import with_interval

_MOST_PEAKS = 8
_PEAK_SHARE = 1 / 3  # of the strongest cell
DONOR_DIRECTIONS = {1: "towards the donor's answer", -1: "away from the donor's answer, the opposite of following it"}
ANSWER_DIRECTIONS = {1: "raising the answer's log-probability", -1: "lowering the answer's log-probability"}


def sign(row: Row) -> int:
    """1 or -1 if the whole interval lies on that side of zero, and otherwise 0."""
    return 0 if row["low"] is None else (row["low"] > 0) - (row["high"] < 0)


def verdict(metrics: Sequence[Row], main: str, directions: Mapping[int, str], **conditions: object) -> str:
    """An effect and its controls, in words. `directions` describes an effect of each sign."""
    effect = matching(metrics, metric="effect", edit=main, **conditions)[0]
    margins = [row for row in matching(metrics, metric="effect_less_control", **conditions) if row["n"]]
    controls = [row for row in matching(metrics, metric="effect", **conditions) if row["n"] and row["edit"] != main]
    if effect["low"] is None:
        ending = "with no interval: that takes two independent examples"
    elif not sign(effect):
        ending = "which can't be told from zero"
    elif close := [row["edit"] for row in margins if sign(row) != sign(effect)]:
        ending = f"not clearly beyond the control {' or '.join(close)}"
    elif larger := [row for row in controls if abs(row["value"]) > abs(effect["value"])]:
        ending = f"but the control {larger[0]['edit']} has a larger one the other way, {with_interval(larger[0])}"
    elif margins:
        ending = f"beyond each control ({', '.join(row['edit'] for row in margins)})"
    else:
        ending = "with no control to compare"
    direction = f"{directions[sign(effect)]}, " if sign(effect) else ""
    return f"The effect is {with_interval(effect)} nats, {direction}{ending}."


def against_unedited(metrics: Sequence[Row], row: Row, outcome: str) -> str:
    unedited = matching(metrics, metric=row["metric"], edit=UNEDITED, role=row["role"])[0]
    return f"{with_interval(row)} of {row['role']} questions {outcome}, against {unedited['value']:.2f} unedited. "


def never_answers(rows: Sequence[Row]) -> str:
    """Rates of zero may only mean that the model words its reply otherwise."""
    unedited = matching(rows, edit=UNEDITED)
    if any(row["own_answer"] for row in unedited):
        return ""
    usual = Counter(row["first_token"] for row in unedited).most_common(1)[0][0]
    return f" Even unedited, the model never gives the answer; it most often starts with {usual!r}."


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """As in "layer 3", "layers 3-5" or "layers 3, 7"."""
    return f"{noun}{'s' * (len(numbers) > 1)} {listed(numbers)}"


def listed(numbers: Sequence[int]) -> str:
    is_range = len(numbers) > 1 and numbers[-1] - numbers[0] == len(numbers) - 1
    return f"{numbers[0]}-{numbers[-1]}" if is_range else ", ".join(map(str, numbers))


def rank_cells(cells: Sequence[Row]) -> list[Row]:
    """Return the few cells of a sweep with the largest absolute values, the largest first."""
    ranked = sorted(cells, key=lambda cell: -abs(cell["value"]))[:_MOST_PEAKS]
    return [cell for cell in ranked if abs(cell["value"]) >= _PEAK_SHARE * abs(ranked[0]["value"])]


def format_strongest_cells(
    rows: Sequence[Row], main: str, keys: Sequence[str], cell_count: int, describe: Callable[[Row], str]
) -> str:
    """Name a sweep's strongest cells, if any of them is significant after a Bonferroni correction.

    A cell is significant if its effect, and its margin over each control in `rows`, lie on one side of zero.

    Args:
        rows: The sweep's example rows, of the edit `main` and of its controls.
        keys: The fields that identify a cell.
        cell_count: The number of cells among which these were chosen.
        describe: Returns the name and the effect of a cell's metric row.
    """
    groups = grouped(rows, keys)
    means = [
        dict(key) | {"value": fmean(row["effect"] for row in matching(group, edit=main))}
        for key, group in groups.items()
    ]
    descriptions, has_significant, alpha = [], False, ALPHA / cell_count
    for cell in rank_cells(means):
        tests = [
            estimate(edit_rows, "effect" if edit_rows[0]["edit"] == main else "effect_less_control", alpha=alpha)
            for edit_rows in grouped(groups[tuple((key, cell[key]) for key in keys)], ["edit"]).values()
        ]
        is_significant = abs(sum(map(sign, tests))) == len(tests)
        has_significant |= is_significant
        descriptions.append(describe(cell) + ("" if is_significant else " (not significant)"))
    if not has_significant:
        return f" None of the largest single effects is significant after correcting for {cell_count} cells."
    return f" The largest single effects, corrected for {cell_count} cells, are: {'; '.join(descriptions)}."
