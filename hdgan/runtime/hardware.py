"""Selecting the device and the precision that this machine runs fastest."""

import platform
import re
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from hdgan.runtime.errors import UserError, summarize_error
from hdgan.runtime.progress import logger

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def resolve(cls, device: str = "auto", precision: str = "auto") -> Self:
        if precision not in ("auto", *PRECISIONS):
            raise UserError(f"Unknown precision {precision!r}. Use auto, {', '.join(PRECISIONS)}.")
        selected_device = _detect_device() if device == "auto" else _parse_device(device)
        if selected_device.type == "cuda":
            _check_cuda_kernels(selected_device)
        return cls(selected_device, _detect_precision(selected_device) if precision == "auto" else precision)

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    def autocast(self) -> torch.autocast:
        is_reduced = self.precision != "fp32"
        # A cached weight cast could be shared between CUDA streams without synchronization.
        return torch.autocast(
            self.device.type, self.dtype if is_reduced else None, enabled=is_reduced, cache_enabled=False
        )

    def move_module[Network: nn.Module](self, network: Network) -> Network:
        """Move `network` to the device, in the memory layout that convolutions run fastest."""
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def move_tensor(self, tensor: Tensor) -> Tensor:
        """Copy to the device. On CUDA that is only queued, so the host can read the next batch meanwhile."""
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def can_compile(self) -> bool:
        """Test `torch.compile`, which needs a C++ compiler or Triton. Log a warning if it fails."""
        try:
            torch.compile(lambda x: x + 1)(torch.ones(1, device=self.device))
        except RuntimeError as error:
            logger.warning("Continuing without torch.compile: %s", summarize_error(error))
            return False
        return True

    def __str__(self) -> str:
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        else:
            name = (
                f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads"
            )
        return f"{self.device} ({name}), {self.precision}"


def is_out_of_memory(error: Exception) -> bool:
    """Test for an allocation failure on any device. Only CUDA has a dedicated exception type."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("out of memory|allocate memory", str(error)))


def _detect_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _parse_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available_names = [
        "cpu",
        *(["cuda", *gpus] if gpus else []),
        *(["mps"] if torch.backends.mps.is_available() else []),
    ]
    if name not in available_names:
        raise UserError(f"This machine has no device {name!r}. Use auto, {', '.join(available_names)}.")
    return torch.device(name)


def _check_cuda_kernels(device: torch.device) -> None:
    """PyPI's PyTorch is built for CUDA 13, which dropped Volta and earlier GPUs."""
    major, minor = torch.cuda.get_device_capability(device)
    architectures = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", name))]
    if 10 * major + minor < min(architectures, default=0):
        raise UserError(
            f"This PyTorch has no kernels for the {torch.cuda.get_device_name(device)} (compute capability "
            f"{major}.{minor}). Install the CUDA 12.6 build with `pip install --force-reinstall torch torchvision "
            "--index-url https://download.pytorch.org/whl/cu126`, or use the device cpu."
        )


def _detect_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    # Emulated bf16 is slower than fp32, so test for the native instructions.
    flags = torch.cpu.get_capabilities()
    return "bf16" if device.type == "cpu" and (flags.get("avx512_bf16") or flags.get("amx_bf16")) else "fp32"
