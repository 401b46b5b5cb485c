"""An interrupted command leaves only complete files, and running it again completes its output."""

import errno
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import baseline
from hdgan.inference.output_directory import WORK_DIRECTORY_NAME, OutputDirectory
from tests.helpers import make_cli_command, read_directory_contents, run_with_tmpfs
from tests.inference.helpers import make_official_state_dict, read_images

# A plugin that sends a signal to the command just before it renames a file to `path`.
SIGNAL_PLUGIN_TEMPLATE = """
import os, signal, sys

def send_signal(event, arguments):
    if event == "os.rename" and os.fspath(arguments[1]) == {path!r}:
        os.kill(os.getpid(), signal.{signal_name})

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
sys.addaudithook(send_signal)
"""
# The name of each command's --out, and the file at which it is interrupted.
OUTPUT_PATHS = {
    "generate": ("images", "images/000130.png"),
    "interpolate": ("grid.png", "grid.png"),
    "export": ("model", "model/config.json"),
    "export_onnx": ("model.onnx", "model.onnx"),
    "import": ("model", "model/config.json"),
}
SIGNAL_CASES = [
    pytest.param(command_name, signal_name, marks=[] if signal_name == "SIGKILL" else pytest.mark.slow)
    for command_name in ("generate", "interpolate", "export", "import")
    for signal_name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGKILL")
]


@pytest.fixture
def make_arguments(trained_run, tmp_path):
    """Return a function from a key of `OUTPUT_PATHS` and a parent directory to the arguments of that command."""
    torch.save(make_official_state_dict(baseline.Generator(16)), tmp_path / "G.pth")
    arguments = {
        "generate": ["generate", trained_run, "red", "blue", "-n", 200, "--grid", "--side-outputs"],
        "interpolate": ["interpolate", trained_run, "red", "blue", "-n", 30],
        "export": ["export", trained_run],
        "export_onnx": ["export", trained_run],
        "import": ["import", tmp_path / "G.pth"],
    }
    return lambda name, directory: [*arguments[name], "--out", directory / OUTPUT_PATHS[name][0]]


@pytest.fixture
def run_until_file(run_cli, monkeypatch):
    """Return a function that runs a command in this process, and fails it at the rename to `file_name`."""
    original_replace = Path.replace

    def run_until_replace(file_name, *arguments):
        def replace_file(source, target):
            if target.name == file_name and WORK_DIRECTORY_NAME not in target.parts:
                raise OSError(errno.ENOSPC, "No space left on device")
            return original_replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_file)
            assert "No space left" in run_cli(*arguments, expect_error=True)

    return run_until_replace


def read_files(directory, include_hidden=True):
    """Return the content of each file by its path relative to `directory`."""
    contents = {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    return {
        path: content
        for path, content in contents.items()
        if include_hidden or not any(segment.startswith(".") for segment in path.parts)
    }


def assert_rerun_completes(run_cli, make_arguments, command_name, directory):
    reference_directory = directory.with_name("reference")
    run_cli(*make_arguments(command_name, reference_directory))
    expected = read_files(reference_directory)
    assert read_files(directory, include_hidden=False).items() < expected.items()
    run_cli(*make_arguments(command_name, directory))
    assert read_files(directory) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("command_name", "signal_name"), [*SIGNAL_CASES, pytest.param("export_onnx", "SIGKILL", marks=pytest.mark.slow)]
)
def test_rerun_completes_after_signal(make_arguments, run_cli, tmp_path, command_name, signal_name):
    if command_name == "export_onnx":
        pytest.importorskip("onnxruntime")
    directory, plugin_path = tmp_path / "interrupted", tmp_path / "send_signal.py"
    path = str(directory / OUTPUT_PATHS[command_name][1])
    plugin_path.write_text(SIGNAL_PLUGIN_TEMPLATE.format(path=path, signal_name=signal_name))
    command = make_cli_command(*make_arguments(command_name, directory), "--plugin", plugin_path)
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    signal_number = signal.Signals[signal_name]
    assert process.returncode in (-signal_number, 128 + signal_number), process.stderr
    assert "Traceback" not in process.stderr
    assert_rerun_completes(run_cli, make_arguments, command_name, directory)


