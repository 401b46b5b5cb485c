import os
import random
import shutil
import signal
import time

import pytest
import torch

from hdgan.runtime.signals import STOP_SIGNALS
from hdgan.training.trainer import Trainer
from tests.helpers import (
    NESTED_OVERRIDES,
    MaliciousPickle,
    make_train_arguments,
    read_directory_contents,
    read_metrics_rows,
    read_weight_bytes,
    run_cli_process,
    start_cli_process,
    wait_for_step,
    write_patch_dataset,
)

# Five steps an epoch, so 60 steps cross several epoch boundaries and learning rate decays.
MULTI_EPOCH_OVERRIDES = [
    "train.max_steps=60",
    "recipe.halve_every_epochs=2",
    "checkpoint.every_steps=3",
    "log.samples_every_steps=20",
]
posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


RESUME_RECIPES = {
    "paper": ["recipe=paper"],
    "high_res": ["recipe=fast", "model.width=64", "recipe.close_up_share=0.5", "recipe.close_up_min_step=0"],
    # Activates 32 px between two checkpoints, and saves one while a SOAP basis is pending.
    "nested": [
        *NESTED_OVERRIDES,
        "recipe.progressive_fraction=0.5",
        "recipe.soap_basis_interval=7",
        "recipe.soap_basis_lag=2",
    ],
}


@pytest.mark.parametrize("recipe", RESUME_RECIPES)
def test_resume_is_exact_from_any_checkpoint(train_model, run_cli, tmp_path, recipe, device):
    overrides = [
        *RESUME_RECIPES[recipe],
        "train.max_steps=12",
        "recipe.halve_every_epochs=1",
        "checkpoint.every_steps=4",
    ]
    uninterrupted_run = train_model(
        tmp_path / "uninterrupted", *overrides, f"train.device={device}", "train.deterministic=true"
    )
    assert len({row["learning_rate"] for row in read_metrics_rows(uninterrupted_run)}) >= 3
    assert "d_critic_6" not in read_metrics_rows(uninterrupted_run)[4]["losses"]
    assert ("d_critic_6" in read_metrics_rows(uninterrupted_run)[-1]["losses"]) == (recipe != "paper")
    for kept_count in range(4):
        run = shutil.copytree(uninterrupted_run, tmp_path / f"moved {kept_count}")
        for checkpoint in sorted((run / "checkpoints").iterdir())[kept_count:]:
            checkpoint.unlink()
        shutil.rmtree(run / "model")
        with (run / "metrics.jsonl").open("a") as log:
            log.write('{"step": 1' if kept_count < 3 else "")
        run_cli("resume", run)
        assert read_weight_bytes(run) == read_weight_bytes(uninterrupted_run)
        assert read_metrics_rows(run) == read_metrics_rows(uninterrupted_run)


def test_resume_with_a_larger_budget_deactivates_no_scale(train_model, run_cli, tmp_path):
    run = train_model(tmp_path, *NESTED_OVERRIDES, "train.max_steps=2")
    run_cli("resume", run, "train.max_steps=10")
    assert ["d_critic_4" in row["losses"] for row in read_metrics_rows(run)] == [False] + [True] * 9


@posix_only
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_resume_is_exact_after_sigkill(patch_dataset, tmp_path, seed):
    uninterrupted_run, run, rng = tmp_path / "uninterrupted", tmp_path / "killed", random.Random(seed)
    run_cli_process(*make_train_arguments(patch_dataset, uninterrupted_run), *MULTI_EPOCH_OVERRIDES)
    arguments = [*make_train_arguments(patch_dataset, run), *MULTI_EPOCH_OVERRIDES]
    for step in sorted(rng.sample(range(1, 45), 3)):
        process = start_cli_process(*arguments)
        wait_for_step(process, run, step)
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        arguments = ["resume", run]
    run_cli_process(*arguments)
    assert read_weight_bytes(run) == read_weight_bytes(uninterrupted_run)
    assert read_metrics_rows(run) == read_metrics_rows(uninterrupted_run)
    assert [row["step"] for row in read_metrics_rows(run)] == list(range(1, 61))


@posix_only
def test_resume_is_exact_after_sigkill_during_preparation(train_model, patch_dataset, tmp_path, monkeypatch):
    uninterrupted_run, run = train_model(tmp_path / "uninterrupted", "train.max_steps=3"), tmp_path / "killed"
    monkeypatch.setenv("HDGAN_CACHE", str(tmp_path / "cold"))
    process = start_cli_process(*make_train_arguments(patch_dataset, run), "train.max_steps=3")
    while process.poll() is None and not list(tmp_path.glob("cold/encoders/.*.partial")):
        time.sleep(0.002)
    process.kill()
    process.communicate()
    assert not (run / "metrics.jsonl").exists()
    run_cli_process("resume", run)
    assert read_weight_bytes(run) == read_weight_bytes(uninterrupted_run)
    assert read_metrics_rows(run) == read_metrics_rows(uninterrupted_run)


@posix_only
@pytest.mark.parametrize("signal_number", STOP_SIGNALS)
def test_train_saves_and_exits_on_a_stop_signal(patch_dataset, tmp_path, signal_number):
    process = start_cli_process(*make_train_arguments(patch_dataset, tmp_path), "train.max_steps=100000")
    wait_for_step(process, tmp_path, 2)
    process.send_signal(signal_number)
    _, errors = process.communicate()
    step = read_metrics_rows(tmp_path)[-1]["step"]
    assert process.returncode == 128 + signal_number
    assert f"Saved at step {step}." in errors
    assert "Traceback" not in errors
    assert (tmp_path / "checkpoints" / f"step_{step:09}.pt").exists()
    assert read_weight_bytes(tmp_path)


