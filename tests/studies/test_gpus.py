from types import SimpleNamespace

import pytest
import torch

from hdgan.studies.gpus import acquire_device


@pytest.fixture(autouse=True)
def _two_mock_gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("HDGAN_CACHE", str(tmp_path / "new cache"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=f"mock-{index}"))


def test_acquire_device_skips_the_gpu_of_a_running_job():
    with acquire_device("auto") as long_job_device:
        for _ in range(3):
            with acquire_device("auto") as device:
                assert (long_job_device, device) == ("cuda:0", "cuda:1")


def test_acquire_device_waits_for_a_release(monkeypatch):
    first_job = acquire_device("auto")
    first_job.__enter__()
    monkeypatch.setattr("hdgan.studies.gpus.time.sleep", lambda _: first_job.__exit__(None, None, None))
    with acquire_device("auto") as second_device, acquire_device("auto") as third_device:
        assert (second_device, third_device) == ("cuda:1", "cuda:0")


def test_acquire_device_releases_after_an_exception():
    with pytest.raises(RuntimeError), acquire_device("auto"):
        raise RuntimeError
    with acquire_device("auto") as device:
        assert device == "cuda:0"


def test_acquire_device_keeps_an_explicit_device():
    with acquire_device("cpu") as device:
        assert device == "cpu"
