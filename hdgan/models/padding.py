"""Reflection and replication padding by one pixel.

PyTorch's own run in fp32 under CPU autocast, and their CUDA gradients are not deterministic.
"""

from typing import Any

import torch
from torch import Tensor

REFLECT, REPLICATE = 1, 0  # Insets: the distance from the edge of the pixels that a border copies.


def pad_border(x: Tensor, inset: int, dims: tuple[int, ...] = (2, 3)) -> Tensor:
    """Pad `dims` of an N x C x H x W tensor by 1. The result is channels-last."""
    count, channels, height, width = x.shape
    top, left = int(2 in dims), int(3 in dims)
    padded = x.new_empty(count, height + 2 * top, width + 2 * left, channels).permute(0, 3, 1, 2)
    padded[..., top : top + height, left : left + width] = x
    for dim in dims:
        padded.select(dim, 0).copy_(padded.select(dim, 1 + inset))
        padded.select(dim, -1).copy_(padded.select(dim, -2 - inset))
    return padded


def fold_border_gradient(grad: Tensor, inset: int | None, dims: tuple[int, ...] = (2, 3)) -> Tensor:
    """Return the gradient of `pad_border` as a view of `grad`, which is modified. `inset` None means zeros."""
    for dim in dims:
        if inset is not None:
            grad.select(dim, 1 + inset).add_(grad.select(dim, 0))
            grad.select(dim, -2 - inset).add_(grad.select(dim, -1))
        grad = grad.narrow(dim, 1, grad.shape[dim] - 2)
    return grad


class BorderPad(torch.autograd.Function):
    """A differentiable `pad_border`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inset: int) -> Tensor:
        ctx.inset = inset
        return pad_border(x, inset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # BatchNorm's backward pass is ten times slower on a view.
        return fold_border_gradient(grad.clone(), ctx.inset).contiguous(memory_format=torch.channels_last), None
