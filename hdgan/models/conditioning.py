"""The layers that condition the networks on a text embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdgan.models.layers import promote_to_fp32


class EmbeddingNormalizer(nn.Module):
    """Gives any encoder's embeddings a mean of 0 and a standard deviation of 1/2, so that one recipe suits them all."""

    mean: Tensor
    scale: Tensor

    def __init__(self, text_dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(text_dim))
        self.register_buffer("scale", torch.ones(()))

    def fit(self, embeddings: Tensor) -> None:
        self.mean.copy_(embeddings.mean(0))
        self.scale.copy_(2 * embeddings.std(0).mean().clamp(min=1e-3))

    def forward(self, text_embedding: Tensor) -> Tensor:
        return (text_embedding - self.mean) / self.scale


class ConditioningAugmentation(nn.Module):
    """Samples the generator's code from a Gaussian around the caption, which smooths the conditioning manifold."""

    def __init__(self, text_dim: int, code_dim: int, augment: bool = True) -> None:
        super().__init__()
        self.augment = augment
        self.linear = nn.Linear(text_dim, 2 * code_dim)

    def scale_mean_weights(self, gain: float) -> None:
        """Scale the Gaussian's mean. With its initial weights, the noise term dominates the text embedding."""
        self.linear.weight.data.chunk(2)[0].mul_(gain)

    def forward(self, text_embedding: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
        """N x text_dim and N x code_dim normal samples -> the N x code_dim code, and its mean KL to N(0, I)."""
        mean, log_std = promote_to_fp32(F.leaky_relu(self.linear(text_embedding), 0.2)).chunk(2, dim=1)
        if not self.augment:
            return mean, mean.new_zeros(())
        std = log_std.exp()
        return mean + std * eps, ((mean.square() + std.square() - 1) / 2 - log_std).mean()
