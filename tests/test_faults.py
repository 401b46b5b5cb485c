"""System failures and malicious files, through the real command."""

import json
import os
import random
import shutil
import socket
import subprocess
import time
import zipfile
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.helpers import (
    DEFAULT_RECIPE_OVERRIDES,
    TINY_OVERRIDES,
    MaliciousPickle,
    make_cli_command,
    make_train_arguments,
    read_directory_contents,
    read_metrics_rows,
    read_weight_bytes,
    run_cli_process,
    start_cli_process,
    write_patch_dataset,
)

resource = pytest.importorskip("resource")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux")]

IS_FULL_TEST = bool(os.environ.get("HDGAN_TEST_FULL"))
SIGKILL_SEEDS = range(10 if IS_FULL_TEST else 1)  # The run of each seed is killed five times.
LONG_RUN_STEPS = 20_000 if IS_FULL_TEST else 1_200
FREQUENT_IO_OVERRIDES = [
    *DEFAULT_RECIPE_OVERRIDES,
    "text.steps=40",
    "train.max_steps=24",
    "checkpoint.every_steps=2",
    "log.samples_every_steps=5",
    "evaluate.metrics=[agreement]",
    "evaluate.samples=16",
    "evaluate.every_steps=6",
]


def run_cli_expecting_error(*arguments, limits=(), prefix=(), **options):
    """Return the error message of a command, which must fail without a traceback within a minute and 3 GiB."""

    def set_limits():
        for resource_id, max_value in [(resource.RLIMIT_DATA, 3 * 2**30), *limits]:
            resource.setrlimit(resource_id, (max_value, max_value))

    process = subprocess.run(
        [*prefix, *make_cli_command(*arguments)],
        capture_output=True,
        text=True,
        timeout=60,
        preexec_fn=set_limits,
        **options,
    )
    assert process.returncode == 1, process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    assert "Error: " in process.stderr, process.stderr
    (message,) = (line for line in process.stderr.splitlines() if line.startswith("Error: "))
    return message


