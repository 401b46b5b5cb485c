"""Two real processes on gloo, started by torchrun. Run as a script, this file is one of them."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hdgan.runtime.distributed import init_distributed
from tests.helpers import (
    NESTED_OVERRIDES,
    TINY_OVERRIDES,
    compute_gradients,
    get_settings,
    make_batch,
    make_torchrun_command,
    make_trainer,
    read_metrics_rows,
    read_weight_bytes,
    start_process,
    wait_for_step,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")]
TRAIN_OVERRIDES = [*TINY_OVERRIDES, "train.device=cpu", "train.max_steps=40", "checkpoint.every_steps=3"]


def start_torchrun(*arguments, module="hdgan"):
    return start_process(
        make_torchrun_command(*arguments, module=module),
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_success(process):
    stdout, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return stdout


def signal_worker(process, signal_number):
    worker_pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(int(worker_pids[1]), signal_number)
    return process.communicate(timeout=300)[1]


def test_ddp_averages_gradients_and_keeps_weights_equal(tmp_path):
    wait_for_success(start_torchrun(tmp_path, module="tests.training.test_distributed"))
    first_rank_state, second_rank_state = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first_rank_state, second_rank_state, rtol=0, atol=0)
    shard_gradients = [compute_gradients(make_trainer(), make_batch(slice(rank, None, 2))) for rank in range(2)]
    torch.testing.assert_close(first_rank_state["gradients"], sum(shard_gradients) / 2)


def test_distributed_resume_is_exact_after_sigkill_and_sigterm(patch_dataset, run_cli, tmp_path):
    uninterrupted_run, run = tmp_path / "uninterrupted", tmp_path / "run"
    assert (
        wait_for_success(start_torchrun("train", "--data", patch_dataset, "--out", uninterrupted_run, *TRAIN_OVERRIDES))
        == f"{uninterrupted_run}\n"
    )

    errors = start_torchrun(
        "train", "--data", patch_dataset, "--out", uninterrupted_run, *TRAIN_OVERRIDES
    ).communicate()[1]
    assert errors.count("already holds a run") == 1
    assert "Connection closed" not in errors

    process = start_torchrun("train", "--data", patch_dataset, "--out", run, *TRAIN_OVERRIDES)
    wait_for_step(process, run, 7)
    signal_worker(process, signal.SIGKILL)
    stopped_step = len(read_metrics_rows(run))
    process = start_torchrun("resume", run)
    wait_for_step(process, run, stopped_step + 2)
    errors = signal_worker(process, signal.SIGTERM)
    assert f"Saved at step {len(read_metrics_rows(run))}." in errors
    assert len(read_metrics_rows(run)) < 40
    wait_for_success(start_torchrun("resume", run))
    assert read_weight_bytes(run) == read_weight_bytes(uninterrupted_run)
    assert read_metrics_rows(run) == read_metrics_rows(uninterrupted_run)

    run_cli("resume", run, "train.max_steps=42")  # On one process.
    assert [row["images"] for row in read_metrics_rows(run)] == list(range(4, 169, 4))


def test_distributed_resume_is_exact_across_a_scale_activation(patch_dataset, tmp_path):
    uninterrupted_run, resumed_run = tmp_path / "uninterrupted", tmp_path / "resumed"
    overrides = [
        *TINY_OVERRIDES,
        *NESTED_OVERRIDES,
        "train.max_steps=12",
        "recipe.progressive_fraction=0.5",
        "checkpoint.every_steps=4",
    ]
    errors = start_torchrun("train", "--data", patch_dataset, "--out", uninterrupted_run, *overrides).communicate()[1]
    assert "deprecated" not in errors
    shutil.copytree(uninterrupted_run, resumed_run)
    for path in sorted((resumed_run / "checkpoints").iterdir())[1:]:
        path.unlink()
    wait_for_success(start_torchrun("resume", resumed_run))
    assert [row["step"] for row in read_metrics_rows(resumed_run) if "d_critic_4" in row["losses"]] == list(
        range(7, 13)
    )
    assert read_metrics_rows(resumed_run) == read_metrics_rows(uninterrupted_run)
    assert read_weight_bytes(resumed_run) == read_weight_bytes(uninterrupted_run)


def test_other_processes_need_no_access_to_the_run_directory(patch_dataset, tmp_path):
    """Without --out, each process names its own directory by its own clock."""
    overrides = [*TINY_OVERRIDES, "train.max_steps=2"]
    (tmp_path / "per_rank.py").write_text(
        f"import os, hdgan; hdgan.train({str(patch_dataset)!r}, {str(tmp_path)!r} + '/' + os.environ['RANK'], "
        f"overrides={overrides})"
    )
    subprocess.run(make_torchrun_command(module="per_rank"), cwd=tmp_path, check=True)
    assert len(read_metrics_rows(tmp_path / "0")) == 2
    assert not (tmp_path / "1").exists()


if __name__ == "__main__":
    with init_distributed(torch.device("cpu")) as distributed:
        batch = make_batch(slice(distributed.rank, None, 2))
        gradients = compute_gradients(make_trainer(distributed=distributed), batch)
        trainer = make_trainer(*NESTED_OVERRIDES, "train.accumulate=2", distributed=distributed)
        batch = make_batch(slice(distributed.rank, None, 2), size=32)
        for step in range(3, 6):  # The paper's discriminators run on the second step, and 32 px on the third.
            trainer.step(batch, get_settings(trainer, step, 1e-2, activation_steps=(5,) if step == 5 else ()))
        parameters = [p.data for p in (*trainer.generator.parameters(), *trainer.discriminator.parameters())]
        torch.save({"gradients": gradients, "parameters": parameters}, Path(sys.argv[1], f"{distributed.rank}.pt"))
