"""MS-SSIM with the biases of the HDGAN authors' script, for comparison with their figures.

For each class, the script takes 20 random images and pairs the first 19 with the last 19, so 18 of the 361 pairs
are an image with itself. It averages over the color channels before exponentiation, and drops the pairs in which a
negative term gives NaN. Both raise the score.
"""

from itertools import islice

import torch
from torch import Tensor

from hdgan.metrics.estimate import Estimate, estimate_jackknife
from hdgan.metrics.image_array import ImageArray
from hdgan.metrics.ms_ssim import (
    LEVEL_WEIGHTS,
    MIN_CLASS_SIZE,
    average_class_estimates,
    compute_level_terms,
    compute_ms_ssim_for_pairs,
    get_eligible_classes,
)

IMAGES_PER_CLASS = 20
PROTOCOL_DESCRIPTION = f"{IMAGES_PER_CLASS} images per class, self-pairs included, NaN pairs dropped"


def official_ms_ssim(first: Tensor, second: Tensor) -> Tensor:
    """Map two uint8 N x 3 x H x W batches to N similarities, NaN where the term of any level is negative."""
    terms = compute_level_terms(first, second).mean(1)
    return (terms ** terms.new_tensor(LEVEL_WEIGHTS)).prod(1)


def compute_official_ms_ssim(pixels: ImageArray, labels: Tensor) -> Estimate | None:
    """Return the mean over the classes of the N `labels`, or None if none has enough images that are not black."""
    estimates, dropped_fractions = {}, []
    for label in get_eligible_classes(labels):
        indices = _select_images(pixels, (labels == label).nonzero()[:, 0])
        if len(indices) >= MIN_CLASS_SIZE:
            scores = _compute_score_matrix(pixels, indices)
            estimates[label] = _estimate_mean_score(scores)
            dropped_fractions.append(scores[:-1, 1:].isnan().double().mean())
    if not estimates:
        return None
    return average_class_estimates(estimates).with_details(
        dropped_fraction=float(torch.stack(dropped_fractions).mean())
    )


def _select_images(pixels: ImageArray, indices: Tensor) -> Tensor:
    """Choose IMAGES_PER_CLASS of `indices` at random. The script ignores images whose mean is at most 1 of 255."""
    shuffled = indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))]
    eligible_indices = (int(index) for index in shuffled if pixels[index[None]].float().mean() > 1)
    return torch.tensor(list(islice(eligible_indices, IMAGES_PER_CLASS)))


def _compute_score_matrix(pixels: ImageArray, indices: Tensor) -> Tensor:
    """Return the symmetric n x n matrix of scores, with ones on the diagonal."""
    pairs = torch.combinations(torch.arange(len(indices)))
    scores = torch.eye(len(indices), dtype=torch.float64)
    values = compute_ms_ssim_for_pairs(pixels, pixels, indices[pairs], official_ms_ssim)
    scores[pairs[:, 0], pairs[:, 1]] = scores[pairs[:, 1], pairs[:, 0]] = values
    return scores


def _estimate_mean_score(scores: Tensor) -> Estimate:
    """The jackknife removes one image at a time, with all its pairs."""
    masks = ~torch.eye(len(scores), dtype=torch.bool)
    leave_one_out = torch.stack([scores[mask][:, mask][:-1, 1:].nanmean() for mask in masks])
    return estimate_jackknife(float(scores[:-1, 1:].nanmean()), leave_one_out).clamp(0, 1)
