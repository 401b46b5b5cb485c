import json
import os
import shutil
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

from hdgan.evaluation import reference
from hdgan.evaluation.config import EvaluationConfig
from hdgan.evaluation.evaluate import evaluate
from hdgan.evaluation.features import FeatureExtractor
from hdgan.evaluation.image_set import ImageSet
from hdgan.evaluation.registry import DEFAULT_METRICS
from hdgan.evaluation.samples import select_caption_indices
from hdgan.inference.serialization import load_model
from hdgan.runtime.hardware import Hardware
from tests.helpers import read_directory_contents

CPU = Hardware.resolve("cpu", "fp32")
TEST_SPLIT_OVERRIDE = "data.test_share=0.4"


@pytest.fixture
def image_directory(tmp_path):
    """Twelve images with no manifest."""
    (tmp_path / "images").mkdir()
    for index in range(12):
        Image.new("RGB", (32, 32), (20 * index, 90, 0)).save(tmp_path / "images" / f"{index:02}.png")
    return tmp_path / "images"


def get_values(result):
    return {name: score.value for name, score in result.metrics.items()}


def test_evaluate_scores_a_model_and_its_images_equally(pattern_run, pattern_dataset, run_cli, tmp_path):
    model_result = json.loads(run_cli("evaluate", pattern_run, "--json"))
    assert list(model_result["metrics"]) == list(DEFAULT_METRICS)
    assert not model_result["skipped"]
    for name, score in model_result["metrics"].items():
        assert score["low"] <= score["value"] <= score["high"]
        assert bool(score["real"]) == (name != "agreement")
    assert model_result["metrics"]["is_fitted"]["details"]["held_out_accuracy"] > 0.9
    assert set(model_result["metrics"]["ms_ssim_class"]["details"]["classes"]) == {"red", "green", "blue"}
    assert Image.open(model_result["metrics"]["copying"]["details"]["picture"]).width > 256
    assert len(model_result["protocol"]["metrics"]["fid"]["revision"]) == 40

    run_cli(
        "generate", pattern_run, "--data", pattern_dataset, "--out", tmp_path / "samples", "--side-outputs", "--grid"
    )
    original_contents = read_directory_contents(tmp_path / "samples")
    images_result = json.loads(
        run_cli("evaluate", tmp_path / "samples", "--data", pattern_dataset, TEST_SPLIT_OVERRIDE, "--json")
    )
    assert list(images_result["skipped"]) == ["agreement"]
    assert read_directory_contents(tmp_path / "samples") == original_contents
    del model_result["protocol"]["metrics"]["agreement"]
    assert images_result["protocol"] == model_result["protocol"]
    for name, score in images_result["metrics"].items():
        assert score["value"] == pytest.approx(model_result["metrics"][name]["value"], rel=1e-3, abs=1e-4)


def test_evaluate_extracts_features_once_and_caches_real_ones(
    pattern_run, dataset, stub_backbones, monkeypatch, tmp_path
):
    monkeypatch.setenv("HDGAN_CACHE", str(tmp_path / "cold"))
    model, config = load_model(pattern_run, CPU), EvaluationConfig(samples=100)
    state = torch.get_rng_state()
    first_result = evaluate(model, dataset, config, CPU)
    test_count, train_count = len(dataset.test), len(dataset.train)
    assert stub_backbones == {
        "inception": 100 + test_count + 100,
        "dino": 100 + test_count + 100,
        "inception_resnet": 100 + test_count + train_count,
        "resnet18": 2 * (100 + test_count + train_count),
    }
    stub_backbones.clear()
    assert evaluate(model, dataset, config, CPU) == first_result
    assert stub_backbones == {"inception": 100, "dino": 100, "inception_resnet": 100, "resnet18": 200}
    assert torch.equal(state, torch.get_rng_state())


def test_evaluate_is_independent_of_batch_size_and_cache(dataset, monkeypatch, tmp_path):
    images = ImageSet(torch.from_numpy(dataset.train.images[:100, :32, :32].copy()).permute(0, 3, 1, 2))
    images.captions = dataset.train.captions[:200:2]
    results = []
    for batch_size in 7, 64:
        monkeypatch.setenv("HDGAN_CACHE", str(tmp_path / str(batch_size)))
        results.append(
            get_values(evaluate(images, dataset, EvaluationConfig(batch_size=batch_size, score_real=False), CPU))
        )
    assert results[0] == pytest.approx(results[1], rel=1e-5)


