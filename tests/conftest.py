import logging
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from hdgan.cli import main
from tests.helpers import STARTED_PROCESSES, make_train_arguments, run_cli_process, write_patch_dataset

HAS_CUDA = torch.cuda.is_available()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With HF_HUB_OFFLINE set, a test that fails for lack of a pretrained model is skipped, with the model's name."""
    report = yield
    if report.failed and os.environ.get("HF_HUB_OFFLINE"):
        output = report.longreprtext + report.capstderr
        if match := re.search(r"Could not get \\?'([\w.-]+/[\w.-]+)\\?' from the Hugging Face Hub", output):
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"offline, and {match[1]} is not cached")
    return report


@pytest.fixture(scope="session", autouse=True)
def _default_to_cpu():
    """`auto` is the CPU, in this process and its subprocesses. A test uses a GPU only through `device`."""
    with pytest.MonkeyPatch.context() as patch:
        if HAS_CUDA:
            torch.cuda.init()  # Before the variable hides the devices.
            torch.cuda.device_count()  # torch caches the count at the first call after `init`.
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr("hdgan.runtime.hardware._detect_device", lambda: torch.device("cpu"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _restore_sighup_for_subprocesses():
    """Under nohup, subprocesses would inherit the ignored SIGHUP. They do not inherit a handler that does nothing."""
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(autouse=True)
def _terminate_subprocesses():
    """A failed test would otherwise leave a run training. SIGTERM comes first, so that torchrun stops its workers."""
    shared_process_count = len(STARTED_PROCESSES)  # Fixtures of a wider scope are set up first, and stop their own.
    yield
    while len(STARTED_PROCESSES) > shared_process_count:
        process = STARTED_PROCESSES.pop()
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=40)
        process.kill()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Runs a test on each device. `parametrize("device", ["cuda"], indirect=True)` selects one."""
    if request.param == "cuda" and not HAS_CUDA:
        pytest.skip("needs a CUDA device")
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _use_private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HDGAN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The directory that holds `flowers/`, `birds/`, `coco/` and `formats/`."""
    if not (directory := os.environ.get("HDGAN_TEST_DATA")):
        pytest.skip("HDGAN_TEST_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture(autouse=True)
def _restore_logging():
    """The command attaches log handlers to a standard error stream that pytest later closes."""
    logger_states = [
        (logger, logger.handlers[:], logger.level, logger.propagate)
        for logger in map(logging.getLogger, (None, "hdgan"))
    ]
    yield
    for logger, handlers, level, propagate in logger_states:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


@pytest.fixture(scope="session")
def patch_dataset(tmp_path_factory):
    """A dataset of 24 colored patches."""
    return write_patch_dataset(tmp_path_factory.mktemp("data") / "my données, (1)")


@pytest.fixture(scope="session")
def trained_run(patch_dataset, tmp_path_factory):
    """A tiny trained run, which tests must not modify."""
    run_directory = tmp_path_factory.mktemp("runs") / "my run é"
    run_cli_process(*make_train_arguments(patch_dataset, run_directory), "train.max_steps=40")
    return run_directory


@pytest.fixture
def page():
    """A tab of the Chromium on PATH. A script error, or a request to anywhere but loopback, fails the test."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright  # Here, so that the other tests run without it.

    with sync_playwright() as playwright:
        browser_page, errors = playwright.chromium.launch(executable_path=chromium).new_page(), []
        local_url_prefixes = ("http://127.0.0.1:", "file:", "data:")
        browser_page.on("pageerror", lambda error: errors.append(error))
        browser_page.on(
            "request", lambda request: request.url.startswith(local_url_prefixes) or errors.append(request.url)
        )
        yield browser_page
    assert not errors


@pytest.fixture
def run_cli(capsys):
    """Run the command in this process. Return its standard output, or with `expect_error` its error message."""

    def run_main(*arguments, expect_error=False):
        capsys.readouterr()
        if not expect_error:
            main(list(map(str, arguments)))
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code == 1
        assert not stdout
        assert stderr.count("Error") == 1
        return stderr.splitlines()[-1]

    return run_main


@pytest.fixture
def train_model(run_cli, patch_dataset):
    """Train a tiny model on `patch_dataset`. Return `run_directory`, or with `expect_error` the error message."""

    def run_train_command(run_directory, *overrides, expect_error=False):
        message = run_cli(*make_train_arguments(patch_dataset, run_directory), *overrides, expect_error=expect_error)
        return message if expect_error else run_directory

    return run_train_command
