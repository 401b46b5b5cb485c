"""hdgan generate MODEL [CAPTION...] [--captions FILE] --out DIR [-n N] [--seed S]"""

import argparse
from pathlib import Path

from hdgan.cli.options import add_hardware_options, add_model_argument, add_noise_options
from hdgan.runtime.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("caption_arguments", metavar="CAPTION", nargs="*", help="in quotes")
    parser.add_argument(
        "--captions", dest="captions_path", metavar="FILE", type=Path, help="more captions, one per line"
    )
    parser.add_argument(
        "--embeddings", metavar="FILE", type=Path, help="instead of captions: N x D, in .npy or .pickle"
    )
    parser.add_argument(
        "--data", metavar="PATH", help="instead of captions: the first caption of each test image of a dataset"
    )
    parser.add_argument("--out", metavar="DIR", type=Path, required=True)
    parser.add_argument("-n", type=int, default=1, help="images per caption (default: 1)")
    add_noise_options(parser)
    parser.add_argument("--grid", action="store_true", help="also write captioned grids, in DIR/grids")
    parser.add_argument("--side-outputs", action="store_true", help="also write each lower scale, in DIR/side_outputs")
    add_hardware_options(parser)


def run_command(args: argparse.Namespace) -> None:
    if sum(map(bool, (args.caption_arguments or args.captions_path, args.embeddings, args.data))) != 1:
        raise UserError("Pass exactly one of: captions (as arguments or with --captions FILE), --embeddings, --data.")

    import hdgan
    from hdgan.inference import inputs
    from hdgan.inference.image_writer import ImageWriter, make_image_directory
    from hdgan.inference.pipeline import validate_captions, validate_request

    # Validate the arguments before loading the model, which is slow.
    captions = args.caption_arguments + (inputs.read_captions(args.captions_path) if args.captions_path else [])
    if captions:
        validate_captions(captions)
    validate_request(max(len(captions), 1), args.n, args.seed, args.truncation)
    paths = [path and str(Path(path)) for path in (args.model, args.embeddings, args.data)]
    request = "generate", paths, captions, args.n, args.seed, float(args.truncation), args.grid, args.side_outputs
    output_directory = make_image_directory(args.out, request)
    output_directory.check_available()

    model = hdgan.load(args.model, args.device, args.precision)
    manifest_fields: list[dict[str, str]] = []
    if args.embeddings:
        embeddings = inputs.read_embeddings(args.embeddings)
        captions = [None] * len(embeddings)
    elif args.data:
        captions, embeddings, manifest_fields = inputs.read_test_split(model, args.data)
    else:
        embeddings = model.encode(captions)
    ImageWriter(
        model,
        embeddings,
        captions,
        output_directory,
        n=args.n,
        seed=args.seed,
        truncation=args.truncation,
        include_grids=args.grid,
        include_side_outputs=args.side_outputs,
        manifest_fields=manifest_fields,
    ).write_files()
    print(args.out)
