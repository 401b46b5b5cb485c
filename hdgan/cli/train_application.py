"""`hdgan train` as a Hydra application: for sweeps, launchers and Hydra's own options."""

import argparse
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from hdgan.cli.output import exit_with_message, print_on_main_process
from hdgan.cli.unknown_options import reject_unknown_options
from hdgan.runtime.compose import quote_override_value, to_plain_dict
from hdgan.runtime.errors import UserError
from hdgan.runtime.hydra_application import make_hydra_parser, run_application
from hdgan.runtime.progress import logger
from hdgan.training.api import check_output_option, iter_option_overrides
from hdgan.training.config import RunConfig


def run_train_application(args: argparse.Namespace) -> None:
    parser = make_hydra_parser()
    parser.prog = "hdgan train"
    hydra_args, unknown_arguments = parser.parse_known_intermixed_args(args.forwarded)
    reject_unknown_options(parser, unknown_arguments, accepts_overrides=True)
    options = [argument for argument in args.forwarded if argument not in hydra_args.overrides]
    overrides = [
        *iter_option_overrides(args.data, args.from_model, args.grow),
        *_iter_output_overrides(args, hydra_args),
    ]
    run_application(_run_job, [*hydra_args.overrides, *overrides, *options], RunConfig().to_dict())


def _iter_output_overrides(args: argparse.Namespace, hydra_args: argparse.Namespace) -> Iterator[str]:
    """Yield `--out` and `--resume` in Hydra's grammar."""
    has_directory = any(override.startswith(("hydra.run.dir", "hydra.sweep.dir")) for override in hydra_args.overrides)
    check_output_option(args.out, args.resume and not has_directory)
    if args.resume:
        yield "+resume=true"
    if args.out is None:
        return
    if hydra_args.multirun or "hydra.mode=MULTIRUN" in hydra_args.overrides:
        # Hydra writes its record of the sweep before any job can check the directory.
        out = Path(args.out).expanduser()
        if (out / "config.yaml").exists() or (not args.resume and any(out.glob("*/config.yaml"))):
            raise UserError(f"{out} already holds a run. Use another --out, or --resume for a sweep.")
        if "${" in args.out:
            raise UserError("Hydra cannot sweep into a directory with `${` in its name. Use another --out.")
        yield f"hydra.sweep.dir={quote_override_value(str(out))}"
    else:
        yield from (f"+out={quote_override_value(args.out)}", "hydra.run.dir=.", "hydra.output_subdir=null")


def _run_job(composed: DictConfig) -> None:
    values, hydra_config = to_plain_dict(composed), HydraConfig.get()
    run_directory = Path(values.pop("out", None) or hydra_config.runtime.output_dir).expanduser()
    if "out" in composed and hydra_config.mode == RunMode.MULTIRUN:  # A config file requested the sweep.
        run_directory /= str(hydra_config.sweep.subdir)
    resume = values.pop("resume", False)
    if hydra_config.job.chdir:
        os.chdir(hydra_config.runtime.cwd)  # The paths on the command line are relative to it.
    if "out" not in composed:
        with suppress(OSError):
            run_directory.rmdir()  # Hydra created it, and an invalid config must leave nothing behind.
    try:
        config = RunConfig.parse(values, "Bad config")

        from hdgan.training.train import run_training

        run_training(config, run_directory, resume, list(hydra_config.overrides.task))
    except (UserError, OSError) as error:
        if hydra_config.mode == RunMode.RUN:
            exit_with_message(f"Error: {error}")  # Before Hydra adds its own message.
        logger.error("The job in %s failed: %s", run_directory, error)
        raise
    print_on_main_process(run_directory)
