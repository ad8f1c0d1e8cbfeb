from itertools import combinations, product

import numpy as np
import pytest
from scipy import stats

from kvlab.analysis.metrics import estimate
from kvlab.analysis.windows import Window, smallest_window


def interval(values, units=None):
    found = estimate(
        [{"x": value, "unit": unit} for value, unit in zip(values, units or range(len(values)), strict=True)], "x"
    )
    return found["low"], found["high"]


def test_a_mean_gets_the_t_interval_over_units():
    values = np.random.default_rng(0).normal(size=(12, 3))
    expected = stats.ttest_1samp(values.mean(1), 0).confidence_interval()
    assert interval(values.flatten().tolist(), np.repeat(range(12), 3).tolist()) == pytest.approx(
        tuple(expected), abs=1e-5
    )


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_a_rate_gets_the_exact_binomial_interval_and_repeats_add_nothing(hits):
    values, expected = [index < hits for index in range(20)], tuple(stats.binomtest(hits, 20).proportion_ci())
    assert interval(values) == pytest.approx(expected, abs=1e-5)
    assert interval(values * 5, list(range(20)) * 5) == pytest.approx(expected, abs=1e-5)


def test_intervals_cover_the_truth_when_questions_of_a_world_go_together():
    random, covered = np.random.default_rng(0), 0
    for _ in range(300):
        outcomes = random.random((40, 4)) < random.beta(1.6, 0.4, size=(40, 1))
        low, high = interval(outcomes.flatten().tolist(), np.repeat(range(40), 4).tolist())
        covered += low <= 0.8 <= high
    assert 0.93 <= covered / 300 <= 0.99


def test_no_examples_give_no_value_and_one_unit_no_interval():
    assert estimate([], "x") == {"metric": "x", "value": None, "low": None, "high": None, "n": 0, "units": 0}
    assert interval([True, False], ["a", "a"]) == (None, None)


@pytest.mark.parametrize("seed", range(6))
def test_the_window_search_finds_what_brute_force_finds(seed):
    random = np.random.default_rng(seed)
    cells = random.random((8, 12)) * 0.02
    token, layer = random.integers(6), random.integers(8)
    cells[token : token + 2, layer : layer + 4] += random.random((2, 4))

    def measure(windows):  # saturates, as real effects do
        return [np.tanh(cells[np.ix_(*window)].sum() / 4) for window in windows]

    every = [Window(range(*a), range(*b)) for a, b in product(combinations(range(9), 2), combinations(range(13), 2))]
    needed = 0.8 * max(measure(every))
    found = smallest_window(cells, measure, needed)
    assert measure([found])[0] >= needed
    assert found.area == min(
        window.area for window, effect in zip(every, measure(every), strict=True) if effect >= needed
    )


def test_the_window_search_needs_no_help_from_the_map():
    def measure(windows):  # only these cells together have any effect
        return [float({2, 3} <= set(window.tokens) and {5, 7} <= set(window.layers)) for window in windows]

    assert smallest_window(np.zeros((8, 12)), measure, 0.8) == Window(range(2, 4), range(5, 8))


def test_a_small_effect_is_not_called_beyond_a_larger_control_of_the_other_sign():
    from kvlab.interventions.wording import ANSWER_DIRECTIONS, verdict

    def said(control):
        rows = [("effect", "cut", 0.2), ("effect", "other", control), ("effect_less_control", "other", 0.2 - control)]
        return verdict(
            [{"metric": m, "edit": e, "value": v, "low": v - 0.1, "high": v + 0.1, "n": 9} for m, e, v in rows],
            "cut",
            ANSWER_DIRECTIONS,
        )

    assert "the control other has a larger one the other way, -2.00" in said(-2) and "beyond each" in said(-0.05)
