"""Synthetic features for the statistical tests."""

import torch


def sample_features(rng, count, dim=160, shift=0.3):
    """Like pooled features: nonnegative and clustered, with a decaying spectrum and varying norms."""
    fixed_rng = torch.Generator().manual_seed(0)
    mixing_matrix = torch.randn(dim, dim, generator=fixed_rng) / torch.arange(1, dim + 1)[:, None]
    centers = torch.randn(6, dim, generator=fixed_rng)[torch.randint(6, (count,), generator=rng)]
    latent = centers + shift + torch.randn(count, dim, generator=rng)
    return (latent @ mixing_matrix).relu() * (0.15 * torch.randn(count, 1, generator=rng)).exp()


REAL_FEATURES = sample_features(torch.Generator().manual_seed(1), 120, shift=0)
