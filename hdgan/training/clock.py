"""Training time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from hdgan.data.sampler import BatchSampler


class TrainingClock:
    """A monotonic clock that stops while captions are embedded on demand, which is data preparation."""

    def __init__(self, sampler: BatchSampler) -> None:
        self._sampler, self._paused_seconds = sampler, 0.0

    def read_seconds(self) -> float:
        return time.perf_counter() - self._sampler.encoding_seconds - self._paused_seconds

    @contextmanager
    def pause(self) -> Iterator[None]:
        start_seconds = self.read_seconds()
        try:
            yield
        finally:
            self._paused_seconds += self.read_seconds() - start_seconds
