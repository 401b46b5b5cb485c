"""Detecting mode collapse, which the losses do not show, from a small set of samples."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hdgan.data.sampler import BatchSampler
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.runtime.progress import logger
from hdgan.training.callbacks.base import Callback, LoopState

PROBE_CAPTION_COUNT, REAL_IMAGE_COUNT = 32, 512
THUMBNAIL_SIZE, DETAIL_SIZE = 8, 32
MIN_COLLAPSE_STEP = 200  # Before it, every generator's samples are nearly uniform.
MIN_DIVERSITY_RATIO = 0.2
MAX_EXCESS_CORRELATION = 0.15


class ModeCollapseCallback(Callback):
    def __init__(self) -> None:
        self._probe: DiversityProbe | None = None
        self._has_collapsed = False

    def on_step_end(self, state: LoopState) -> None:
        if not state.should_sample or state.step < MIN_COLLAPSE_STEP:
            return
        self._probe = self._probe or DiversityProbe(state.context.sampler)
        if description := self._probe.describe_collapse(state.get_model()):
            logger.warning(
                "Mode collapse at step %d: %s. A generator often recovers with more steps. If it does not, lower "
                "recipe.learning_rate and recipe.soap_rate, or use a larger dataset.",
                state.step,
                description,
            )
        elif self._has_collapsed:
            logger.warning("Diversity has recovered at step %d.", state.step)
        self._has_collapsed = bool(description)


class DiversityStatistics(NamedTuple):
    """Medians over a set of images, each of which has a paired image."""

    neighbor_distance: float  # Between thumbnails, to the nearest other image. A few repeated images lower it too.
    pair_distance: float  # Between thumbnails, to the paired image.
    pair_correlation: float  # Of high-pass luminance. It detects one layout that is repeated in different colors.


class DiversityProbe:
    """Compares two samples of each caption with pairs of real images that have the most similar captions."""

    def __init__(self, sampler: BatchSampler) -> None:
        split = sampler.split
        indices = np.random.default_rng(0).permutation(len(split))[:REAL_IMAGE_COUNT]
        embeddings = torch.from_numpy(sampler.embeddings[split.caption_offsets[indices]]).float()
        paired_indices = indices[_compute_pairwise_distances(embeddings)[:PROBE_CAPTION_COUNT].argmin(1).numpy()]
        crops = (split.get_center_crops(i, sampler.crop_size) for i in (indices[:PROBE_CAPTION_COUNT], paired_indices))
        self.embeddings, self.real = (
            embeddings[:PROBE_CAPTION_COUNT],
            _compute_statistics(*map(torch.from_numpy, crops)),
        )

    def measure_samples(self, model: TextToImagePipeline) -> DiversityStatistics:
        return _compute_statistics(*model.generate_from_seed(self.embeddings.repeat(2, 1), seed=0)[-1].chunk(2))

    def describe_collapse(self, model: TextToImagePipeline) -> str | None:
        """Return the evidence of collapse, or None if there is none."""
        fake, real = self.measure_samples(model), self.real
        for kind, ratio in (
            ("across captions", fake.neighbor_distance / real.neighbor_distance),
            ("within a caption", fake.pair_distance / real.pair_distance),
        ):
            if ratio < MIN_DIVERSITY_RATIO:
                return f"diversity {kind} is {ratio:.2f} of the real images' (threshold {MIN_DIVERSITY_RATIO})"
        if fake.pair_correlation > real.pair_correlation + MAX_EXCESS_CORRELATION:
            return (
                f"the samples of one caption repeat one layout (their detail has a correlation of "
                f"{fake.pair_correlation:.2f}, and real images' {real.pair_correlation:.2f})"
            )
        return None


def _compute_statistics(images: Tensor, paired_images: Tensor) -> DiversityStatistics:
    """Both arguments are N x 3 x S x S, uint8."""
    thumbnails = [F.adaptive_avg_pool2d(x.float(), THUMBNAIL_SIZE).flatten(1) for x in (images, paired_images)]
    min_distance = (3 * THUMBNAIL_SIZE**2) ** 0.5  # Differences below one gray level are not resolved.
    return DiversityStatistics(
        max(min_distance, float(_compute_pairwise_distances(thumbnails[0]).amin(1).median())),
        max(min_distance, float((thumbnails[0] - thumbnails[1]).norm(dim=1).median())),
        float(F.cosine_similarity(_extract_detail(images), _extract_detail(paired_images)).median()),
    )


def _extract_detail(images: Tensor) -> Tensor:
    """Return each image's flattened luminance, minus its 3 x 3 mean."""
    luminance = F.adaptive_avg_pool2d(images.float().mean(1, keepdim=True), min(DETAIL_SIZE, images.shape[-1]))
    return (luminance[..., 1:-1, 1:-1] - F.avg_pool2d(luminance, 3, stride=1)).flatten(1)


def _compute_pairwise_distances(vectors: Tensor) -> Tensor:
    return torch.cdist(vectors, vectors).fill_diagonal_(torch.inf)