@pytest.fixture
def run_copy(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


@pytest.fixture(scope="module")
def reference_run(patch_dataset, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("reference")
    run_cli_process("train", "--data", patch_dataset, "--out", run_directory, *FREQUENT_IO_OVERRIDES)
    return run_directory


@pytest.mark.parametrize("seed", SIGKILL_SEEDS)
def test_default_recipe_resumes_exactly_after_sigkill_in_every_phase(
    reference_run, patch_dataset, tmp_path, monkeypatch, seed
):
    run, cache, rng = tmp_path / "run", tmp_path / "cache", random.Random(seed)
    monkeypatch.setenv("HDGAN_CACHE", str(cache))
    train_arguments = "train", "--resume", "--data", patch_dataset, "--out", run, *FREQUENT_IO_OVERRIDES

    def count_logged_steps():
        return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0

    step, min_save_step, evaluation_step = rng.randrange(1, 6), rng.randrange(6, 11), rng.choice([12, 18])
    phases = [
        ("preparing images", lambda: any(cache.glob("*/.*.partial")), 0.01),
        ("training the encoder", lambda: any(cache.glob("encoders/.*.partial")), 0.1),
        ("training", lambda: count_logged_steps() >= step, 0.05),
        ("saving", lambda: count_logged_steps() >= min_save_step and any(run.glob("*/.*.partial")), 0.005),
        ("evaluating", lambda: count_logged_steps() >= evaluation_step - 1, 0.1),
    ]
    for phase, has_started, max_delay_seconds in phases:
        process = start_cli_process(*(("resume", run) if run.exists() and rng.random() < 0.5 else train_arguments))
        while process.poll() is None and not has_started():
            time.sleep(0.0005)
        time.sleep(rng.uniform(0, max_delay_seconds))
        process.kill()
        errors = process.communicate()[1]
        assert process.returncode == -9, (phase, errors)
    run_cli_process("resume", run)
    assert all("d_critic_1" in row["losses"] for row in read_metrics_rows(run))
    assert torch.load(run / "checkpoints" / "step_000000024.pt")["discriminator_soap"]["state"]
    assert read_weight_bytes(run) == read_weight_bytes(reference_run)
    assert read_metrics_rows(run) == read_metrics_rows(reference_run)
    assert read_directory_contents(run / "best").keys() == {
        run / "best" / path.name for path in (reference_run / "best").iterdir()
    }
    assert (run / "best/model.safetensors").read_bytes() == (reference_run / "best/model.safetensors").read_bytes()


def test_failed_archive_preserves_the_finished_run(run_copy):
    original_contents = read_directory_contents(run_copy)
    message = run_cli_expecting_error(
        "resume", run_copy, "train.max_steps=42", limits=[(resource.RLIMIT_FSIZE, 150_000)]
    )
    assert "too large" in message
    assert read_directory_contents(run_copy) == original_contents


def test_failed_write_preserves_the_checkpoints(run_copy, train_model, tmp_path):
    # An unfinished run is not archived, so the checkpoint is the first large file.
    config_path = run_copy / "config.yaml"
    config_path.write_text(config_path.read_text().replace("max_steps: 40", "max_steps: 41"))
    original_contents = read_directory_contents(run_copy / "checkpoints") | read_directory_contents(run_copy / "model")
    message = run_cli_expecting_error(
        "resume", run_copy, "train.max_steps=42", limits=[(resource.RLIMIT_FSIZE, 150_000)]
    )
    assert "too large" in message
    assert "step_000000042" in message
    assert (
        read_directory_contents(run_copy / "checkpoints") | read_directory_contents(run_copy / "model")
        == original_contents
    )
    run_cli_process("resume", run_copy)
    assert read_weight_bytes(run_copy) == read_weight_bytes(train_model(tmp_path / "reference", "train.max_steps=42"))


def test_read_only_run_generates_but_does_not_resume(run_copy, tmp_path):
    unprivileged_prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    for path in (*run_copy.rglob("*"), run_copy):
        path.chmod(0o555)
    original_contents = read_directory_contents(run_copy)
    assert str(run_copy) in run_cli_expecting_error(
        "resume", run_copy, "train.max_steps=42", prefix=unprivileged_prefix
    )
    assert str(run_copy) in run_cli_expecting_error(
        "generate", run_copy, "red", "--out", run_copy / "images", prefix=unprivileged_prefix
    )
    subprocess.run(
        [*unprivileged_prefix, *make_cli_command("generate", run_copy, "red", "--out", tmp_path / "images")], check=True
    )
    assert read_directory_contents(run_copy) == original_contents


def test_offline_training_requires_only_cached_models(patch_dataset, tmp_path):
    train_arguments = (
        "train",
        "--data",
        patch_dataset,
        *TINY_OVERRIDES,
        "recipe=fast",
        "text=minilm",
        "train.max_steps=1",
        "--out",
    )
    run_cli_process(*train_arguments, tmp_path / "online")
    with socket.socket() as unlistening_socket:  # Bound, but not listening.
        unlistening_socket.bind(("127.0.0.1", 0))
        offline_environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}",
            "NO_PROXY": "127.0.0.1",
        }
        offline_environment["HDGAN_CACHE"] = str(tmp_path / "cache")
        run_cli_process(*train_arguments, tmp_path / "warm", env=offline_environment)
        run_cli_process("generate", tmp_path / "warm", "red", "--out", tmp_path / "images", env=offline_environment)
        empty_cache_environment = offline_environment | {"HF_HUB_CACHE": str(tmp_path / "empty")}
        assert "network" in run_cli_expecting_error(*train_arguments, tmp_path / "cold", env=empty_cache_environment)
    assert read_weight_bytes(tmp_path / "warm") == read_weight_bytes(tmp_path / "online")
    assert not (tmp_path / "cold").exists()


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def write_alias_bomb(run):
    levels = (f"  - &a{i} [{', '.join([f'*a{i - 1}' if i else '0'] * 9)}]" for i in range(12))
    replace_text(run / "config.yaml", "seed: 0", "seed:\n" + "\n".join(levels))


def write_oversized_config(run):
    replace_text(run / "config.yaml", "  width: 16", "  width: 4096")
    replace_text(run / "config.yaml", "res_blocks: 1", "res_blocks: 16")


