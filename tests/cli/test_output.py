import gc
import sys

import pytest

from hdgan.cli import cache, main
from hdgan.runtime import progress
from hdgan.runtime.errors import UserError


@pytest.mark.parametrize("is_interactive", [False, True])
@pytest.mark.parametrize(
    ("error_type", "message"),
    [(UserError, "Error: cause"), (OSError, "Error: cause"), (KeyboardInterrupt, "Interrupted.")],
)
def test_exit_message_follows_an_unfinished_progress_bar(monkeypatch, capsys, is_interactive, error_type, message):
    def fail_with_open_bar(args):
        bar = progress.make_progress_bar(None, "Working", total=10)
        bar.update()
        raise error_type("cause")

    monkeypatch.setattr(cache, "run_command", fail_with_open_bar)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_interactive)
    with pytest.raises(SystemExit):
        main(["cache"])
    gc.collect()  # Finalizes the bar, as the interpreter's exit would.
    *_, progress_line, last_line = capsys.readouterr().err.splitlines()
    assert "1/10" in progress_line
    assert last_line == message
