"""The turn at which a conversation closes: by token counts, by a GAR threshold, and as seen in recall."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from scipy.stats import linregress

from kvlab.analysis.intervals import ValueRange
from kvlab.analysis.metrics import Row, estimate, exactly, grouped, summarize
from kvlab.errors import KvlabError
from kvlab.interventions.attention.accessibility import MASK
from kvlab.interventions.attention.masks import AFTER, WINDOW_SINK

TOKENS, GAR, RECALL = WAYS = "tokens", "gar", "recall"
_ENOUGH = 0.9  # of conversations must cross. Otherwise the mean of those that do would be too early.


def check_threshold(threshold: object) -> None:
    if not (isinstance(threshold, float) and 0 < threshold < 1):
        raise KvlabError(f"intervention.threshold is a share of the first turn's GAR, such as 0.1, not {threshold!r}.")


def by_conversation(replies: Sequence[Row], answers: Sequence[Row], threshold: float) -> list[Row]:
    """One row for each conversation and way of telling. Its turn is None if it never crosses."""
    keys = [*MASK, "example"]
    asked, rows = grouped(answers, keys), []
    for conditions, turns in grouped(replies, keys).items():
        found = {TOKENS: next((row["turn"] for row in turns if row["phase"] == AFTER), None)}
        gars = {row["turn"]: row["gar"] for row in turns if row["gar"] is not None}
        if first := next(iter(gars.values()), 0):
            found[GAR] = next((turn for turn, gar in gars.items() if gar < threshold * first), None)
        own = asked.get(conditions, [])
        recalls = [(row["turn"], row["recall"]) for row in own if "recall" in row]
        if len({row["turn"] for row in own}) == len(turns) and any(right for _, right in recalls):
            found[RECALL] = _step(*map(np.array, zip(*recalls, strict=True)))
        labels = dict(conditions) | {"unit": turns[0]["unit"]}
        rows += [labels | {"by": by, "crossover_turn": turn, "crossed": turn is not None} for by, turn in found.items()]
    return rows


def _step(turns: np.ndarray, right: np.ndarray) -> int | None:
    """Where one step fits recall best by least squares, if it falls there to half or less."""
    splits = {int(turn): (right[turns < turn], right[turns >= turn]) for turn in np.unique(turns)[1:]}
    best = min(splits, key=lambda turn: sum(part.var() * len(part) for part in splits[turn]), default=None)
    return best if best and splits[best][1].mean() <= splits[best][0].mean() / 2 else None


def summary(crossings: Sequence[Row]) -> list[Row]:
    metrics = []
    for conditions, some in grouped(crossings, [*MASK, "by"]).items():
        share = estimate(some, "crossed")
        turn = estimate(some if share["value"] >= _ENOUGH else [], "crossover_turn", ValueRange(low=1))
        metrics += [share | dict(conditions), turn | dict(conditions)]
    return metrics + list(_fits([row for row in crossings if row["closure"] == WINDOW_SINK]))


def _fits(crossings: Sequence[Row]) -> Iterator[Row]:
    """Each conversation that crosses under every window gets its own line. R squared is that of the mean turns."""
    windows = sorted({row["window"] for row in crossings})
    for conditions, some in grouped(crossings if len(windows) > 1 else [], ["closure", "by"]).items():
        tracks = [sorted(track, key=lambda row: row["window"]) for track in grouped(some, ["example"]).values()]
        whole = [track for track in tracks if sum(row["crossed"] for row in track) == len(windows)]
        if len(whole) < _ENOUGH * len(tracks):
            yield estimate([], "turns_per_100_tokens") | dict(conditions)
            continue
        turns = [[row["crossover_turn"] for row in track] for track in whole]
        lines = [
            dict(conditions) | {"unit": track[0]["unit"], "turns_per_100_tokens": 100 * slope, "intercept": intercept}
            for track, (slope, intercept, *_) in zip(whole, (linregress(windows, own) for own in turns), strict=True)
        ]
        yield from summarize(lines, ["turns_per_100_tokens", "intercept"], ["closure", "by"])
        means = [fmean(column) for column in zip(*turns, strict=True)]
        if len(windows) > 2 and len(set(means)) > 1:
            yield exactly("r_squared", linregress(windows, means).rvalue ** 2, len(whole)) | dict(conditions)