def test_evaluate_scores_a_side_output_at_its_size(pattern_run, dataset, run_cli):
    result = json.loads(run_cli("evaluate", pattern_run, "--scale", 16, "--metrics", "fid", "--json"))
    assert result["protocol"]["size"] == 16
    result_from_32_px_data = evaluate(
        load_model(pattern_run, CPU), dataset, EvaluationConfig(scale=16, metrics=["fid"]), CPU
    )
    assert result_from_32_px_data.protocol.resizing.endswith("central 32, averaged down to 16")
    assert "from 16, 32" in run_cli("evaluate", pattern_run, "--scale", 64, expect_error=True)


def test_agreement_distinguishes_matching_side_outputs(dataset):
    top = torch.from_numpy(dataset.train.images[:30, :32, :32].copy()).permute(0, 3, 1, 2)
    side_output = torch.nn.functional.avg_pool2d(top.float(), 2).round().byte()
    config = EvaluationConfig(metrics=["agreement"])
    matched, mismatched = (
        evaluate(ImageSet(top, outputs={16: low, 32: top}), dataset, config, CPU).metrics["agreement"]
        for low in (side_output, side_output.flip(0))
    )
    assert matched.value == pytest.approx(1, abs=1e-3)
    assert max(mismatched.value, matched.details["unrelated"]) < 0.5


def test_evaluate_marks_networks_used_in_training(pattern_run, dataset):
    model = load_model(pattern_run, CPU)
    model.trained_against = ("resnet18",)
    scores = evaluate(model, dataset, EvaluationConfig(metrics=["copying", "fid"]), CPU).metrics
    assert scores["copying"].trained_against
    assert not scores["fid"].trained_against


