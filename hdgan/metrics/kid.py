"""The Kernel Inception Distance (Binkowski et al., 2018)."""

import math
from dataclasses import replace

from torch import Tensor

from hdgan.metrics.estimate import Estimate, estimate_jackknife
from hdgan.metrics.pairwise import FeatureSet, PairwiseStatistics, compute_pairwise_statistics


def kernel_distance(features: Tensor, real: Tensor) -> Estimate:
    """The unbiased squared MMD of N x D against M x D features under a cubic kernel. It can be slightly negative.

    It uses every pair. The customary mean over random subsets has the same expectation and a higher variance.
    """
    return estimate_kernel_distance(compute_pairwise_statistics(FeatureSet(features), FeatureSet(real)))


def estimate_kernel_distance(statistics: PairwiseStatistics) -> Estimate:
    within_set_sums, cross_set_sums = statistics.generated_kernel_sums, statistics.cross_kernel_sums
    n, m = len(within_set_sums), len(statistics.real_kernel_sums)
    real_term = statistics.real_kernel_sums.sum() / (m * (m - 1))

    def compute_distance(within_set_sums: Tensor, cross_set_sums: Tensor, n: int) -> Tensor:
        return within_set_sums / (n * (n - 1)) + real_term - 2 * cross_set_sums / (n * m)

    leave_one_out = compute_distance(
        within_set_sums.sum() - 2 * within_set_sums, cross_set_sums.sum() - cross_set_sums, n - 1
    )
    return _widen_upper_bound(
        estimate_jackknife(float(compute_distance(within_set_sums.sum(), cross_set_sums.sum(), n)), leave_one_out)
    )


def _widen_upper_bound(estimate: Estimate) -> Estimate:
    """Raise the upper bound, as Wilson's interval does for a proportion.

    The variance of a squared distance is proportional to its value, so a low estimate also underestimates it. The
    new bound is the value that is one half-width above the estimate, with the variance evaluated at that value.
    """
    half_width = estimate.high - estimate.value
    growth = half_width**2 / max(estimate.value, half_width) / 2 if half_width else 0
    return replace(estimate, high=estimate.value + growth + math.hypot(growth, half_width))
