"""The exceptions that the command reports without a traceback."""


class UserError(Exception):
    """An error that the user can correct. The message names the cause and the fix."""


class Terminated(KeyboardInterrupt):
    """The command received the stop signal `signal`."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


class TrainingInterrupted(BaseException):
    """Training ended early on a signal, after saving. Like KeyboardInterrupt, it also ends a sweep."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(signal, message)
        self.signal, self.message = signal, message

    def __str__(self) -> str:
        return self.message


def summarize_error(error: BaseException) -> str:
    """Return a library's error message as one short line, to quote in a `UserError`."""
    return " ".join(str(error).split())[:300].rstrip(".")
