"""Feature extraction. Each network processes each image once, and features of real images are cached on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from hdgan.evaluation.image_set import ImageSet
from hdgan.models.backbones import BACKBONES, load_backbone
from hdgan.runtime.cache import CacheKind, compute_hash, get_or_build
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import atomic_write
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.progress import make_progress_bar

FEATURES_FILENAME = "features.safetensors"


@dataclass(frozen=True)
class InputScaling:
    """A per-channel map `x * gain + offset` of pixels in [0, 1], applied before the backbone's own normalization."""

    gain: tuple[float, float, float]
    offset: tuple[float, float, float]
    description: str  # Part of stored protocols and cache keys.

    def apply(self, pixels: Tensor) -> Tensor:
        """Map uint8 N x 3 x H x W pixels to float32 ones, in the same units (0 to 255)."""
        gain, offset = torch.tensor([self.gain, self.offset], device=pixels.device).view(2, 3, 1, 1)
        return pixels * gain + 255 * offset


INPUT_SCALINGS = {
    # Inception's own normalization, (x - 0.5) / 0.5, turns x * std + mean into the formula of the description.
    "dfgan": InputScaling(
        gain=(0.229, 0.224, 0.225),
        offset=(0.485, 0.456, 0.406),
        description="x * (std / 0.5) + (mean - 0.5) / 0.5, x in [0, 1], ImageNet mean and std",
    )
}


@dataclass(frozen=True)
class FeatureSpec:
    """A network and its preprocessing."""

    network: str
    size: int | None = None  # The input size; None selects the network's own.
    mirrored: bool = False
    input_scaling: str | None = None  # A key of INPUT_SCALINGS.

    def describe(self) -> dict[str, Any]:
        """Return the protocol entry. Its keys and wording are part of stored results and cache keys."""
        backbone = BACKBONES[self.network]
        return {
            "weights": backbone.repository,
            "revision": backbone.revision,
            "input": self.size or backbone.size,
            "resizing": f"{backbone.resizing}, antialiased",
        } | ({"scaling": INPUT_SCALINGS[self.input_scaling].description} if self.input_scaling else {})


def get_or_build_tensors(
    kind: CacheKind, key: str, filename: str, compute: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Return the tensors of the cache entry `kind/key`, which `compute` provides on first use."""

    def build(directory: Path) -> None:
        content = save(compute())  # safetensors' own file writer does not raise OSError on a full disk.
        with atomic_write(directory / filename) as partial_path:
            partial_path.write_bytes(content)

    return load_file(get_or_build(kind, key, build) / filename)


class FeatureExtractor:
    def __init__(self, hardware: Hardware, batch_size: int) -> None:
        self.hardware, self.batch_size = hardware, batch_size
        self._networks: dict[str, Any] = {}
        self._memory_cache: dict[tuple[ImageSet, FeatureSpec], Tensor] = {}

    def get_network(self, name: str) -> Any:
        if name not in self._networks:
            self._networks[name] = load_backbone(name, self.hardware)
        return self._networks[name]

    def get_features(self, images: ImageSet, spec: FeatureSpec) -> Tensor:
        """Return N x D float32 features on the CPU."""
        if images.parent:
            parent, indices = images.parent
            return self.get_features(parent, spec)[indices]
        if images.key:  # Mapping the file again is cheap, and keeps unused features out of memory.
            return self._load_cached_features(images, spec)
        if (images, spec) not in self._memory_cache:
            self._memory_cache[images, spec] = self._compute_features(images, spec)
        return self._memory_cache[images, spec]

    def get_cache_key(self, images: ImageSet, spec: FeatureSpec) -> str:
        """Identify the features of real images, and any evaluator fitted to them."""
        return compute_hash(images.key, spec.describe(), spec.mirrored, self.hardware.precision)

    def _load_cached_features(self, images: ImageSet, spec: FeatureSpec) -> Tensor:
        def compute() -> dict[str, Tensor]:
            return {"features": self._compute_features(images, spec)}

        return get_or_build_tensors("features", self.get_cache_key(images, spec), FEATURES_FILENAME, compute)[
            "features"
        ]

    def _compute_features(self, images: ImageSet, spec: FeatureSpec) -> Tensor:
        network = self.get_network(spec.network)
        features = torch.empty(len(images), network.dim)
        subject = "real images" if images.key else "samples"
        with make_progress_bar(None, f"{spec.network} on {subject}", total=len(images), unit=" images") as bar:
            for indices in torch.arange(len(images)).split(self.batch_size):
                pixels = images.pixels[indices]
                if spec.input_scaling:
                    pixels = INPUT_SCALINGS[spec.input_scaling].apply(pixels.to(self.hardware.device))
                features[indices] = network(pixels.flip(3) if spec.mirrored else pixels, spec.size).cpu()
                bar.update(len(indices))
        if not features.sum().isfinite():
            raise UserError(f"{spec.network} overflowed in {self.hardware.precision}. Use --precision fp32.")
        return features
