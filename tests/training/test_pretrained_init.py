"""Runs that start from a trained model."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hdgan
from hdgan.models.generator import Generator
from hdgan.training.loss import upsampled_l1_loss
from tests.helpers import TINY_OVERRIDES, make_config, read_metrics_rows, read_weight_bytes, to_array

SMALL_RUN_OVERRIDES = ["evaluate.metrics=[]", "train.batch_size=2", "log.every_steps=1"]


def generate_side_outputs(directory):
    model = hdgan.load(directory, precision="fp32")
    return next(model.iter_images(model.encode("red")))


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_grow_freezes_the_lower_scales_and_resumes_without_its_source(
    trained_run, patch_dataset, run_cli, tmp_path, recipe
):
    source, uninterrupted_run, resumed_run = (
        shutil.copytree(trained_run / "model", tmp_path / "source"),
        tmp_path / "uninterrupted",
        tmp_path / "resumed",
    )
    arguments = [
        "--data",
        patch_dataset,
        "--from",
        source,
        "--grow",
        f"recipe={recipe}",
        *SMALL_RUN_OVERRIDES,
        "train.max_steps=4",
    ]
    run_cli("train", "--out", uninterrupted_run, *arguments, "checkpoint.every_steps=2")
    *lower, top = generate_side_outputs(uninterrupted_run)
    assert top.size == (32, 32)
    assert [image.tobytes() for image in lower] == [i.tobytes() for i in generate_side_outputs(trained_run)]
    assert "g_l1" in read_metrics_rows(uninterrupted_run)[0]["losses"]
    assert "d_pair_16" not in read_metrics_rows(uninterrupted_run)[0]["losses"]

    shutil.rmtree(source)
    (shutil.copytree(uninterrupted_run, resumed_run) / "checkpoints" / "step_000000004.pt").unlink()
    run_cli("resume", resumed_run)
    assert read_weight_bytes(resumed_run) == read_weight_bytes(uninterrupted_run)
    assert read_metrics_rows(resumed_run) == read_metrics_rows(uninterrupted_run)
    run_cli("train", "--out", resumed_run, "--resume", *arguments)
    assert read_weight_bytes(resumed_run) == read_weight_bytes(uninterrupted_run)


def test_fine_tuning_starts_from_the_source_weights(trained_run, patch_dataset, run_cli, tmp_path):
    run_cli(
        "train",
        "--data",
        patch_dataset,
        "--out",
        tmp_path,
        "--from",
        trained_run,
        *SMALL_RUN_OVERRIDES,
        "recipe=paper",
        "train.max_steps=1",
    )
    tuned_weights, source_weights = (
        dict(hdgan.load(directory).generator.named_parameters()) for directory in (tmp_path, trained_run)
    )
    torch.testing.assert_close(tuned_weights, source_weights, atol=1e-4, rtol=0)
    assert read_weight_bytes(tmp_path) != read_weight_bytes(trained_run)
    assert torch.equal(*(hdgan.load(directory).encode("red") for directory in (tmp_path, trained_run)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.width=64"], "model.width=16"),
        (["model.width=256"], "model.width=16"),
        (["model.modulation=true"], "model.modulation=False"),
        (["model=small"], "model.scales"),
        (["text=minilm"], "text=word"),
        (["text=char_cnn_rnn"], "text=word"),
        (["text.name=someone/else"], "Omit `text.name`"),
        (["model=paper512"], "model.scales"),
    ],
)
def test_fine_tuning_rejects_settings_that_conflict_with_the_source(
    trained_run, patch_dataset, run_cli, tmp_path, arguments, message
):
    assert message in run_cli(
        "train", "--data", patch_dataset, "--out", tmp_path, "--from", trained_run, *arguments, expect_error=True
    )


def test_paper512_requires_a_source_model(patch_dataset, run_cli, tmp_path):
    assert "--from" in run_cli("train", "--data", patch_dataset, "--out", tmp_path, "model=paper512", expect_error=True)


def test_second_stage_has_the_widths_of_the_paper():
    with torch.device("meta"):
        stage = Generator(make_config("model=paper").model.with_added_stage(), 1024).stages["512"]
    assert [list(p.shape[:2]) for p in stage.parameters() if p.ndim == 4] == [[64, 64]] * 4 + [[32, 64]]


def test_residual_stage_initially_equals_bicubic_upsampling():
    generator = Generator(make_config(*TINY_OVERRIDES).model.with_added_stage(residual=True), 5)
    *_, lower, top = generator(torch.randn(2, 5), torch.randn(2, 16))[0]
    torch.testing.assert_close(top, F.interpolate(lower, (32, 32), mode="bicubic").clamp(-1, 1))


def test_upsampled_l1_loss_is_zero_for_bilinear_upsampling():
    lower = torch.rand(2, 3, 4, 4)
    top = F.interpolate(lower, (8, 8), mode="bilinear")
    assert upsampled_l1_loss(lower, top) == 0
    assert upsampled_l1_loss(lower, top + 0.25) == pytest.approx(0.25)


@pytest.mark.slow
def test_paper512_trains_resumes_and_generates(run_cli, patch_dataset, tmp_path):
    first_stage_run, second_stage_run = tmp_path / "256", tmp_path / "512"
    common_arguments = ["--data", patch_dataset, *SMALL_RUN_OVERRIDES, "recipe=paper", "train.max_steps=1"]
    run_cli(
        "train",
        "--out",
        first_stage_run,
        *common_arguments,
        "model=paper",
        "text=word",
        "text.features=pixels",
        "text.steps=2",
    )
    run_cli("train", "--out", second_stage_run, *common_arguments, "model=paper512", "--from", first_stage_run)
    run_cli("resume", second_stage_run, "train.max_steps=2")
    *_, lower, top = generate_side_outputs(second_stage_run)
    assert top.size == (512, 512)
    assert len(read_metrics_rows(second_stage_run)) == 2
    np.testing.assert_equal(to_array([lower]), to_array(generate_side_outputs(first_stage_run)[-1:]))


def test_grow_runs_in_fp16_without_a_trainable_soap_parameter(trained_run, patch_dataset, run_cli, tmp_path):
    overrides = [
        *SMALL_RUN_OVERRIDES,
        "recipe=paper",
        "recipe.soap_rate=1e-3",
        "train.precision=fp16",
        "train.max_steps=1",
    ]
    run_cli("train", "--data", patch_dataset, "--out", tmp_path / "grown", "--from", trained_run, "--grow", *overrides)
    assert generate_side_outputs(tmp_path / "grown")[-1].size == (32, 32)
