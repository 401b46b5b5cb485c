"""`hdgan.train` and `hdgan.resume`, which the commands of the same names call."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hdgan.runtime.compose import apply_overrides, quote_override_value
from hdgan.runtime.errors import UserError
from hdgan.runtime.progress import show_progress
from hdgan.runtime.tuning import keep_freed_memory_temporarily
from hdgan.training.config import RunConfig

if TYPE_CHECKING:
    from hdgan.training.callbacks import Callback


def train(
    data: str | Path | None = None,
    out: str | Path | None = None,
    *,
    overrides: str | Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
    resume: bool = False,
    from_model: str | Path | None = None,
    grow: bool = False,
) -> Path:
    """Train a model, as `hdgan train` does, and return its run directory.

    Args:
        data: The dataset's directory.
        out: The run directory, by default runs/DATE_TIME.
        overrides: Hydra overrides, such as "model=large" or "train.max_steps=500".
        callbacks: `hdgan.Callback` instances, which run after the built-in ones. They are not stored with the run.
        resume: Continue the run in `out`, if there is one.
        from_model: Start from this model's weights.
        grow: Freeze `from_model`, and train a stage of twice its size.
    """
    check_output_option(out, resume)
    overrides = [*_to_list(overrides), *iter_option_overrides(data, from_model, grow)]
    run_directory = Path(out or time.strftime("runs/%Y-%m-%d_%H-%M-%S")).expanduser()
    run_directory = run_directory if out else run_directory.absolute()
    return _start_training(RunConfig.from_overrides(overrides), run_directory, resume, overrides, callbacks)


def resume(
    run_directory: str | Path,
    *,
    overrides: str | Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
    data: str | Path | None = None,
) -> Path:
    """Continue a run from its last checkpoint, as `hdgan resume` does, and return its directory.

    Args:
        run_directory: The directory of the run.
        overrides: Changes to single keys, such as "train.max_steps=1000".
        callbacks: As for `train`.
        data: The dataset's directory, if it has moved.
    """
    from hdgan.training.run import RunDirectory  # Imports torch.

    path = Path(run_directory).expanduser()
    values = RunDirectory(path).read_config().to_dict()
    apply_overrides(_to_list(overrides), values)
    if data is not None:
        values["data"]["path"] = str(data)
    return _start_training(RunConfig.parse(values, "Bad config"), path, True, _to_list(overrides), callbacks)


def check_output_option(out: str | Path | None, resume: bool) -> None:
    if out == "":
        raise UserError("--out is empty. Name a directory.")
    if out is None and resume:
        raise UserError("--resume needs --out, which names the run to continue.")


def iter_option_overrides(data: str | Path | None, from_model: str | Path | None, grow: bool) -> Iterator[str]:
    """Yield the Hydra overrides that are equivalent to these options."""
    if data is not None:
        yield f"data.path={quote_override_value(str(data))}"
    if from_model is not None:
        yield f"init.model={quote_override_value(str(from_model))}"
    if grow:
        yield "init.grow=true"


def _start_training(
    config: RunConfig, run_directory: Path, resume: bool, overrides: Sequence[str], callbacks: Sequence[Callback]
) -> Path:
    from hdgan.training.train import run_training  # Imports torch, so a config error is reported before it.

    with show_progress(), keep_freed_memory_temporarily():
        run_training(config, run_directory, resume, overrides, callbacks)
    return run_directory


def _to_list(overrides: str | Sequence[str]) -> list[str]:
    return [overrides] if isinstance(overrides, str) else list(overrides)
