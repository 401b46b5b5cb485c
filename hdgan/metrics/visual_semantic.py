"""Visual-semantic similarity, the paper's VS."""

import torch.nn.functional as F
from torch import Tensor

from hdgan.metrics.estimate import Estimate, estimate_mean


def visual_semantic_similarity(images: Tensor, captions: Tensor) -> Estimate:
    """The mean cosine between images and their captions, both N x D in a joint space."""
    cosines = F.cosine_similarity(images, captions)
    return estimate_mean(cosines).clamp(-1, 1).with_details(std=float(cosines.std()))
