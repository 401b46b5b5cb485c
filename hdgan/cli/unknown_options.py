"""The error for an option that a command does not have."""

import argparse
from collections.abc import Sequence

from hdgan.runtime.errors import UserError


def reject_unknown_options(parser: argparse.ArgumentParser, arguments: Sequence[str], accepts_overrides: bool) -> None:
    """Exit if there are any `arguments`. An option that resembles a config key gets that key as a suggestion."""
    if not arguments:
        return
    if accepts_overrides and arguments[0].startswith("--"):
        from hdgan.runtime.compose import suggest_key
        from hdgan.training.config import RunConfig

        option = arguments[0].partition("=")[0]
        if key := suggest_key(option[2:].replace("-", "_"), RunConfig().to_dict()):
            raise UserError(f"There is no option {option}. Did you mean the override {key}=VALUE?")
    parser.error(f"unrecognized arguments: {' '.join(arguments)}")
