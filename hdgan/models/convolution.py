"""Equivalent forms of the networks' convolutions, and the rule that selects one by device, precision and shape."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdgan.models.padding import REFLECT, REPLICATE, BorderPad, fold_border_gradient, pad_border
from hdgan.models.tiled_convolution import WINOGRAD, WINOGRAD_UPSAMPLE, Tiling, convolve_tiled, transform_weight


class ConvForms(NamedTuple):
    """The implementations of reflection padding and of upsampling. They differ only in speed and rounding.

    reflect: `padded` pads the input. `edge_corrected` convolves with zero padding, then corrects the four edges.
    upsample: `plain` upsamples and convolves. `transposed` is one 4 x 4 transposed convolution, with 4/9 of the
        arithmetic. `window_sum` is a 3 x 3 transposed convolution and a 2 x 2 window sum, with 1/4 of it.
    """

    reflect: Literal["padded", "edge_corrected"]
    upsample: Literal["plain", "transposed", "window_sum"]


# A fixed table, not a timing at run time, so that resuming stays exact. benchmarks/gpu.py times the alternatives.
FORMS = {"cpu": ConvForms("edge_corrected", "window_sum"), "gpu": ConvForms("padded", "transposed")}


def get_forms(tensor: Tensor) -> ConvForms:
    return FORMS["cpu" if tensor.is_cpu else "gpu"]


def select_tiling(conv: nn.Conv2d, x: Tensor, padding: int, upsamples: bool = False) -> Tiling | None:
    """Return the tiling with which a CPU in full precision is fastest, or None to use the library's kernel."""
    if not x.is_cpu or x.dtype.itemsize < 4 or torch.is_autocast_enabled("cpu"):
        return None
    (kernel_size, _), (stride, _), (height, width) = conv.kernel_size, conv.stride, x.shape[2:]
    channels, is_training = min(conv.in_channels, conv.out_channels), torch.is_grad_enabled()
    fits_winograd = (kernel_size, stride, padding) == (3, 1, 1) and height % 4 == width % 4 == 0
    # The transforms pay off with many channels, or sooner where oneDNN's weight gradient would exceed the cache.
    min_channels = 32 if height >= 64 and is_training else 128 if upsamples else 64
    if fits_winograd and channels >= min_channels and (upsamples or height > 4):
        return WINOGRAD_UPSAMPLE if upsamples else WINOGRAD
    if kernel_size > 1 and channels >= (64 if is_training else 128) and not upsamples:
        return Tiling(kernel_size, stride, 1, padding)
    return None


class Conv3x3(nn.Conv2d):
    """With zero or reflection padding: N x in_channels x H x W -> N x out_channels x H x W."""

    upsamples = False

    def __init__(self, in_channels: int, out_channels: int, padding: str) -> None:
        super().__init__(in_channels, out_channels, 3, bias=False)
        self.reflects = padding == "reflect"
        self.weight_cache: dict[tuple[Tiling | None, torch.dtype], Tensor] | None = None  # For inference only.

    def forward(self, x: Tensor) -> Tensor:
        tiling = select_tiling(self, x, 1, self.upsamples)
        cache = {} if self.weight_cache is None else self.weight_cache
        if (key := (tiling, x.dtype)) not in cache:
            cache[key] = transform_weight(self.weight, tiling) if tiling else self._get_weight(x.dtype)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if not tiling:
            return self._convolve(x, cache[key], bias)
        inset = REPLICATE if self.upsamples else REFLECT
        return convolve_tiled(x, cache[key], bias, tiling, inset if self.reflects else None)

    def _get_weight(self, dtype: torch.dtype) -> Tensor:
        """Return the weight in the layout that the selected form takes."""
        return self.weight.to(dtype)

    def to_standard_layers(self) -> nn.Module:
        """Return an equivalent module of standard layers, for export."""
        mode: Literal["reflect", "zeros"] = "reflect" if self.reflects else "zeros"
        conv = nn.Conv2d(self.in_channels, self.out_channels, 3, padding=1, padding_mode=mode, device="meta")
        conv.weight, conv.bias = self.weight, self.bias
        return conv

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.reflects:
            return F.conv2d(x, weight, bias, padding=1)
        # Padding copies the input, and correcting the edges copies the weight: copy the smaller one.
        if get_forms(x).reflect == "edge_corrected" and x.numel() > 4 * weight.numel():
            return _ReflectPadConv.apply(x, weight, bias)
        return (_im2col_conv if x.shape[-1] <= 8 else F.conv2d)(BorderPad.apply(x, REFLECT), weight, bias)


