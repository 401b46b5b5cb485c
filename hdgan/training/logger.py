"""The outputs that a run logs: metrics.jsonl, TensorBoard events and sample grids."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from hdgan.runtime.files import atomic_write, attach_path_to_errors
from hdgan.training.run import RunDirectory


class MetricsLogger:
    """Writes synchronously, so that a full disk is an OSError of the caller. `SummaryWriter` fails in a thread."""

    def __init__(self, run: RunDirectory) -> None:
        self._log_path, self._samples_directory = run / "metrics.jsonl", run / "samples"
        self._events_path = run / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.hdgan"

    def start(self, step: int) -> None:
        """Continue after `step`. Later rows and grids are about to be repeated, so they are removed."""
        with _open_for_append(self._log_path) as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if (row := _parse_row(line)) and row["step"] <= step))
        for path in self._samples_directory.glob("step_?????????.png"):
            if path > self.get_image_path(step):
                path.unlink()
        self._events_path.parent.mkdir(exist_ok=True)
        self._write_event(step + 1, file_version="brain.Event:2")
        self._write_event(step + 1, session_log={"status": "START"})  # TensorBoard discards earlier files' later steps.

    def log_scalars(self, row: dict[str, Any]) -> None:
        with _open_for_append(self._log_path) as file:
            file.write(json.dumps(row).encode() + b"\n")
        scalars = {"learning_rate": row["learning_rate"]}
        scalars |= {f"{group}/{name}": value for group in ("losses", "metrics") for name, value in row[group].items()}
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._write_event(row["step"], summary={"value": values})

    def log_image(self, step: int, grid: Image.Image) -> None:
        with atomic_write(path := self.get_image_path(step)) as partial_path:
            grid.save(partial_path, "PNG", compress_level=1)
        image = {"height": grid.height, "width": grid.width, "colorspace": 3, "encoded_image_string": path.read_bytes()}
        self._write_event(step, summary={"value": [{"tag": "samples", "image": image}]})

    def get_image_path(self, step: int) -> Path:
        return self._samples_directory / f"step_{step:09}.png"

    def flush(self) -> None:
        """Call this before saving a checkpoint, so that no row that precedes it can be lost."""
        with _open_for_append(self._log_path) as file:
            os.fsync(file.fileno())

    def _write_event(self, step: int, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with _open_for_append(self._events_path) as file:
            RecordWriter(file).write(Event(wall_time=time.time(), step=step, **fields).SerializeToString())


def read_metrics_log(run: RunDirectory) -> Iterator[dict[str, Any]]:
    if (path := run / "metrics.jsonl").exists():
        with path.open("rb") as lines:
            yield from filter(None, map(_parse_row, lines))


@contextmanager
def _open_for_append(path: Path) -> Iterator[Any]:
    with attach_path_to_errors(path), path.open("ab+") as file:
        yield file


def _parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
        return row if line.endswith(b"\n") and row["step"] > 0 else None
    except ValueError, KeyError, TypeError:  # A crash left the row incomplete.
        return None
