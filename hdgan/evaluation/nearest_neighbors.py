"""The figure of the copying check: samples beside their nearest training images."""

import hashlib
from pathlib import Path

from PIL import Image

from hdgan.evaluation.image_set import ImageSet
from hdgan.runtime.cache import compute_hash, get_or_build
from hdgan.runtime.visualization import render_captioned_grid

FIGURE_FILENAME = "closest.png"
MIN_TILE_SIZE = 128


def render_nearest_neighbors(samples: ImageSet, training: ImageSet, names: list[str], pairs: list[list[int]]) -> Path:
    """Write a PNG into the cache that shows each (sample index, training index) pair, and return its path."""
    rows = [
        (f"sample {sample} | {names[neighbor]}", [_get_tile(samples, sample), _get_tile(training, neighbor)])
        for sample, neighbor in pairs
    ]
    figure = render_captioned_grid(rows, columns=4)
    key = compute_hash(hashlib.sha256(figure.tobytes()).hexdigest())
    return get_or_build("sheets", key, lambda directory: figure.save(directory / FIGURE_FILENAME)) / FIGURE_FILENAME


def _get_tile(images: ImageSet, index: int) -> Image.Image:
    size = max(images.size, MIN_TILE_SIZE)
    return images.get_image(index).resize((size, size), Image.Resampling.NEAREST)