def test_select_caption_indices_cycles_through_the_images(dataset):
    count = len(dataset.test)
    indices = select_caption_indices(dataset.test, 2 * count + 3)
    assert sorted(indices[: 2 * count]) == list(range(2 * count))
    assert len(set(dataset.test.labels[indices[2 * count :] // 2])) == 3


def test_evaluate_reports_why_metrics_are_skipped(image_directory, pattern_dataset, stub_backbones, run_cli):
    output = run_cli("evaluate", image_directory, "--data", pattern_dataset)
    assert "No fid: it needs at least 100 test images, not 30." in output
    assert "No is: it needs at least 100 images, not 12." in output
    assert "\nms_ssim " in output
    assert "No ms_ssim_class: it needs a manifest.jsonl" in output
    assert not stub_backbones
    assert "at least 100" in run_cli(
        "evaluate", image_directory, "--data", pattern_dataset, "--metrics", "fid", expect_error=True
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--metrics", "fid,fidd"], "no metric 'fidd'"),
        (["--samples", 10**12], "samples"),
        (["--samples", 0], "samples"),
        (["--samples", 13], "contains 12 images"),
        (["--seed", -1], "seed"),
        (["--scale", 8], "scale"),
        (["data.fitt=squash"], "Did you mean data.fit?"),
        (["data.test_share=0"], "no test images"),
    ],
)
def test_evaluate_rejects_invalid_options(image_directory, pattern_dataset, run_cli, options, message):
    assert message in run_cli("evaluate", image_directory, "--data", pattern_dataset, *options, expect_error=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("manifest.jsonl", "{", "line 1"),
        ("manifest.jsonl", '[{"file_name": "00.png"}]', "line 1"),
        ("manifest.jsonl", '{"file_name": "00.png", "caption": 3}', "line 1"),
        ("manifest.jsonl", '{"file_name": "00.png", "caption": "a"}', "does not list 01.png"),
        ("05.png", "text", "05.png"),
    ],
)
def test_evaluate_rejects_invalid_files(image_directory, pattern_dataset, run_cli, name, content, message):
    (image_directory / name).write_text(content)
    assert message in run_cli("evaluate", image_directory, "--data", pattern_dataset, expect_error=True)


def test_evaluate_rejects_invalid_directories(image_directory, pattern_dataset, run_cli, tmp_path):
    assert "Pass --data" in run_cli("evaluate", image_directory, expect_error=True)
    assert "does not exist" in run_cli("evaluate", tmp_path / "typo", "--data", pattern_dataset, expect_error=True)
    assert "contains no images" in run_cli("evaluate", tmp_path, "--data", pattern_dataset, expect_error=True)
    Image.new("L", (50, 40)).save(image_directory / "odd.jpg")
    assert "--scale" in run_cli("evaluate", image_directory, "--data", pattern_dataset, expect_error=True)
    assert "13 samples at 32 px" in run_cli("evaluate", image_directory, "--data", pattern_dataset, "--scale", 32)


def test_compare_reads_stored_results(pattern_run, run_cli, tmp_path):
    other_run = shutil.copytree(pattern_run, tmp_path / "other [b]")
    assert "has not been scored" in run_cli("compare", pattern_run, other_run, expect_error=True)
    run_cli("evaluate", pattern_run, "--metrics", "fid")
    run_cli("evaluate", other_run, "--metrics", "fid", "--samples", 100)
    assert "samples is" in run_cli("compare", pattern_run, other_run, expect_error=True)

    # A new metric is merged into the result of its protocol. A new protocol gets its own file.
    run_cli("evaluate", pattern_run, "--metrics", "copying")
    run_cli("evaluate", pattern_run, "--metrics", "kid", "--seed", 1)
    saved_path = tmp_path / "saved.json"
    saved_path.write_text(run_cli("evaluate", other_run, "--metrics", "fid,copying", "--json"))
    assert "fid      within the noise" in run_cli("compare", pattern_run, other_run)
    assert list(json.loads(run_cli("compare", pattern_run, saved_path, "--json"))["rankings"]) == ["fid", "copying"]
    assert len(list(pattern_run.glob("evaluations/*/*-copying.png"))) == 1

    run_cli("resume", pattern_run, "train.max_steps=3")
    assert "has not been scored" in run_cli("compare", pattern_run, other_run, expect_error=True)
    assert "each once" in run_cli("compare", other_run, other_run, expect_error=True)
    assert "not a format 1 result" in run_cli("compare", saved_path, pattern_run / "provenance.json", expect_error=True)


def test_evaluate_checks_the_reference_count_before_the_sample_count(pattern_run, run_cli):
    output = run_cli(
        "evaluate", pattern_run, "--metrics", "fid", "--samples", 12, "--references", 12, expect_error=True
    )
    assert "100 test images, not 12" in output


def test_copying_mirrors_only_the_control_images(pattern_run, dataset, stub_backbones, monkeypatch, tmp_path):
    monkeypatch.setenv("HDGAN_CACHE", str(tmp_path / "cold"))
    monkeypatch.setattr("hdgan.metrics.copying.MAX_TRAINING_CONTROLS", 60)
    evaluate(load_model(pattern_run, CPU), dataset, EvaluationConfig(metrics=["copying"], samples=20), CPU)
    assert stub_backbones == {"resnet18": 2 * (20 + len(dataset.test)) + len(dataset.train) + 60}


@pytest.mark.skipif(os.name != "posix", reason="uses RLIMIT_FSIZE")
@pytest.mark.parametrize(("max_file_bytes", "failed_path"), [(20_000, "cache'"), (400_000, "features.safetensors'")])
def test_evaluate_reports_a_failed_cache_write(
    pattern_run, stub_backbones, run_cli, monkeypatch, tmp_path, max_file_bytes, failed_path
):
    """The smaller limit stops the 307 kB of samples, and the larger one the 480 kB of real features."""
    import resource

    monkeypatch.setenv("HDGAN_CACHE", str(tmp_path / "cache"))
    run_cli("evaluate", pattern_run, "--metrics", "agreement", "--samples", 10)  # Prepares the dataset.
    monkeypatch.setattr(FeatureExtractor, "_compute_features", lambda _, images, spec: torch.rand(len(images), 1000))
    command = "evaluate", pattern_run, "--metrics", "kid", "--samples", 100
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, original_limits[1]))
    try:
        message = run_cli(*command, expect_error=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert "File too large" in message
    assert message.endswith(failed_path)
    assert "kid" in run_cli(*command)


def test_r_precision_embeds_its_distractors_once(pattern_run, dataset, monkeypatch, tmp_path):
    monkeypatch.setenv("HDGAN_CACHE", str(tmp_path / "cold"))
    encoder = reference.build_encoder()
    encoder.encode = Mock(wraps=encoder.encode)
    monkeypatch.setattr(reference, "build_encoder", lambda *_: encoder)
    model, config = (
        load_model(pattern_run, CPU),
        EvaluationConfig(metrics=["r_precision"], samples=50, score_real=False),
    )
    first_result = evaluate(model, dataset, config, CPU)
    encoder.encode.reset_mock()
    assert evaluate(model, dataset, config, CPU) == first_result
    assert [len(call.args[0]) for call in encoder.encode.call_args_list] == [50]
