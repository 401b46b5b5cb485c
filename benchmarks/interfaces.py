"""Time every command and every Python entry point, on a small and a large input, and print one table.

    python -m benchmarks.interfaces SMALL_DATA LARGE_DATA

The small input is SMALL_DATA with model=small, and the large one LARGE_DATA with model=large. Each figure is a whole
process, so it includes start-up. The cache starts empty; pretrained networks must have been downloaded. Run nothing
else meanwhile.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import baseline
from benchmarks.timing import ROOT, run_hdgan, run_python, write_captions
from tests.inference.helpers import make_official_state_dict


class Workload(NamedTuple):
    model: str
    step_count: int
    image_count: int  # To generate.
    frame_count: int
    metrics: str
    official_width: int  # Of the generator to import.


WORKLOADS = {
    "small": Workload("small", step_count=2, image_count=1, frame_count=4, metrics="ms_ssim", official_width=16),
    "large": Workload(
        "large", step_count=4, image_count=256, frame_count=64, metrics="ms_ssim,kid", official_width=1024
    ),
}
SAMPLE_COUNT = 100


def time_python(expression: str) -> float:
    return run_python("-c", f"import hdgan; {expression}").seconds


def time_command(*arguments: object) -> float:
    return run_hdgan(*arguments).seconds


def time_first_page(run: Path) -> float:
    """Time `serve` from its start until it has answered one request."""
    start_time, command = time.perf_counter(), [sys.executable, "-u", "-m", "hdgan", "serve", run, "--port", "0"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        url = next(match[0] for line in process.stdout if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
        seconds = time.perf_counter() - start_time
        process.terminate()
    return seconds


def iter_measurements(workload: Workload, data: Path, directory: Path) -> Iterator[tuple[str, float]]:
    run, python_run, model = directory / "run", directory / "python_run", f"model={workload.model}"
    overrides = [model, "train.batch_size=8", "evaluate.metrics=[]", f"train.max_steps={workload.step_count}"]
    yield "`prepare`, cold cache", time_command("prepare", data, model)
    yield (
        "`train`, cold text cache",
        time_command("train", "--data", data, "--out", directory / "first_run", *overrides),
    )
    yield "`train`", time_command("train", "--data", data, "--out", run, *overrides)
    yield "`hdgan.train`", time_python(f"hdgan.train({str(data)!r}, {str(python_run)!r}, overrides={overrides})")
    budget = f"train.max_steps={workload.step_count + 1}"
    yield "`resume`, one step", time_command("resume", run, budget)
    yield "`hdgan.resume`", time_python(f"hdgan.resume({str(python_run)!r}, overrides={budget!r})")

    captions = write_captions(directory / "captions.txt", workload.image_count)
    yield "`generate`", time_command("generate", run, "--captions", captions, "--out", directory / "images")
    yield "`hdgan.load`", time_python(load := f"hdgan.load({str(run)!r})")
    yield "`model.generate`", time_python(f"{load}.generate(open({str(captions)!r}).readlines())")
    options = "--steps", workload.frame_count, "--out", directory / "frames.gif"
    yield "`interpolate`", time_command("interpolate", run, "a red flower", "a white flower", *options)
    yield "`serve`, first page", time_first_page(run)

    options = "--metrics", workload.metrics, "--samples", SAMPLE_COUNT
    yield "`evaluate`", time_command("evaluate", run, *options, "--references", SAMPLE_COUNT)
    shutil.rmtree(directory / "cache" / "features", ignore_errors=True)
    keywords = f"metrics={workload.metrics!r}, samples={SAMPLE_COUNT}, references={SAMPLE_COUNT}"
    yield "`hdgan.evaluate`", time_python(f"hdgan.evaluate({str(python_run)!r}, {keywords})")
    yield "`compare`", time_command("compare", run, python_run)
    options = "--data", data, "--out", directory / "study", "--seeds", 1, "--metrics", "ms_ssim", "--samples", 16
    yield "`ablate`, two runs", time_command("ablate", "local_loss", *options, *overrides)

    yield "`export`", time_command("export", run, "--out", directory / "exported")
    yield "`export` to ONNX", time_command("export", run, "--out", directory / "model.onnx")
    torch.save(make_official_state_dict(baseline.Generator(workload.official_width)), directory / "G.pth")
    yield "`import`", time_command("import", directory / "G.pth", "--out", directory / "imported")
    yield "`cache`", time_command("cache")
    if workload.model == "small":
        yield "`demo`", time_command("demo", "--out", directory / "demo")
        yield "`--help`", time_command("--help")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in WORKLOADS:
        parser.add_argument(name, metavar=f"{name.upper()}_DATA", type=lambda text: Path(text).resolve())
    args, cells = parser.parse_args(), {}
    for name, workload in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as directory:
            os.environ["HDGAN_CACHE"] = str(Path(directory, "cache"))
            for work, seconds in iter_measurements(workload, getattr(args, name), Path(directory)):
                cells.setdefault(work, dict.fromkeys(WORKLOADS, ""))[name] = f"{seconds:.1f} s"
                print(name, work, cells[work][name], file=sys.stderr)
    print("| Work | Small | Large |\n|---|---|---|")
    for work, row in cells.items():
        print(f"| {work} | {' | '.join(row.values())} |")


if __name__ == "__main__":
    main()
