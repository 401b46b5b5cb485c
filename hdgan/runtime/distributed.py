"""The processes of one run, as `torchrun` starts them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hdgan.runtime.errors import UserError

# The other processes wait while the main one prepares data or evaluates, which can take hours.
PROCESS_GROUP_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Only the main process writes files."""
        return self.rank == 0

    def wrap_ddp(self, module: nn.Module) -> nn.Module:
        """Return `module`, with its gradients averaged over the processes."""
        if self.size == 1:
            return module
        # find_unused_parameters also stops DDP from rebuilding its buckets after the first
        # step, which would make a resumed run sum gradients in another order.
        return DistributedDataParallel(module, forward_sync_buffers=False, find_unused_parameters=True)

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return each value's maximum over the processes. It never waits for a GPU."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def all_reduce_mean(self, values: Tensor) -> Tensor:
        values = values.cpu()
        if self.size > 1:
            dist.all_reduce(values)
        return values / self.size

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """The other processes enter the block once the main process has left it."""
        if not self.is_main_process and self.all_reduce_max(False)[0]:
            raise SystemExit  # The main process failed. On a non-zero status, torchrun would kill it before it prints.
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            if self.is_main_process:
                self.all_reduce_max(has_failed)


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Initialize the process group, if `torchrun` started several processes."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "cuda":
        torch.cuda.set_device(device.index if size == 1 and device.index else int(os.environ.get("LOCAL_RANK", 0)))
    if size == 1:
        yield DistributedContext()
        return
    if device.type == "mps":
        raise UserError("Several processes cannot share a Mac's GPU. Omit torchrun, or set train.device=cpu.")
    uses_nccl = device.type == "cuda" and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if uses_nccl else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
    yield DistributedContext(dist.get_rank(), size)
    dist.destroy_process_group()
