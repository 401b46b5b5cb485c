"""Grids of generated images."""

import base64
import io
import math
from collections.abc import Sequence

from PIL import Image

from hdgan.runtime.visualization import render_captioned_grid

MIN_TILE_SIZE, TARGET_GRID_WIDTH = 64, 1024  # In pixels.
MAX_GRID_COLUMNS = 6


def to_data_url(image: Image.Image) -> str:
    """Return `image` as a PNG data URL, to embed in a web page."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def tile_images(images: Sequence[Image.Image], column_count: int) -> Image.Image:
    """Concatenate square `images` of one size in row-major order, without padding."""
    size = images[0].width
    grid = Image.new("RGB", (column_count * size, math.ceil(len(images) / column_count) * size), "white")
    for index, image in enumerate(images):
        grid.paste(image, (index % column_count * size, index // column_count * size))
    return grid


def make_captioned_grid(entries: Sequence[tuple[str, Sequence[Image.Image]]]) -> Image.Image:
    """Return a grid of (caption, images) `entries`, with nearest-neighbor upsampling to one tile size."""
    size = max(MIN_TILE_SIZE, *(image.width for _, images in entries for image in images))
    cells = [
        (caption, [image.resize((size, size), Image.Resampling.NEAREST) for image in images])
        for caption, images in entries
    ]
    column_count = min(len(cells), TARGET_GRID_WIDTH // (size * len(cells[0][1])), MAX_GRID_COLUMNS)
    return render_captioned_grid(cells, max(1, column_count))
