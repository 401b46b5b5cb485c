"""The Frechet distance between Gaussians fitted to two sets of features (FID: Heusel et al., 2017)."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hdgan.metrics.chunking import split_into_chunks
from hdgan.metrics.estimate import Estimate, estimate_jackknife


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor  # D, float64
    factor: Tensor  # F, R x D with R <= D, float64, such that F'F is the covariance.

    @classmethod
    def fit(cls, features: Tensor) -> Self:
        """Fit to M x D features."""
        count, mean = len(features), _compute_mean(features)
        if count <= len(mean):
            return cls(mean, (features - mean) / math.sqrt(count - 1))
        return cls.from_moments(mean, _compute_scatter(features, mean) / (count - 1))

    @classmethod
    def from_moments(cls, mean: Tensor, covariance: Tensor) -> Self:
        """Factorize a D x D covariance matrix. It may be singular; negative eigenvalues from rounding become 0."""
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance.double())
        return cls(mean.double(), eigenvalues.clamp(min=0).sqrt()[:, None] * eigenvectors.T)


def frechet_distance(features: Tensor, real: Tensor) -> Estimate:
    """N x D against M x D. The distance is biased upwards, by less as N and M grow: compare only equal counts."""
    return estimate_frechet_distance(features, Gaussian.fit(real))


def estimate_frechet_distance(features: Tensor, reference: Gaussian) -> Estimate:
    """The distance between `reference` and the Gaussian fitted to N x D `features`, with a jackknife interval.

    With C the centered features and F'F the reference covariance, the trace of the matrix root is the sum of the
    singular values of CF', over sqrt(N - 1). That needs no inverse, so both covariances may be singular.
    """
    count, mean = len(features), _compute_mean(features)
    factor, shift = reference.factor, mean - reference.mean
    eigenvalues, eigenvectors = torch.linalg.eigh(factor @ _compute_scatter(features, mean) @ factor.T)
    eigenvalues, directions = eigenvalues.clamp(min=0), factor.T @ eigenvectors * math.sqrt(count / (count - 1))
    squared_norms, mean_projections, root_changes = mean.new_empty(3, count)
    for chunk in split_into_chunks(torch.arange(count), len(mean)):
        centered = features[chunk] - mean
        squared_norms[chunk], mean_projections[chunk] = centered.square().sum(1), centered @ shift
        root_changes[chunk] = _compute_root_changes(eigenvalues, centered @ directions)

    def compute_distance(mean_term: Tensor, scatter_trace: Tensor, root_trace: Tensor, count: int) -> Tensor:
        return mean_term + scatter_trace / (count - 1) + factor.square().sum() - 2 * root_trace / math.sqrt(count - 1)

    mean_term, scatter_trace, root_trace = shift.square().sum(), squared_norms.sum(), eigenvalues.sqrt().sum()
    # Removing the centered sample c moves the mean by -c / (N - 1) and subtracts cc' N / (N - 1) from the scatter.
    leave_one_out = compute_distance(
        mean_term - 2 * mean_projections / (count - 1) + squared_norms / (count - 1) ** 2,
        scatter_trace - squared_norms * count / (count - 1),
        root_trace + root_changes,
        count - 1,
    )
    value = float(compute_distance(mean_term, scatter_trace, root_trace, count))
    return estimate_jackknife(value, leave_one_out).clamp(0)


def _compute_mean(features: Tensor) -> Tensor:
    """Return the mean in float64, without a float64 copy of all the features."""
    total = features.new_zeros(features.shape[1], dtype=torch.float64)
    for chunk in split_into_chunks(features, len(total)):
        total += chunk.double().sum(0)
    return total / len(features)


def _compute_scatter(features: Tensor, mean: Tensor) -> Tensor:
    """Return C'C, D x D in float64, for the centered features C."""
    scatter = mean.new_zeros(len(mean), len(mean))
    for chunk in split_into_chunks(features, len(mean)):
        centered = chunk - mean
        scatter.addmm_(centered.T, centered)
    return scatter


def _compute_root_changes(eigenvalues: Tensor, vectors: Tensor) -> Tensor:
    """tr sqrt(G - vv') - tr sqrt(G) for each v of N x R `vectors`, where G is diagonal with R `eigenvalues`.

    sqrt(x) is the integral of log(1 + x / t^2) / pi over t > 0, and the determinant lemma turns the difference
    into one logarithm. So all N changes cost a matrix product, not N decompositions.
    """
    step = 0.5  # In log t, where the integrand is smooth and the rectangle rule converges exponentially.
    t = torch.arange(-14, 14, step, dtype=torch.float64).exp() * eigenvalues.max().clamp(min=1e-30).sqrt()
    leverage = vectors.square() @ (eigenvalues[:, None] + t.square()).reciprocal()
    return (1 - leverage).clamp(min=1e-15).log() @ t * step / math.pi
