"""Decoding images to RGB, and cropping and resizing them to squares."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from hdgan.data.records import Box, ImageFile, ImageSource
from hdgan.runtime.errors import UserError

MAX_PIXELS = 80_000_000
# HEIC cannot be decoded, but is listed so that such files are reported instead of ignored.
IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic")
# Pillow detects the format from the content, and would pass an EPS file with any extension to Ghostscript.
_IMAGE_FORMATS = list(dict.fromkeys(filter(None, map(Image.registered_extensions().get, IMAGE_EXTENSIONS))))
# A JPEG decodes much faster at 1/2, 1/4 or 1/8 size. This minimum ratio to the target size avoids blur.
_MIN_DRAFT_RATIO = 1.5


class BadImageError(UserError):
    def __init__(self, source: Path | ImageSource, reason: str) -> None:
        super().__init__(f"{source if isinstance(source, Path) else 'An image'}: {reason}. Replace or remove it.")
        self.reason = reason


def load_rgb_image(path: Path) -> Image.Image:
    """Return the image at full size, with its EXIF orientation applied and its transparency composited on white."""
    with _open_image(Path(path)) as image:
        return _apply_exif_orientation(_convert_to_rgb(image).copy(), image)


def load_square_image(
    source: Path | ImageSource, size: int, squash: bool = False, box: Box | None = None
) -> Image.Image:
    """Return `box`, or the whole image, at `size` x `size`. Without `squash`, the crop is that of `ImageOps.fit`."""
    with _open_image(source) as image:
        width, height = image.size
        left, top, right, bottom = _get_crop_box(box, width, height, squash)
        draft_scale = _MIN_DRAFT_RATIO * size / min(right - left, bottom - top)
        drafted = image.draft(None, (math.ceil(width * draft_scale), math.ceil(height * draft_scale)))
        reduction_factor = width / drafted[1][2] if drafted else 1
        region = (left / reduction_factor, top / reduction_factor, right / reduction_factor, bottom / reduction_factor)
        return _apply_exif_orientation(
            _convert_to_rgb(image).resize((size, size), Image.Resampling.BICUBIC, region), image
        )


def _apply_exif_orientation(image: Image.Image, original: Image.Image) -> Image.Image:
    """Apply the EXIF orientation of `original` to `image`. Other tags are not copied, as they are often malformed."""
    image.info = {}
    image.getexif()[ExifTags.Base.Orientation] = original.getexif().get(ExifTags.Base.Orientation, 1)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _get_crop_box(box: Box | None, width: int, height: int, squash: bool) -> Box:
    left, top, right, bottom = box or (0, 0, width, height)
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
    short_edge = min(right - left, bottom - top)
    if not short_edge >= 1:
        raise ValueError("its bounding box is outside the image")
    x, y = (0, 0) if squash else ((right - left - short_edge) / 2, (bottom - top - short_edge) / 2)
    return left + x, top + y, right - x, bottom - y


@contextmanager
def _open_image(source: Path | ImageSource) -> Iterator[Image.Image]:
    """Yield the image without decoding it. Any exception in the block is converted to BadImageError."""
    try:
        if isinstance(source, np.ndarray):
            image = Image.fromarray(source)
        else:
            image = Image.open(source if isinstance(source, Path) else _get_input(source), formats=_IMAGE_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise BadImageError(source, f"over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadImageError(source, f"not an image in a supported format ({', '.join(_IMAGE_FORMATS)})") from None
    except Exception as error:  # On a damaged file, Pillow's decoders raise many exception types.
        raise BadImageError(source, f"unreadable image ({error})") from None


def _get_input(image_file: ImageFile) -> str | io.BytesIO:
    """Return the path of a whole file, or the bytes of an archive member."""
    if image_file.size is None:
        return image_file.path
    with Path(image_file.path).open("rb") as archive:
        archive.seek(image_file.offset)
        return io.BytesIO(archive.read(image_file.size))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip high-bit-depth grayscale values at 255.
        gray = np.nan_to_num(np.asarray(image, np.float32))
        white_level = 65535 if image.mode.startswith("I;16") or gray.max() > 255 else 255 if gray.max() > 1 else 1
        image = Image.fromarray((gray * (255 / white_level)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
