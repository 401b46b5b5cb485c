"""Log messages and progress bars on standard error. Both are silent unless the `hdgan` logger's level is INFO."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from tqdm import tqdm

DELAY_SECONDS = 0.5  # A shorter task shows no progress.
LINE_INTERVAL_SECONDS = 15

logger = logging.getLogger("hdgan")
_progress_bars: WeakSet[tqdm] = WeakSet()


class LineProgressBar(tqdm):
    """Prints whole lines without control characters, for a standard error that is a file or a pipe."""

    disable: bool
    _displayed_count: float | None = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        self._displayed_count = self.n
        with suppress(OSError):  # As tqdm does: a closed output must not end training.
            print(self, file=sys.stderr, flush=True)  # noqa: T201

    def clear(self, nolock: bool = False) -> None:
        """Do nothing: redirected output cannot be erased."""

    def close(self) -> None:
        if self.disable:
            return
        if self._displayed_count not in (None, self.n):
            self.display()
        self.disable = True
        self._decr_instances(self)


class ProgressBarHandler(logging.Handler):
    """Writes each message above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # The terminal has been closed.
            tqdm.write(self.format(record), sys.stderr)


def is_main_process() -> bool:
    """Under torchrun, only the process of rank 0 prints."""
    return os.environ.get("RANK", "0") == "0"


def is_interactive() -> bool:
    """Test whether standard error can redraw a line: a terminal, or a Jupyter notebook."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def configure_logging() -> None:
    logger.handlers, logger.propagate = [ProgressBarHandler()], False
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)


@contextmanager
def show_progress() -> Iterator[None]:
    """Apply `configure_logging` within the block, unless the `hdgan` logger has been given a level."""
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    if level == logging.NOTSET:
        configure_logging()
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


def make_progress_bar(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """Return a tqdm bar. If standard error is redirected, as in a cluster job, it prints whole lines."""
    options |= {"disable": not logger.isEnabledFor(logging.INFO), "maxinterval": 60, "delay": DELAY_SECONDS}
    if is_interactive():
        bar = tqdm(items, description, mininterval=0.2, dynamic_ncols=sys.stderr.isatty(), **options)
    else:
        bar = LineProgressBar(items, description, mininterval=LINE_INTERVAL_SECONDS, **options)
    _progress_bars.add(bar)
    return bar


def close_progress_bars() -> None:
    """Close the bars that a traceback keeps alive, which would otherwise print after the error message."""
    for bar in list(_progress_bars):
        bar.close()


@contextmanager
def suppress_logs() -> Iterator[None]:
    """Suppress the libraries' log messages up to the level WARNING."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)


@contextmanager
def suppress_transformers_output() -> Iterator[None]:
    """Suppress the progress bars and log messages of loading a transformers model."""
    from transformers.utils import logging as transformers_logging

    had_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        with suppress_logs():
            yield
    finally:
        if had_bars:
            transformers_logging.enable_progress_bar()
