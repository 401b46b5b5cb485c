"""Interpolating between text embeddings (the paper's style transfer) or between noise vectors."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from hdgan.inference.grids import tile_images
from hdgan.inference.pipeline import TextToImagePipeline, to_image, validate_request
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import atomic_write, check_output_unused

FORMATS_BY_EXTENSION = {".png": "PNG", ".gif": "GIF", ".webp": "WEBP"}
MAX_FRAMES, MAX_TOTAL_PIXELS = 2_000, 2**28  # All frames are in memory at once.
FRAME_MILLISECONDS, MAX_ANIMATION_COLUMNS = 80, 8
PALETTE_SAMPLE_SIZE = 64


def interpolate(
    model: TextToImagePipeline, embeddings: Tensor, steps: int = 8, n: int = 1, seed: int = 0, truncation: float = 1
) -> list[list[Image.Image]]:
    """Return `n` rows of frames at the top scale. Each segment has `steps` frames, including both endpoints.

    With several `embeddings` (N x text_dim), a segment joins two consecutive ones, and each row's noise is constant.
    With one, each row interpolates between two noise vectors. Row i starts at sample i of the first embedding.
    """
    validate_request(1, n, seed, truncation)
    if steps < 2:
        raise UserError(f"steps={steps} must be 2 or more, because it includes both endpoints.")
    segment_count = max(1, len(embeddings) - 1)
    frame_count = segment_count * (steps - 1) + 1
    max_image_count = min(MAX_FRAMES, MAX_TOTAL_PIXELS // model.scales[-1] ** 2)
    if n * frame_count > max_image_count:
        raise UserError(
            f"n={n} and steps={steps} request {n * frame_count:,} images; the limit for this model is "
            f"{max_image_count:,}. Lower steps or n."
        )

    positions = torch.linspace(0, segment_count, frame_count)
    segment_indices = positions.long().clamp(max=segment_count - 1)
    fractions = (positions - segment_indices)[:, None]
    start_noises, end_noises = (truncation * model.sample_noise(seed, range(2 * n))).chunk(2)
    rows = []
    for start_noise, end_noise in zip(start_noises, end_noises, strict=True):
        if len(embeddings) > 1:
            frame_embeddings = embeddings[segment_indices].lerp(embeddings[segment_indices + 1], fractions)
            noise = start_noise.expand(frame_count, -1)
        else:
            # A rotation preserves the variance of the noise. Linear interpolation would halve it at the midpoint.
            angles = fractions * torch.pi / 2
            frame_embeddings = embeddings.expand(frame_count, -1)
            noise = start_noise * angles.cos() + end_noise * angles.sin()
        rows.append([to_image(pixels) for pixels in model.generate_from_noise(frame_embeddings, noise)[-1]])
    return rows


def check_output_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS_BY_EXTENSION:
        raise UserError(f"{path} must end in .png for a grid, or in .gif or .webp for an animation.")
    check_output_unused(path)


def write_interpolation(rows: Sequence[Sequence[Image.Image]], path: Path) -> None:
    """Write `rows` as a PNG grid, or as an animation that tiles the rows and plays forward, then backward."""
    check_output_path(path)
    image_format = FORMATS_BY_EXTENSION[path.suffix.lower()]
    with atomic_write(path) as temporary_path:
        if image_format == "PNG":
            tile_images([frame for row in rows for frame in row], len(rows[0])).save(temporary_path, image_format)
        else:
            column_count = min(len(rows), MAX_ANIMATION_COLUMNS)
            frames = [tile_images(images, column_count) for images in zip(*rows, strict=True)]
            frames = list(map(_quantize_frame, frames)) if image_format == "GIF" else frames
            later_frames = frames[1:] + frames[-2:0:-1]
            options = {"duration": FRAME_MILLISECONDS, "loop": 0, "lossless": True}
            frames[0].save(temporary_path, image_format, save_all=True, append_images=later_frames, **options)


def _quantize_frame(frame: Image.Image) -> Image.Image:
    """Reduce `frame` to 256 colors. Median cut on a sample of its pixels is nearly as accurate, and far faster."""
    sample = frame.resize((PALETTE_SAMPLE_SIZE, PALETTE_SAMPLE_SIZE), Image.Resampling.NEAREST)
    return frame.quantize(palette=sample.quantize(), dither=Image.Dither.NONE)
