"""Rendering grids of images with their captions."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

PADDING, FONT_SIZE, LINE_HEIGHT, MAX_CAPTION_LINES, MIN_CELL_WIDTH = 4, 13, 16, 5, 220


def render_captioned_grid(cells: Sequence[tuple[str, Sequence[Image.Image]]], columns: int = 1) -> Image.Image:
    """Return a grid with `columns` cells per row. A cell shows a row of images above their caption."""
    width = max([MIN_CELL_WIDTH, *(sum(image.width + PADDING for image in images) - PADDING for _, images in cells)])
    image_height = max((image.height for _, images in cells for image in images), default=0)
    captions = [_wrap_caption(caption, width) for caption, _ in cells]
    cell_width = width + 3 * PADDING
    cell_height = image_height + LINE_HEIGHT * max(map(len, captions), default=0) + 3 * PADDING
    column_count, row_count = min(columns, len(cells)), -(-len(cells) // columns)

    grid = Image.new("RGB", (column_count * cell_width + PADDING, row_count * cell_height + PADDING), "white")
    canvas = ImageDraw.Draw(grid)
    for index, ((_, images), lines) in enumerate(zip(cells, captions, strict=True)):
        left, top = 2 * PADDING + index % columns * cell_width, 2 * PADDING + index // columns * cell_height
        for line_index, line in enumerate(lines):
            canvas.text((left, top + image_height + PADDING + line_index * LINE_HEIGHT), line, "black", _load_font())
        for image in images:
            grid.paste(image, (left, top + image_height - image.height))
            left += image.width + PADDING
    return grid


@cache
def _load_font() -> ImageFont.FreeTypeFont:
    """Load the DejaVu Sans that matplotlib includes, without the cost of importing matplotlib."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", FONT_SIZE)


def _wrap_caption(caption: str, width: int) -> list[str]:
    """Return at most `MAX_CAPTION_LINES` lines of at most `width` pixels."""
    font, lines = _load_font(), [""]
    for word in caption.split():
        # A word wider than the cell, or a script without spaces, can break at any character.
        for fragment in [f" {word}"] if font.getlength(word) <= width else f" {word}":
            if font.getlength((lines[-1] + fragment).lstrip()) > width:
                if len(lines) == MAX_CAPTION_LINES:
                    return [*lines[:-1], f"{lines[-1][:-3]}..."]
                lines.append("")
            lines[-1] = (lines[-1] + fragment).lstrip()
    return lines
