"""The consistency of the side outputs of one sample."""

from collections.abc import Mapping

import torch

from hdgan.metrics.estimate import Estimate, estimate_mean
from hdgan.metrics.image_array import ImageArray
from hdgan.metrics.ms_ssim import compute_ms_ssim_for_pairs

MAX_AGREEMENT_SAMPLES = 2000


def estimate_agreement(side_outputs: Mapping[int, tuple[ImageArray, ImageArray]]) -> Estimate:
    """The MS-SSIM of each side output with the top output, averaged over the scales.

    `side_outputs` holds, by scale, that output and the top one downsampled to its size. The detail `unrelated` is the
    score against other samples' top outputs: a collapsed generator agrees with those too.
    """
    count = len(next(iter(side_outputs.values()))[0])
    indices = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:MAX_AGREEMENT_SAMPLES]

    def compute_scores(top_indices: torch.Tensor) -> torch.Tensor:
        pairs = torch.stack([indices, top_indices], 1)
        return torch.stack([compute_ms_ssim_for_pairs(lower, top, pairs) for lower, top in side_outputs.values()])

    matched, mismatched = compute_scores(indices), compute_scores(indices.roll(1))
    scales = dict(zip(map(str, side_outputs), matched.mean(1).tolist(), strict=True))
    return estimate_mean(matched.mean(0)).clamp(0, 1).with_details(scales=scales, unrelated=float(mismatched.mean()))
