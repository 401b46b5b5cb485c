"""Seeding torch's global random number generator without affecting the caller."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seed_cpu_rng(seed: int) -> Iterator[None]:
    """Seed the CPU's generator within the block, and restore its state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
