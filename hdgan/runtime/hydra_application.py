"""Running as a Hydra application. Only sweeps, launchers and Hydra's own options need this, and its internals."""

import argparse
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import hydra
from hydra._internal.utils import get_args_parser
from omegaconf import DictConfig

from hdgan.runtime.compose import CONFIG_DIRECTORY, register_defaults, translate_hydra_errors
from hdgan.runtime.plugins import list_loaded_plugins, load_plugins
from hdgan.runtime.progress import configure_logging
from hdgan.runtime.tuning import keep_freed_memory


def run_application(task: Callable[[DictConfig], None], arguments: Sequence[str], defaults: Mapping[str, Any]) -> None:
    """Run `task` as a Hydra application with the command line `arguments`."""
    register_defaults(defaults)
    original_argv, parent_pid, plugin_sources = sys.argv, os.getpid(), list_loaded_plugins()

    @hydra.main(str(CONFIG_DIRECTORY), "config", version_base="1.3")
    def run_job(composed: DictConfig) -> None:
        sys.argv = original_argv  # Hydra has parsed its arguments, and provenance.json records the real ones.
        if os.getpid() != parent_pid:  # A launcher's worker has not run the command's setup.
            keep_freed_memory()
            configure_logging()
            load_plugins(plugin_sources)
        task(composed)

    with (
        mock.patch.object(sys, "argv", ["hdgan train", *arguments]),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),  # Hydra then raises its errors instead of printing them.
        translate_hydra_errors(defaults),
        _patch_argparse_help_check(),
    ):
        run_job()


def make_hydra_parser() -> argparse.ArgumentParser:
    with _patch_argparse_help_check():
        return get_args_parser()


def _patch_argparse_help_check() -> AbstractContextManager[object]:
    """argparse checks that each help text is a string. One of Hydra 1.3's is not."""
    return mock.patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None)
