"""R-precision (Xu et al., 2018): how often an image ranks its own caption first among 100."""

import torch
import torch.nn.functional as F
from scipy.stats import hypergeom
from torch import Tensor

from hdgan.metrics.chunking import split_into_chunks
from hdgan.metrics.estimate import Estimate, estimate_mean

DISTRACTOR_COUNT = 99


def r_precision(
    images: Tensor, captions: Tensor, groups: Tensor, distractors: Tensor, distractor_groups: Tensor
) -> Estimate:
    """`images` and their `captions` are N x D in a joint space, and `distractors` M x D captions in the same.

    Each image is ranked against 99 distractors from outside its group (N and M integers). The score is the exact
    probability that none of them scores as high as the image's own caption. Chance is 0.01.
    """
    images, distractors = F.normalize(images), F.normalize(distractors)
    own_scores = (images * F.normalize(captions)).sum(1, keepdim=True)
    eligible_counts, higher_counts = torch.empty(2, len(images), dtype=torch.int32)
    for chunk in split_into_chunks(torch.arange(len(images)), len(distractors)):
        is_eligible = groups[chunk, None] != distractor_groups
        # A tie counts against the image's own caption, regardless of rounding.
        is_higher = (images[chunk] @ distractors.T >= own_scores[chunk] - 1e-6) & is_eligible
        eligible_counts[chunk] = is_eligible.sum(1, dtype=torch.int32)
        higher_counts[chunk] = is_higher.sum(1, dtype=torch.int32)
    probabilities = hypergeom.pmf(0, eligible_counts.numpy(), higher_counts.numpy(), DISTRACTOR_COUNT)
    return estimate_mean(torch.from_numpy(probabilities)).clamp(0, 1)
