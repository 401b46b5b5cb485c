"""Results go to standard output, and progress to standard error. Under torchrun, only the main process prints."""

import io
import sys
from contextlib import suppress
from typing import NoReturn

from hdgan.runtime.progress import close_progress_bars, configure_logging, is_main_process


def print_on_main_process(result: object) -> None:
    if is_main_process():
        print(result)


def exit_with_message(message: str, status: int = 1) -> NoReturn:
    with suppress(OSError):  # The terminal has been closed.
        close_progress_bars()
        print(message, file=sys.stderr)
    sys.exit(status)


def configure_streams() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A Windows pipe cannot encode every caption.
    configure_logging()
