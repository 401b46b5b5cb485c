"""hdgan export MODEL --out FILE.onnx|DIR"""

import argparse
from pathlib import Path

from hdgan.cli.options import add_model_argument
from hdgan.runtime.errors import UserError
from hdgan.runtime.extras import require_extra
from hdgan.runtime.files import check_output_unused
from hdgan.runtime.progress import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "--out",
        metavar="FILE.onnx|DIR",
        type=Path,
        required=True,
        help="an ONNX file, or a model directory for the Hub",
    )
    parser.add_argument("--half", action="store_true", help="store a directory's weights in float16, at half the size")


def run_command(args: argparse.Namespace) -> None:
    import hdgan

    if args.out.suffix.lower() == ".onnx":
        check_output_unused(args.out)
        if args.half:
            raise UserError("--half applies to a model directory, not to an ONNX file. Omit it.")
        require_extra("onnx", "Writing ONNX")
        from hdgan.inference.export_onnx import export_onnx

        max_difference = export_onnx(hdgan.load(args.model, "cpu").generator, args.out)
        logger.info("In onnxruntime, pixels in [-1, 1] differ from PyTorch's by %.1e at most.", max_difference)
    else:
        from hdgan.inference.export import export_for_hub
        from hdgan.inference.output_directory import OutputDirectory

        output_directory = OutputDirectory(args.out, ("export", str(Path(args.model)), args.half))
        output_directory.check_available()
        export_for_hub(hdgan.load(args.model, "cpu"), output_directory, args.half)
        logger.info("Credit your data and choose a license in its README.md, then upload it with `hf upload`.")
    print(args.out)
