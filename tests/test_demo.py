"""Install hdgan as a user would, run the demo with no network, and classify its images."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import hdgan
from hdgan.data.synthetic import BACKGROUND, COLORS, POSITIONS, SHAPE_SIZES, SHAPES

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="assumes a POSIX venv")]
ROOT = Path(__file__).parents[1]
ATTRIBUTE_COMBINATIONS = list(product(SHAPE_SIZES, COLORS, SHAPES, POSITIONS))


def run_subprocess(*arguments, **options):
    process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def install_package(source, directory):
    """Install `source` into a new environment that uses this one's dependencies. Return the command's path."""
    venv.create(directory, symlinks=True)
    python = directory / "bin" / "python"
    run_subprocess(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)
    next(directory.glob("lib/*/site-packages")).joinpath("dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(directory) in run_subprocess(python, "-c", "import hdgan; print(hdgan.__file__)", cwd=directory)
    return directory / "bin" / "hdgan"


def classify_image(image):
    """Return the size, color, shape and position of the object in `image`, from its pixels alone."""
    pixels = np.asarray(image).astype(float)
    mask = np.linalg.norm(pixels - BACKGROUND, axis=2) > 100
    if mask.sum() < 9:
        return (None,) * 4
    rows, columns = (np.flatnonzero(mask.sum(axis) >= 2) for axis in (1, 0))
    box = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    center = np.array([columns[0] + columns[-1] + 1, rows[0] + rows[-1] + 1]) / 2 / len(mask)

    def find_nearest_option(options, value):
        return min(options, key=lambda name: np.linalg.norm(np.subtract(options[name], value)))

    shape = find_nearest_option({"circle": 0.8, "square": 1, "triangle": 0.58}, box.mean())
    size = find_nearest_option(SHAPE_SIZES, box.shape[1] / 2 / len(mask))
    return (
        size,
        find_nearest_option(COLORS, np.median(pixels[mask], axis=0)),
        shape,
        find_nearest_option(POSITIONS, center),
    )


def compute_attribute_accuracies(model):
    images = model.generate([f"a {' '.join(attributes)}" for attributes in ATTRIBUTE_COMBINATIONS])
    return (np.array([classify_image(image) for image in images]) == np.array(ATTRIBUTE_COMBINATIONS)).mean(axis=0)


def test_demo_from_the_wheel_generates_images_that_match_their_captions(tmp_path):
    run_subprocess(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    command = install_package(next(tmp_path.glob("*.whl")), tmp_path / "env")
    offline_environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "no models")}
    grid_path = tmp_path / run_subprocess(command, "demo", cwd=tmp_path, env=offline_environment).strip()
    assert grid_path.suffix == ".png"
    assert grid_path.is_file()
    size_accuracy, color_accuracy, shape_accuracy, position_accuracy = compute_attribute_accuracies(
        hdgan.load(grid_path.parent)
    )
    assert color_accuracy >= 0.95
    assert shape_accuracy >= 0.85
    assert size_accuracy >= 0.85
    assert position_accuracy >= 0.85


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs a git checkout")
def test_install_from_a_git_url_records_the_commit(tmp_path):
    command = install_package(f"git+{ROOT.as_uri()}", tmp_path / "env")
    run_subprocess(command, "demo", "--out", "run", "train.max_steps=2", cwd=tmp_path)
    assert (
        run_subprocess("git", "rev-parse", "HEAD", cwd=ROOT).strip()
        in (tmp_path / "run" / "provenance.json").read_text()
    )
