"""Confidence intervals against the distribution of the score over repeated sampling."""

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import binomtest

from hdgan.metrics.estimate import estimate_jackknife, estimate_proportion
from hdgan.metrics.frechet import frechet_distance
from hdgan.metrics.inception_score import inception_score
from hdgan.metrics.kid import kernel_distance
from hdgan.metrics.ms_ssim import compute_pairwise_ms_ssim
from hdgan.metrics.precision_recall import precision, recall
from tests.metrics.synthetic import REAL_FEATURES, sample_features

TRIAL_COUNT = 200


def sample_images(rng, count):
    common_pattern = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    mixed = torch.rand(count, 3, 4, 4, generator=rng).lerp(common_pattern, torch.rand(count, 1, 1, 1, generator=rng))
    return F.interpolate(mixed * 255, 16, mode="bilinear").byte()


SCORE_FUNCTIONS = {
    "frechet": lambda rng: frechet_distance(sample_features(rng, 100), REAL_FEATURES),
    "frechet, no difference": lambda rng: frechet_distance(sample_features(rng, 100, shift=0), REAL_FEATURES),
    "kid": lambda rng: kernel_distance(sample_features(rng, 100), REAL_FEATURES),
    "precision": lambda rng: precision(sample_features(rng, 100), REAL_FEATURES),
    "recall": lambda rng: recall(sample_features(rng, 100), REAL_FEATURES),
    "inception_score": lambda rng: inception_score(sample_features(rng, 100)),
    "ms_ssim": lambda rng: compute_pairwise_ms_ssim(sample_images(rng, 20)),
}


@pytest.mark.parametrize("name", SCORE_FUNCTIONS)
def test_interval_has_nominal_coverage_and_bounded_width(name):
    rng = torch.Generator().manual_seed(2)
    estimates = [SCORE_FUNCTIONS[name](rng) for _ in range(TRIAL_COUNT)]
    value, low, high = torch.tensor([(e.value, e.low, e.high) for e in estimates]).T
    coverage = ((low <= value.mean()) & (value.mean() <= high)).float().mean()
    width_ratio = (high - low).mean() / (2 * 1.96 * value.std())
    print(f"{name}: coverage {coverage:.3f}, {width_ratio:.2f} times the ideal width")
    assert ((low <= value) & (value <= high)).all()
    assert coverage >= 0.91  # 95%, less 2.6 standard errors of 200 trials.
    assert width_ratio < 2


@pytest.mark.parametrize("metric", [frechet_distance, kernel_distance, recall])
@pytest.mark.parametrize("dim", [10, 160])
def test_closed_form_jackknife_matches_explicit_leave_one_out(metric, dim):
    rng = torch.Generator().manual_seed(3)
    fake, real = sample_features(rng, 30, dim), sample_features(rng, 200, dim, shift=0)
    actual = metric(fake, real)
    leave_one_out = [metric(fake[torch.arange(30) != index], real).value for index in range(30)]
    expected = estimate_jackknife(actual.value, torch.tensor(leave_one_out))
    assert actual.value - actual.low == pytest.approx(actual.value - expected.low, rel=1e-3)


@pytest.mark.parametrize("hit_count", [0, 7, 50])
def test_estimate_proportion_matches_the_wilson_interval(hit_count):
    estimate = estimate_proportion(torch.arange(50) < hit_count)
    assert (estimate.low, estimate.high) == pytest.approx(binomtest(hit_count, 50).proportion_ci(method="wilson"))
