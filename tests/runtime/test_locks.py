"""The run lock and the cache lock on a file system without `flock`, through the command."""

import errno
import os
import time

import pytest

from tests.helpers import TINY_OVERRIDES, run_cli_process, start_cli_process, wait_for_step

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no flock")

# A plugin that makes `flock` fail, shortens the lease, and gives each process its own host name.
WITHOUT_FLOCK = """
import fcntl, os, socket
from hdgan.runtime import locks

def fail_flock(*_):
    raise OSError({error_number}, "flock is unavailable")

fcntl.flock, socket.gethostname = fail_flock, lambda: f"host-{{os.getpid()}}"
locks.LEASE_SECONDS, locks.HEARTBEAT_SECONDS = 3.0, 0.2
"""
BLOCKING_DECODER = """
import time
from hdgan.data import storage

storage.load_square_image = lambda *_: time.sleep(600)
"""


def write_plugin(path, source):
    path.write_text(source)
    return f"--plugin={path}"


def test_run_lock_lasts_exactly_as_long_as_its_holder(patch_dataset, tmp_path):
    plugin = write_plugin(tmp_path / "without_flock.py", WITHOUT_FLOCK.format(error_number=errno.ENOSYS))
    run = tmp_path / "run"
    holder_process = start_cli_process(
        "train", plugin, "--data", patch_dataset, "--out", run, *TINY_OVERRIDES, "train.max_steps=100000"
    )
    wait_for_step(holder_process, run, 1)
    assert "Another process" in start_cli_process("resume", run, plugin).communicate(timeout=120)[1]

    holder_process.kill()
    holder_process.wait()
    stderr = run_cli_process("resume", run, plugin, "train.max_steps=2", timeout=120).stderr
    assert "Waiting for the lock" in stderr
    assert (run / "model" / "model.safetensors").exists()
    assert not (run / ".lock.lease").exists()


def test_cache_lock_lasts_exactly_as_long_as_its_holder(patch_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("HDGAN_CACHE", str(tmp_path / "cache"))
    plugin = write_plugin(tmp_path / "without_flock.py", WITHOUT_FLOCK.format(error_number=errno.ENOLCK))
    holder_process = start_cli_process(
        "prepare", patch_dataset, plugin, write_plugin(tmp_path / "blocking.py", BLOCKING_DECODER)
    )
    while not (partial_entries := list(tmp_path.glob("cache/images/.*.partial"))):
        assert holder_process.poll() is None, holder_process.stderr.read()
        time.sleep(0.05)
    run_cli_process("cache", "clear", "images", plugin, timeout=120)
    assert partial_entries[0].is_dir()

    holder_process.kill()
    holder_process.wait()
    assert "train images" in run_cli_process("prepare", patch_dataset, plugin, timeout=120).stdout
