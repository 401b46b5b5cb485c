from itertools import product

import numpy as np
import pytest

from hdgan.data.dataset import DatasetSplit, PreparedDataset
from hdgan.runtime.cache import compute_hash
from hdgan.runtime.hardware import Hardware

COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}
POSITIONS = {"top": np.s_[:8], "bottom": np.s_[8:], "left": np.s_[:, :8], "right": np.s_[:, 8:]}


@pytest.fixture(scope="session")
def cpu():
    return Hardware.resolve("cpu", "fp32")


@pytest.fixture(scope="session")
def make_dataset():
    """Return a factory for datasets of 16 images, each with one colored half. Both splits are identical."""

    def build_dataset(templates=("a {} bar at the {}", "it is {}, and lies to the {}"), labels=None, embeddings=None):
        images, captions = np.zeros((16, 16, 16, 3), np.uint8), []
        for image, (color, position) in zip(images, product(COLORS, POSITIONS), strict=True):
            image[POSITIONS[position]] = COLORS[color]
            captions += [template.format(color, position) for template in templates]
        names, offsets = list(map(str, range(16))), np.arange(17) * len(templates)
        split = DatasetSplit(compute_hash(captions), images, names, labels, offsets, captions, embeddings)
        return PreparedDataset(split.key, "folder", [], split, split, [])

    return build_dataset
