"""Predefined and sampled splits, duplicates, and the overlap check."""

import shutil

import numpy as np
import pytest

from hdgan.data.dataset import NO_HASHES
from hdgan.data.overlap import check_reference_overlap
from hdgan.data.subsets import sample_split
from hdgan.runtime.errors import UserError


@pytest.fixture
def write_directories(write_file):
    """Write distinct images with sidecar files, given their count in each directory."""

    def write_test_files(counts):
        for seed, directory in enumerate(name for name, count in counts.items() for _ in range(count)):
            write_file(f"{directory}/{seed}.png", seed)
            write_file(f"{directory}/{seed}.txt", f"image {seed}")

    return write_test_files


def count_images(dataset):
    return len(dataset.train), len(dataset.val or ()), len(dataset.test)


@pytest.mark.parametrize(
    ("counts", "expected", "classes"),
    [
        ({"train": 3, "val": 1, "test": 2}, (3, 1, 2), []),
        ({"train": 3, "validation": 2}, (3, 0, 2), []),
        ({"train_images": 3, "test_images": 2}, (3, 0, 2), []),
        ({"images": 3, "testImages": 2}, (3, 0, 2), []),
        ({"train/train": 2, "train/car": 1, "test/train": 1}, (3, 0, 1), ["car", "train"]),
        ({"train/train": 2, "train/val": 1, "test/test": 1}, (2, 1, 1), []),
        ({"test_tube": 2, "train": 1, "car": 1}, (4, 0, 0), ["car", "test_tube", "train"]),
    ],
)
def test_directories_define_splits_and_classes(write_directories, load_dataset, counts, expected, classes):
    write_directories(counts)
    dataset = load_dataset(test_share=0)
    assert (count_images(dataset), dataset.classes) == (expected, classes)


@pytest.mark.parametrize("table", [None, "file_name\n0.png\n1.png", "file_name,text\n0.png,\n1.png,"])
def test_test_split_without_captions_is_skipped(write_file, load_dataset, table):
    for seed in range(12):
        write_file(f"train/{seed - 2}.png" if seed > 1 else f"test/{seed}.png", seed)
    write_file("train/metadata.csv", "file_name,text\n" + "".join(f"{index}.png,red\n" for index in range(10)))
    if table:
        write_file("test/metadata.csv", table)
    dataset = load_dataset()
    assert (count_images(dataset), len(dataset.skipped_images)) == ((9, 0, 1), 2)


def test_split_lists_define_splits(write_sidecars, write_file, load_dataset):
    write_sidecars(6, "images")
    for name, content in {"trainImages": "0.png\n1.png 3\r\n", "dev": "images/2", "test": "3\n4\n"}.items():
        write_file(f"lists/{name}.txt", content)
    dataset = load_dataset()
    assert [split.names for split in dataset.splits] == [["0.png", "1.png"], ["2.png"], ["3.png", "4.png"]]
    assert dataset.skipped_images == ["images/5.png: not in any split list"]


def test_val_fraction_leaves_the_test_split_unchanged(write_sidecars, load_dataset):
    write_sidecars(20)
    default, dataset = load_dataset(), load_dataset(val_fraction=0.25)
    assert default.val is None
    assert (count_images(dataset), dataset.test.key) == ((13, 5, 2), default.test.key)
    assert sorted(dataset.train.names + dataset.val.names) == sorted(default.train.names)


def test_val_fraction_samples_a_predefined_training_split(write_directories, load_dataset):
    write_directories({"train": 10, "test": 3})
    assert count_images(load_dataset(val_fraction=0.2)) == (8, 2, 3)


def test_sampled_splits_keep_duplicates_in_one_split(write_sidecars, root, load_dataset):
    write_sidecars(20)
    for path in list(root.iterdir()):
        shutil.copyfile(path, path.with_stem(f"{path.stem} - Copy"))
    dataset = load_dataset(test_share=0.3, val_fraction=0.2)
    assert (count_images(dataset), dataset.duplicate_count) == ((20, 8, 12), 20)
    assert sum(len(set(split.image_hashes)) for split in dataset.splits) == 20


def test_published_split_applies_only_to_its_dataset(write_file, load_dataset):
    for seed in range(10):
        write_file(f"jpg/image_{seed:05}.jpg", seed)
        write_file(f"text_c10/class_{20 + seed % 2:05}/image_{seed:05}.txt", "a shape")
    assert count_images(load_dataset()) == (9, 0, 1)
    assert count_images(load_dataset(layout="flowers")) == (5, 0, 5)
    assert count_images(load_dataset(reader_version=1)) == (5, 0, 5)
    write_file("test.txt", "image_00000\nimage_00001")
    dataset = load_dataset()
    assert (count_images(dataset), dataset.classes) == ((8, 0, 2), ["class_00020", "class_00021"])


def test_cub_split_applies_only_to_cub(write_file, load_dataset):
    for seed in range(4):
        write_file(f"CUB_200_2011/images/001.Chair/{seed}.jpg", seed)
        write_file(f"text_c10/001.Chair/{seed}.txt", "a chair")
    for name, value in {"images": "001.Chair/{}.jpg", "image_class_labels": "1", "bounding_boxes": "0 0 9 9"}.items():
        write_file(f"CUB_200_2011/{name}.txt", "".join(f"{seed} {value.format(seed)}\n" for seed in range(4)))
    assert count_images(load_dataset(test_share=0.25)) == (3, 0, 1)


def test_overlap_check_rejects_training_images(write_directories, root, load_dataset):
    write_directories({"cat": 10, "dog": 10})
    dataset = load_dataset()
    hashes = dataset.train.image_hashes
    check_reference_overlap(hashes, dataset.test, dataset)
    half_test_dataset = load_dataset(test_share=0.5, fit="squash")
    check_reference_overlap(NO_HASHES, half_test_dataset.test, half_test_dataset)
    with pytest.raises(UserError, match="8 of the 10 reference images"):
        check_reference_overlap(hashes, half_test_dataset.test, half_test_dataset)
    (root / "cat").rename(root / "cats")
    (root / "dog").rename(root / "dogs")
    renamed = load_dataset()
    with pytest.raises(UserError, match="of the 2 reference images"):
        check_reference_overlap(hashes, renamed.test, renamed)


def test_overlap_check_tolerates_few_duplicates_in_a_predefined_split(write_directories, write_file, load_dataset):
    write_directories({"train": 3, "test": 20})
    write_file("test/3.png", 0)
    dataset = load_dataset()
    assert (count_images(dataset), dataset.duplicate_count) == ((3, 0, 20), 1)
    check_reference_overlap(dataset.train.image_hashes, dataset.test, dataset)
    with pytest.raises(UserError, match="1 of the 20"):  # Not a duplicate within this dataset.
        check_reference_overlap(np.array(dataset.test.image_hashes[:1]), dataset.test, dataset)
    write_file("test/4.png", 1)
    dataset = load_dataset()
    with pytest.raises(UserError, match="2 of the 20"):
        check_reference_overlap(dataset.train.image_hashes, dataset.test, dataset)


def test_sample_split_keeps_images_with_their_captions(write_sidecars, load_dataset):
    write_sidecars(10)
    split = load_dataset(test_share=0).train
    sample = sample_split(split, 4)
    assert sample.names == ["0.png", "3.png", "6.png", "9.png"]
    assert sample.captions[sample.caption_offsets[1] : sample.caption_offsets[2]] == ["picture 3", "number 3"]
    np.testing.assert_equal(sample.images[1], split.images[3])
    assert sample.key != split.key
