import numpy as np
import pytest
from PIL import Image

from hdgan.data.config import DataConfig
from hdgan.data.prepare import prepare_dataset


@pytest.fixture
def root(tmp_path):
    return tmp_path / "my données"


@pytest.fixture
def write_file(root):
    """Write a file of the dataset: text, bytes, or for an integer the random image with that seed."""

    def write_test_files(name, content):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            Image.fromarray(np.random.default_rng(content).integers(256, size=(30, 40, 3), dtype=np.uint8)).save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_test_files


@pytest.fixture
def load_dataset(root):
    return lambda subdirectory="", **settings: prepare_dataset(
        DataConfig(path=str(root / subdirectory), **settings), 16
    )


@pytest.fixture
def write_sidecars(write_file):
    """Write images with sidecar caption files."""

    def write_test_files(count, directory="."):
        for index in range(count):
            write_file(f"{directory}/{index}.png", index)
            write_file(f"{directory}/{index}.txt", f"picture {index}\nnumber {index}\n")

    return write_test_files


@pytest.fixture
def write_images(write_file):
    """Write distinct images with the given names."""

    def write_test_files(*names):
        for seed, name in enumerate(names):
            write_file(name, seed)

    return write_test_files


@pytest.fixture
def read_captions(load_dataset):
    """Prepare the dataset, and return the captions of each image by split and name."""

    def read_dataset_captions(**settings):
        dataset = load_dataset(**{"test_share": 0, **settings})
        splits = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
        return {
            split_name: {
                name: split.captions[start:end]
                for name, start, end in zip(split.names, split.caption_offsets, split.caption_offsets[1:], strict=False)
            }
            for split_name, split in splits.items()
            if split
        }

    return read_dataset_captions
