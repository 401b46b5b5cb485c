"""Statistics over training seeds, and the significance test between two variants."""

import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.stats import ttest_ind

from hdgan.evaluation.result import get_decimal_places

ALPHA = 0.05  # The family-wise error rate: the probability of any false positive in one study.


@dataclass(frozen=True)
class SeedStatistics:
    values: Sequence[float]  # One score per seed.

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    def __str__(self) -> str:
        digits = get_decimal_places(self.mean)
        return f"{self.mean:.{digits}f}" + ("" if self.std is None else f" ± {self.std:.{digits}f}")


@dataclass(frozen=True)
class MeanDifference:
    """A variant's mean minus the reference's. `interval` is None if the scores do not permit a test."""

    value: float
    interval: tuple[float, float] | None

    @property
    def is_significant(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


def estimate_difference(variant: SeedStatistics, reference: SeedStatistics, comparison_count: int) -> MeanDifference:
    """Welch's t interval, with the Bonferroni correction for `comparison_count` simultaneous comparisons."""
    value = variant.mean - reference.mean
    # Scores that are constant on both sides, such as a recall of 0, give no estimate of the variance.
    if variant.std is None or reference.std is None or variant.std == reference.std == 0:
        return MeanDifference(value, None)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # SciPy warns if one side is constant.
        test = ttest_ind(variant.values, reference.values, equal_var=False)
    low, high = test.confidence_interval(1 - ALPHA / comparison_count)
    return MeanDifference(value, (float(low), float(high)))
