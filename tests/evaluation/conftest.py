"""A synthetic dataset and stubs for the pretrained networks, with which a full evaluation takes seconds."""

import copy
import zlib
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from hdgan.cli import main
from hdgan.data.config import DataConfig
from hdgan.data.prepare import prepare_dataset
from hdgan.evaluation.registry import METRICS
from tests.helpers import COLORS, TINY_OVERRIDES


class StubBackbone:
    """Its features are pooled colors and the mean horizontal gradient."""

    dim = 48 + 3

    def __init__(self, name, image_counts):
        self.name, self.image_counts = name, image_counts
        self.classifier = torch.nn.utils.skip_init(torch.nn.Linear, self.dim, 10).requires_grad_(False)
        self.classifier.weight.normal_(generator=torch.Generator().manual_seed(0))
        self.classifier.bias.zero_()

    def __call__(self, images, size=None):
        self.image_counts[self.name] += len(images)
        pixels = images.float() / 255
        return torch.cat([F.adaptive_avg_pool2d(pixels, 4).flatten(1), 20 * pixels.diff().abs().mean((2, 3))], 1)


class StubTextEncoder:
    """A hashed bag of words."""

    dim, key = 64, "words"

    def encode(self, captions):
        token_ids = [[zlib.crc32(word.encode()) % self.dim for word in caption.split()] for caption in captions]
        return torch.stack([torch.tensor(ids).bincount(minlength=self.dim) for ids in token_ids]).float()


@pytest.fixture(scope="session")
def _stub_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("stub cache")


@pytest.fixture
def stub_backbones(monkeypatch, _stub_cache):
    """Replace the pretrained networks, and return the number of images that each has processed."""
    image_counts = Counter()
    monkeypatch.setenv("HDGAN_CACHE", str(_stub_cache))
    monkeypatch.setattr("hdgan.evaluation.features.load_backbone", lambda name, _: StubBackbone(name, image_counts))
    monkeypatch.setattr("hdgan.evaluation.reference.build_encoder", lambda *_: StubTextEncoder())
    monkeypatch.setattr("hdgan.evaluation.joint_embedding.FITTING_STEPS", 50)
    return image_counts


@pytest.fixture(scope="session")
def pattern_dataset(tmp_path_factory):
    """300 distinct patterns, tinted by their class. `test_share=0.4` holds out enough for every metric."""
    directory, rng = tmp_path_factory.mktemp("patterns"), np.random.default_rng(0)
    for color, rgb in COLORS.items():
        (directory / color).mkdir()
        for index in range(100):
            pattern = Image.fromarray((0.4 * np.array(rgb) + rng.integers(150, size=(4, 4, 3))).astype(np.uint8))
            pattern.resize((38, 38), Image.Resampling.BICUBIC).save(directory / color / f"{index}.png")
            (directory / color / f"{index}.txt").write_text(f"a {color} pattern\nsomething {color}\n")
    return directory


@pytest.fixture
def dataset(pattern_dataset, stub_backbones):
    return prepare_dataset(DataConfig(path=str(pattern_dataset), test_share=0.4), 32)


@pytest.fixture(scope="session")
def _trained_runs():
    return []


@pytest.fixture
def pattern_run(_trained_runs, pattern_dataset, stub_backbones, tmp_path, tmp_path_factory):
    """A copy of a 32 px run on `pattern_dataset`, which is trained on first use."""
    if not _trained_runs:
        directory = tmp_path_factory.mktemp("pattern run")
        overrides = [*TINY_OVERRIDES, "model.scales=[16,32]", "train.max_steps=2", "data.test_share=0.4"]
        main(["train", "--data", str(pattern_dataset), "--out", str(directory), *overrides])
        _trained_runs.append(directory)
    return _trained_runs[0].copy(tmp_path / "run")


@pytest.fixture
def restore_metrics():
    """Return a function that removes the metrics that the test has registered. It also runs after the test."""
    original_state = {name: copy.copy(value) for name, value in vars(METRICS).items()}

    def restore_registry():
        vars(METRICS).update({name: copy.copy(value) for name, value in original_state.items()})

    yield restore_registry
    restore_registry()
