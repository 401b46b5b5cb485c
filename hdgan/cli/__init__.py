"""The `hdgan` command. Each subcommand is a module with `add_arguments(parser)` and `run_command(args)`."""

import argparse
import importlib
import keyword
import signal
import sys
from collections.abc import Sequence

from hdgan.cli.output import configure_streams, exit_with_message
from hdgan.cli.unknown_options import reject_unknown_options
from hdgan.runtime.errors import TrainingInterrupted, UserError
from hdgan.runtime.plugins import load_plugins
from hdgan.runtime.signals import raise_on_signals
from hdgan.runtime.tuning import keep_freed_memory

COMMANDS = {
    "demo": "train on synthetic shapes, in a minute or two, with no download",
    "prepare": "read and cache a dataset ahead of time, and show what was read",
    "train": "train a model (a Hydra application)",
    "resume": "continue a run from its last checkpoint",
    "generate": "generate images from captions",
    "interpolate": "interpolate between captions or between noise vectors",
    "serve": "try a model in the browser",
    "evaluate": "score a model or a directory of images",
    "compare": "tabulate the scores of several runs",
    "ablate": "train and score every variant of a study, and report",
    "import": "convert the HDGAN authors' G_epochN.pth to a model directory",
    "export": "write a model as ONNX, or as a directory for the Hugging Face Hub",
    "cache": "list or clear the cache",
}


def main(argv: Sequence[str] | None = None) -> None:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name not in COMMANDS:
        _print_usage_and_exit(name)
    command = importlib.import_module(f"hdgan.cli.{name}{'_' * keyword.iskeyword(name)}")
    parser = argparse.ArgumentParser(f"hdgan {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    parser.add_argument(
        "--plugin", metavar="MODULE", action="append", default=[], help="a .py file or module to import; repeatable"
    )
    # Intermixed, so that captions and overrides may come before or after the options.
    args, unknown_arguments = parser.parse_known_intermixed_args(arguments)
    keep_freed_memory()
    configure_streams()
    try:
        if "forwarded" in args:
            args.forwarded = unknown_arguments
        else:
            reject_unknown_options(parser, unknown_arguments, accepts_overrides=name in ("ablate", "demo", "resume"))
        with raise_on_signals():
            load_plugins(args.plugin)
            command.run_command(args)
    except (UserError, OSError) as error:
        exit_with_message(f"Error: {error}")
    except TrainingInterrupted as interruption:
        exit_with_message(interruption.message, 128 + interruption.signal)
    except KeyboardInterrupt as interruption:
        exit_with_message("Interrupted.", 128 + getattr(interruption, "signal", signal.SIGINT))


def _print_usage_and_exit(argument: str) -> None:
    """Print the help, the version or a usage error, and exit, with no command imported."""
    from importlib.metadata import version

    parser = argparse.ArgumentParser("hdgan", description="Train, sample and evaluate HDGAN text-to-image models.")
    parser.add_argument("--version", action="version", version=version("hdgan"))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args([argument])
