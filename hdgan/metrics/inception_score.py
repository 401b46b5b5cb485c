"""The Inception Score (Salimans et al., 2016)."""

import torch
from torch import Tensor

from hdgan.metrics.estimate import Estimate, estimate_mean


def inception_score(logits: Tensor, splits: int = 10) -> Estimate:
    """Return exp of the mean KL(p(y|x), p(y)) of N x C `logits`, averaged over `splits` shuffled splits.

    The `std` of the splits, which papers print after the score, is among the details.
    """
    # Samples often arrive sorted by class, which would leave each split with few classes.
    order = torch.randperm(len(logits), generator=torch.Generator().manual_seed(0))
    scores = torch.stack([_compute_split_score(logits[indices]) for indices in order.tensor_split(splits)])
    return estimate_mean(scores).clamp(1).with_details(std=float(scores.std(correction=0)))


def _compute_split_score(logits: Tensor) -> Tensor:
    p = logits.double().softmax(1)
    return (torch.special.entr(p.mean(0)).sum() - torch.special.entr(p).sum(1).mean()).exp()
