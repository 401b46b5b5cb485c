"""The real clients, against a local MLflow database and in Weights & Biases' offline mode."""

import pytest

from tests.helpers import TINY_OVERRIDES, make_train_arguments, read_metrics_rows, run_cli_process

pytestmark = pytest.mark.slow


def test_mlflow_continues_one_run_across_a_resume(patch_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    mlflow, run = pytest.importorskip("mlflow"), tmp_path / "run"
    overrides = [*TINY_OVERRIDES, "train.max_steps=2", "log.backends=[mlflow]", "+plugins.mlflow.project=patches"]
    run_cli_process("train", "--data", patch_dataset, "--out", run, *overrides, cwd=tmp_path)
    run_cli_process("resume", run, "train.max_steps=3", cwd=tmp_path)

    client = mlflow.MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("patches").experiment_id])
    assert (tracked.info.status, tracked.data.params["model.width"]) == ("FINISHED", "16")
    history = [(metric.step, metric.value) for metric in client.get_metric_history(tracked.info.run_id, "losses/g")]
    assert history == [(row["step"], row["losses"]["g"]) for row in read_metrics_rows(run)]
    assert len(client.list_artifacts(tracked.info.run_id, "samples")) == 2


def test_wandb_records_losses_and_grids_under_one_id(patch_dataset, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    run = tmp_path / "run"
    run_cli_process(*make_train_arguments(patch_dataset, run), "train.max_steps=2", "log.backends=[wandb]")
    run_cli_process("resume", run, "train.max_steps=3")

    paths = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert [path.stem for path in paths] == [f"run-{(run / 'wandb_run_id.txt').read_text().strip()}"] * 2
    records = b"".join(path.read_bytes() for path in paths)
    for row in read_metrics_rows(run):
        assert repr(row["losses"]["g"]).encode() in records
    assert len(list(run.glob("wandb/offline-run-*/files/media/images/*.png"))) == 2
