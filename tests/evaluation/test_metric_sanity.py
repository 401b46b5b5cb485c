"""Image sets whose ranking is known in advance: with stub networks, and (slow) with pretrained ones on flowers."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import gaussian_blur

from hdgan.data.config import DataConfig
from hdgan.data.dataset import PreparedDataset, get_evenly_spaced_indices
from hdgan.data.prepare import prepare_dataset
from hdgan.data.subsets import sample_split
from hdgan.evaluation.config import EvaluationConfig
from hdgan.evaluation.evaluate import evaluate
from hdgan.evaluation.image_set import ImageSet
from hdgan.models.backbones import load_backbone
from hdgan.runtime.hardware import Hardware

SAMPLE_COUNT = 100
# The flowers have 64 px. Upsampling them to 224 or 299 px costs ten times as much, and adds no information.
# test_backbones.py checks each network at its own input size.
REDUCED_INPUT_SIZES = {"inception": 107, "inception_resnet": 107, "dino": 70}


class MemoizedBackbone:
    """A pretrained network at a reduced input size, which processes each distinct image once."""

    def __init__(self, name, hardware):
        self.backbone, self.default_size = load_backbone(name, hardware), REDUCED_INPUT_SIZES.get(name)
        self.features_by_image = {}

    def __getattr__(self, name):
        return getattr(self.backbone, name)

    def __call__(self, images, size=None):
        keys = [(image.numpy().tobytes(), size) for image in images]
        if new_indices := {key: index for index, key in enumerate(keys) if key not in self.features_by_image}:
            features = self.backbone(images[list(new_indices.values())], size or self.default_size)
            self.features_by_image.update(zip(new_indices, features, strict=True))
        return torch.stack([self.features_by_image[key] for key in keys])


@dataclass
class RealImages:
    dataset: PreparedDataset
    size: int
    max_shift: int  # The translation, in pixels, at which a copy must still be detected.

    def crop_images(self, split, shift=0, indices=None):
        """Return uint8 N x 3 x size x size crops, `shift` pixels off center, and their first captions."""
        indices = get_evenly_spaced_indices(len(split), SAMPLE_COUNT) if indices is None else indices
        start = (split.images.shape[1] - self.size) // 2 + shift
        pixels = torch.from_numpy(split.images[indices, start : start + self.size, start : start + self.size])
        return pixels.permute(0, 3, 1, 2), [split.captions[index] for index in split.caption_offsets[indices]]

    def compute_scores(self, metrics, pixels, captions=None, **settings):
        config = EvaluationConfig(metrics=metrics.split(), score_real=False, **settings)
        result = evaluate(ImageSet(pixels, captions), self.dataset, config, Hardware.resolve("cpu"))
        assert not result.skipped
        return result.metrics


@pytest.fixture(scope="module")
def flowers_setup(real_data, tmp_path_factory):
    """A subset of the flowers, a loader of memoized backbones, and a cache directory for their features."""
    dataset = prepare_dataset(DataConfig(path=str(real_data / "flowers")), 64)
    subset = replace(dataset, train=sample_split(dataset.train, 600), test=sample_split(dataset.test, 240))
    return subset, cache(MemoizedBackbone), tmp_path_factory.mktemp("reduced cache")


@pytest.fixture(params=["patterns", pytest.param("flowers", marks=pytest.mark.slow)])
def real_images(request, monkeypatch):
    if request.param == "patterns":
        return RealImages(request.getfixturevalue("dataset"), 32, max_shift=1)
    dataset, load_memoized_backbone, cache_directory = request.getfixturevalue("flowers_setup")
    monkeypatch.setenv("HDGAN_CACHE", str(cache_directory))
    monkeypatch.setattr("hdgan.evaluation.features.load_backbone", load_memoized_backbone)
    monkeypatch.setattr("hdgan.evaluation.joint_embedding.MAX_FITTING_IMAGES", 300)
    monkeypatch.setattr("hdgan.evaluation.joint_embedding.FITTING_STEPS", 200)
    monkeypatch.setattr("hdgan.evaluation.metric_runners.MAX_DISTRACTOR_CAPTIONS", 300)
    return RealImages(dataset, 64, max_shift=4)


def test_blur_and_noise_worsen_fid_kid_and_recall(real_images):
    pixels, _ = real_images.crop_images(real_images.dataset.train)
    noise = 40 * torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    clean_scores = real_images.compute_scores("fid kid recall", pixels)
    for degraded_pixels in gaussian_blur(pixels, 17, 4.0), (pixels + noise).clamp(0, 255).byte():
        degraded_scores = real_images.compute_scores("fid kid recall", degraded_pixels)
        assert clean_scores["fid"].high < degraded_scores["fid"].low
        assert clean_scores["kid"].high < degraded_scores["kid"].low
        assert clean_scores["recall"].value > degraded_scores["recall"].value


def test_one_repeated_image_has_no_diversity(real_images):
    pixels, captions = real_images.crop_images(real_images.dataset.test)
    metrics = "ms_ssim ms_ssim_class is is_fitted recall"
    scores = real_images.compute_scores(metrics, pixels[[0] * SAMPLE_COUNT], captions)
    for name in "ms_ssim", "ms_ssim_class", "is", "is_fitted":
        assert scores[name].value == pytest.approx(1, abs=1e-3)
    assert scores["recall"].value <= 0.01


def test_shuffled_captions_lower_the_caption_metrics(real_images):
    indices, metrics = np.arange(len(real_images.dataset.test)), "vs r_precision class_accuracy"
    pixels, captions = real_images.crop_images(real_images.dataset.test, indices=indices)
    shuffled_captions = [captions[index] for index in np.random.default_rng(0).permutation(indices)]
    matched_scores = real_images.compute_scores(metrics, pixels, captions)
    shuffled_scores = real_images.compute_scores(metrics, pixels, shuffled_captions)
    for name, score in matched_scores.items():
        print(name, score, shuffled_scores[name])
        assert score.low > shuffled_scores[name].high


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("is_shifted", [False, True])
def test_copying_detects_training_images(real_images, is_shifted, is_flipped):
    train = real_images.dataset.train
    pixels, _ = real_images.crop_images(train, real_images.max_shift * is_shifted)
    score = real_images.compute_scores("copying", pixels.flip(3) if is_flipped else pixels)["copying"]
    assert score.details["tripped"]
    assert score.value > 0.8
    closest_pair = score.details["closest"][0]
    source_index = get_evenly_spaced_indices(len(train), SAMPLE_COUNT)[closest_pair["sample"]]
    assert closest_pair["training_image"] == train.names[source_index]


def test_copying_does_not_flag_held_out_images(real_images):
    test = real_images.dataset.test
    unseen_indices = np.setdiff1d(np.arange(len(test)), get_evenly_spaced_indices(len(test), 60))
    pixels, _ = real_images.crop_images(test, indices=unseen_indices)
    score = real_images.compute_scores("copying", pixels, references=60)["copying"]
    assert not score.details["tripped"]
    assert score.value < 0.2
