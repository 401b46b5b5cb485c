import json

from hdgan.evaluation import features
from hdgan.runtime.errors import UserError
from hdgan.training.callbacks import evaluation
from tests.helpers import make_train_arguments, read_metrics_rows, read_weight_bytes, write_patch_dataset

EVALUATION_OVERRIDES = [
    "train.max_steps=6",
    "evaluate.every_steps=2",
    "evaluate.samples=16",
    "checkpoint.every_steps=3",
]


def test_evaluation_callback_logs_and_saves_the_best_without_changing_training(train_model, run_cli, tmp_path):
    unevaluated_run = train_model(tmp_path / "unevaluated", "train.max_steps=6")
    run = train_model(
        tmp_path / "evaluated",
        *EVALUATION_OVERRIDES,
        "evaluate.metrics=[ms_ssim,agreement]",
        "evaluate.best_by=agreement",
    )
    assert read_weight_bytes(run) == read_weight_bytes(unevaluated_run)

    rows = read_metrics_rows(run)
    scores = {row["step"]: row["metrics"]["agreement"] for row in rows if row["metrics"]}
    best = json.loads((run / "best" / "score.json").read_text())
    assert list(scores) == [2, 4, 6]
    assert best["step"] == max(scores, key=scores.get)
    best_step_run = train_model(tmp_path / "best step", f"train.max_steps={best['step']}")
    assert (run / "best" / "model.safetensors").read_bytes() == read_weight_bytes(best_step_run)

    (run / "checkpoints" / "step_000000006.pt").unlink()
    run_cli("resume", run)
    assert read_weight_bytes(run) == read_weight_bytes(unevaluated_run)
    assert read_metrics_rows(run) == rows


def test_evaluation_callback_failure_does_not_stop_training(run_cli, tmp_path, monkeypatch):
    download_calls = []

    def fail_download(*arguments):
        download_calls.append(arguments)
        raise UserError("no network")

    monkeypatch.setattr(features, "load_backbone", fail_download)
    data, run = write_patch_dataset(tmp_path / "data", per_class=40), tmp_path / "run"
    overrides = ["evaluate.metrics=[kid]", "evaluate.samples=60", "data.test_share=0.5"]
    run_cli(*make_train_arguments(data, run), *EVALUATION_OVERRIDES, *overrides)
    assert download_calls
    assert [row["metrics"] for row in read_metrics_rows(run)] == [{}] * 6
    assert read_weight_bytes(run)


def test_train_saves_after_an_interrupted_final_evaluation(train_model, tmp_path, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(evaluation, "evaluate", raise_interrupt)
    assert read_weight_bytes(train_model(tmp_path, "train.max_steps=2", "evaluate.metrics=[kid]"))


def test_evaluation_callback_rescores_the_best_model_after_a_protocol_change(
    train_model, run_cli, tmp_path, monkeypatch
):
    run = train_model(tmp_path, "train.max_steps=2", "evaluate.metrics=[agreement]", "evaluate.samples=16")
    best_weights, evaluate, scores = (
        (run / "best" / "model.safetensors").read_bytes(),
        evaluation.evaluate,
        iter([0.1, 0.2]),
    )

    def evaluate_with_scripted_score(*arguments):
        result = evaluate(*arguments)
        result.metrics["agreement"] = result.metrics["agreement"].model_copy(update={"value": next(scores)})
        return result

    monkeypatch.setattr(evaluation, "evaluate", evaluate_with_scripted_score)
    run_cli("resume", run, "train.max_steps=4", "evaluate.samples=12")
    score = json.loads((run / "best" / "score.json").read_text())
    assert (score["step"], score["value"], score["protocol"]["samples"]) == (2, 0.2, 12)
    assert (run / "best" / "model.safetensors").read_bytes() == best_weights