def write_zip_bomb(run):
    with (
        zipfile.ZipFile(get_last_checkpoint_path(run), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("archive/data.pkl", "w") as entry,
    ):
        entry.write(bytes(2**28))


def get_last_checkpoint_path(run):
    return run / "checkpoints" / "step_000000040.pt"


def make_checkpoint_corruptor(**changes):
    return lambda run: torch.save(torch.load(get_last_checkpoint_path(run)) | changes, get_last_checkpoint_path(run))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (write_alias_bomb, "seed"),
        (write_oversized_config, "parameters"),
        (write_zip_bomb, "damaged"),
        (lambda run: replace_text(run / "config.yaml", "seed: 0", "seed: !!python/name:os.getcwd"), "not plain YAML"),
        (lambda run: replace_text(run / "config.yaml", "seed: 0", "_target_: os.getcwd"), "_target_"),
        (lambda run: torch.save(MaliciousPickle(run / "marker"), get_last_checkpoint_path(run)), "more than tensors"),
        (make_checkpoint_corruptor(generator={"x": torch.ones(1).expand(10**12)}), "does not fit"),
        (make_checkpoint_corruptor(generator={}), "does not fit"),
        (make_checkpoint_corruptor(train_state={"step": -1, "seconds": "soon"}), "does not fit"),
        (make_checkpoint_corruptor(format=99), "upgrade"),
    ],
)
def test_resume_rejects_a_malicious_run(run_copy, corrupt, message):
    corrupt(run_copy)
    original_contents = read_directory_contents(run_copy)
    assert message in run_cli_expecting_error("resume", run_copy, "train.max_steps=41")
    assert read_directory_contents(run_copy) == original_contents
    assert not (run_copy / "marker").exists()


def test_generate_rejects_an_oversized_model_config(run_copy, tmp_path):
    path = run_copy / "model" / "config.json"
    values = json.loads(path.read_text())
    values["model"] |= {"width": 4096, "res_blocks": 16, "scales": [1024], "halve_at": []}
    path.write_text(json.dumps(values))
    assert "does not fit" in run_cli_expecting_error("generate", run_copy, "red", "--out", tmp_path / "images")


def test_generate_and_evaluate_reject_excessive_counts(trained_run, tmp_path):
    assert "limit" in run_cli_expecting_error("generate", trained_run, "red", "-n", 10**15, "--out", tmp_path)
    assert "samples" in run_cli_expecting_error("evaluate", trained_run, "--samples", 10**15)


def test_prepare_rejects_decompression_bombs_and_path_traversal(tmp_path):
    bomb_dataset, table_dataset = (
        write_patch_dataset(tmp_path / "bombs", per_class=2),
        write_patch_dataset(tmp_path / "table", per_class=2),
    )
    Image.new("1", (30_000, 30_000)).save(bomb_dataset / "red" / "0.png")
    for path in bomb_dataset.glob("*/1.png"):
        shutil.copy(bomb_dataset / "red" / "0.png", path)
    assert "pixels" in run_cli_expecting_error("prepare", bomb_dataset)
    (table_dataset / "metadata.csv").write_text("file_name,text\nred/0.png,red\n../bombs/green/0.png,green\n")
    assert "../bombs" in run_cli_expecting_error("prepare", table_dataset)


def test_train_memory_usage_is_bounded(patch_dataset, tmp_path):
    overrides = ["model.scales=[8]", "model.width=4", "model.res_blocks=0", "recipe.average=0.99", "log.every_steps=50"]
    overrides += [
        f"train.max_steps={LONG_RUN_STEPS}",
        f"checkpoint.every_steps={LONG_RUN_STEPS // 20}",
        "train.precision=fp32",
    ]
    process, measurements = (start_cli_process(*make_train_arguments(patch_dataset, tmp_path), *overrides), [])
    while process.poll() is None:
        page_count = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
        if checkpoint_paths := sorted(tmp_path.glob("checkpoints/step_*.pt")):
            measurements.append((int(checkpoint_paths[-1].stem[5:]), page_count))
        time.sleep(0.2)
    assert process.returncode == 0, process.communicate()[1]
    # Up to the last checkpoint. After it Python exits, which maps over 100 MiB of torch's libraries from the disk.
    midpoint_page_count, final_page_count = (
        max(page_count for step, page_count in measurements if step <= last_step)
        for last_step in (LONG_RUN_STEPS // 2, LONG_RUN_STEPS - 1)
    )
    assert (final_page_count - midpoint_page_count) * resource.getpagesize() < 16 * 2**20
    assert (
        len([path for path in read_directory_contents(tmp_path) if path.parent.name not in ("samples", "tensorboard")])
        == 10
    )
