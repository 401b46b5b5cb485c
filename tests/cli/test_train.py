import json
import os
import re
import subprocess
import sys

import pytest
import torch
import yaml
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hdgan.cli import main
from hdgan.runtime import progress
from hdgan.training.trainer import Trainer
from tests.helpers import (
    TINY_OVERRIDES,
    make_cli_command,
    make_train_arguments,
    read_directory_contents,
    read_metrics_rows,
    read_weight_bytes,
    run_cli_process,
)


def test_train_writes_the_run_directory(train_model, tmp_path):
    run = train_model(
        tmp_path / "é ${run}, (1)='x'", "train.max_steps=7", "checkpoint.every_steps=1", "log.every_steps=3"
    )
    assert [(row["step"], row["images"]) for row in read_metrics_rows(run)] == [(3, 12), (6, 24), (7, 28)]
    assert [path.name for path in sorted((run / "checkpoints").iterdir())] == [f"step_{s:09}.pt" for s in (5, 6, 7)]
    assert {"version", "commit", "command", "data", "hardware"} <= set(
        json.loads((run / "provenance.json").read_text())
    )
    assert [path.name for path in (run / "samples").iterdir()] == ["step_000000007.png"]
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("losses/g")] == pytest.approx(
        [r["losses"]["g"] for r in read_metrics_rows(run)]
    )
    assert events.Tags()["images"] == ["samples"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.bach_size=4", "Did you mean train.batch_size?"),
        ("modle=small", "Did you mean model?"),
        ("+train.color=red", "train.color"),
        ("model=huge", "medium paper"),
        ("train.batch_size=-1", "train.batch_size"),
        ("train.batch_size=64", "only 22 training images"),
        ("train.accumulate=3", "train.accumulate=3"),
        ("model.scales=[16,24]", "scales"),
        ("train.device=tpu", "no device 'tpu'"),
        ("evaluate.metrics=[fdi]", "no metric 'fdi'"),
        ("a caption", "train.batch_size=16"),
        ("seed=1,2", "--multirun"),
        ("+recipe.extra_losses.absent=1", "no loss 'absent'"),
        ("+recipe.extra_losses.kl=1", "has its own weight"),
        ("model.discriminator=absent", "no discriminator 'absent'"),
        ("train.callbacks=[absent]", "no callback 'absent'"),
        ("+plugins.absent.width=1", "plugins.absent"),
        ("+plugins.mlflow.width=1", "plugins.mlflow: width"),
    ],
)
def test_train_rejects_an_invalid_override_and_writes_nothing(train_model, tmp_path, override, message):
    assert message in train_model(tmp_path / "run", "train.max_steps=1", override, expect_error=True)
    assert not list(tmp_path.iterdir())


