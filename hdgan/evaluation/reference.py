"""The real images of an evaluation, and the evaluators fitted to them. Independent of the evaluated model."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hdgan.data.dataset import DatasetSplit, PreparedDataset, get_evenly_spaced_indices
from hdgan.evaluation import joint_embedding, linear_probe
from hdgan.evaluation.features import FEATURES_FILENAME, FeatureExtractor, FeatureSpec, get_or_build_tensors
from hdgan.evaluation.image_set import ImageSet, LazyImageArray, downsample_images
from hdgan.evaluation.samples import select_caption_indices
from hdgan.runtime.cache import compute_hash
from hdgan.text.config import TextConfig
from hdgan.text.encoder import TextEncoder
from hdgan.text.registry import build_encoder

EVALUATOR_FILENAME = "evaluator.safetensors"
TEXT_CONFIG = TextConfig()


class ReferenceData:
    """Real images are the central `crop_size` pixels of the stored squares, downsampled to `size`."""

    def __init__(
        self, dataset: PreparedDataset, crop_size: int, size: int, max_count: int, extractor: FeatureExtractor
    ) -> None:
        self.dataset, self.crop_size, self.size, self.extractor = dataset, crop_size, size, extractor
        self._memory_cache: dict[Hashable, Any] = {}
        self.test = self.get_real_images(dataset.test, max_count)
        self._test_indices = get_evenly_spaced_indices(len(dataset.test), max_count)

    @property
    def resizing(self) -> str:
        """The protocol entry. Its wording is part of stored results."""
        downsampling = f", averaged down to {self.size}" if self.size != self.crop_size else ""
        return f"stored at {self.dataset.test.images.shape[1]} px (bicubic), central {self.crop_size}{downsampling}"

    @property
    def labels(self) -> Tensor | None:
        """The class labels of `test`."""
        labels = self.dataset.test.labels
        return None if labels is None else torch.from_numpy(labels[self._test_indices])

    @cached_property
    def text_encoder(self) -> TextEncoder:
        return build_encoder(TEXT_CONFIG, self.dataset, self.extractor.hardware)

    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Memoize an intermediate result that several metrics, or a metric and its baseline, have in common."""
        if key not in self._memory_cache:
            self._memory_cache[key] = compute()
        return self._memory_cache[key]

    def get_real_images(self, split: DatasetSplit, max_count: int) -> ImageSet:
        """Return evenly spaced images of `split`, each with its first caption."""
        indices = get_evenly_spaced_indices(len(split), max_count)

        def read(selection: Tensor) -> Tensor:
            return torch.from_numpy(split.get_center_crops(indices[selection.numpy()], self.crop_size))

        key = compute_hash(split.key, len(indices), self.crop_size, self.size)
        pixels = downsample_images(LazyImageArray(len(indices), read), self.size)
        captions = [split.captions[index] for index in split.caption_offsets[indices]]
        return self.get_or_compute(("images", key), lambda: ImageSet(pixels, captions, key=key))

    def match_captions_to_images(self, images: ImageSet) -> np.ndarray:
        """Return, for each of the N captioned `images`, the index of the test image that it describes, or -1."""
        test = self.dataset.test
        if images.parent and images.parent[0] is self.test:
            return self._test_indices[images.parent[1].numpy()]
        # A caption can belong to several images. The one that evaluation would sample at that index takes priority.
        first_indices = {caption: index for index, caption in reversed(list(enumerate(test.captions)))}
        caption_indices = [
            default if test.captions[default] == caption else first_indices.get(caption, -1)
            for caption, default in zip(images.captions or (), select_caption_indices(test, len(images)), strict=True)
        ]
        matches = self.get_image_indices(np.array(caption_indices))
        # The manifest's source image is exact, provided that it has this caption in this dataset.
        index_by_name: dict[str | None, int] = {name: index for index, name in enumerate(test.names)}
        for index, (name, caption) in enumerate(zip(images.source_images or (), images.captions or (), strict=False)):
            source = index_by_name.get(name)
            if (
                source is not None
                and caption in test.captions[test.caption_offsets[source] : test.caption_offsets[source + 1]]
            ):
                matches[index] = source
        return matches

    def get_image_indices(self, caption_indices: np.ndarray) -> np.ndarray:
        """Map indices of test captions to indices of test images; -1 maps to -1."""
        return self.dataset.test.caption_offsets.searchsorted(caption_indices, side="right") - 1

    def embed_captions(self, captions: list[str]) -> Tensor:
        return self.get_or_compute(("captions", compute_hash(captions)), lambda: self.text_encoder.encode(captions))

    def get_distractor_embeddings(self, captions: list[str]) -> Tensor:
        """As `embed_captions`, but cached on disk: R-precision needs thousands, however few samples it scores."""

        def compute() -> dict[str, Tensor]:
            return {"features": self.text_encoder.encode(captions)}

        key = compute_hash(self.text_encoder.key, self.extractor.hardware.precision, captions)
        return get_or_build_tensors("features", key, FEATURES_FILENAME, compute)["features"]

    def get_classifier(self, spec: FeatureSpec, labels: Tensor) -> dict[str, Tensor]:
        def fit() -> dict[str, Tensor]:
            return linear_probe.fit_classifier(self.extractor.get_features(self.test, spec), labels)

        return _load_or_fit(
            compute_hash(linear_probe.PROTOCOL_DESCRIPTION, self.extractor.get_cache_key(self.test, spec)), fit
        )

    def get_joint_embedding(self, spec: FeatureSpec) -> dict[str, Tensor]:
        train = self.dataset.train
        images = self.get_real_images(train, joint_embedding.MAX_FITTING_IMAGES)

        def fit() -> dict[str, Tensor]:
            subset = joint_embedding.make_training_subset(
                train, get_evenly_spaced_indices(len(train), joint_embedding.MAX_FITTING_IMAGES)
            )
            features, embeddings = self.extractor.get_features(images, spec), self.text_encoder.encode(subset.captions)
            return joint_embedding.fit_joint_embedding(features, embeddings, subset)

        key = compute_hash(
            joint_embedding.PROTOCOL_DESCRIPTION, self.extractor.get_cache_key(images, spec), self.text_encoder.key
        )
        return _load_or_fit(key, fit)


def _load_or_fit(key: str, fit: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    return get_or_build_tensors("evaluators", key, EVALUATOR_FILENAME, fit)
