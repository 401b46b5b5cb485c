"""hdgan evaluate MODEL|IMAGES --data PATH [--metrics is,ms_ssim,vs,...] [--samples N] [--protocol NAME] [--json]"""

import argparse
import json

from hdgan.cli.options import add_hardware_options, add_metrics_option
from hdgan.evaluation.protocols import PROTOCOLS
from hdgan.evaluation.report import format_result
from hdgan.evaluation.result import DEFAULT_PROTOCOL_NAME

DEFAULT_REPORT_PATH = "evaluation.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL|IMAGES", help="a run or model directory, a model's name, or images")
    parser.add_argument(
        "overrides", metavar="OVERRIDE", nargs="*", help="such as data.fit=squash or plugins.METRIC.KEY=VALUE"
    )
    parser.add_argument("--data", metavar="PATH", help="the dataset (default for a run: the one it trained on)")
    parser.add_argument("--split", choices=("val", "test"), default="test", help="the references (default: test)")
    add_metrics_option(parser, "the protocol's")
    parser.add_argument(
        "--protocol", metavar="NAME", default=DEFAULT_PROTOCOL_NAME, help=f"one of {', '.join(PROTOCOLS)}"
    )
    parser.add_argument(
        "--reference-statistics", metavar="FILE.npz", help="mu and sigma for FID, with --protocol dfgan"
    )
    parser.add_argument(
        "--report",
        metavar="FILE.html",
        nargs="?",
        const=DEFAULT_REPORT_PATH,
        help=f"also write a page of scores by class and of samples (default: {DEFAULT_REPORT_PATH})",
    )
    parser.add_argument("--samples", metavar="N", type=int, help="default: one per test image, or all of a directory")
    parser.add_argument("--references", metavar="N", type=int, help="maximum number of real images (default: 30000)")
    parser.add_argument("--scale", metavar="SIZE", type=int, help="a side output, or the size to resize images to")
    parser.add_argument("--seed", type=int, help="the seed of a model's noise (default: 0)")
    parser.add_argument("--no-real", dest="score_real", action="store_false", help="omit the real images' scores")
    parser.add_argument("--batch-size", metavar="N", type=int, help="for the feature networks (default: 16)")
    parser.add_argument("--json", action="store_true", help="print the result, with its full protocol, as JSON")
    add_hardware_options(parser)


def run_command(args: argparse.Namespace) -> None:
    from hdgan.evaluation.api import evaluate

    result = evaluate(
        args.source,
        args.data,
        metrics=args.metrics,
        samples=args.samples,
        split=args.split,
        protocol=args.protocol,
        reference_statistics=args.reference_statistics,
        report=args.report,
        references=args.references,
        scale=args.scale,
        seed=args.seed,
        score_real=args.score_real,
        batch_size=args.batch_size,
        overrides=args.overrides,
        device=args.device,
        precision=args.precision,
    )
    print(json.dumps(result.model_dump(), indent=2) if args.json else format_result(result))
