"""A linear classifier of the test classes, for the paper's Inception Score on birds and flowers."""

import torch
import torch.nn.functional as F
from torch import Tensor

FOLD_COUNT = 5
L2_PENALTY = 1.0  # The L2 coefficient: L2_PENALTY / 2 * |weight|^2 is added to the summed loss.
# Part of stored protocols and cache keys.
PROTOCOL_DESCRIPTION = (
    f"softmax regression on the test images' frozen features, L2 penalty {L2_PENALTY}, "
    f"{FOLD_COUNT}-fold held-out accuracy"
)


def fit_classifier(features: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Fit to N x D `features`. Return `weight` (C x D), `bias` (C), N x C `held_out` logits and their `accuracy`.

    A classifier is overconfident on its own training images. So each image's held-out logits come from a
    classifier fitted in the same way to the other folds.
    """
    _, targets = labels.unique(return_inverse=True)
    class_count = int(targets.max()) + 1
    shuffled_indices = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))
    indices_by_class = shuffled_indices[targets[shuffled_indices].argsort(stable=True)]
    folds = indices_by_class.argsort() % FOLD_COUNT  # Stratified: each class is divided evenly among the folds.
    held_out = torch.empty(len(features), class_count)
    for fold in range(FOLD_COUNT):
        is_held_out = folds == fold
        held_out[is_held_out] = F.linear(
            features[is_held_out], *_fit_softmax_regression(features[~is_held_out], targets[~is_held_out], class_count)
        )
    weight, bias = _fit_softmax_regression(features, targets, class_count)
    accuracy = (held_out.argmax(1) == targets).float().mean()
    return {"weight": weight, "bias": bias, "held_out": held_out, "accuracy": accuracy}


@torch.enable_grad()
def _fit_softmax_regression(features: Tensor, targets: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    mean = features.mean(0)
    centered = features - mean
    weight, bias = torch.zeros(class_count, len(mean), requires_grad=True), torch.zeros(class_count, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, history_size=10, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        data_loss = F.cross_entropy(F.linear(centered, weight, bias), targets)
        total = data_loss + L2_PENALTY / 2 * weight.square().sum() / len(targets)
        total.backward()
        return total.detach()

    optimizer.step(compute_loss)
    return weight.detach(), (bias - weight @ mean).detach()
