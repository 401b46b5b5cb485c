"""The speed, accuracy and memory of evaluation. Each measurement is a new process with an empty feature cache.

python -m benchmarks.evaluate networks                          each network's time per image, and its FLOP rate
python -m benchmarks.evaluate speed IMAGES DATA [--samples N]   IS, FID and KID against torch-fidelity, and in fp32
python -m benchmarks.evaluate dfgan IMAGES DATA [--samples N]   --protocol dfgan against a plain torchvision loop
python -m benchmarks.evaluate scale [--samples N]               all metrics at N samples, test and training images
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import plain_fid
from hdgan.data.config import DataConfig
from hdgan.data.dataset import DatasetSplit, PreparedDataset, get_evenly_spaced_indices
from hdgan.data.prepare import prepare_dataset
from hdgan.evaluation.config import EvaluationConfig
from hdgan.evaluation.evaluate import evaluate, run_evaluation
from hdgan.evaluation.image_set import DiskImageArray, ImageSet
from hdgan.evaluation.metric_runners import COPYING_INPUT_SIZE, METRIC_RUNNERS
from hdgan.evaluation.protocols import PROTOCOLS
from hdgan.evaluation.samples import load_image_set
from hdgan.models.backbones import load_backbone
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.tuning import keep_freed_memory

FEATURE_DIMS = {"inception": 2048, "inception_resnet": 1536, "dino": 384, "resnet18": 512}
SCALE_IMAGE_SIZE, SCALE_CLASS_COUNT = 64, 50


@contextmanager
def print_time(label: str) -> Iterator[None]:
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    yield
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux reports KiB.
    print(f"{wall_seconds:7.1f} s wall {cpu_seconds:7.1f} s CPU {peak_bytes / 1e9:5.2f} GB peak  {label}", flush=True)


def load_inputs(args: argparse.Namespace) -> tuple[ImageSet, PreparedDataset]:
    images = load_image_set(args.images, EvaluationConfig(samples=args.samples))
    return images, prepare_dataset(DataConfig(path=args.data), images.size)


def load_tensors(args: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the samples and the references that hdgan uses, as uint8 N x 3 x S x S tensors."""
    images, dataset = load_inputs(args)
    real = torch.from_numpy(
        dataset.test.get_center_crops(get_evenly_spaced_indices(len(dataset.test), args.samples), images.size)
    )
    return images.pixels[torch.arange(len(images))], real.contiguous()


def measure_hdgan(args: argparse.Namespace, precision: str, protocol: str, metrics: tuple[str, ...]) -> None:
    import timm  # noqa: F401 (the baselines' imports are not timed either)

    keep_freed_memory()
    (images, dataset), hardware = load_inputs(args), Hardware.resolve("cpu", precision)
    config = EvaluationConfig(metrics=metrics, references=args.samples, score_real=False)
    with tempfile.TemporaryDirectory() as os.environ["HDGAN_CACHE"], print_time(f"hdgan, {hardware}"):
        scores = run_evaluation(images, dataset, config, hardware, PROTOCOLS[protocol]).result.metrics
    print(", ".join(f"{name} {score.value:.7g}" for name, score in scores.items()))


def measure_plain_loop(args: argparse.Namespace) -> None:
    tensors = load_tensors(args)
    with print_time("torchvision loop: features"):
        network = plain_fid.load_inception()
        features = [plain_fid.compute_features(network, images) for images in tensors]
    with print_time("torchvision loop: distance"):
        fid = plain_fid.compute_fid(*map(plain_fid.compute_moments, features))
    print(f"fid {fid:.7g}")


def measure_torch_fidelity(args: argparse.Namespace) -> None:
    """The weights are random, so only the time is meaningful."""
    from torch_fidelity import calculate_metrics
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    def init_weights(network: torch.nn.Module, _: object) -> None:
        # With the default initialization, activations decay into denormal numbers, which are slow.
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)

    samples, real = map(ImageDataset, load_tensors(args))
    with (
        mock.patch("torch.load"),
        mock.patch.object(FeatureExtractorInceptionV3, "load_state_dict", init_weights),
        print_time("torch-fidelity"),
    ):
        calculate_metrics(
            input1=samples,
            input2=real,
            isc=True,
            fid=True,
            kid=True,
            kid_subset_size=min(1000, len(samples), len(real)),
            feature_extractor_weights_path="random",
            cuda=False,
            cache=False,
            verbose=False,
        )


class ImageDataset(torch.utils.data.TensorDataset):
    def __getitem__(self, index: int) -> Any:
        return self.tensors[0][index]


class StubBackbone:
    """Has the feature dimension of the real network, at almost no cost."""

    def __init__(self, name: str, _: Hardware) -> None:
        self.dim = FEATURE_DIMS[name]
        self.weight, self.classifier = torch.randn(192, self.dim) / 14, torch.nn.Linear(self.dim, 1000)

    def __call__(self, images: torch.Tensor, size: int | None) -> torch.Tensor:
        stride = images.shape[-1] // 8
        return F.relu((images[..., ::stride, ::stride].flatten(1) / 128 - 1) @ self.weight)