def test_resume_modifies_a_finished_run_only_with_a_larger_budget(train_model, run_cli, tmp_path):
    run = train_model(tmp_path / "run", "train.max_steps=3")
    original_contents = read_directory_contents(run)
    run_cli("resume", run)
    assert read_directory_contents(run) == original_contents
    run_cli("resume", run, "train.max_steps=7")
    assert read_weight_bytes(run) == read_weight_bytes(
        train_model(tmp_path / "uninterrupted", "--resume", "train.max_steps=7")
    )


@pytest.mark.parametrize("corruption", ["truncated", "bit_flip"])
def test_resume_skips_a_corrupt_checkpoint(train_model, tmp_path, corruption):
    run = train_model(tmp_path, "train.max_steps=4", "checkpoint.every_steps=2")
    expected, path = read_weight_bytes(run), run / "checkpoints" / "step_000000004.pt"
    content = bytearray(path.read_bytes())
    if corruption == "truncated":
        del content[len(content) // 2 :]
    else:
        content[content.index(torch.load(path)["generator"]["stem.0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    message = run_cli_process("resume", run).stderr
    assert "damaged" in message
    assert "Resuming at step 2" in message
    assert read_weight_bytes(run) == expected


def test_resume_rejects_a_run_without_checkpoints(train_model, run_cli, tmp_path):
    shutil.rmtree(train_model(tmp_path, "train.max_steps=2") / "checkpoints")
    original_contents = read_directory_contents(tmp_path)
    assert "are missing" in run_cli("resume", tmp_path, "train.max_steps=3", expect_error=True)
    assert read_directory_contents(tmp_path) == original_contents


@posix_only
def test_multirun_starts_no_job_after_a_stop_signal(patch_dataset, tmp_path):
    process = start_cli_process(*make_train_arguments(patch_dataset, tmp_path), "train.max_steps=400", "-m", "seed=0,1")
    wait_for_step(process, tmp_path / "0", 2)
    process.terminate()
    assert "Saved at step" in process.communicate()[1]
    assert not (tmp_path / "1").exists()


def test_resume_runs_no_code_from_a_checkpoint(train_model, run_cli, tmp_path):
    run = train_model(tmp_path / "run", "train.max_steps=1")
    torch.save(
        {"format": 1, "position": MaliciousPickle(tmp_path / "marker")}, run / "checkpoints" / "step_000000001.pt"
    )
    assert "more than tensors" in run_cli("resume", run, expect_error=True)
    assert not (tmp_path / "marker").exists()


def test_resume_does_not_interpolate_the_stored_config(train_model, run_cli, tmp_path):
    config = train_model(tmp_path, "train.max_steps=1") / "config.yaml"
    config.write_text(config.read_text().replace("device: cpu", "device: ${oc.env:HOME}"))
    assert "'${oc.env:HOME}'" in run_cli("resume", tmp_path, expect_error=True)


def test_divergence_stops_training_and_preserves_the_checkpoint(train_model, run_cli, tmp_path, monkeypatch):
    run = train_model(tmp_path, "train.max_steps=2", "checkpoint.every_steps=1")
    original_contents, step = (
        read_directory_contents(run / "checkpoints") | read_directory_contents(run / "model"),
        Trainer.step,
    )
    monkeypatch.setattr(
        Trainer,
        "step",
        lambda self, batch, *arguments: step(self, batch._replace(noise=batch.noise * torch.nan), *arguments),
    )
    assert "not finite by step 3" in run_cli("resume", run, "train.max_steps=9", expect_error=True)
    assert read_directory_contents(run / "checkpoints") | read_directory_contents(run / "model") == original_contents
    assert len(read_metrics_rows(run)) == 2


def test_resume_accepts_a_moved_dataset_and_rejects_a_changed_one(run_cli, tmp_path, monkeypatch):
    run, data = tmp_path / "run", write_patch_dataset(tmp_path / "data")
    run_cli(*make_train_arguments(data, run), "train.max_steps=1")
    data = data.rename(tmp_path / "elsewhere")
    monkeypatch.setenv("HDGAN_CACHE", str(tmp_path / "new cache"))
    assert "no directory" in run_cli("resume", run, "train.max_steps=2", expect_error=True)
    run_cli("resume", run, "train.max_steps=2", "--data", data)
    (data / "red" / "0.txt").write_text("another caption")
    assert "have changed" in run_cli("resume", run, "train.max_steps=3", expect_error=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.max_step=5", "Did you mean train.max_steps?"),
        ("train.batch_size=8", "cannot change"),
        ("model=paper", "group"),
    ],
)
def test_resume_rejects_invalid_overrides(train_model, run_cli, tmp_path, override, message):
    assert message in run_cli("resume", train_model(tmp_path, "train.max_steps=1"), override, expect_error=True)


def test_train_resume_defaults_to_the_stored_budget(train_model, tmp_path):
    run = train_model(tmp_path, "train.max_steps=2")
    original_contents = read_directory_contents(run)
    assert read_directory_contents(train_model(run, "--resume")) == original_contents


def test_resume_rewrites_only_a_stale_model(train_model, run_cli, tmp_path):
    run = train_model(tmp_path, "train.max_steps=2", "recipe.average=0.9", "train.precision=fp32")
    stale_weights = read_weight_bytes(run)
    run_cli("resume", run, "train.max_steps=3")
    current_weights = read_weight_bytes(run)
    run_cli("resume", run, "train.precision=bf16")
    assert read_weight_bytes(run) == current_weights
    (run / "model" / "model.safetensors").write_bytes(stale_weights)
    run_cli("resume", run)
    assert read_weight_bytes(run) == current_weights != stale_weights
