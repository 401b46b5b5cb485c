"""hdgan demo [--out RUN]"""

import argparse
import time
from itertools import batched, cycle, product
from pathlib import Path

import hdgan

SAMPLES_PER_CAPTION = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="RUN", help="the run directory (default: runs/demo_DATE_TIME)")
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="as for `hdgan train`")


def run_command(args: argparse.Namespace) -> None:
    from hdgan.data.synthetic import COLORS, POSITIONS, SHAPE_SIZES, SHAPES
    from hdgan.inference.grids import make_captioned_grid
    from hdgan.training.run import RunDirectory

    out = Path("runs", time.strftime("demo_%Y-%m-%d_%H-%M-%S")) if args.out is None else args.out
    run_directory = hdgan.train(out=out, overrides=["experiment=demo", *args.overrides])

    attributes = zip(product(COLORS, SHAPES), cycle(product(SHAPE_SIZES, POSITIONS)))
    captions = [f"a {size} {color} {shape} {position}" for (color, shape), (size, position) in attributes]
    config = RunDirectory(run_directory).read_config().train
    images = hdgan.load(run_directory, config.device, config.precision).generate(captions, n=SAMPLES_PER_CAPTION)
    entries = list(zip(captions, batched(images, SAMPLES_PER_CAPTION), strict=True))
    make_captioned_grid(entries).save(run_directory / "demo.png")
    print(run_directory / "demo.png")