class StubTextEncoder:
    key = "stub"

    def encode(self, captions: list[str]) -> torch.Tensor:
        return torch.randn(len(captions), 384)


def make_random_split(name: str, count: int, rng: np.random.Generator) -> DatasetSplit:
    """Noise images whose top half has a pattern per class."""
    shape, labels = (SCALE_IMAGE_SIZE, SCALE_IMAGE_SIZE, 3), np.arange(count) % SCALE_CLASS_COUNT
    images = rng.integers(256, size=(count, *shape), dtype=np.uint8)
    patterns = np.random.default_rng(0).integers(256, size=(SCALE_CLASS_COUNT, *shape), dtype=np.uint8)
    for label, pattern in enumerate(patterns):
        images[label::SCALE_CLASS_COUNT, : SCALE_IMAGE_SIZE // 2] = pattern[: SCALE_IMAGE_SIZE // 2]
    names = [f"{name} {index}" for index in range(count)]
    return DatasetSplit(name, images, names, labels, np.arange(count + 1), captions=names, embeddings=None)


def measure_scale(args: argparse.Namespace) -> None:
    keep_freed_memory()
    rng = np.random.default_rng(1)
    train, test = (make_random_split(name, args.samples, rng) for name in ("train", "test"))
    dataset = PreparedDataset(
        "random", "random", list(map(str, range(SCALE_CLASS_COUNT))), train=train, test=test, skipped_images=[]
    )
    outputs = {size: DiskImageArray(size) for size in (SCALE_IMAGE_SIZE // 2, SCALE_IMAGE_SIZE)}
    for batch in torch.from_numpy(make_random_split("", args.samples, rng).images).permute(0, 3, 1, 2).split(64):
        for size, output in outputs.items():
            output.append(batch[..., :: SCALE_IMAGE_SIZE // size, :: SCALE_IMAGE_SIZE // size])
    images = ImageSet(outputs[SCALE_IMAGE_SIZE], test.captions, outputs=dict(outputs))
    with (
        tempfile.TemporaryDirectory() as os.environ["HDGAN_CACHE"],
        mock.patch("hdgan.evaluation.features.load_backbone", StubBackbone),
        mock.patch("hdgan.evaluation.reference.build_encoder", return_value=StubTextEncoder()),
        mock.patch.dict(METRIC_RUNNERS, {name: print_time(name)(runner) for name, runner in METRIC_RUNNERS.items()}),
        print_time("total, with the real images' scores"),
    ):
        result = evaluate(images, dataset, EvaluationConfig(references=args.samples), Hardware.resolve("cpu"))
    print(f"{len(result.metrics)} metrics, {len(result.skipped)} skipped")


def measure_networks() -> None:
    """Compare each network's FLOP rate with that of a matrix product, which bounds it."""
    keep_freed_memory()
    hardware, images = Hardware.resolve("cpu"), torch.randint(256, (8, 3, 64, 64), dtype=torch.uint8)
    matrix = torch.randn(2048, 2048, dtype=hardware.dtype)
    print(hardware)
    print(f"matrix product: {measure_flop_rate(partial(torch.mm, matrix, matrix))[1]:.0f} GFLOP/s")
    for name in FEATURE_DIMS:
        size = COPYING_INPUT_SIZE if name == "resnet18" else None
        seconds, rate = measure_flop_rate(partial(load_backbone(name, hardware), images, size))
        print(f"{name}: {1000 * seconds / len(images):.0f} ms per image, {rate:.0f} GFLOP/s")


def measure_flop_rate(function: Callable[[], object]) -> tuple[float, float]:
    """Return the CPU seconds of a call after one warmup call, and its GFLOP per CPU second."""
    with FlopCounterMode(display=False) as counter:
        function()
    start_time = time.process_time()
    function()
    seconds = time.process_time() - start_time
    return seconds, counter.get_total_flops() / seconds / 1e9


def run_in_new_process(function: Callable[..., None], *arguments: object) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    for command in map(commands.add_parser, ("speed", "dfgan")):
        command.add_argument("images", type=Path)
        command.add_argument("data")
        command.add_argument("--samples", type=int, default=500)
    commands.add_parser("scale").add_argument("--samples", type=int, default=30_000)
    commands.add_parser("networks")
    args = parser.parse_args()
    if args.command == "networks":
        run_in_new_process(measure_networks)
    elif args.command == "scale":
        run_in_new_process(measure_scale, args)
    elif args.command == "dfgan":
        run_in_new_process(measure_plain_loop, args)
        run_in_new_process(measure_hdgan, args, "fp32", "dfgan", ("fid",))
    else:
        run_in_new_process(measure_torch_fidelity, args)
        for precision in sorted({Hardware.resolve("cpu").precision, "fp32"}):
            run_in_new_process(measure_hdgan, args, precision, "default", ("is", "fid", "kid"))


if __name__ == "__main__":
    main()
