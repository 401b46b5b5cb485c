"""Time the training step on random data, with batch loading, late in a run when all scales are active.

    step.py [--steps 40] [--compare-convolutions] [--profile] [OVERRIDE...]

Prints one JSON object for each measurement. `--compare-convolutions` times every form of convolution, and
`--profile` adds a table of operators. Run nothing else meanwhile.
"""

import argparse
import gc
import json
import time
from contextlib import nullcontext
from itertools import count, product
from typing import get_args, get_type_hints

import numpy as np
import torch

from hdgan.data.dataset import DatasetSplit, get_stored_size
from hdgan.data.sampler import BatchSampler
from hdgan.models import convolution
from hdgan.runtime.distributed import DistributedContext
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.tuning import keep_freed_memory
from hdgan.training.config import RunConfig
from hdgan.training.initialization import initialize_networks
from hdgan.training.loop import get_prefetch_thread_count
from hdgan.training.schedule import Schedule, TrainState
from hdgan.training.train import configure_cuda
from hdgan.training.trainer import Trainer

TEXT_DIM, IMAGE_COUNT, MAX_STEPS, FIRST_STEP = 1024, 256, 100_000, 75_000


def make_random_sampler(config: RunConfig, noise_dim: int) -> BatchSampler:
    rng, size, names = np.random.default_rng(0), get_stored_size(config.model.top_scale), [""] * IMAGE_COUNT
    images = rng.integers(256, size=(IMAGE_COUNT, size, size, 3), dtype=np.uint8)
    split = DatasetSplit("", images, names, None, np.arange(IMAGE_COUNT + 1), names, None)
    embeddings = 0.2 * rng.standard_normal((IMAGE_COUNT, TEXT_DIM), dtype=np.float32)
    return BatchSampler(split, embeddings, config.train.batch_size, config.model.top_scale, True, 1, noise_dim, 0)


def measure_step(config: RunConfig, step_count: int, should_profile: bool) -> dict[str, object]:
    hardware = Hardware.resolve(config.train.device, config.train.precision)
    with configure_cuda(config.train.deterministic) if hardware.device.type == "cuda" else nullcontext():
        return time_trainer(config, hardware, step_count, should_profile)


def time_trainer(config: RunConfig, hardware: Hardware, step_count: int, should_profile: bool) -> dict[str, object]:
    on_gpu = hardware.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    trainer = Trainer(config, TEXT_DIM, hardware, DistributedContext())
    sampler = make_random_sampler(config, trainer.generator.noise_dim)
    initialize_networks(trainer, sampler, source=None)
    schedule, steps = Schedule(config, steps_per_epoch=MAX_STEPS), count(FIRST_STEP)
    batches = sampler.iter_batches(0, slice(None), get_prefetch_thread_count(hardware))

    def time_steps(step_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(step_count):
            state = schedule.advance_state(TrainState(next(steps) - 1), seconds=0)
            losses = trainer.step(next(batches), schedule.get_step_settings(state))
        float(sum(losses.values()))  # Waits for the device.
        return time.perf_counter() - start_time

    # On a GPU, the warmup covers graph capture and SOAP's early eigendecompositions.
    warmup_seconds = time_steps(25 if on_gpu else config.recipe.nested_every)
    result = {
        "images_per_s": round(step_count * config.train.batch_size / time_steps(step_count), 2),
        "warmup_seconds": round(warmup_seconds, 1),
        "hardware": str(hardware),
    }
    if on_gpu:
        result["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
    if should_profile:
        with torch.profiler.profile() as profiler:
            time_steps(config.recipe.nested_every)
        sort_key = "self_device_time_total" if on_gpu else "self_cpu_time_total"
        print(profiler.key_averages().table(sort_by=sort_key, row_limit=60, max_name_column_width=140))
    batches.close()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--compare-convolutions", action="store_true")
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_intermixed_args()
    keep_freed_memory()
    config = RunConfig.from_overrides([*args.overrides, f"train.max_steps={MAX_STEPS}"])
    if not args.compare_convolutions:
        print(json.dumps(measure_step(config, args.steps, args.profile)))
        return
    for choices in product(*map(get_args, get_type_hints(convolution.ConvForms).values())):
        forms = convolution.ConvForms(*choices)
        convolution.FORMS.update(cpu=forms, gpu=forms)
        print(json.dumps(forms._asdict() | measure_step(config, args.steps, args.profile)), flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
