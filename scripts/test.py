"""Install hdgan into .venv, then run ruff, mypy and the tests. `--slow` adds the second tier."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV_PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
SINGLE_THREAD_ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1"
}  # The tests' networks are too small to gain from more.

steps = [
    ["pip", "install", "--quiet", "--editable", ".[dev]"],
    ["ruff", "check", "."],
    ["ruff", "format", "--check", "."],
    ["mypy"],
    [
        "pytest",
        "--quiet",
        "--numprocesses=2",
        "--dist=loadfile",
        *(["-m", "slow or not slow"] if "--slow" in sys.argv else []),
    ],
]
if not VENV_PYTHON.exists():
    venv.create(ROOT / ".venv", with_pip=True, symlinks=os.name != "nt")
for step in steps:
    if status := subprocess.run([VENV_PYTHON, "-m", *step], cwd=ROOT, env=SINGLE_THREAD_ENVIRONMENT).returncode:
        sys.exit(status)
