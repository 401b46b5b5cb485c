"""Improved precision and recall (Kynkaanniemi et al., 2019).

A set covers every point in a ball around one of its members that reaches that member's k-th nearest neighbor.
"""

from torch import Tensor

from hdgan.metrics.estimate import Estimate, estimate_jackknife, estimate_proportion
from hdgan.metrics.pairwise import NEIGHBOR_RANK, FeatureSet, PairwiseStatistics, compute_pairwise_statistics


def precision(features: Tensor, real: Tensor, k: int = NEIGHBOR_RANK) -> Estimate:
    """The fraction of the N x D `features` that the M x D `real` features cover."""
    return estimate_precision(compute_pairwise_statistics(FeatureSet(features, k), FeatureSet(real, k)))


def recall(features: Tensor, real: Tensor, k: int = NEIGHBOR_RANK) -> Estimate:
    """The fraction of the M x D `real` features that the N x D `features` cover."""
    return estimate_recall(compute_pairwise_statistics(FeatureSet(features, k), FeatureSet(real, k)))


def estimate_precision(statistics: PairwiseStatistics) -> Estimate:
    return estimate_proportion(statistics.is_generated_covered)


def estimate_recall(statistics: PairwiseStatistics) -> Estimate:
    wilson = estimate_proportion(statistics.is_real_covered)
    leave_one_out = statistics.leave_one_out_covered_counts / len(statistics.is_real_covered)
    jackknife = estimate_jackknife(wilson.value, leave_one_out)
    # The jackknife accounts for the large ball of an outlier; Wilson's interval has a width where its variance is 0.
    return Estimate(wilson.value, min(wilson.low, jackknife.low), max(wilson.high, jackknife.high)).clamp(0, 1)
