"""Running a process, and measuring its time and memory."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Measurement(NamedTuple):
    seconds: float
    peak_gb: float  # As Linux reports it: at least the size of the calling process.
    output: str


def run_python(*arguments: object, checkout: Path = ROOT, **environment: object) -> Measurement:
    """Run the interpreter in `checkout`, so that `-m hdgan` is that checkout's. Exit if the process fails."""
    command, start_time = [sys.executable, *map(str, arguments)], time.perf_counter()
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    with tempfile.TemporaryFile("w+") as errors:
        options = {"cwd": checkout, "env": variables, "stdout": subprocess.PIPE, "stderr": errors, "text": True}
        with subprocess.Popen(command, **options) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            raise SystemExit(f"{command} failed:\n{errors.read()}")
    return Measurement(time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9, output)


def run_hdgan(*arguments: object, checkout: Path = ROOT, **environment: object) -> Measurement:
    return run_python("-m", "hdgan", *arguments, checkout=checkout, **environment)


def write_captions(path: Path, count: int) -> Path:
    path.write_text("".join(f"a red flower with {index} white petals\n" for index in range(count)))
    return path
