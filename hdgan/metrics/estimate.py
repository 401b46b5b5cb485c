"""A value with its 95% confidence interval, and the interval estimators of the metrics.

An interval covers the sampling variance of the scored images. The reference images are treated as fixed.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from scipy.special import ndtri, stdtrit
from torch import Tensor

CONFIDENCE_QUANTILE = 0.975


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    details: dict[str, Any] = field(default_factory=dict)

    def clamp(self, min_value: float, max_value: float = math.inf) -> Self:
        value, low, high = (min(max(x, min_value), max_value) for x in (self.value, self.low, self.high))
        return replace(self, value=value, low=low, high=high)

    def with_details(self, **details: Any) -> Self:
        return replace(self, details=self.details | details)


def estimate_mean(values: Tensor) -> Estimate:
    """The mean of N independent values, with Student's interval."""
    values = values.double()
    return _make_t_interval(float(values.mean()), float(values.var()) / len(values), len(values))


def estimate_proportion(indicators: Tensor) -> Estimate:
    """The proportion of N independent boolean `hits`, with Wilson's interval, which has a width at 0 and at 1."""
    p, z_squared_over_n = float(indicators.double().mean()), float(ndtri(CONFIDENCE_QUANTILE)) ** 2 / len(indicators)
    center = (p + z_squared_over_n / 2) / (1 + z_squared_over_n)
    half_width = math.sqrt(z_squared_over_n * p * (1 - p) + z_squared_over_n**2 / 4) / (1 + z_squared_over_n)
    return Estimate(p, min(p, center - half_width), max(p, center + half_width))


def estimate_jackknife(value: float, leave_one_out: Tensor) -> Estimate:
    """`leave_one_out` (N) holds the statistic without each sample in turn. The interval is conservative.

    A bootstrap is unsuitable: it repeats samples, which biases every statistic that measures their diversity.
    """
    count = len(leave_one_out)
    return _make_t_interval(value, (count - 1) * float(leave_one_out.double().var(correction=0)), count)


def _make_t_interval(value: float, variance: float, count: int) -> Estimate:
    half_width = float(stdtrit(count - 1, CONFIDENCE_QUANTILE)) * math.sqrt(variance)
    return Estimate(value, value - half_width, value + half_width)
