"""The all-pairs statistics of KID, precision and recall.

The three metrics depend on the same dot products, which dominate their cost, so each product is computed once.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

from hdgan.metrics import chunking

NEIGHBOR_RANK = 3  # k: the ball around a feature vector reaches its k-th nearest neighbor in its own set.


class WithinSetStatistics(NamedTuple):
    kernel_sums: Tensor  # N, float64: the sum of each vector's kernel values with the other vectors.
    squared_distances: Tensor  # N x (k + 2), ascending. Column 0 is the vector itself.
    neighbor_indices: Tensor  # N x (k + 2)


class FeatureSet:
    """N x D features, with their within-set statistics computed on first use."""

    def __init__(self, features: Tensor, k: int = NEIGHBOR_RANK) -> None:
        self.features, self.k = features, k
        self.squared_norms = torch.linalg.vector_norm(features, dim=1).square()

    @cached_property
    def statistics(self) -> WithinSetStatistics:
        """Both matrices are symmetric, so each off-diagonal tile serves its rows and its columns."""
        features, neighbor_count = self.features, self.k + 2
        count, dim = features.shape
        kernel_sums = -_apply_kernel(self.squared_norms.to(torch.float64, copy=True), dim)
        distances = features.new_full((count, neighbor_count), torch.inf)
        neighbors = torch.zeros_like(distances, dtype=torch.long)

        def update(rows: slice, columns: slice, kernel: Tensor, tile: Tensor) -> None:
            kernel_sums[rows] += kernel.sum(1)
            values, indices = tile.topk(min(neighbor_count, tile.shape[1]), largest=False)
            distances[rows], order = torch.cat([distances[rows], values], 1).topk(neighbor_count, largest=False)
            neighbors[rows] = torch.cat([neighbors[rows], indices + columns.start], 1).gather(1, order)

        tile_size = math.isqrt(chunking.MAX_CHUNK_VALUES)
        slices = [slice(start, start + tile_size) for start in range(0, count, tile_size)]
        for rows, columns in combinations_with_replacement(slices, 2):
            kernel, tile = _compute_tile(self, rows, self, columns)
            update(rows, columns, kernel, tile)
            if rows != columns:
                update(columns, rows, kernel.T, tile.T)
        return WithinSetStatistics(kernel_sums, distances, neighbors)


@dataclass(frozen=True)
class PairwiseStatistics:
    """Statistics of N generated and M real feature vectors. A set covers the union of its members' balls."""

    generated_kernel_sums: Tensor  # N: with the other generated vectors.
    real_kernel_sums: Tensor  # M: with the other real vectors.
    cross_kernel_sums: Tensor  # N: with all real vectors.
    is_generated_covered: Tensor  # N, bool
    is_real_covered: Tensor  # M, bool
    leave_one_out_covered_counts: Tensor  # N: the number of covered real vectors without each generated one.


def compute_pairwise_statistics(generated: FeatureSet, real: FeatureSet) -> PairwiseStatistics:
    count, k = len(generated.features), generated.k
    radii, next_radii = generated.statistics.squared_distances[:, k:].T.contiguous()
    neighbors, real_radii = generated.statistics.neighbor_indices[:, 1 : k + 1], real.statistics.squared_distances[:, k]
    cross_kernel_sums = radii.new_zeros(count, dtype=torch.float64)
    min_margins, count_changes = torch.full_like(radii, torch.inf), torch.zeros_like(cross_kernel_sums)
    is_real_covered = torch.zeros_like(real_radii, dtype=torch.bool)
    for indices in chunking.split_into_chunks(torch.arange(len(real.features)), count):
        rows = slice(int(indices[0]), int(indices[-1]) + 1)
        kernel, distances = _compute_tile(real, rows, generated, slice(None))
        cross_kernel_sums += kernel.sum(0)
        min_margins.clamp_(max=(distances - real_radii[rows, None]).amin(0))
        ball_counts = (distances <= radii).sum(1, dtype=torch.int32)
        is_real_covered[rows] = ball_counts > 0
        # Removing a sample removes its ball, and enlarges the balls that had it as a neighbor to `next_radii`.
        # That can change only the real vectors that are in at most one ball.
        distances, was_covered = distances[ball_counts <= 1], is_real_covered[rows][ball_counts <= 1, None]
        is_inside = distances <= radii
        is_covered = was_covered & ~is_inside
        real_indices, balls = ((distances <= next_radii) & ~is_inside).nonzero().T
        is_covered[real_indices[:, None], neighbors[balls]] = True
        count_changes += is_covered.sum(0, dtype=torch.int32) - was_covered.sum()
    return PairwiseStatistics(
        generated_kernel_sums=generated.statistics.kernel_sums,
        real_kernel_sums=real.statistics.kernel_sums,
        cross_kernel_sums=cross_kernel_sums,
        is_generated_covered=min_margins <= 0,
        is_real_covered=is_real_covered,
        leave_one_out_covered_counts=is_real_covered.sum() + count_changes,
    )


def _compute_tile(first: FeatureSet, rows: slice, second: FeatureSet, columns: slice) -> tuple[Tensor, Tensor]:
    """Return the kernel values and the squared distances between `first[rows]` and `second[columns]`."""
    products = first.features[rows] @ second.features[columns].T
    distances = torch.add(second.squared_norms[columns], products, alpha=-2).add_(first.squared_norms[rows, None])
    return _apply_kernel(products, first.features.shape[1]), distances.clamp_(min=0)


def _apply_kernel(products: Tensor, dim: int) -> Tensor:
    """KID's cubic kernel, in place."""
    return products.div_(dim).add_(1).pow_(3)
