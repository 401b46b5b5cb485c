"""Handling the signals that request termination."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from hdgan.runtime.errors import Terminated

# Ctrl-C, a scheduler's or `kill`'s request, and a closed terminal.
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))


@dataclass
class StopRequest:
    signal: int = 0


@contextmanager
def defer_signals() -> Iterator[StopRequest]:
    """Record a stop signal instead of exiting, so that the caller can save first. A second Ctrl-C is not deferred."""
    request = StopRequest()

    def record_signal(signal_number: int, _: object) -> None:
        if request.signal == signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = signal_number

    with _install_handler(record_signal):
        yield request


def raise_on_signals() -> AbstractContextManager[None]:
    """Raise `Terminated` on a stop signal, so that temporary files are removed as they are after Ctrl-C."""

    def raise_terminated(signal_number: int, _: object) -> None:
        raise Terminated(signal_number)

    return _install_handler(raise_terminated)


@contextmanager
def _install_handler(handler: Callable[[int, object], None]) -> Iterator[None]:
    """An ignored SIGHUP stays ignored, as `nohup` requires. Only the main thread can handle signals."""
    previous_handlers = {
        signal_number: signal.signal(signal_number, handler)
        for signal_number in STOP_SIGNALS
        if threading.current_thread() is threading.main_thread()
        and (signal_number.name, signal.getsignal(signal_number)) != ("SIGHUP", signal.SIG_IGN)
    }
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)
