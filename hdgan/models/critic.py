"""Small discriminators on the stages of a frozen, pretrained network (after Sauer et al.'s Projected GAN)."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations

from hdgan.models.convolution import Conv2d
from hdgan.models.layers import promote_to_fp32


class FeatureCritic(nn.Module):
    """A 1 x 1 projection to `width / 2` channels, then 3 x 3 convolutions that downsample by `downsampling`."""

    def __init__(
        self, in_channels: int, downsampling: int, width: int, text_dim: int, spectral_norm: bool, normalize: bool
    ) -> None:
        super().__init__()
        apply_constraint = parametrizations.spectral_norm if spectral_norm else lambda conv: conv
        strides = (2,) * (downsampling.bit_length() - 1) or (1,)
        self.normalizer = ChannelNormalizer(in_channels) if normalize else nn.Identity()
        convs: list[nn.Module] = [Conv2d(in_channels, width // 2, 1)]
        convs += [Conv2d(width if depth else width // 2, width, 3, stride, 1) for depth, stride in enumerate(strides)]
        self.encode = nn.Sequential(*(m for conv in convs for m in (apply_constraint(conv), nn.LeakyReLU(0.2, True))))
        self.local_head = apply_constraint(Conv2d(width, 1, 1))
        self.text = nn.Linear(text_dim, width)

    def forward(self, features: Tensor, *text_embeddings: Tensor) -> list[Tensor]:
        """Return N x 1 x h x w logits for each N x text_dim embedding: a realism term plus a projection on the text.

        features: N x in_channels x H x W.
        """
        x = self.encode(self.normalizer(features))
        local = promote_to_fp32(self.local_head(x))
        projections = ((x * self.text(text)[..., None, None]).sum(1, keepdim=True) for text in text_embeddings)
        return [local + promote_to_fp32(projection) / x.shape[1] ** 0.5 for projection in projections]


class ChannelNormalizer(nn.Module):
    """Normalizes each channel by fixed statistics of real images. A few channels would otherwise dominate."""

    scale: Tensor
    shift: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(channels, 1, 1))
        self.register_buffer("shift", torch.zeros(channels, 1, 1))

    def fit(self, features: Tensor) -> None:
        std, mean = (value[:, None, None] for value in torch.std_mean(features.float(), (0, 2, 3)))
        self.scale.copy_(1 / (std + 0.1 * std.mean() + 1e-3))  # The floor limits the gain of near-constant channels.
        self.shift.copy_(-mean * self.scale)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(x.dtype), x, self.scale.to(x.dtype))
