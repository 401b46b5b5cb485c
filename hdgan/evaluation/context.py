"""The argument of a metric function."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hdgan.evaluation.features import FeatureSpec
from hdgan.evaluation.image_set import ImageSet
from hdgan.evaluation.reference import ReferenceData
from hdgan.metrics.frechet import Gaussian
from hdgan.metrics.ms_ssim import MIN_CLASS_SIZE, get_eligible_classes
from hdgan.runtime.errors import UserError


class MetricUnavailableError(Exception):
    """Skips a metric whose preconditions are not met. The message follows its name, as in "needs classes"."""


def require_count(count: int, min_count: int, description: str) -> None:
    if count < min_count:
        raise MetricUnavailableError(f"needs at least {min_count} {description}, not {count}")


@dataclass
class MetricContext:
    """The inputs of one metric on one image set.

    A plugin's metric uses `images`, `reference_images`, `get_features`, `get_captions`, `get_sample_labels` and
    `protocol`. The other members serve the built-in metrics, and can change between releases.
    """

    images: ImageSet  # The N images to score: the samples, or real images for the baseline.
    reference: ReferenceData
    feature_spec: FeatureSpec | None = None
    reference_gaussian: Gaussian | None = None  # Replaces the reference images in the Frechet distance.
    # JSON values that the score depends on. Results are ranked only if these are equal.
    protocol: dict[str, Any] = field(default_factory=dict)

    @property
    def reference_images(self) -> ImageSet:
        """The real images to compare with, at the size of `images`."""
        return self.reference.test

    @property
    def spec(self) -> FeatureSpec:
        if not self.feature_spec:
            raise UserError('A metric that uses features needs a network, as in register_metric(NAME, network="dino").')
        return self.feature_spec

    def get_features(self, images: ImageSet) -> Tensor:
        """Return the N x D float32 features of `images`, on the CPU. Other metrics use the same tensor."""
        return self.reference.extractor.get_features(images, self.spec)

    def get_captions(self) -> list[str]:
        """Return the N captions of `images`, or skip the metric if there are none."""
        if self.images.captions is None:
            raise MetricUnavailableError("needs a manifest.jsonl with each image's file_name and caption")
        return self.images.captions

    def get_sample_labels(self) -> Tensor:
        """Return the N class indices of the captions, -1 where unknown, or skip the metric if there are no classes."""
        if (test_labels := self.reference.dataset.test.labels) is None:
            raise MetricUnavailableError("needs classes, and this dataset has none")
        labels = self.get_source_values(test_labels)
        if not get_eligible_classes(labels):
            raise MetricUnavailableError(
                f"needs at least {MIN_CLASS_SIZE} samples generated from test captions of one class"
            )
        return labels

    def get_source_values(self, values: np.ndarray) -> Tensor:
        """Return, for each sample, the entry of `values` for the test image that its caption describes, or -1."""
        self.get_captions()
        indices = self.reference.match_captions_to_images(self.images)
        return torch.from_numpy(np.where(indices >= 0, values[indices], -1))

    def get_reference_labels(self) -> Tensor:
        labels = self.reference.labels
        if labels is None or len(get_eligible_classes(labels)) < 2:
            raise MetricUnavailableError(f"needs at least 2 classes with {MIN_CLASS_SIZE} test images each")
        return labels
