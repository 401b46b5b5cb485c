"""Speed ratios, each from one run, through the command.

    python -m benchmarks.speed baseline DATA [--precision fp32]
        model=paper against baseline.py: training, and generating PNG files
    python -m benchmarks.speed checkout DATA --reference DIRECTORY [--precision fp32]
        this checkout against another: the time to step 1 from a cold cache, both phases of model=small, and one image

Run nothing else meanwhile.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.timing import ROOT, run_hdgan, run_python, write_captions

PAPER_STEPS, SMALL_STEPS, GENERATED_IMAGE_COUNT = 8, 60, 300


def measure_training_throughput(run: Path, first_step: int) -> float:
    """Return the images per second after `first_step`, from the log of `run`."""
    rows = {row["step"]: row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines())}
    first, last = rows[first_step], rows[max(rows)]
    return (last["images"] - first["images"]) / (last["seconds"] - first["seconds"])


def print_ratio(name: str, actual: float, reference: float, unit: str) -> None:
    print(f"| {name} | {actual:.3g} {unit} | {reference:.3g} {unit} | {actual / reference:.2f}x |", flush=True)


def compare_with_baseline(args: argparse.Namespace, directory: Path) -> None:
    run, overrides = directory / "run", ["model=paper", "recipe=paper", "train.batch_size=8", *args.overrides]
    training = run_hdgan("train", "--data", args.data, "--out", run, *overrides, f"train.max_steps={PAPER_STEPS}")
    baseline = json.loads(run_python("benchmarks/baseline.py", "train", "--steps", 2).output)
    print_ratio("Training", measure_training_throughput(run, 1), baseline["images_per_s"], "images/s")
    print_ratio("Its peak memory", training.peak_gb, baseline["peak_gb"], "GB")

    captions = write_captions(directory / "captions.txt", GENERATED_IMAGE_COUNT)
    options = "--captions", captions, "--out", directory / "images", "--precision", args.precision
    throughput = GENERATED_IMAGE_COUNT / run_hdgan("generate", run, *options).seconds
    baseline = json.loads(run_python("benchmarks/baseline.py", "generate").output)
    print_ratio("Generating, with start-up", throughput, baseline["images_per_s"], "images/s")


def compare_with_checkout(args: argparse.Namespace, directory: Path) -> None:
    """The checkouts alternate, so that a change in the machine's load affects both."""
    checkouts = {"actual": ROOT, "reference": args.reference}

    def time_command(name: str, output_name: str, *arguments: object) -> float:
        options = {"checkout": checkouts[name], "HDGAN_CACHE": directory / name / "cache"}
        return run_hdgan(*arguments, "--out", directory / name / output_name, **options).seconds

    train = "train", "--data", args.data, *args.overrides
    seconds = [time_command(name, "start", *train, "train.max_steps=1") for name in checkouts]
    print_ratio("One step from a cold cache", *seconds, "s")

    # Fine-tuning has the high-resolution critics of a run's last phase from its first step.
    for phase, options in {"first": (), "last": ("--from", "flowers-small")}.items():
        for name in checkouts:
            time_command(name, phase, *train, *options, f"train.max_steps={SMALL_STEPS}")
        throughputs = [measure_training_throughput(directory / name / phase, SMALL_STEPS // 3) for name in checkouts]
        print_ratio(f"model=small, {phase} phase", *throughputs, "images/s")

    generate = "generate", "flowers-small", "a red flower", "--precision", args.precision
    trials = [[time_command(name, f"images{index}", *generate) for name in checkouts] for index in range(3)]
    print_ratio("One image from a cold start", *map(min, zip(*trials, strict=True)), "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("comparison", choices=["baseline", "checkout"])
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--reference", type=Path, help="the other checkout")
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    if args.comparison == "checkout" and not args.reference:
        parser.error("checkout needs --reference")
    args.overrides = [f"train.precision={args.precision}", "evaluate.metrics=[]", "log.every_steps=1"]
    print("| Work | hdgan | Reference | Ratio |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        (compare_with_baseline if args.comparison == "baseline" else compare_with_checkout)(args, Path(name))


if __name__ == "__main__":
    main()