def test_train_rejects_a_missing_dataset(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    assert "no dataset" in run_cli("train", "--data", "empty", "--out", "run", expect_error=True)
    assert "--data" in run_cli("train", expect_error=True)
    assert {path.name for path in tmp_path.rglob("*")} <= {"empty", "runs"}


@pytest.mark.parametrize(
    "extra_arguments", [[], ["--multirun"], ["--resume", "seed=1"], ["--resume", "model.width=32"]]
)
def test_train_does_not_overwrite_a_run(train_model, tmp_path, extra_arguments):
    original_contents = read_directory_contents(train_model(tmp_path, "train.max_steps=1"))
    message = train_model(tmp_path, "train.max_steps=2", *extra_arguments, expect_error=True)
    assert ("cannot change" if "--resume" in extra_arguments else "already holds a run") in message
    assert read_directory_contents(tmp_path) == original_contents


def test_train_rejects_a_missing_or_empty_out_option(run_cli):
    assert "needs --out" in run_cli("train", "--resume", expect_error=True)
    assert "is empty" in run_cli("train", "--out", "", expect_error=True)


def test_train_does_not_replace_an_existing_model_directory(train_model, tmp_path):
    (tmp_path / "model").mkdir()
    assert "already holds model" in train_model(tmp_path, "train.max_steps=1", expect_error=True)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory"), None])
def test_out_of_memory_error_suggests_settings(train_model, tmp_path, monkeypatch, error):
    def raise_out_of_memory(*arguments):
        raise error or torch.empty(2**58)

    monkeypatch.setattr(Trainer, "step", raise_out_of_memory)
    message = train_model(tmp_path, "train.max_steps=1", expect_error=True)
    assert "train.accumulate" in message
    assert "train.recompute" in message


@pytest.mark.slow
def test_compile_falls_back_without_a_compiler(patch_dataset, tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    overrides = [*TINY_OVERRIDES, "train.max_steps=1", "train.compile=true", "train.device=cpu"]
    message = run_cli_process(
        "train", "--data", patch_dataset, "--out", tmp_path / "run", *overrides, env=environment
    ).stderr
    assert "without torch.compile" in message
    assert "Traceback" not in message
    assert read_weight_bytes(tmp_path / "run")


def test_resume_rejects_a_locked_run(train_model, run_cli, tmp_path):
    train_model(tmp_path, "train.max_steps=1")
    with FileLock(tmp_path / ".lock"):
        assert "Another process" in run_cli("resume", tmp_path, "train.max_steps=2", expect_error=True)


def test_multirun_gives_each_job_a_subdirectory(train_model, tmp_path):
    train_model(tmp_path, "--multirun", "seed=0,1", "train.max_steps=1")
    assert [yaml.safe_load((tmp_path / job / "config.yaml").read_text())["seed"] for job in "01"] == [0, 1]
    assert read_weight_bytes(tmp_path / "0") != read_weight_bytes(tmp_path / "1")
    original_weights = read_weight_bytes(tmp_path / "1")
    train_model(tmp_path, "--multirun", "--resume", "seed=0,1", "train.max_steps=2")
    assert read_weight_bytes(tmp_path / "1") != original_weights


def test_cfg_option_composes_presets_from_config_dir(run_cli, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\nseed: 7\n")
    output = run_cli("train", "model=paper", "--cfg", "job", "--config-dir", tmp_path, "experiment=mine")
    assert (yaml.safe_load(output)["seed"], yaml.safe_load(output)["model"]["width"]) == (7, 1024)
    (tmp_path / "experiment" / "mine.yaml").write_text("train:\n\tflip: false\n")
    assert "line 2" in run_cli("train", "--cfg", "job", "--config-dir", tmp_path, "experiment=mine", expect_error=True)


def test_train_stops_at_the_first_exhausted_budget(train_model, tmp_path):
    assert read_metrics_rows(train_model(tmp_path / "a", "train.max_epochs=2", "train.max_steps=99"))[-1]["step"] == 10
    assert (
        read_metrics_rows(train_model(tmp_path / "b", "train.max_minutes=1e-9", "train.max_steps=99"))[-1]["step"] == 1
    )


def test_train_defaults_to_the_runs_directory(patch_dataset, tmp_path):
    process = run_cli_process("train", "--data", patch_dataset, *TINY_OVERRIDES, "train.max_steps=1", cwd=tmp_path)
    (run,) = (tmp_path / "runs").iterdir()
    assert process.stdout == f"{run}\n"
    assert json.loads((run / "provenance.json").read_text())["command"][1:4] == ["train", "--data", str(patch_dataset)]


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["generate", "--help"], ["evaluate", "--help"]])
def test_help_does_not_import_torch(arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hdgan", *arguments], capture_output=True, text=True
    )
    assert "usage" in process.stdout
    assert " torch\n" not in process.stderr


def test_multirun_mode_override_gives_each_job_a_subdirectory(train_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_model(tmp_path / "out", "++hydra.mode=MULTIRUN", "seed=0,1", "train.max_steps=1")
    assert read_weight_bytes(tmp_path / "out" / "0") != read_weight_bytes(tmp_path / "out" / "1")


@pytest.mark.slow
def test_launcher_workers_log_their_progress(patch_dataset, tmp_path):
    sweep_arguments = "--multirun", "seed=0,1", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    message = run_cli_process(
        *make_train_arguments(patch_dataset, tmp_path), "train.max_steps=1", *sweep_arguments
    ).stderr
    assert message.count("Training on") == 2


def test_new_mapping_key_error_suggests_the_plus_prefix(train_model, tmp_path):
    assert "+model.local_maps.16" in train_model(tmp_path, "model.local_maps.16=5", expect_error=True)


def test_train_prints_its_settings_progress_scores_and_summary(patch_dataset, tmp_path):
    overrides = [*TINY_OVERRIDES, "train.max_steps=60", "evaluate.metrics=[agreement]", "evaluate.samples=16"]
    run = tmp_path / "my run"
    output = subprocess.run(
        make_cli_command("train", "--data", patch_dataset, "--out", run, *overrides), capture_output=True
    )
    text = output.stderr.decode()
    assert not re.search(r"[\x00-\x09\x0b-\x1f]", text)
    for expected in (
        "Recipe: paper",
        "in the generator",
        "Budget: train.max_steps=60",
        "Scores at step 60: agreement",
        f"Best model: {run / 'best'} (agreement",
        f"hdgan evaluate '{run}'",
    ):
        assert expected in text


def test_redirected_progress_is_plain_lines_with_step_total_and_epoch(patch_dataset, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    main([*make_train_arguments(str(patch_dataset), str(tmp_path)), "train.max_steps=10"])
    text = capsys.readouterr().err
    assert "step 5/10, epoch 1.0" in text
    assert not re.search(r"[\x00-\x09\x0b-\x1f]", text)


def test_progress_shows_the_remaining_time_and_throughput_of_recent_steps(patch_dataset, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr("hdgan.training.callbacks.console.SPEED_WINDOW_STEPS", 2)
    clock_readings = iter([0, 1, 2, 3, 8.5, 11])
    monkeypatch.setattr("hdgan.training.clock.TrainingClock.read_seconds", lambda clock: next(clock_readings))
    main([*make_train_arguments(str(patch_dataset), str(tmp_path)), "train.max_steps=5", "train.batch_size=4"])
    text = capsys.readouterr().err
    throughputs = dict(re.findall(r"step (\d)/5, epoch [\d.]+, ([\d.]+) images/s", text))
    assert throughputs == {"1": "4.0", "2": "4.0", "3": "4.0", "4": "1.2", "5": "1.0"}
    assert "00:03 left, step 4/5" in text
    assert "00:00 left, step 5/5" in text


def test_train_help_lists_the_presets(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert "model=large|medium|paper|paper512|small" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        (["train", "train.lr=1"], "recipe.learning_rate"),
        (["train", "ema_decay=0.9"], "recipe.average"),
        (["train", "batch_size=4"], "train.batch_size"),
        (["train", "--max-steps", "5"], "train.max_steps"),
        (["train", "--lr=1"], "recipe.learning_rate"),
        (["resume", "run", "--max-minutes=5"], "train.max_minutes"),
    ],
)
def test_unknown_key_or_option_suggests_the_config_key(run_cli, arguments, key):
    assert re.search(rf"Did you mean (the override )?{key}\b", run_cli(*arguments, expect_error=True))
