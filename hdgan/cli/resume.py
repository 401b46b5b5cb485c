"""hdgan resume RUN [--data PATH] [OVERRIDE...]"""

import argparse

from hdgan.cli.output import print_on_main_process
from hdgan.training.api import resume


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run directory")
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="such as train.max_minutes=30")
    parser.add_argument("--data", metavar="PATH", help="the dataset's directory, if it has moved")


def run_command(args: argparse.Namespace) -> None:
    print_on_main_process(resume(args.run, overrides=args.overrides, data=args.data))
