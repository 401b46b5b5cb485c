"""hdgan interpolate MODEL CAPTION [CAPTION...] --out FILE [--steps N] [-n N] [--seed S]"""

import argparse
from pathlib import Path

from hdgan.cli.options import add_hardware_options, add_model_argument, add_noise_options
from hdgan.runtime.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Interpolates between consecutive captions with constant noise, or for one caption, the noise."
    add_model_argument(parser)
    parser.add_argument("captions", metavar="CAPTION", nargs="*", help="in quotes")
    parser.add_argument(
        "--embeddings", metavar="FILE", type=Path, help="instead of captions: N x D, in .npy or .pickle"
    )
    parser.add_argument(
        "--out", metavar="FILE", type=Path, required=True, help=".png for a grid; .gif or .webp for an animation"
    )
    parser.add_argument(
        "--steps", metavar="N", type=int, help="frames per segment, with both endpoints (default: 8; animated, 32)"
    )
    parser.add_argument("-n", type=int, default=1, help="rows, each with its own noise (default: 1)")
    add_noise_options(parser)
    add_hardware_options(parser)


def run_command(args: argparse.Namespace) -> None:
    if bool(args.captions) == bool(args.embeddings):
        raise UserError("Pass exactly one of: captions, --embeddings.")

    import hdgan
    from hdgan.inference.inputs import read_embeddings
    from hdgan.inference.interpolation import check_output_path, interpolate, write_interpolation

    check_output_path(args.out)
    model = hdgan.load(args.model, args.device, args.precision)
    embeddings = read_embeddings(args.embeddings) if args.embeddings else model.encode(args.captions)
    steps = (8 if args.out.suffix.lower() == ".png" else 32) if args.steps is None else args.steps
    write_interpolation(interpolate(model, embeddings, steps, args.n, args.seed, args.truncation), args.out)
    print(args.out)
