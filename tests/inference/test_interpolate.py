import numpy as np
import pytest
from PIL import Image, ImageSequence

import hdgan
from hdgan.inference.interpolation import interpolate, write_interpolation
from tests.helpers import to_array


def are_images_close(actual, expected):
    return abs(to_array([actual]) - to_array([expected])).max() <= 1


def test_interpolate_between_captions_keeps_the_noise_constant(trained_run):
    model, captions = hdgan.load(trained_run), ["red", "green", "blue"]
    rows = interpolate(model, model.encode(captions), steps=3, n=2, seed=4)
    assert [len(row) for row in rows] == [5, 5]
    for frame_index, caption in zip((0, 2, 4), captions, strict=True):
        assert all(
            map(are_images_close, (row[frame_index] for row in rows), model.generate(caption, n=2, seed=4), strict=True)
        )
    mean_embedding = model.encode(captions[:2]).mean(0, keepdim=True)
    assert are_images_close(rows[0][1], next(model.iter_images(mean_embedding, seed=4))[-1])


def test_interpolate_with_one_caption_varies_the_noise(trained_run):
    model = hdgan.load(trained_run)
    ((first, middle, last),) = interpolate(model, model.encode("red"), steps=3)
    assert all(map(are_images_close, (first, last), model.generate("red", n=2), strict=True))
    assert not are_images_close(middle, first)
    assert not are_images_close(middle, last)


@pytest.mark.parametrize("name", ["a.gif", "a.WEBP"])
def test_interpolate_animation_plays_forward_and_backward(trained_run, run_cli, tmp_path, name):
    run_cli("interpolate", trained_run, "red", "--steps", 4, "--out", tmp_path / name)
    assert Image.open(tmp_path / name).n_frames == 6


def test_interpolate_does_not_overwrite_a_file(trained_run, run_cli, tmp_path):
    arguments = "interpolate", trained_run, "red", "blue", "-n", 2, "--out", tmp_path / "grid.png"
    run_cli(*arguments)
    width, height = Image.open(tmp_path / "grid.png").size
    assert (width // 16, height // 16) == (8, 2)
    assert "already exists" in run_cli(*arguments, expect_error=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--steps", 1], "2 or more"), (["--steps", 10**12], "limit"), (["--truncation", "nan"], "truncation")],
)
def test_interpolate_rejects_invalid_arguments(trained_run, run_cli, tmp_path, arguments, message):
    assert message in run_cli(
        "interpolate", trained_run, "red", "--out", tmp_path / "a.png", *arguments, expect_error=True
    )
    assert not list(tmp_path.iterdir())


def test_truncation_reduces_diversity(trained_run):
    model = hdgan.load(trained_run)
    pixel_stds = [to_array(model.generate("red", n=16, truncation=value)).std(0).mean() for value in (0, 0.5, 1)]
    assert pixel_stds[0] < 0.1 < pixel_stds[1] < pixel_stds[2]
    np.testing.assert_equal(to_array(model.generate("red", truncation=1)), to_array(model.generate("red")))


def test_write_interpolation_keeps_a_gifs_colors(tmp_path):
    gradient = Image.linear_gradient("L")
    frames = [Image.merge("RGB", (gradient, gradient.rotate(angle), gradient.rotate(180))) for angle in (90, 270)]
    write_interpolation([frames], tmp_path / "frames.gif")
    decoded = [frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(tmp_path / "frames.gif"))]
    assert abs(to_array(decoded) - to_array(frames)).mean() < 5
