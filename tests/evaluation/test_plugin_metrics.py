import json

import numpy as np
import pytest
import torch

from hdgan.evaluation.api import evaluate
from hdgan.evaluation.context import MetricUnavailableError
from hdgan.evaluation.registry import register_metric
from hdgan.metrics.estimate import Estimate, estimate_mean
from hdgan.runtime.errors import UserError
from hdgan.runtime.settings import Settings
from tests.helpers import read_metrics_rows

pytestmark = pytest.mark.usefixtures("restore_metrics")


class ChannelSettings(Settings):
    channel: int
    gain: float = 1


def get_brightness(images):
    return torch.cat([batch.float().mean((1, 2, 3)) for batch in images.iter_batches(5)])


def test_plugin_metric_scores_samples_and_real_images(pattern_run, dataset):
    register_metric("brightness")(lambda context: estimate_mean(get_brightness(context.images)))
    result = evaluate(pattern_run, metrics="brightness")
    score = result.metrics["brightness"]
    assert score.low < score.value < score.high
    assert score.real.samples == len(dataset.test)
    assert score.real.value == pytest.approx(dataset.test.get_center_crops(np.arange(len(dataset.test)), 32).mean())


def test_plugin_metric_shares_the_features_of_builtin_metrics(pattern_run, stub_backbones, dataset):
    @register_metric("mean_shift", better="lower", network="inception", baseline_split="train")
    def compute_mean_shift(context):
        assert len(context.get_captions()) == len(context.get_sample_labels()) == len(context.images)
        return (
            context.get_features(context.images).mean(0) - context.get_features(context.reference_images).mean(0)
        ).norm()

    evaluate(pattern_run, metrics="fid")
    stub_backbones.clear()
    result = evaluate(pattern_run, metrics="fid,mean_shift", score_real=False)
    assert stub_backbones == {"inception": len(dataset.test)}
    assert 0 < result.metrics["mean_shift"].value ** 2 <= result.metrics["fid"].value  # FID's first term.
    assert result.protocol.metrics["mean_shift"] == result.protocol.metrics["fid"]


@pytest.mark.parametrize(("better", "expected_order"), [("higher", ["b", "a"]), ("lower", ["a", "b"])])
def test_compare_ranks_a_plugin_metric_without_the_plugin(
    pattern_run, run_cli, restore_metrics, monkeypatch, tmp_path, better, expected_order
):
    values = iter([0.25, 0.75])
    register_metric("custom", better=better, baseline_split=None)(lambda context: next(values))
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        run_cli("evaluate", pattern_run.copy(tmp_path / name), "--metrics", "custom", "--samples", 4)
    restore_metrics()
    assert json.loads(run_cli("compare", "a", "b", "--json"))["rankings"]["custom"]["order"] == expected_order
    output = run_cli("compare", "a", "b")
    assert ["custom", better, "0.2500", "0.7500"] in map(str.split, output.splitlines())
    assert "no significance test" in output
    assert "--plugin" in run_cli("evaluate", "a", "--metrics", "custom", expect_error=True)


@pytest.mark.parametrize(("better", "expected_step"), [("higher", 2), ("lower", 3)])
def test_plugin_metric_selects_the_best_model(train_model, run_cli, restore_metrics, tmp_path, better, expected_step):
    values = iter([2, 3, 1])
    register_metric("custom", better=better)(lambda context: next(values))
    overrides = "evaluate.metrics=[agreement,custom]", "evaluate.best_by=custom", "evaluate.samples=10"
    run = train_model(tmp_path, "train.max_steps=3", "evaluate.every_steps=1", *overrides)
    assert [row["metrics"]["custom"] for row in read_metrics_rows(run)] == [2, 3, 1]
    assert json.loads((run / "best" / "score.json").read_text())["step"] == expected_step
    restore_metrics()
    assert "agreement" in run_cli("evaluate", run, "--metrics", "agreement", "--samples", 10)
    assert "no metric 'custom'" in run_cli("resume", run, "train.max_steps=4", expect_error=True)


def test_plugin_metric_settings_come_from_the_run_and_overrides(train_model, run_cli, tmp_path):
    @register_metric("custom", settings=ChannelSettings)
    def compute_custom(context, settings):
        return settings.channel * settings.gain

    run = train_model(tmp_path / "run", "train.max_steps=1", "+plugins.custom.channel=2")
    command = "evaluate", run, "--metrics", "custom"
    for name, overrides, expected in ("stored", [], 2), ("overridden", ["plugins.custom.gain=3"], 6):
        (tmp_path / name).write_text(output := run_cli(*command, *overrides, "--json"))
        assert json.loads(output)["metrics"]["custom"]["value"] == expected
    assert "custom.settings is" in run_cli("compare", tmp_path / "stored", tmp_path / "overridden", expect_error=True)
    assert "Did you mean plugins.custom.gain?" in run_cli(*command, "plugins.custom.gian=3", expect_error=True)
    assert "plugins.other:" in run_cli(*command, "+plugins.other.gain=3", expect_error=True)
    assert "plugins.custom: gain" in run_cli(*command, "plugins.custom.gain=high", expect_error=True)


def raise_unavailable(context):
    raise MetricUnavailableError("needs a GPU")


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (raise_unavailable, {}, "custom needs a GPU."),
        (lambda _: 1, {"min_samples": 5}, "custom needs at least 5 samples"),
        (lambda _: float("nan"), {}, "custom is not finite"),
        (lambda _: None, {}, "must return one number"),
        (lambda _: torch.ones(2), {}, "must return one number"),
        (lambda _: Estimate(3, 0, 1), {}, "outside its interval"),
        (lambda _: Estimate(1, 1, 1, {"values": torch.ones(2)}), {}, "only JSON values"),
        (lambda context: context.get_features(context.images), {}, "needs a network"),
        (lambda _: 1, {"network": "dinno"}, "unknown network 'dinno'"),
    ],
)
def test_evaluate_reports_an_invalid_plugin_metric(pattern_run, run_cli, function, options, message):
    register_metric("custom", **options)(function)
    assert message in run_cli("evaluate", pattern_run, "--metrics", "custom", "--samples", 4, expect_error=True)


def test_plugin_metric_details_are_stored_uninterpreted(pattern_run, run_cli):
    details = {"classes": 3, "picture": "none", "chance": "low"}
    register_metric("custom")(lambda _: Estimate(1, 0, 2, details))
    run_cli("evaluate", pattern_run, "--metrics", "custom", "--samples", 4)
    (path,) = pattern_run.glob("evaluations/*/*.json")
    assert json.loads(path.read_text())["metrics"]["custom"]["details"] == details


def test_plugin_metric_is_seeded_and_preserves_the_global_rng_state(pattern_run):
    register_metric("custom")(lambda _: torch.rand(()))
    first_result = evaluate(pattern_run, metrics="custom", samples=4)
    torch.rand(())
    state = torch.get_rng_state()
    assert evaluate(pattern_run, metrics="custom", samples=4) == first_result
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fid", {}, "already registered"),
        (get_brightness, {}, "Pass it to the decorator"),
        ("custom", {"better": "max"}, "better='max'"),
        ("custom", {"baseline_split": "val"}, "baseline_split='val'"),
    ],
)
def test_register_metric_rejects_invalid_arguments(name, options, message):
    with pytest.raises(UserError, match=message):
        register_metric(name, **options)(get_brightness)
