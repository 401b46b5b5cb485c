"""Options that several commands have in common."""

import argparse

from hdgan.evaluation.registry import BUILTIN_METRICS


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run directory, a model directory, a Hub name, or a shipped model such as flowers-small",
    )


def add_noise_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="the seed of the noise (default: 0)")
    parser.add_argument(
        "--truncation", metavar="T", type=float, default=1, help="0 to 1; lower reduces diversity (default: 1)"
    )


def add_metrics_option(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--metrics",
        type=_parse_names,
        help=f"comma-separated: {', '.join(BUILTIN_METRICS)}, or a plugin's metric (default: {default})",
    )


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_hardware_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    parser.add_argument("--precision", default="auto", help="auto, fp32, bf16 or fp16")
