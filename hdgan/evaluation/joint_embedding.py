"""The joint space of images and captions in which VS and R-precision are measured."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from hdgan.data.dataset import DatasetSplit
from hdgan.text.ranking import LookupTable, train_ranking

JOINT_DIM, RANKING_MARGIN, FITTING_STEPS = 512, 0.2, 1000
MAX_FITTING_IMAGES, FITTING_CAPTIONS_PER_IMAGE = 2000, 5
# Part of stored protocols and cache keys.
PROTOCOL_DESCRIPTION = (
    f"one Linear a side to {JOINT_DIM}, ranking loss with margin {RANKING_MARGIN}, {FITTING_STEPS} steps, "
    f"on up to {MAX_FITTING_IMAGES} training images with up to {FITTING_CAPTIONS_PER_IMAGE} captions each"
)


def make_training_subset(train: DatasetSplit, indices: np.ndarray) -> DatasetSplit:
    """Return the labels and the first FITTING_CAPTIONS_PER_IMAGE captions of the images `indices`."""
    captions = [
        train.captions[train.caption_offsets[index] : train.caption_offsets[index + 1]][:FITTING_CAPTIONS_PER_IMAGE]
        for index in indices
    ]
    return replace(
        train,
        names=[train.names[index] for index in indices],
        labels=None if train.labels is None else train.labels[indices],
        caption_offsets=np.cumsum([0, *map(len, captions)]),
        captions=[caption for image_captions in captions for caption in image_captions],
    )


def fit_joint_embedding(images: Tensor, captions: Tensor, split: DatasetSplit) -> dict[str, Tensor]:
    """Return each tower's `weight` and `bias`, fitted to N x D image features and M x E caption embeddings."""
    rng = torch.Generator().manual_seed(0)
    inputs = {"image": images, "text": captions}
    moments = {
        tower: (features.mean(0), features.var(0).mean().sqrt().clamp(min=1e-6)) for tower, features in inputs.items()
    }
    layers = {
        tower: nn.utils.skip_init(nn.Linear, features.shape[1], JOINT_DIM, bias=False)
        for tower, features in inputs.items()
    }
    towers = []
    for tower, (mean, scale) in moments.items():
        nn.init.normal_(layers[tower].weight, std=len(mean) ** -0.5, generator=rng)
        towers.append(nn.Sequential(LookupTable((inputs[tower] - mean) / scale), layers[tower]))
    train_ranking(
        towers[0], towers[1], split, steps=FITTING_STEPS, margin=RANKING_MARGIN, description="Fitting the joint space"
    )

    weights: dict[str, Tensor] = {}
    for tower, (mean, scale) in moments.items():
        weight = layers[tower].weight.detach() / scale
        weights |= {f"{tower}.weight": weight, f"{tower}.bias": -weight @ mean}
    return weights


def project_features(weights: dict[str, Tensor], tower: str, features: Tensor) -> Tensor:
    """Map N x D `features` into the joint space with the "image" or the "text" tower."""
    return nn.functional.linear(features, weights[f"{tower}.weight"], weights[f"{tower}.bias"])
