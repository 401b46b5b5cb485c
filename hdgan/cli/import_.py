"""hdgan import FILE --out DIR"""

import argparse
from pathlib import Path

from hdgan.inference.output_directory import OutputDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="a G_epochN.pth, of 256 or 512 px")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the new model directory")


def run_command(args: argparse.Namespace) -> None:
    output_directory = OutputDirectory(args.out, ("import", str(args.file)))
    output_directory.check_available()

    from hdgan.inference.convert_official import convert_official_checkpoint
    from hdgan.inference.serialization import create_model_directory

    create_model_directory(convert_official_checkpoint(args.file), output_directory)
    print(args.out)
