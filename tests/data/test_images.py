import numpy as np
import pytest
from PIL import Image, ImageOps

from hdgan.data import images
from hdgan.data.images import load_rgb_image, load_square_image
from hdgan.runtime.errors import UserError
from hdgan.runtime.visualization import render_captioned_grid

GRAY_IMAGE = Image.new("RGB", (40, 30), (102, 102, 102))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("gray.jpg", GRAY_IMAGE.convert("L")),
        ("cmyk.jpg", GRAY_IMAGE.convert("CMYK")),
        ("palette.gif", GRAY_IMAGE.convert("P")),
        ("alpha.webp", Image.new("RGBA", (40, 30), (0, 0, 0, 153))),
        ("alpha.png", Image.new("LA", (40, 30), (0, 153))),
        ("deep.png", Image.fromarray(np.full((30, 40), 102 * 257, np.uint16))),
        ("deep.tiff", Image.fromarray(np.full((30, 40), 102 * 257, np.uint16))),
        ("float.tiff", Image.new("F", (40, 30), 0.4)),
    ],
)
def test_image_loading_converts_every_mode_to_rgb(tmp_path, name, image):
    image.save(tmp_path / name)
    for result in (load_rgb_image(tmp_path / name), load_square_image(tmp_path / name, 8)):
        assert result.mode == "RGB"
        assert np.abs(np.asarray(result, int) - 102).max() <= 2


@pytest.mark.parametrize("extension", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", [0, 3, 6])
def test_load_square_image_applies_orientation_and_matches_imageops_fit(tmp_path, extension, orientation):
    path, exif = tmp_path / f"photo.{extension}", Image.Exif()
    exif[0x0112] = orientation
    colors = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    original = Image.fromarray(colors).resize((301, 203))
    original.save(path, exif=exif, **({} if extension == "tiff" else {"quality": 95}))
    upright = original.rotate({0: 0, 3: 180, 6: -90}[orientation], expand=True)
    assert load_rgb_image(path).size == upright.size
    for squash, expected in ((False, ImageOps.fit(upright, (20, 20))), (True, upright.resize((20, 20)))):
        assert np.abs(np.asarray(load_square_image(path, 20, squash), int) - np.asarray(expected)).mean() < 2


def test_open_rgb_rejects_oversized_images_and_other_formats(tmp_path, monkeypatch):
    GRAY_IMAGE.save(tmp_path / "disguised.png", "EPS")
    with pytest.raises(UserError, match="not an image in a supported format"):
        load_rgb_image(tmp_path / "disguised.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    GRAY_IMAGE.save(tmp_path / "large.png")
    with pytest.raises(UserError, match=r"large\.png: over the limit of 1,000 pixels"):
        load_rgb_image(tmp_path / "large.png")


def test_captioned_grid_accepts_mixed_sizes_and_truncates_captions():
    short_caption_grid = render_captioned_grid([("é", [GRAY_IMAGE, GRAY_IMAGE.resize((64, 64))])] * 3, columns=2)
    long_caption_grid = render_captioned_grid(
        [("word " * 400, [GRAY_IMAGE]), ("x" * 2000, [GRAY_IMAGE.resize((64, 64))]), ("", [])], columns=2
    )
    assert short_caption_grid.width == long_caption_grid.width
    assert short_caption_grid.height < long_caption_grid.height < 400
