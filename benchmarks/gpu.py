"""Test, time and train on a GPU.

    gpu.py --out DIRECTORY [--data PATH] [--stages NAME,...] [--toy]

Stages, each limited to ten minutes:

    tests         the tests of device code; --all-tests runs the whole first tier
    speed         baseline.py beside our step, eager and with CUDA graphs
    convolutions  the step of model=paper with each form of convolution
    compile       the steps with torch.compile
    profile       a table of kernels for each model
    train         model=large on --data (default: the demo's shapes), with sample grids
    generate      images from that model, through the command, beside baseline.py
    evaluate      its scores

Each command's output goes to DIRECTORY/NAME.log, and its status and figures to DIRECTORY/results.json, as it ends.
A failure does not stop the later commands. --toy runs everything on the CPU at tiny sizes, as a rehearsal.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAGE_TIMEOUT_SECONDS = 590
STAGES = ("tests", "speed", "convolutions", "compile", "profile", "train", "generate", "evaluate")
MODELS = {"paper": ["model=paper", "recipe=paper"], "large": ["model=large"]}
TOY_OVERRIDES = ["model.scales=[16,32]", "model.width=32", "model.discriminator_width=16", "model.critic_width=16"]
TOY_OVERRIDES += ["recipe.critic_min_scale=16", "recipe.calibration_images=4", "recipe.normalizer_images=4"]
GENERATED_IMAGE_COUNT = 2048


def list_commands(args: argparse.Namespace) -> dict[str, dict[str, list[object]]]:
    """Return the arguments for the Python interpreter, by stage and by command name."""
    device, batch_size, step_count = ("cpu", 2, 1) if args.toy else ("cuda", 32, 80)
    common = [f"train.device={device}", f"train.batch_size={batch_size}", *(TOY_OVERRIDES if args.toy else [])]
    baseline = ["benchmarks/baseline.py", "--device", device, "--batch", batch_size, "--steps", 1 if args.toy else 12]
    autocast = [] if args.toy else ["--autocast"]  # Emulated bf16 would take minutes on most CPUs.
    steps = {name: ["benchmarks/step.py", "--steps", step_count, *model, *common] for name, model in MODELS.items()}
    tests = ["-m", "pytest", "-q", "-rsfE", "--tb=short", "-n", 0 if args.toy else 8, "tests"]
    if not args.all_tests:
        tests += ["-k", "test_soap" if args.toy else "cuda"]
    run, hdgan = args.out / "run", ["-m", "hdgan"]
    data = ["--data", args.data] if args.data else ["data=demo", "text=word", "text.features=pixels", "text.steps=20"]
    budget = "train.max_steps=4" if args.toy else f"train.max_minutes={args.minutes}"
    image_count = 4 if args.toy else GENERATED_IMAGE_COUNT
    scoring = ["--metrics", "ms_ssim", "--samples", 12] if args.toy else ["--metrics", "fid,fd_dino,copying"]
    return {
        "tests": {"tests": tests},
        "speed": {
            "baseline": [*baseline, "train"],
            "baseline_autocast": [*baseline, "train", *autocast],
            **{f"{name}_eager": [*step, "train.cuda_graphs=false"] for name, step in steps.items()},
            **{f"{name}_graphs": [*step, "train.cuda_graphs=true"] for name, step in steps.items()},
        },
        "convolutions": {"convolutions": [*steps["paper"], "--compare-convolutions"]},
        "compile": {f"{name}_compiled": [*step, "train.compile=true"] for name, step in steps.items()},
        "profile": {f"{name}_profile": [*step, "--profile"] for name, step in steps.items()},
        "train": {
            "train": [*hdgan, "train", "--out", run, *data, "model=large", *common, budget, "evaluate.metrics=[]"]
        },
        "generate": {
            "baseline_generate": [*baseline, "generate", *autocast],
            "generate": [*hdgan, "generate", run, "a red square", "-n", image_count, "--out", args.out / "images"],
        },
        "evaluate": {"evaluate": [*hdgan, "evaluate", run, *scoring, "--json"]},
    }


def run_command(arguments: list[object], log_path: Path, timeout_seconds: float) -> dict[str, object]:
    """Return the exit status, the duration, and the JSON objects that the command printed."""
    command, start_time = [sys.executable, "-u", *map(str, arguments)], time.perf_counter()
    with log_path.open("w") as log:
        try:
            status = subprocess.run(command, cwd=ROOT, stdout=log, stderr=log, timeout=timeout_seconds).returncode
        except subprocess.TimeoutExpired:
            status = "timeout"
    text, figures = log_path.read_text(errors="replace"), []
    for match in re.finditer(r"^\{", text, re.MULTILINE):
        with suppress(ValueError):
            figures.append(json.JSONDecoder().raw_decode(text, match.start())[0])
    return {"status": status, "seconds": round(time.perf_counter() - start_time, 1), "figures": figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--data", type=lambda text: Path(text).resolve())
    parser.add_argument("--stages", type=lambda text: text.split(","), default=STAGES)
    parser.add_argument("--minutes", type=float, default=7, help="the budget of the train stage")
    parser.add_argument("--all-tests", action="store_true")
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"unknown stages {sorted(unknown)}; choose from {', '.join(STAGES)}")
    args.out.mkdir(parents=True, exist_ok=True)
    results_path, failed_names = args.out / "results.json", []
    results = json.loads(results_path.read_text()) if results_path.exists() else {}
    for stage in args.stages:
        deadline = time.perf_counter() + STAGE_TIMEOUT_SECONDS
        for name, arguments in list_commands(args)[stage].items():
            results[name] = run_command(arguments, args.out / f"{name}.log", deadline - time.perf_counter())
            results_path.write_text(json.dumps(results, indent=2))
            print(name, json.dumps(results[name])[:1500], flush=True)
            if results[name]["status"]:
                failed_names.append(name)
    sys.exit(f"Failed: {', '.join(failed_names)}. See the logs in {args.out}." if failed_names else 0)


if __name__ == "__main__":
    main()