@pytest.mark.slow
@pytest.mark.parametrize("command_name", ["generate", "interpolate", "export", "import"])
def test_rerun_completes_after_full_disk(make_arguments, run_cli, tmp_path, command_name):
    mount_point, directory = tmp_path / "disk", tmp_path / "interrupted"
    mount_point.mkdir()
    command = shlex.join(make_cli_command(*make_arguments(command_name, mount_point)))
    copy_command = shlex.join(["cp", "-a", f"{mount_point}/.", str(directory)])
    process = run_with_tmpfs(mount_point, f"{command}; status=$?; {copy_command}; exit $status", size="48k")
    assert process.returncode == 1, process.stderr
    assert "Traceback" not in process.stderr
    assert f"No space left on device: '{mount_point}" in process.stderr.splitlines()[-1]
    assert_rerun_completes(run_cli, make_arguments, command_name, directory)


def test_generate_rerun_keeps_complete_images_and_replaces_truncated_ones(
    trained_run, run_cli, run_until_file, tmp_path
):
    arguments = "generate", trained_run, "red", "-n", 40, "--out"
    run_until_file("manifest.jsonl", *arguments, tmp_path / "out")
    assert "is unfinished" in run_cli("evaluate", tmp_path / "out", "--data", tmp_path, expect_error=True)
    original_inode = (tmp_path / "out/000020.png").stat().st_ino
    truncated_path = tmp_path / "out/000021.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:100])
    run_cli(*arguments, tmp_path / "out")
    run_cli(*arguments, tmp_path / "reference")
    assert (tmp_path / "out/000020.png").stat().st_ino == original_inode
    assert read_files(tmp_path / "out") == read_files(tmp_path / "reference")


def test_generate_rerun_restarts_if_the_model_changed(trained_run, run_cli, run_until_file, tmp_path):
    run_copy = shutil.copytree(trained_run, tmp_path / "run")
    arguments = "generate", run_copy, "red", "-n", 5, "--out"
    run_until_file("manifest.jsonl", *arguments, tmp_path / "out")
    outdated_images = read_images(tmp_path / "out")
    run_cli("resume", run_copy, "train.max_steps=45")
    run_cli(*arguments, tmp_path / "out")
    run_cli(*arguments, tmp_path / "reference")
    assert (read_images(tmp_path / "out") != outdated_images).any()
    assert read_files(tmp_path / "out") == read_files(tmp_path / "reference")


@pytest.mark.parametrize("arguments", [["blue"], ["red", "--seed", 1], ["red", "-n", 2], ["red", "--truncation", 0.5]])
def test_generate_rejects_unfinished_output_of_other_arguments(
    trained_run, run_cli, run_until_file, tmp_path, arguments
):
    run_until_file("manifest.jsonl", "generate", trained_run, "red", "--out", tmp_path)
    original_contents = read_directory_contents(tmp_path)
    assert "other arguments" in run_cli("generate", trained_run, *arguments, "--out", tmp_path, expect_error=True)
    assert read_directory_contents(tmp_path) == original_contents


def test_generate_accepts_other_arguments_after_unfinished_images_are_removed(
    trained_run, run_cli, run_until_file, tmp_path
):
    run_until_file("manifest.jsonl", "generate", trained_run, "red", "--out", tmp_path)
    (tmp_path / "000000.png").unlink()
    run_cli("generate", trained_run, "blue", "--out", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["000000.png", "manifest.jsonl"]


@pytest.mark.parametrize(
    ("command_name", "last_file_name", "foreign_file_name"),
    [("generate", "manifest.jsonl", "cat.png"), ("export", "config.json", "notes.txt")],
)
def test_rerun_rejects_foreign_file_beside_unfinished_output(
    make_arguments, run_cli, run_until_file, tmp_path, command_name, last_file_name, foreign_file_name
):
    arguments = make_arguments(command_name, tmp_path)
    run_until_file(last_file_name, *arguments)
    (arguments[-1] / foreign_file_name).write_text("not an output")
    original_contents = read_directory_contents(tmp_path)
    assert f"already contains {foreign_file_name}" in run_cli(*arguments, expect_error=True)
    assert read_directory_contents(tmp_path) == original_contents


def test_generate_rejects_a_directory_that_is_being_written(trained_run, run_cli, tmp_path):
    with OutputDirectory(tmp_path, "another request").open():
        assert "Another process" in run_cli("generate", trained_run, "red", "--out", tmp_path, expect_error=True)
        assert (tmp_path / WORK_DIRECTORY_NAME).is_dir()
    assert not list(tmp_path.iterdir())
