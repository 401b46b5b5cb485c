"""The demo's dataset: synthetic colored shapes with captions."""

import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

from hdgan.runtime.cache import get_or_build

COLORS = {
    "red": (225, 45, 45),
    "green": (50, 190, 70),
    "blue": (55, 100, 240),
    "yellow": (240, 220, 50),
    "purple": (175, 70, 220),
    "white": (235, 235, 235),
}
SHAPES = ("circle", "square", "triangle")
SHAPE_SIZES = {"small": 0.14, "large": 0.21}  # Radius, as a fraction of the image size.
POSITIONS = {
    "on the left": (0.36, 0.5),
    "on the right": (0.64, 0.5),
    "at the top": (0.5, 0.36),
    "at the bottom": (0.5, 0.64),
}
CAPTION_TEMPLATES = (
    "a {size} {color} {shape} {position}",
    "{position} is a {size} {color} {shape}",
    "a {color} {shape}, {size}, {position}",
)
BACKGROUND = (24, 24, 32)
IMAGE_SIZE, IMAGES_PER_COMBINATION = 152, 8


def get_shapes_directory() -> Path:
    """Return the cached directory of images and sidecar captions, with a subdirectory per color and shape."""
    return get_or_build("shapes", "1", _write_dataset)


def _write_dataset(directory: Path) -> None:
    rng = random.Random(0)
    for index, (color, shape, size, position, _) in enumerate(
        product(COLORS, SHAPES, SHAPE_SIZES, POSITIONS, range(IMAGES_PER_COMBINATION))
    ):
        path = directory / f"{color} {shape}" / f"{index:04}.png"
        path.parent.mkdir(exist_ok=True)
        _draw_shape(color, shape, size, position, rng).save(path, compress_level=1)
        captions = (
            template.format(size=size, color=color, shape=shape, position=position) for template in CAPTION_TEMPLATES
        )
        path.with_suffix(".txt").write_text("\n".join(captions), encoding="utf-8")


def _draw_shape(color: str, shape: str, size: str, position: str, rng: random.Random) -> Image.Image:
    x, y = (IMAGE_SIZE * coordinate for coordinate in POSITIONS[position])
    radius = IMAGE_SIZE * SHAPE_SIZES[size] * rng.uniform(0.95, 1.05)
    fill = tuple(channel + rng.randint(-12, 12) for channel in COLORS[color])
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), BACKGROUND)
    canvas, box = ImageDraw.Draw(image), (x - radius, y - radius, x + radius, y + radius)
    if shape == "circle":
        canvas.ellipse(box, fill)
    elif shape == "square":
        canvas.rectangle(box, fill)
    else:
        canvas.polygon([(x, y - radius), (x + radius, y + radius), (x - radius, y + radius)], fill)
    return image