class UpsampleConv(Conv3x3):
    """Nearest x2 upsampling and then `Conv3x3`: N x in_channels x H x W -> N x out_channels x 2H x 2W.

    Nearest x2 upsampling inserts zeros between the pixels, then sums each 2 x 2 window. That sum commutes with the
    convolution, so it can be applied to the output or to the weight. The rest is a transposed convolution of stride 2.
    """

    upsamples = True

    def _get_weight(self, dtype: torch.dtype) -> Tensor:
        form = get_forms(self.weight).upsample
        if form == "plain":
            return super()._get_weight(dtype)
        weight = _sum_windows(F.pad(self.weight, (1, 1, 1, 1))) if form == "transposed" else self.weight
        return weight.to(dtype).transpose(0, 1).flip(2, 3).contiguous(memory_format=torch.channels_last)

    def to_standard_layers(self) -> nn.Module:
        return nn.Sequential(nn.Upsample(scale_factor=2), super().to_standard_layers())

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        form = get_forms(x).upsample
        if form == "plain":
            return super()._convolve(upsample_nearest(x), weight, bias)
        if self.reflects:  # Reflecting the upsampled image replicates the edge of the input.
            x = BorderPad.apply(x, REPLICATE)
        if form == "transposed":
            return F.conv_transpose2d(x, weight, bias, stride=2, padding=1 + 2 * self.reflects)
        y = _WindowSum.apply(F.conv_transpose2d(x, weight, stride=2), 2 * self.reflects)
        # A CPU's transposed convolution is eight times slower with a bias argument.
        return y if bias is None else y.add_(bias[:, None, None])


def upsample_nearest(x: Tensor) -> Tensor:
    """Upsample by 2 in the dtype of `x`. Autocast would promote it to fp32."""
    with torch.autocast(x.device.type, enabled=False):
        return F.interpolate(x, scale_factor=2)


class Conv2d(nn.Conv2d):
    """A square convolution with a zero padding of 0 or 1, in the fastest form for its input."""

    def forward(self, x: Tensor) -> Tensor:
        padding = int(self.padding[0])
        if tiling := select_tiling(self, x, padding):
            return convolve_tiled(x, transform_weight(self.weight, tiling), self.bias, tiling, None)
        return super().forward(x) if padding or self.stride[0] > 1 else _im2col_conv(x, self.weight, self.bias)


def _im2col_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On small inputs, a CPU in bf16 is twice as fast with one matrix product over the windows."""
    if not x.is_cpu or x.dtype == torch.float32:
        return F.conv2d(x, weight, bias)
    (count, _, height, width), size = x.shape, weight.shape[-1]
    windows = torch.arange(height * width).view(height, width).unfold(0, size, 1).unfold(1, size, 1)
    pixels = x.permute(0, 2, 3, 1).flatten(1, 2)
    if windows.numel() > height * width:  # They overlap.
        pixels = pixels.index_select(1, windows.flatten())
    rows = pixels.reshape(count, *windows.shape[:2], -1)
    return F.linear(rows, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


class _WindowSum(torch.autograd.Function):
    """The sum of each 2 x 2 window, without a `margin`. Autograd's gradient takes four times as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, margin: int) -> Tensor:
        ctx.margin = margin
        return _sum_windows(x[..., margin : x.shape[2] - margin, margin : x.shape[3] - margin])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_windows(F.pad(grad, (ctx.margin + 1,) * 4)), None


def _sum_windows(x: Tensor) -> Tensor:
    rows = x[..., 1:, :] + x[..., :-1, :]
    return rows[..., 1:] + rows[..., :-1]


class _ReflectPadConv(torch.autograd.Function):
    """Convolve with zero padding, then add what the four edges of a reflected border contribute."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        y = F.conv2d(x, weight, bias, padding=1)
        for dim, edge, source, corners, padding in _iter_edges():
            strip = pad_border(x.narrow(dim, source, 1), REFLECT, corners)
            y.narrow(dim, edge, 1).add_(F.conv2d(strip, weight.narrow(dim, edge, 1), padding=padding))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        """There is a bias only after `fuse_batch_norm`, when nothing is trained."""
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = _compute_conv_gradients(grad, x, weight, (1, 1))
        for dim, edge, source, corners, padding in _iter_edges():
            strip = pad_border(x.narrow(dim, source, 1), REFLECT, corners)
            grad_strip, grad_taps = _compute_conv_gradients(
                grad.narrow(dim, edge, 1), strip, weight.narrow(dim, edge, 1), padding
            )
            grad_x.narrow(dim, source, 1).add_(fold_border_gradient(grad_strip, REFLECT, corners))
            grad_weight.narrow(dim, edge, 1).add_(grad_taps)
        return grad_x, grad_weight, None


def _iter_edges() -> Iterator[tuple[int, int, int, tuple[int, ...], tuple[int, int]]]:
    """Yield for each edge: its dimension, its index, the row or column that it copies, and how that strip is padded.

    The top and bottom include the corners, so the left and right have zeros there.
    """
    for edge, source in ((0, REFLECT), (-1, -1 - REFLECT)):
        yield 2, edge, source, (3,), (0, 0)
        yield 3, edge, source, (), (1, 0)


def _compute_conv_gradients(grad: Tensor, x: Tensor, weight: Tensor, padding: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return the gradients of a convolution's input and weight."""
    settings = None, (1, 1), padding, (1, 1), False, (0, 0), 1, (True, True, False)
    return torch.ops.aten.convolution_backward(grad, x, weight, *settings)[:2]
