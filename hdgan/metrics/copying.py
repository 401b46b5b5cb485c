"""A test of whether samples are closer to training images than other real images are."""

import torch
import torch.nn.functional as F
from scipy.stats import fisher_exact
from torch import Tensor

from hdgan.metrics.chunking import NearestNeighborIndex
from hdgan.metrics.estimate import Estimate, estimate_proportion

NEIGHBOR_COUNT = 10
THRESHOLD_QUANTILE = 0.02
ALPHA = 0.001
MAX_TRAINING_CONTROLS = 2000
LISTED_PAIR_COUNT = 12


def select_control_indices(training_count: int) -> Tensor:
    """Return the indices of the training images that are compared with all the others, as a control."""
    return torch.randperm(training_count, generator=torch.Generator().manual_seed(0))[:MAX_TRAINING_CONTROLS]


class CopyDetector:
    """Scores the fraction of images that are closer to one training image than all but 2% of the held-out ones are.

    Queries are count x V x D features, with V views of each image. `training` is M x D, and `training_controls`
    holds the queries of `select_control_indices(M)`.
    """

    def __init__(self, held_out: Tensor, training: Tensor, training_controls: Tensor) -> None:
        self._index = NearestNeighborIndex(F.normalize(training))
        # Held-out classes resemble the training images less than a new image of a training class would. The second
        # control therefore compares training images with all the other training images.
        indices = select_control_indices(len(training))
        self._held_out_ratios, _ = self._compute_distance_ratios(held_out)
        self._training_ratios, _ = self._compute_distance_ratios(training_controls, excluded=indices)
        self._controls = self._held_out_ratios, self._training_ratios
        # The first threshold detects many approximate copies, the second a few close ones.
        self._thresholds = [c.kthvalue(int(THRESHOLD_QUANTILE * len(c)) + 1).values for c in self._controls]

    def score_held_out(self, indices: Tensor) -> Estimate:
        return estimate_proportion(self._held_out_ratios[indices] <= self._thresholds[0])

    def score_samples(self, samples: Tensor) -> Estimate:
        """Details: `tripped` if the samples are significantly closer; `closest` (sample, training) index pairs."""
        ratios, neighbors = self._compute_distance_ratios(samples)
        is_detected = any(
            all(_is_significantly_higher(ratios <= threshold, control <= threshold) for control in self._controls)
            for threshold in self._thresholds
        )
        closest_indices = ratios.argsort(stable=True)[:LISTED_PAIR_COUNT]
        return estimate_proportion(ratios <= self._thresholds[0]).with_details(
            tripped=is_detected,
            share_among_training=float((self._training_ratios <= self._thresholds[0]).float().mean()),
            median_ratio=float(ratios.median()),
            held_out_median_ratio=float(self._held_out_ratios.median()),
            closest=torch.stack([closest_indices, neighbors[closest_indices]], 1).tolist(),
        )

    def _compute_distance_ratios(self, views: Tensor, excluded: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return each image's nearest-neighbor distance divided by the mean of the next ones, and that neighbor.

        The distance alone would flag uniform or blurred images, which are close to many images without copying any.
        `excluded` holds, for each image, a training index to ignore.
        """
        nearest = self._index.find_nearest(F.normalize(views.flatten(0, 1)), NEIGHBOR_COUNT + 2)
        distances, neighbors = (values.unflatten(0, views.shape[:2]) for values in nearest)
        if excluded is not None:
            distances, order = distances.masked_fill(neighbors == excluded[:, None, None], torch.inf).sort()
            neighbors = neighbors.gather(2, order)
        ratios, view = (distances[..., 0] / distances[..., 1:-1].mean(2).clamp(min=1e-6)).min(1)
        return ratios, neighbors[torch.arange(len(views)), view, 0]


def _is_significantly_higher(indicators: Tensor, control: Tensor) -> bool:
    table = [[int(flags.sum()), int((~flags).sum())] for flags in (indicators, control)]
    return bool(fisher_exact(table, alternative="greater").pvalue < ALPHA)
