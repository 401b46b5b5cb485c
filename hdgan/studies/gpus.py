"""Exclusive assignment of GPUs to the jobs of studies, across processes."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count

import torch
from filelock import Timeout

from hdgan.runtime.cache import get_cache_root
from hdgan.runtime.locks import hold_lock
from hdgan.runtime.progress import logger

POLL_INTERVAL_SECONDS = 1


@contextmanager
def acquire_device(requested: str) -> Iterator[str]:
    """Yield `requested`, or for "auto" with several GPUs, one that no other job holds. Blocks until there is one."""
    gpu_count = torch.cuda.device_count()
    if requested != "auto" or gpu_count < 2:
        yield requested
        return
    # A UUID identifies the GPU on any host and under any CUDA_VISIBLE_DEVICES.
    paths = [
        get_cache_root() / f".gpu-{torch.cuda.get_device_properties(index).uuid}.lock" for index in range(gpu_count)
    ]
    for attempt in count():
        for index, path in enumerate(paths):
            with ExitStack() as stack:
                try:
                    stack.enter_context(hold_lock(path, blocking=False))
                except Timeout:
                    continue
                yield f"cuda:{index}"
            return
        if attempt == 0:
            logger.info("All %d GPUs are in use by other jobs. Waiting for one.", gpu_count)
        time.sleep(POLL_INTERVAL_SECONDS)
