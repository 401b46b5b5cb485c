"""Each directory here was written by the release that introduced its format. Never regenerate one."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image

import hdgan
from hdgan.evaluation import result
from hdgan.inference import serialization
from hdgan.runtime.compose import flatten_dict
from hdgan.runtime.distributed import DistributedContext
from hdgan.runtime.files import read_json, read_yaml
from hdgan.runtime.hardware import Hardware
from hdgan.training import migration
from hdgan.training.config import RunConfig
from hdgan.training.run import RunDirectory
from hdgan.training.trainer import Trainer
from tests.helpers import FORMAT_DIRECTORIES, read_metrics_rows, to_array

FAST_RUN = FORMAT_DIRECTORIES[0] / "fast_run"  # Has feature critics and SOAP state.
parametrize_formats = pytest.mark.parametrize("format_directory", FORMAT_DIRECTORIES, ids=lambda path: path.name)


def test_every_format_has_an_example():
    formats = migration.CONFIG_FORMAT, migration.CHECKPOINT_FORMAT, serialization.MODEL_FORMAT, result.RESULT_FORMAT
    assert set(map(str, formats)) <= {path.name for path in FORMAT_DIRECTORIES}


@parametrize_formats
def test_stored_model_generates_the_stored_image(format_directory):
    image = to_array(hdgan.load(format_directory / "run").generate("a red patch"))
    assert abs(image - to_array([Image.open(format_directory / "a_red_patch.png")])).max() <= 1


@parametrize_formats
def test_stored_checkpoint_resumes(format_directory, patch_dataset, run_cli, tmp_path):
    run = shutil.copytree(format_directory / "run", tmp_path / "run")
    run_cli("resume", run, "--data", patch_dataset, "train.max_steps=31")
    assert read_metrics_rows(run)[:-1] == read_metrics_rows(format_directory / "run")
    assert read_metrics_rows(run)[-1]["step"] == 31
    stored_image, resumed_image = (
        to_array(hdgan.load(path).generate("a red patch")) for path in (format_directory / "run", run)
    )
    assert abs(stored_image - resumed_image).mean() < 3


@parametrize_formats
def test_compare_reads_a_stored_result(format_directory, run_cli, tmp_path):
    value = read_json(next(format_directory.glob("run/evaluations/*/*.json")))["metrics"]["agreement"]["value"]
    assert f"{value:.4f}" in run_cli(
        "compare", format_directory / "run", shutil.copytree(format_directory / "run", tmp_path / "copy")
    )


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("*/*run/config.yaml")), ids=lambda path: path.parent.name
)
def test_migrate_config_leaves_no_key_to_its_default(path):
    migrated = migration.migrate_config(read_yaml(path), path)
    assert flatten_dict(RunConfig().to_dict()).keys() <= flatten_dict(migrated).keys()


def test_format_1_model_with_critics_generates_the_same_image():
    image = to_array(hdgan.load(FAST_RUN, "cpu").generate("a red patch"))
    assert abs(image - to_array([Image.open(FAST_RUN.with_suffix(".png"))])).max() <= 1


def test_format_1_checkpoint_restores_critics_and_soap_state():
    run, checkpoint = RunDirectory(FAST_RUN), torch.load(FAST_RUN / "checkpoints" / "step_000000025.pt")
    trainer = Trainer(run.read_config(), 256, Hardware.resolve("cpu", "fp32"), DistributedContext())
    trainer.load_state_dict(run.load_latest_checkpoint())
    loaded = trainer.state_dict()
    assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)
    assert_equal(list(loaded["discriminator"].values()), list(checkpoint["adversary"].values()))
    assert_equal(list(loaded["ema"].values()), list(checkpoint["average"].values()))
    for old_name, new_name in (("generator", "generator"), ("adversary", "discriminator")):
        assert_equal(loaded[f"{new_name}_adam"]["state"], checkpoint[f"{old_name}_adam"]["state"])
        assert len(loaded[f"{new_name}_soap"]["state"]) == len(checkpoint[f"{old_name}_soap"]["state"]) > 0
        for index, entry in checkpoint[f"{old_name}_soap"]["state"].items():
            for name, value in entry.items():
                assert_equal(
                    loaded[f"{new_name}_soap"]["state"][index][migration.FORMAT_1_SOAP_STATE.get(name, name)], value
                )


def test_format_1_run_with_critics_resumes(patch_dataset, run_cli, tmp_path):
    run = shutil.copytree(FAST_RUN, tmp_path / "run")
    run_cli("resume", run, "--data", patch_dataset, "train.max_steps=26")
    assert read_metrics_rows(run)[-1]["step"] == 26
    assert read_yaml(run / "config.yaml")["format"] == migration.CONFIG_FORMAT
    stored_image, resumed_image = (to_array(hdgan.load(path).generate("a red patch")) for path in (FAST_RUN, run))
    assert abs(stored_image - resumed_image).mean() < 5


def test_format_1_run_with_critics_continues_under_its_original_command(train_model, tmp_path):
    run = shutil.copytree(FAST_RUN, tmp_path / "run")
    train_model(run, "--resume", "recipe=fast", "model.width=32", "model.halve_at=[16]", "train.max_steps=26")
    assert read_metrics_rows(run)[-1]["step"] == 26
    assert RunDirectory(run).read_config().recipe == RunDirectory(FAST_RUN).read_config().recipe


def test_newer_config_format_is_rejected(run_cli, tmp_path):
    (tmp_path / "config.yaml").write_text("format: 99")
    assert "upgrade" in run_cli("resume", tmp_path, expect_error=True)


def test_format_1_run_and_model_keep_their_splits_and_batches():
    config = RunDirectory(FORMAT_DIRECTORIES[0] / "run").read_config()
    assert (config.data.reader_version, config.text.truncate, config.train.flip_directional) == (1, True, True)
    model = hdgan.load(FORMAT_DIRECTORIES[0] / "run", "cpu")
    assert (model.data.reader_version, len(model.training_hashes)) == (1, 0)


def test_train_resume_keeps_the_batches_of_a_format_1_run(train_model, tmp_path):
    overrides = ["data.reader_version=1", "text.truncate=true", "train.flip_directional=true"]
    train_model(train_model(tmp_path, "train.max_steps=1", *overrides), "--resume", "train.max_steps=2")
    assert RunDirectory(tmp_path).read_config().train.flip_directional
    assert read_metrics_rows(tmp_path)[-1]["step"] == 2
