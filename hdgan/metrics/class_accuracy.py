"""Caption fidelity without a text model: nearest-centroid accuracy with respect to the caption's class."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hdgan.metrics.estimate import Estimate, estimate_proportion


def compute_class_accuracy(
    features: Tensor, labels: Tensor, real: Tensor, real_labels: Tensor, leave_one_out: bool = False
) -> Estimate:
    """Return the fraction of N x D `features` whose nearest class centroid of the M x D `real` features is `labels`.

    Samples with a negative label are ignored. Set `leave_one_out` if `features` are rows of `real`: each is then
    excluded from the centroid of its own class.
    """
    features, labels = features[labels >= 0].double(), labels[labels >= 0]
    class_count = int(max(labels.max(), real_labels.max())) + 1
    counts = real_labels.bincount(minlength=class_count).double()
    sums = features.new_zeros(class_count, real.shape[1]).index_add_(0, real_labels, real.double())
    distances = torch.cdist(features, sums / counts.clamp(min=1)[:, None])
    is_own_class = F.one_hot(labels, class_count).bool()
    # Removing x from a class of n moves its centroid away from x, by the factor n / (n - 1) in distance.
    remaining_counts = counts - is_own_class.double() * leave_one_out
    distances = torch.where(remaining_counts > 0, distances * counts / remaining_counts, torch.inf)
    is_correct = distances.argmin(1) == labels
    return estimate_proportion(is_correct).with_details(
        chance=1 / int(counts.count_nonzero()),
        classes={label: float(is_correct[labels == label].double().mean()) for label in labels.unique().tolist()},
    )
