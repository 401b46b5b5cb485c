"""Fixed image features for a text encoder to match."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hdgan.data.dataset import DatasetSplit
from hdgan.models.stage_extractor import get_critic_backbone
from hdgan.runtime.errors import UserError
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.progress import make_progress_bar

BATCH_SIZE = 64
RESNET_SIZE, THUMBNAIL_SIZE = 96, 16


@torch.no_grad()
def extract_image_features(kind: str, split: DatasetSplit, hardware: Hardware) -> Tensor:
    """Return N x F standardized features on the device, scaled so that rows have a norm of about 1."""
    size, extract = (
        (THUMBNAIL_SIZE, torch.nn.Flatten()) if kind == "pixels" else (RESNET_SIZE, _load_resnet_extractor(hardware))
    )
    features = torch.empty(0)
    for start in make_progress_bar(range(0, len(split), BATCH_SIZE), "Extracting image features", unit="batch"):
        images = torch.from_numpy(np.array(split.images[start : start + BATCH_SIZE])).to(hardware.device)
        pixels = images.permute(0, 3, 1, 2) / 127.5 - 1
        batch = extract(F.interpolate(pixels, size, mode="bilinear", antialias=True))
        if not start:  # Allocated once, because concatenating the batches would double the peak memory.
            features = batch.new_empty(len(split), batch.shape[1])
        features[start : start + len(batch)] = batch
    std, mean = torch.std_mean(features, dim=0, correction=0)
    # The floor limits the gain of a feature with low variance, such as a uniform background.
    return features.sub_(mean).div_((std + 0.1 * std.mean() + 1e-6) * features.shape[1] ** 0.5)


def _load_resnet_extractor(hardware: Hardware) -> Callable[[Tensor], Tensor]:
    """Return a function that computes the 960 channel means of all four stages. The early stages encode color."""
    resnet = get_critic_backbone("resnet18")
    try:
        extractor = resnet.build_extractor(hardware)
    except UserError as error:
        raise UserError(f"{error} With text.features=pixels the text encoder needs no download.") from error
    return lambda pixels: torch.cat([stage.float().mean((2, 3)) for stage in extractor(pixels, resnet.stages)], dim=1)
