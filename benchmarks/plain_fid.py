"""FID under the DF-GAN protocol in plain torchvision and SciPy: the numerical oracle and the speed baseline."""

import numpy as np
import scipy.linalg
import torch
import torch.nn.functional as F
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from hdgan.models.backbones import BACKBONES

BATCH_SIZE = 50


def load_inception() -> torch.nn.Module:
    """torchvision's Inception-v3 without its classifier. timm republishes its weights under the same keys."""
    weights = BACKBONES["inception"]
    state = load_file(hf_hub_download(weights.repository, "model.safetensors", revision=weights.revision))
    # `transform_input` is the protocol's scaling: x * (std / 0.5) + (mean - 0.5) / 0.5.
    network = torchvision.models.inception_v3(aux_logits=False, init_weights=False, transform_input=True)
    network.load_state_dict({key: value for key, value in state.items() if not key.startswith("AuxLogits")})
    network.fc = torch.nn.Identity()
    return network.eval()


@torch.no_grad()
def compute_features(network: torch.nn.Module, images: torch.Tensor) -> np.ndarray:
    """Map uint8 N x 3 x H x W images to N x 2048 features."""
    batches = (F.interpolate(batch / 255, 299, mode="bilinear") for batch in images.contiguous().split(BATCH_SIZE))
    return torch.cat([network(batch) for batch in batches]).double().numpy()


def compute_moments(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return features.mean(0), np.cov(features, rowvar=False)


def compute_fid(first: tuple[np.ndarray, np.ndarray], second: tuple[np.ndarray, np.ndarray]) -> float:
    (first_mean, first_covariance), (second_mean, second_covariance) = first, second
    root = scipy.linalg.sqrtm(first_covariance @ second_covariance).real
    return float(np.square(first_mean - second_mean).sum() + np.trace(first_covariance + second_covariance - 2 * root))
