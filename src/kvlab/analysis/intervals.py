"""Confidence intervals for a mean over rows that come in a few independent units of unequal size.

The variance is the leave-one-unit-out jackknife (CR3), with Satterthwaite degrees of freedom in the manner of Bell and
McCaffrey. With units of equal size, this is the t interval over the unit means.
"""

from math import inf, nan
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

ALPHA = 0.05


class ValueRange(NamedTuple):
    """The values that a metric can take.

    Attributes:
        is_discrete: A small sample often misses the extreme values, so its spread is not to be trusted.
    """

    low: float = -inf
    high: float = inf
    is_discrete: bool = False


UNBOUNDED = ValueRange()
NON_NEGATIVE = ValueRange(0)
FRACTION = ValueRange(0, 1)
SIGNED_RATE = ValueRange(-1, 1, is_discrete=True)  # a paired difference of rates, or a rank correlation


def compute_mean_interval(
    means: np.ndarray, sizes: np.ndarray, value_range: ValueRange = UNBOUNDED, alpha: float = ALPHA
) -> tuple[float, float]:
    """Return the interval of the row mean, from the `means` and `sizes` of two or more units.

    A discrete range adds a pseudo-unit at each of its ends: Bonett and Price's adjustment for paired rates.
    """
    weights = sizes / sizes.sum()
    mean = weights @ means
    if value_range.is_discrete:
        means = np.append(means, [value_range.low, value_range.high])
        weights = np.append(weights, [weights @ weights] * 2)
        weights /= weights.sum()
    center = weights @ means
    margin = _compute_quantile(weights, alpha) * np.linalg.norm(_compute_influences(means, weights))
    return max(value_range.low, min(mean, center - margin)), min(value_range.high, max(mean, center + margin))


def compute_rate_interval(means: np.ndarray, sizes: np.ndarray, alpha: float = ALPHA) -> tuple[float, float]:
    """Return the Clopper-Pearson interval at the effective sample size of Korn and Graubard.

    That size is at most the row count, and at least what it would be if all rows of each unit agreed. A few units
    can look alike by chance, so the design effect is shrunk towards that worst case, by a weight of 1 / (units^2 + 1).
    """
    row_count = sizes.sum()
    weights = sizes / row_count
    rate, size = (sizes @ means) / row_count, 1 / (weights @ weights)
    variance = np.square(_compute_influences(means, weights)).sum()
    if variance > 1e-18:
        correction = (stdtrit(row_count - 1, 1 - alpha / 2) / _compute_quantile(weights, alpha)) ** 2
        estimated_size = max(size, min(row_count, correction * rate * (1 - rate) / variance))
        size = 1 / np.average([1 / estimated_size, 1 / size], weights=[len(means) ** 2, 1])
    hits, misses = rate * size, (1 - rate) * size
    low = betaincinv(hits, misses + 1, alpha / 2) if hits else 0.0
    return low, betaincinv(hits + 1, misses, 1 - alpha / 2) if misses else 1.0


def compute_ratio_interval(numerators: np.ndarray, denominators: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """Return Fieller's interval for a ratio of row means, from unit means. It is NaN if the denominator may be 0."""
    weights = sizes / sizes.sum()
    denominator = weights @ denominators
    ratio = weights @ numerators / denominator
    quantile = _compute_quantile(weights, ALPHA)
    residual_errors = quantile * _compute_influences(numerators - ratio * denominators, weights)
    denominator_errors = quantile * _compute_influences(denominators, weights)
    leading = denominator**2 - denominator_errors @ denominator_errors
    if leading <= 0:
        return nan, nan
    cross = residual_errors @ denominator_errors
    root = np.sqrt(cross**2 + leading * (residual_errors @ residual_errors))
    return ratio - (cross + root) / leading, ratio - (cross - root) / leading


def _compute_influences(means: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return how far leaving out each unit moves the mean, scaled so that the squares sum to its variance."""
    return np.sqrt(1 - 1 / len(means)) * weights / (1 - weights) * (means - weights @ means)


def _compute_quantile(weights: np.ndarray, alpha: float) -> float:
    """Return the two-sided t quantile. Its degrees of freedom assume the worst case: all unit means vary alike.

    They are tr(CM)^2 / tr(CMCM), with C = diag(`scales`) and the residuals' covariance M = I + a 1' + 1 a'.
    """
    scales, offsets = (weights / (1 - weights)) ** 2, weights @ weights / 2 - weights
    trace = scales @ (1 + 2 * offsets)
    squared_trace = (
        scales**2 @ (1 + 4 * offsets) + 2 * scales.sum() * (scales @ offsets**2) + 2 * (scales @ offsets) ** 2
    )
    return stdtrit(trace**2 / squared_trace, 1 - alpha / 2)
