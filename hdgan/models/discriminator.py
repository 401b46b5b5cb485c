"""The paper's discriminator for one side output."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdgan.models.base import BaseDiscriminator, Logits
from hdgan.models.config import RESOLUTIONS, ModelConfig
from hdgan.models.convolution import Conv2d
from hdgan.models.layers import init_weights

MIN_CHANNELS = 8


class Discriminator(BaseDiscriminator):
    """One pass can take `group_count` equal groups, such as real and fake, with separate batch statistics."""

    def __init__(self, config: ModelConfig, scale: int, text_dim: int) -> None:
        super().__init__()
        width = config.discriminator_width

        def get_channels(size: int) -> int:
            return max(width * 8 // max(size, 8), min(width, MIN_CHANNELS))

        # Strided convolutions stop at 8 x 8.
        first_size, *later_sizes = [size for size in reversed(RESOLUTIONS) if size <= max(8, scale // 2)]
        self.from_rgb = Conv2d(3, get_channels(first_size), 3, scale // first_size, 1, bias=False)
        strided_convs = [
            Conv2d(get_channels(2 * size), get_channels(size), 3, 2, 1, bias=False) for size in later_sizes
        ]
        self.layers = nn.ModuleList(map(ConvNormLeakyReLU, [*strided_convs, Conv2d(width, width, 5, bias=False)]))

        self.local_size = config.local_maps.get(scale, 1) + 3
        self.local_head = Conv2d(get_channels(self.local_size), 1, 4)
        self.text = nn.Linear(text_dim, config.code_dim)
        self.joint_conv = ConvNormLeakyReLU(Conv2d(width + config.code_dim, width, 1, bias=False))
        self.pair_head = Conv2d(width, 1, 4)
        self.apply(init_weights)

    def tie_top_layers(self, other: Self) -> None:
        """Use `other`'s layers from 8 x 8 on. A local head stays its own unless both read the 4 x 4 features."""
        self.layers[-1], self.text = other.layers[-1], other.text
        self.joint_conv, self.pair_head = other.joint_conv, other.pair_head
        if self.local_size == other.local_size == 4:
            self.local_head = other.local_head

    def forward(self, images: Tensor, text_embedding: Tensor) -> tuple[Tensor, Tensor]:
        """Return the N x 1 x R x R local logits and the N x 1 x 1 x 1 pair logits."""
        local, features = self.encode(images)
        return local, self.compute_pair_logits(features, text_embedding)

    def compute_training_logits(
        self, real: Tensor, fake: Tensor, text_embedding: Tensor, mismatched_embedding: Tensor
    ) -> tuple[Logits, Logits]:
        """Real and fake images share one pass, and the mismatched pairs reuse the real images' features."""
        local, features = self.encode(torch.cat([real, fake]), group_count=2)
        features = torch.cat([features, features[: len(real)]])
        embeddings = torch.cat([text_embedding, text_embedding, mismatched_embedding])
        return Logits(*local.chunk(2)), Logits(*self.compute_pair_logits(features, embeddings, group_count=3).chunk(3))

    def list_output_weights(self) -> list[nn.Parameter]:
        return [head.get_parameter("weight") for head in (self.local_head, self.pair_head)]

    def compile(self, *args: Any, **options: Any) -> None:
        """Both phases call `encode`, which is nearly all of the work."""
        self.encode = torch.compile(self.encode, *args, **options)  # type: ignore[method-assign]

    def encode(self, images: Tensor, group_count: int = 1) -> tuple[Tensor, Tensor]:
        """N x 3 x S x S -> the local logits, and N x C x 4 x 4 features."""
        x = F.leaky_relu_(self.from_rgb(images), 0.2)
        feature_maps = {x.shape[-1]: x}
        for layer in self.layers:
            x = layer(x, group_count)
            feature_maps[x.shape[-1]] = x
        return self.local_head(feature_maps[self.local_size]), x

    def compute_pair_logits(self, features: Tensor, text_embedding: Tensor, group_count: int = 1) -> Tensor:
        code = F.leaky_relu(self.text(text_embedding), 0.2)[:, None, None].expand(-1, 4, 4, -1)
        # Joined as N x 4 x 4 x C, which keeps the result channels-last.
        joined = torch.cat([features.permute(0, 2, 3, 1), code], dim=3).permute(0, 3, 1, 2)
        return self.pair_head(self.joint_conv(joined, group_count))


class ConvNormLeakyReLU(nn.Module):
    """Convolution, BatchNorm, LeakyReLU."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self.norm = nn.BatchNorm2d(
            conv.out_channels, track_running_stats=False
        )  # A discriminator has no evaluation mode.

    def forward(self, x: Tensor, group_count: int) -> Tensor:
        x = self.conv(x)
        x = torch.cat([self.norm(group) for group in x.chunk(group_count)]) if group_count > 1 else self.norm(x)
        return F.leaky_relu_(x, 0.2)
