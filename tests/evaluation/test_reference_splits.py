"""Which images an evaluation compares with, during training and afterwards."""

import json
import shutil

import pytest

import hdgan
from hdgan.cli import main
from hdgan.data.config import DataConfig
from hdgan.data.prepare import prepare_dataset
from hdgan.evaluation.reference import ReferenceData
from hdgan.inference.serialization import TRAINING_HASHES_FILENAME
from tests.helpers import TINY_OVERRIDES, make_train_arguments, write_patch_dataset

EVALUATE_OPTIONS = ["--metrics", "ms_ssim", "--samples", "12", "--device", "cpu"]
ONE_STEP_OVERRIDES = ["train.max_steps=1", "train.device=cpu"]


@pytest.mark.parametrize(("val_fraction", "split_name"), [(0, "train"), (0.25, "val")])
def test_training_never_evaluates_on_the_test_split(
    train_model, patch_dataset, tmp_path, monkeypatch, val_fraction, split_name
):
    used_keys, get_real_images = set(), ReferenceData.get_real_images

    def record_split(self, split, max_count):
        used_keys.add(split.key)
        return get_real_images(self, split, max_count)

    monkeypatch.setattr(ReferenceData, "get_real_images", record_split)
    train_model(
        tmp_path,
        *ONE_STEP_OVERRIDES,
        "evaluate.metrics=[agreement]",
        "evaluate.samples=16",
        f"data.val_fraction={val_fraction}",
    )
    dataset = prepare_dataset(DataConfig(path=str(patch_dataset), val_fraction=val_fraction), 16)
    assert used_keys == {getattr(dataset, split_name).key}
    assert json.loads((tmp_path / "best" / "score.json").read_text())["protocol"]["split"] == split_name


def test_evaluate_split_selects_the_references(train_model, trained_run, run_cli, tmp_path):
    train_model(tmp_path, *ONE_STEP_OVERRIDES, "data.val_fraction=0.25")
    for name, count in (("val", 6), ("test", 2)):
        protocol = json.loads(run_cli("evaluate", tmp_path, "--split", name, *EVALUATE_OPTIONS, "--json"))["protocol"]
        assert (protocol["split"], protocol["references"]) == (name, count)
    assert "data.val_fraction" in run_cli(
        "evaluate", trained_run, "--split", "val", *EVALUATE_OPTIONS, expect_error=True
    )


def test_evaluate_rejects_references_that_were_trained_on(trained_run, run_cli, tmp_path):
    trained_run = shutil.copytree(trained_run, tmp_path / "run")
    assert "10 of the 12 reference images" in run_cli(
        "evaluate", trained_run, "data.test_share=0.5", *EVALUATE_OPTIONS, expect_error=True
    )
    (trained_run / "model" / TRAINING_HASHES_FILENAME).unlink()  # As in a model of format 1.
    assert "ms_ssim" in run_cli("evaluate", trained_run, "data.test_share=0.5", *EVALUATE_OPTIONS)


def test_fine_tuned_model_keeps_the_hashes_of_its_source(trained_run, run_cli, tmp_path):
    data = write_patch_dataset(tmp_path / "data", per_class=12)
    run_cli(
        "train", "--data", data, "--from", trained_run, "--out", tmp_path / "run", *TINY_OVERRIDES, *ONE_STEP_OVERRIDES
    )
    source, tuned = (set(hdgan.load(path, "cpu").training_hashes) for path in (trained_run, tmp_path / "run"))
    assert tuned == source | set(prepare_dataset(DataConfig(path=str(data)), 16).train.image_hashes)
    assert len(source) == 22


def test_train_prints_the_caption_source(patch_dataset, tmp_path, capsys):
    main([*make_train_arguments(str(patch_dataset), str(tmp_path)), *ONE_STEP_OVERRIDES])
    assert "caption_source: *.txt" in capsys.readouterr().err
