"""A run's checkpoints: written atomically, verified when read, and pruned."""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hdgan.runtime.errors import UserError
from hdgan.runtime.files import atomic_write
from hdgan.runtime.progress import logger
from hdgan.training.migration import CHECKPOINT_FORMAT, migrate_checkpoint


@dataclass(frozen=True)
class CheckpointManager:
    directory: Path

    def get_path(self, step: int) -> Path:
        return self.directory / f"step_{step:09}.pt"

    def list_paths(self) -> list[Path]:
        """Return the checkpoint paths in ascending order of step."""
        return sorted(self.directory.glob("step_*.pt"))

    def save(self, step: int, state: dict[str, Any], keep_count: int) -> None:
        path = self.get_path(step)
        # Through a Python file, a full disk is an OSError with its errno.
        with atomic_write(path) as partial_path, partial_path.open("wb") as file:
            try:
                torch.save({"format": CHECKPOINT_FORMAT, **state}, file)
            except RuntimeError as error:  # Closing the archive fails too, and hides the cause.
                raise error.__context__ or error from None
        # Any later checkpoints were skipped as damaged, and do not count towards `keep_count`.
        for old_path in [other for other in self.list_paths() if other <= path][:-keep_count]:
            old_path.unlink()
        for stale_path in self.directory.glob(".*.partial"):
            stale_path.unlink()

    def load_latest(self) -> dict[str, Any] | None:
        """Return the newest undamaged checkpoint, in the current format, or None if there is no checkpoint file."""
        paths = self.list_paths()
        for path in reversed(paths):
            if (state := _read_checkpoint(path)) is not None:
                return state
            logger.warning("%s is damaged; trying the checkpoint before it.", path)
        if paths:
            raise UserError(f"Every checkpoint in {self.directory} is damaged. Restore one, or start a new run.")
        return None


def _read_checkpoint(path: Path) -> dict[str, Any] | None:
    with path.open("rb") as file:
        try:
            # torch.save compresses nothing, and stores a CRC for each tensor, which torch.load does not check.
            archive = zipfile.ZipFile(file)
            if sum(entry.file_size for entry in archive.infolist()) > path.stat().st_size or archive.testzip():
                return None
            file.seek(0)
            state = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(f"{path} holds more than tensors and plain data, so it was not loaded.") from None
        except Exception:  # What a damaged file raises depends on where the damage is.
            return None
    return migrate_checkpoint(state, path)
