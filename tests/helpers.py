"""Datasets, configs and subprocess launchers that several test modules use."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from hdgan.data.sampler import Batch
from hdgan.runtime.distributed import DistributedContext
from hdgan.runtime.hardware import Hardware
from hdgan.training.config import RunConfig
from hdgan.training.schedule import Schedule, TrainState
from hdgan.training.trainer import Trainer

COLORS = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (50, 80, 230)}
TINY_OVERRIDES = [
    "model.scales=[8,16]",
    "model.width=16",
    "model.discriminator_width=8",
    "model.code_dim=8",
    "model.noise_dim=8",
    "recipe=paper",
    "text=word",
    "text.features=pixels",
    "text.steps=5",
    "train.batch_size=4",
    "train.device=cpu",
    "evaluate.metrics=[]",
    "log.every_steps=1",
]

DEFAULT_RECIPE_OVERRIDES = [override for override in TINY_OVERRIDES if override != "recipe=paper"]

# After TINY_OVERRIDES: the default recipe as it runs on several scales, wide enough for SOAP.
NESTED_OVERRIDES = ["recipe=fast", "model.scales=[16,32]", "model.width=128", "model.residual_above=16"]
NESTED_OVERRIDES += ["recipe.critic_min_scale=16", "model.critic_width=32", "recipe.calibration_images=8"]
NESTED_OVERRIDES += ["recipe.normalizer_images=8"]
TEXT_DIM = 5
FORMAT_DIRECTORIES = sorted((Path(__file__).parent / "formats").glob("[0-9]*"))


def make_config(*overrides):
    return RunConfig.from_overrides(overrides)


def make_trainer(*overrides, distributed=None, device="cpu", precision="fp32"):
    run_config = make_config(*TINY_OVERRIDES, "train.max_steps=100000", *overrides)
    return Trainer(run_config, TEXT_DIM, Hardware.resolve(device, precision), distributed or DistributedContext())


def make_batch(shard=slice(None), size=16, seed=0):
    rng = np.random.default_rng(seed)
    vectors = (rng.random((8, width), dtype=np.float32) for width in (TEXT_DIM, TEXT_DIM, 16, 4))
    return Batch(*(array[shard] for array in (rng.integers(256, size=(8, size, size, 3), dtype=np.uint8), *vectors)))


def get_settings(trainer, step=0, learning_rate=None, activation_steps=()):
    settings = Schedule(trainer.config, steps_per_epoch=10**6).get_step_settings(TrainState(step, 0, activation_steps))
    if learning_rate is None:
        return settings
    return settings._replace(
        scalars=settings.scalars._replace(discriminator_lr=learning_rate, generator_lr=learning_rate)
    )


def record_gradients(trainer):
    """Return a list that receives the gradients of both Adam optimizers as they step."""
    gradients = []
    for adam in (trainer.discriminator_optimizer.adam, trainer.generator_optimizer.adam):
        adam.register_step_pre_hook(lambda adam, *_: gradients.extend(p.grad for p in adam.param_groups[0]["params"]))
    return gradients


def compute_gradients(trainer, batch):
    """Return the gradients of both phases as one vector, with a learning rate of 0."""
    gradients = record_gradients(trainer)
    trainer.step(batch, get_settings(trainer, learning_rate=0))
    return torch.cat([gradient.flatten() for gradient in gradients])


def write_patch_dataset(directory, per_class=8):
    rng = np.random.default_rng(0)
    for color, rgb in COLORS.items():
        (directory / color).mkdir(parents=True)
        for index in range(per_class):
            pixels = (rgb + rng.integers(-20, 20, (24, 28, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(directory / color / f"{index}.png")
            (directory / color / f"{index}.txt").write_text(f"a {color} patch\nsomething {color}, number {index}\n")
    return directory


def make_train_arguments(data_directory, run_directory):
    """Return the command-line arguments that train a tiny model."""
    return ["train", "--data", data_directory, "--out", run_directory, *TINY_OVERRIDES]


def make_cli_command(*arguments):
    return [sys.executable, "-m", "hdgan", *map(str, arguments)]


def make_torchrun_command(*arguments, module="hdgan"):
    """Return the command that runs `module` in two processes, which communicate over loopback only."""
    launcher = ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, "--nproc-per-node=2", "--local-addr=127.0.0.1", "-m", module, *map(str, arguments)]


def run_with_tmpfs(mount_point, script, size="4m"):
    """Run the shell `script` in a private mount namespace with a tmpfs at `mount_point`. Skip if that is impossible."""
    mount = shlex.join(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", str(mount_point)])
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "sh", "-c", mount]).returncode:
        pytest.skip("needs `unshare -rm` to mount a tmpfs")
    command = ["unshare", "-rm", "sh", "-c", f"{mount}; {script}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def run_cli_process(*arguments, **options):
    process = subprocess.run(make_cli_command(*arguments), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process


def read_metrics_rows(run):
    """Return the rows of metrics.jsonl without `seconds`, which differs between runs."""
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key != "seconds"} for line in lines]


def read_weight_bytes(run):
    return (run / "model" / "model.safetensors").read_bytes()


def to_array(images):
    return np.stack([np.asarray(image) for image in images]).astype(int)


STARTED_PROCESSES = []


def start_process(command, **options):
    """Return a `Popen`. If the process outlives the test, a fixture in conftest.py terminates it."""
    STARTED_PROCESSES.append(subprocess.Popen(command, **options))
    return STARTED_PROCESSES[-1]


def start_cli_process(*arguments, **options):
    return start_process(
        make_cli_command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def wait_for_step(process, run, step):
    log_path = run / "metrics.jsonl"
    while process.poll() is None and not (log_path.exists() and log_path.read_bytes().count(b"\n") >= step):
        time.sleep(0.002)


class MaliciousPickle:
    """Creates `directory` when it is unpickled."""

    def __init__(self, directory):
        self.directory = directory

    def __reduce__(self):
        return os.mkdir, (str(self.directory),)


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}
