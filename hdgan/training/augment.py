"""The discriminators' inputs: differentiable augmentation, resizing, and the backbones' features."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hdgan.models.multi_scale import CriticGroup, DiscriminatorInput
from hdgan.models.stage_extractor import get_critic_backbone
from hdgan.runtime.cuda_streams import map_concurrently
from hdgan.runtime.hardware import Hardware
from hdgan.training.recipe_config import RecipeConfig


class DiscriminatorPreprocessor:
    """Real and fake images take the same path, so that the augmentation does not leak into the generator."""

    def __init__(self, recipe: RecipeConfig, groups: Sequence[CriticGroup], hardware: Hardware) -> None:
        self.shift, self.cutout = recipe.shift, recipe.cutout
        names = dict.fromkeys(group.backbone for group in groups)
        self.extractors = {name: get_critic_backbone(name).build_extractor(hardware) for name in names}

    def __call__(
        self,
        images: Mapping[int, Tensor],
        uniform_samples: Tensor,
        discriminator_scales: Sequence[int],
        groups: Sequence[CriticGroup],
    ) -> DiscriminatorInput:
        """images: N x 3 x S x S in [-1, 1], by scale. uniform_samples: N x 2 in [0, 1)."""
        scales = dict.fromkeys(group.scale for group in groups)
        augmented = {scale: self._augment(images[scale], uniform_samples) for scale in scales}

        def extract_features(group: CriticGroup) -> list[Tensor]:
            return self.extractors[group.backbone](
                resize_images(augmented[group.scale], group.input_size), group.stages
            )

        features: dict[str, Tensor] = {}
        for group, maps in zip(groups, map_concurrently(extract_features, groups, uniform_samples), strict=True):
            features.update(zip(group.names, maps, strict=True))
        return DiscriminatorInput({scale: images[scale] for scale in discriminator_scales}, features)

    def _augment(self, images: Tensor, uniform_samples: Tensor) -> Tensor:
        images = random_translate(images, uniform_samples, self.shift)
        # The low-order digits of a uniform sample are nearly independent of the translation that it selects.
        return random_cutout(images, (1024 * uniform_samples).frac(), self.cutout) if self.cutout else images


def resize_images(images: Tensor, size: int) -> Tensor:
    """Downsample by averaging, or upsample bilinearly, by a power of two."""
    if size > images.shape[-1]:
        return F.interpolate(images, size, mode="bilinear")
    return F.avg_pool2d(images, images.shape[-1] // size) if size < images.shape[-1] else images


def random_translate(images: Tensor, uniform_samples: Tensor, max_fraction: float) -> Tensor:
    """Translate each of N x 3 x S x S images by up to `max_fraction` x S, with zero padding."""
    count, _, size, _ = images.shape
    max_offset = round(max_fraction * size)
    padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, *[max_offset] * 4))
    offsets = (uniform_samples * (2 * max_offset + 1)).long()
    rows, columns = (offsets[..., None] + torch.arange(size, device=images.device)).unbind(1)
    indices = (rows[:, :, None] * padded.shape[2] + columns[:, None]).view(count, -1, 1).expand(-1, -1, 3)
    return padded.flatten(1, 2).gather(1, indices).view(count, size, size, 3).permute(0, 3, 1, 2)


def random_cutout(images: Tensor, uniform_samples: Tensor, fraction: float) -> Tensor:
    """Zero a square of `fraction` x S in each of N x 3 x S x S images. `uniform_samples` are the centers."""
    size = images.shape[-1]
    coordinates = (torch.arange(size, device=images.device) + 0.5) / size
    rows, columns = ((coordinates - uniform_samples[..., None]).abs() >= fraction / 2).unbind(1)
    return images * (rows[:, None, :, None] | columns[:, None, None, :])
