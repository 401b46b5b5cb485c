"""Nothing is lost when a run finishes, its terminal closes or its disk fills. Each test uses the real command."""

import json
import os
import re
import shlex
import signal
import sys

import pytest

from tests.helpers import (
    make_cli_command,
    make_torchrun_command,
    make_train_arguments,
    read_directory_contents,
    read_metrics_rows,
    read_weight_bytes,
    run_with_tmpfs,
    start_cli_process,
    start_process,
    wait_for_step,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux terminals and namespaces")


def test_resume_with_a_larger_budget_archives_the_finished_run(train_model, run_cli, tmp_path):
    run = train_model(tmp_path / "run", "train.max_steps=2", "checkpoint.keep=1", "recipe.decay_share=0.5")
    weights = {2: read_weight_bytes(run)}
    for step in (4, 6):
        run_cli("resume", run, f"train.max_steps={step}")
        weights[step] = read_weight_bytes(run)
    archives = sorted((run / "finished").iterdir())
    assert [read_weight_bytes(archive) for archive in archives] == [weights[2], weights[4]]

    run_cli("generate", archives[0], "red", "--out", tmp_path / "images")
    run_cli("resume", archives[0], "train.max_steps=4")
    assert read_weight_bytes(archives[0]) == weights[4]


def test_resume_does_not_archive_an_unfinished_run(train_model, run_cli, tmp_path):
    run = train_model(tmp_path, "train.max_steps=4", "checkpoint.every_steps=2")
    (run / "checkpoints" / "step_000000004.pt").unlink()
    run_cli("resume", run)
    assert not (run / "finished").exists()


def test_resume_lowers_a_learning_rate_and_records_it(train_model, run_cli, tmp_path):
    run = train_model(tmp_path, "train.max_steps=1")
    run_cli("resume", run, "train.max_steps=2", "recipe.learning_rate=1e-4")
    assert [row["learning_rate"] for row in read_metrics_rows(run)] == [2e-4, 1e-4]
    (resume_record,) = json.loads((run / "provenance.json").read_text())["resumed"]
    assert (resume_record["step"], resume_record["changes"]["recipe.learning_rate"]) == (1, {"from": 2e-4, "to": 1e-4})

    contents = read_directory_contents(run)
    for override in ("recipe.learning_rate=2e-4", "recipe.discriminator_learning_rate=2e-4", "recipe.soap_rate=1e-3"):
        assert "can only lower" in run_cli("resume", run, "train.max_steps=3", override, expect_error=True)
    assert read_directory_contents(run) == contents


@linux_only
@pytest.mark.parametrize("process_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_train_saves_a_checkpoint_when_its_terminal_closes(patch_dataset, tmp_path, process_count):
    arguments = *make_train_arguments(patch_dataset, tmp_path), "train.max_steps=100000"
    command = make_torchrun_command(*arguments) if process_count == 2 else make_cli_command(*arguments)
    emulator_fd, terminal_fd = os.openpty()
    process = start_process(command, preexec_fn=lambda: os.login_tty(terminal_fd))
    os.close(terminal_fd)
    wait_for_step(process, tmp_path, 3)
    os.close(emulator_fd)  # The kernel sends SIGHUP, and every later write to the terminal fails.
    process.wait(timeout=120)
    step = read_metrics_rows(tmp_path)[-1]["step"]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [f"step_{step:09}.pt"]
    assert read_weight_bytes(tmp_path)


@linux_only
def test_train_continues_after_an_ignored_sighup(patch_dataset, tmp_path):
    arguments = *make_train_arguments(patch_dataset, tmp_path), "train.max_steps=30"
    process = start_cli_process(*arguments, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    wait_for_step(process, tmp_path, 2)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 0
    assert read_metrics_rows(tmp_path)[-1]["step"] == 30


@linux_only
@pytest.mark.parametrize("free_kib", [16, pytest.param(64, marks=pytest.mark.slow)])
def test_train_reports_a_full_run_disk_and_accepts_the_retry(patch_dataset, train_model, tmp_path, free_kib):
    (mount_point := tmp_path / "disk").mkdir()
    command = shlex.join(
        make_cli_command(*make_train_arguments(patch_dataset, mount_point / "run"), "train.max_steps=20")
    )
    filler_path, copy_path = (shlex.quote(str(path)) for path in (mount_point / "filler", tmp_path / "copy"))
    script = f"""
        cat /dev/zero >{filler_path} 2>/dev/null; truncate -s -{free_kib}K {filler_path}
        {command}; echo "status $?"
        rm {filler_path}; {command} 2>/dev/null; echo "status $?"
        cp -r {shlex.quote(str(mount_point / "run"))} {copy_path}
    """
    process = run_with_tmpfs(mount_point, script)
    assert re.findall(r"status (\d+)", process.stdout) == ["1", "0"]
    assert f"No space left on device: '{mount_point / 'run'}" in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr
    assert read_weight_bytes(tmp_path / "copy") == read_weight_bytes(train_model(tmp_path / "b", "train.max_steps=20"))


def test_resume_rejects_rates_that_raise_the_critics_soap_rate(train_model, run_cli, tmp_path):
    run = train_model(tmp_path, "train.max_steps=1", "recipe.soap_rate=1e-3", "recipe.discriminator_learning_rate=1e-4")
    assert "Lower recipe.soap_rate too" in run_cli("resume", run, "recipe.learning_rate=1e-4", expect_error=True)
    run_cli("resume", run, "recipe.learning_rate=1e-4", "recipe.soap_rate=5e-4", "train.max_steps=2")
