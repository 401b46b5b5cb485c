"""The paper's building blocks. Feature maps are N x C x H x W."""

import torch
from torch import Tensor, nn

from hdgan.models.convolution import Conv3x3, UpsampleConv, upsample_nearest


def init_weights(layer: nn.Module) -> None:
    """Initialize `layer` as the official code does. Pass this function to `Module.apply`."""
    if any(weight.is_meta for weight in layer.parameters(recurse=False)):
        return  # A meta tensor has no values, and initializing it would import the compiler.
    if isinstance(layer, nn.Conv2d):
        nn.init.normal_(layer.weight, 0, 0.02)
    elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
        nn.init.normal_(layer.weight, 1, 0.02)


class ConvNorm(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, padding: str, upsample: bool = False) -> None:
        super().__init__()
        self.conv = (UpsampleConv if upsample else Conv3x3)(in_channels, out_channels, padding)
        self.norm: nn.Module = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))

    @torch.no_grad()
    def fuse_batch_norm(self) -> None:
        """For inference only: merge the BatchNorm into the convolution, which then caches its converted weight."""
        norm = self.norm
        assert isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None
        self.conv.weight, self.conv.bias = nn.utils.fuse_conv_bn_weights(
            self.conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        self.conv.weight_cache = {}
        self.norm = nn.Identity()


class ModulatedReLU(nn.Module):
    """ReLU. With a `style_dim`, an N x style_dim style first scales and shifts each channel (self-modulation)."""

    def __init__(self, width: int, style_dim: int) -> None:
        super().__init__()
        self.modulate = nn.Linear(style_dim, 2 * width) if style_dim else None
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, style: Tensor | None) -> Tensor:
        if self.modulate:
            scale, shift = (self.modulate(style) / 4)[..., None, None].chunk(2, dim=1)
            x = torch.addcmul(shift, x, 1 + scale)
        return x.relu_()


class StretchingLayer(ConvNorm):
    """The upsample block: nearest x2, convolution, BatchNorm, ReLU."""

    def __init__(self, in_channels: int, out_channels: int, padding: str, style_dim: int = 0) -> None:
        super().__init__(in_channels, out_channels, padding, upsample=True)
        self.activation = ModulatedReLU(out_channels, style_dim)

    def forward(self, x: Tensor, style: Tensor | None = None) -> Tensor:
        return self.activation(super().forward(x), style)


class ResBlock(nn.Module):
    """Two normalized convolutions plus the input, with no activation after the sum. `upsample` adds a nearest x2."""

    def __init__(self, width: int, padding: str, style_dim: int = 0, upsample: bool = False) -> None:
        super().__init__()
        self.upsamples = upsample
        self.conv1 = ConvNorm(width, width, padding, upsample)
        self.activation = ModulatedReLU(width, style_dim)
        self.conv2 = ConvNorm(width, width, padding)

    def forward(self, x: Tensor, style: Tensor | None = None) -> Tensor:
        residual = self.conv2(self.activation(self.conv1(x), style))
        return residual.add_(upsample_nearest(x) if self.upsamples else x)


class CompressionLayer(Conv3x3):
    """The "to RGB" layer: features to N x 3 x H x W values, to which the generator applies the tanh."""

    def __init__(self, width: int, padding: str) -> None:
        super().__init__(width, 3, padding)


def promote_to_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
