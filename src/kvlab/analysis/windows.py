"""Search a token-by-layer map for the smallest window that keeps an effect."""

from collections.abc import Callable, Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

_PROPOSALS = 24
_EDGES = 48  # on longer sides, proposals start and end on a coarser grid
_STEPS = (1, 2, 4, 8)


class Window(NamedTuple):
    tokens: range
    layers: range

    @property
    def area(self) -> int:
        return len(self.tokens) * len(self.layers)


def smallest_window(cells: np.ndarray, measure: Callable[[Sequence[Window]], list[float]], needed: float) -> Window:
    """Propose windows from the map `cells` [tokens, layers], then shrink the best until no smaller neighbour passes.

    Effects need not add up, so the map only proposes: a window passes if its measured effect reaches `needed`.
    """
    best = Window(range(cells.shape[0]), range(cells.shape[1]))
    effects: dict[Window, float] = {}
    trying = _proposals(cells)
    while True:
        new = [window for window in trying if window not in effects and window.area < best.area]
        effects |= zip(new, measure(new) if new else [], strict=True)
        passing = [window for window in new if effects[window] >= needed]
        best = min(passing, key=lambda window: (window.area, -effects[window]), default=best)
        trying = [window for window in _neighbours(best, cells.shape) if window not in effects]
        if not trying:
            return best


def _proposals(cells: np.ndarray) -> list[Window]:
    """At sizes that grow by a constant factor, the window with the largest sum."""
    sums = np.pad(cells.cumsum(0).cumsum(1), ((1, 0), (1, 0)))
    edges = [np.unique(np.linspace(0, side, min(side, _EDGES) + 1).round().astype(int)) for side in cells.shape]
    tokens, layers = (np.array(list(combinations(side, 2))) for side in edges)
    strips = sums[tokens[:, 1]] - sums[tokens[:, 0]]
    totals = strips[:, layers[:, 1]] - strips[:, layers[:, 0]]
    areas = np.outer(np.diff(tokens), np.diff(layers))
    windows = []
    for size in np.geomspace(areas.min(), cells.size, _PROPOSALS):
        row, column = np.unravel_index(np.where(areas <= round(size), totals, -np.inf).argmax(), totals.shape)
        windows.append(Window(range(*tokens[row]), range(*layers[column])))
    return list(dict.fromkeys(windows))


def _neighbours(window: Window, shape: tuple[int, ...]) -> list[Window]:
    """Smaller windows: one side cut back, perhaps with the other a step longer."""

    def shorter(side: range) -> list[range]:
        return [cut for step in _STEPS for cut in (side[step:], side[:-step]) if cut]

    def longer(side: range, size: int) -> list[range]:
        return [side, range(max(0, side.start - 1), side.stop), range(side.start, min(size, side.stop + 1))]

    pairs = [
        *product(shorter(window.tokens), longer(window.layers, shape[1])),
        *product(longer(window.tokens, shape[0]), shorter(window.layers)),
    ]
    return [other for other in dict.fromkeys(Window(*pair) for pair in pairs) if other.area < window.area]
