"""Multi-scale structural similarity (Wang et al., 2003), and its mean over pairs as a measure of diversity."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hdgan.metrics.estimate import Estimate, estimate_jackknife
from hdgan.metrics.image_array import ImageArray

LEVEL_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
WINDOW_SIZE, SIGMA = 11, 1.5
C1, C2 = 0.01**2, 0.03**2
MAX_PAIRS, PAIRS_PER_IMAGE, MAX_PAIRS_PER_CLASS = 4000, 4, 400
MIN_CLASS_SIZE = 5
BATCH_PIXELS = 2**17


def ms_ssim(first: Tensor, second: Tensor) -> Tensor:
    """Map two uint8 N x 3 x H x W batches to N similarities in [0, 1], averaged over the color channels."""
    # A negative term counts as no similarity; its fractional power would be NaN.
    terms = compute_level_terms(first, second).clamp(0, 1)
    return (terms ** terms.new_tensor(LEVEL_WEIGHTS)).prod(2).mean(1)


def compute_level_terms(first: Tensor, second: Tensor) -> Tensor:
    """Return N x 3 x 5: per channel and level, the mean contrast-structure term, times luminance at the last level."""
    x, y = ((images.float() / 255).contiguous(memory_format=torch.channels_last) for images in (first, second))
    terms = []
    for level in range(1, len(LEVEL_WEIGHTS) + 1):
        mean_x, mean_y, squares, cross = _apply_gaussian_blur(torch.cat([x, y, x * x + y * y, x * y], 1)).chunk(4, 1)
        mean_product, mean_squares = 2 * mean_x * mean_y, mean_x.square() + mean_y.square()
        similarity = (2 * cross - mean_product + C2) / (squares - mean_squares + C2)
        if level == len(LEVEL_WEIGHTS):
            similarity *= (mean_product + C1) / (mean_squares + C1)
        terms.append(similarity.mean((2, 3)))
        x, y = (F.avg_pool2d(images, 2, ceil_mode=True) for images in (x, y))
    return torch.stack(terms, 2)


def compute_pairwise_ms_ssim(pixels: ImageArray) -> Estimate:
    """Return the mean MS-SSIM of pairs of distinct images. Lower is more diverse."""
    return _estimate_pair_mean(pixels, torch.arange(len(pixels)), min(MAX_PAIRS, PAIRS_PER_IMAGE * len(pixels)))


def compute_intra_class_ms_ssim(pixels: ImageArray, labels: Tensor) -> Estimate:
    """The mean MS-SSIM within each class of the N `labels`, averaged over the classes. Negative labels are ignored."""
    indices = {label: (labels == label).nonzero()[:, 0] for label in get_eligible_classes(labels)}
    return average_class_estimates(
        {label: _estimate_pair_mean(pixels, indices[label], MAX_PAIRS_PER_CLASS) for label in indices}
    )


def average_class_estimates(classes: dict[int, Estimate]) -> Estimate:
    """The unweighted mean of independent estimates. The detail `classes` holds their values by label."""
    mean = sum(estimate.value for estimate in classes.values()) / len(classes)
    lower_margin = math.hypot(*(estimate.value - estimate.low for estimate in classes.values())) / len(classes)
    upper_margin = math.hypot(*(estimate.high - estimate.value for estimate in classes.values())) / len(classes)
    return Estimate(
        mean, mean - lower_margin, mean + upper_margin, {"classes": {label: e.value for label, e in classes.items()}}
    )


def get_eligible_classes(labels: Tensor) -> list[int]:
    """Return the labels that occur at least MIN_CLASS_SIZE times."""
    return (labels[labels >= 0].bincount() >= MIN_CLASS_SIZE).nonzero()[:, 0].tolist()


def compute_ms_ssim_for_pairs(
    first: ImageArray, second: ImageArray, pairs: Tensor, similarity: Callable[[Tensor, Tensor], Tensor] = ms_ssim
) -> Tensor:
    """Return P similarities for P x 2 `pairs`, each an index into `first` and an index into `second`."""
    batch_size = max(1, BATCH_PIXELS // first[pairs[:1, 0]][0, 0].numel())
    scores = torch.empty(len(pairs), dtype=torch.float64)
    for batch, batch_scores in zip(pairs.split(batch_size), scores.split(batch_size), strict=True):
        batch_scores.copy_(similarity(first[batch[:, 0]], second[batch[:, 1]]))
    return scores


def _estimate_pair_mean(pixels: ImageArray, indices: Tensor, max_pairs: int) -> Estimate:
    # Each shuffled image is paired with its cyclic successors: no self-pairs, no repeats, and equal counts.
    shuffled_indices = indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))][:max_pairs]
    pair_indices = torch.arange(min(max_pairs, math.comb(len(shuffled_indices), 2)))
    pairs = torch.stack([pair_indices, pair_indices + pair_indices // len(shuffled_indices) + 1], 1) % len(
        shuffled_indices
    )
    scores = compute_ms_ssim_for_pairs(pixels, pixels, shuffled_indices[pairs])
    # Pairs with a common image are not independent, so the jackknife removes images, each with all its pairs.
    totals, counts = pairs.flatten().bincount(scores.repeat_interleave(2)), pairs.flatten().bincount()
    leave_one_out = (scores.sum() - totals) / (len(scores) - counts)
    return estimate_jackknife(float(scores.mean()), leave_one_out).clamp(0, 1).with_details(pairs=len(scores))


def _apply_gaussian_blur(maps: Tensor) -> Tensor:
    """An unpadded Gaussian blur. As in the authors' code, the window and sigma are reduced to fit a small map."""
    channels, window_size = maps.shape[1], min(WINDOW_SIZE, *maps.shape[2:])
    offsets = torch.arange(window_size, device=maps.device) - (window_size - 1) / 2
    window = (-0.5 * (offsets / (SIGMA * window_size / WINDOW_SIZE)).square()).softmax(0).repeat(channels, 1, 1, 1)
    return F.conv2d(F.conv2d(maps, window, groups=channels), window.transpose(2, 3), groups=channels)
