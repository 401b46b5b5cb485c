import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from hdgan.cli import main
from hdgan.data.captions import MAX_CAPTION_CHARACTERS, clean_caption
from hdgan.data.config import DataConfig
from hdgan.runtime.cache import compute_hash
from hdgan.runtime.errors import UserError


def test_clean_caption_normalizes_whitespace_and_accents():
    assert clean_caption(" a\ufffd\ufffdred\n cafe\u0301\x00 ") == "a red café"


def test_dataset_key_depends_on_content_and_settings(write_sidecars, write_file, load_dataset, root):
    write_sidecars(10, "first")
    first = load_dataset("first")
    shutil.copytree(root / "first", root / "copy", copy_function=shutil.copyfile)
    assert load_dataset("copy").train.images.filename == first.train.images.filename

    keys = [first.key, *(load_dataset("first", **setting).key for setting in ({"fit": "squash"}, {"test_share": 0.5}))]
    assert load_dataset("first", margin=False).train.images.shape == (9, 16, 16, 3)
    write_file("first/0.png", 99)
    keys.append(load_dataset("first").key)
    write_file("first/0.txt", "another caption")
    assert len({*keys, load_dataset("first").key}) == 5


def test_default_settings_hash_as_parsed_ones_do():
    defaults = DataConfig().model_dump()
    assert compute_hash(defaults) == compute_hash(DataConfig.parse(defaults, "test").model_dump())


def test_prepare_skips_and_reports_invalid_records(write_sidecars, write_file, load_dataset, root):
    write_sidecars(80)
    write_file("1.png", (root / "1.png").read_bytes()[:200])
    write_file("2.txt", " \n")
    write_file("3.txt", "x" * (MAX_CAPTION_CHARACTERS + 1))
    (root / "4.txt").unlink()
    dataset = load_dataset()
    assert sorted(line.partition(":")[0] for line in dataset.skipped_images) == ["1.png", "2.png", "3.png", "4.png"]
    assert len(dataset.train) + len(dataset.test) == 76
    for name, first in zip(dataset.train.names, dataset.train.caption_offsets, strict=False):
        assert dataset.train.captions[first] == f"picture {name[:-4]}"

    write_file("5.png", "not an image")
    with pytest.raises(UserError, match="More than 5% of the 80 images"):
        load_dataset()


def test_prepare_keeps_a_single_image_for_training(write_sidecars, load_dataset):
    write_sidecars(1)
    dataset = load_dataset(test_share=0.9)
    assert (dataset.test.images.shape, dataset.test.caption_offsets.tolist(), dataset.train.labels) == (
        (0, 18, 18, 3),
        [0],
        None,
    )


def test_prepare_ignores_run_directories(write_sidecars, write_file, load_dataset):
    write_sidecars(3)
    original_key = load_dataset().key
    write_file("runs/a/provenance.json", "{}"), write_file("runs/a/samples/0.png", 0)
    assert load_dataset().key == original_key


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
def test_prepare_follows_symlinks_except_cycles(write_sidecars, load_dataset, root):
    write_sidecars(3, "disk")
    (root / "data").mkdir()
    (root / "data/images").symlink_to(root / "disk")
    (root / "disk/again").symlink_to(root / "disk")
    assert len(load_dataset("data").train) == 3


def test_prepare_runs_concurrently_without_importing_torch(write_sidecars, root):
    write_sidecars(40)
    script = (
        "import sys; from hdgan.data.prepare import DataConfig, prepare_dataset\n"
        "print(prepare_dataset(DataConfig(path=sys.argv[1]), 16).key); assert 'torch' not in sys.modules"
    )
    runs = [subprocess.Popen([sys.executable, "-c", script, root], stdout=subprocess.PIPE) for _ in range(2)]
    assert len({run.communicate()[0] for run in runs}) == 1
    assert [run.returncode for run in runs] == [0, 0]


def test_prepare_and_cache_commands_report_and_clear_entries(write_sidecars, root, tmp_path, monkeypatch, capsys):
    cache = tmp_path / "cache"
    monkeypatch.setenv("HDGAN_CACHE", str(cache))
    write_sidecars(10)
    main(["prepare", str(root), "data=folder", "data.test_share=0.2", "--json"])
    summary = json.loads(capsys.readouterr().out)
    expected = {"layout": "folder", "train_images": 8, "test_images": 2, "captions": 20, "skipped": 0}
    assert summary.items() >= expected.items()
    with Image.open(summary["sheet"]) as sheet:
        assert np.asarray(sheet).std() > 0
    main(["prepare", str(root)])
    assert "train images      9" in capsys.readouterr().out

    (cache / "images/unrelated").mkdir()
    main(["cache"])
    assert "images           2 entries" in capsys.readouterr().out
    main(["cache", "clear"])
    assert [path.name for path in cache.glob("*/*") if path.is_dir()] == ["unrelated"]
