"""Differentiable feature maps from the stages of a frozen backbone, for the feature critics."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdgan.models.backbones import load_backbone
from hdgan.runtime import hub
from hdgan.runtime.errors import UserError
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.registry import Decorator, Registry
from hdgan.runtime.rng import seed_cpu_rng

STAGE_COUNT, PROBE_SIZE = 4, 256


class StageSpec(NamedTuple):
    layer_index: int  # Among the backbone's intermediate outputs.
    channels: int
    stride: int  # The input size divided by the size of the feature map, as a power of two.


class StageExtractor(nn.Module):
    """Runs wholly in the hardware's dtype: CUDA's autocast would convert to fp32 around every LayerNorm."""

    def forward(self, images: Tensor, stages: tuple[StageSpec, ...]) -> list[Tensor]:
        """N x 3 x S x S images in [-1, 1] -> an N x channels x S/stride x S/stride map for each of `stages`."""
        with torch.autocast(images.device.type, enabled=False):
            return self._extract_feature_maps(images, stages)

    def _extract_feature_maps(self, images: Tensor, stages: tuple[StageSpec, ...]) -> list[Tensor]:
        raise NotImplementedError


class PinnedExtractor(StageExtractor):
    """A network of `backbones.BACKBONES`: pinned to a revision, fused, and run only as far as `stages` need."""

    def __init__(self, name: str, hardware: Hardware) -> None:
        super().__init__()
        self.backbone, self.dtype, self.is_transformer = load_backbone(name, hardware), hardware.dtype, name == "vit"
        self.backbone.network.to(self.dtype)

    def _extract_feature_maps(self, images: Tensor, stages: tuple[StageSpec, ...]) -> list[Tensor]:
        options = {"indices": [stage.layer_index for stage in stages], "stop_early": True, "intermediates_only": True}
        inputs = self.backbone.normalize((images + 1) / 2).to(self.dtype)
        if not self.is_transformer:
            return self.backbone.network.forward_intermediates(inputs, **options)
        tokens = self.backbone.network.forward_intermediates(inputs, norm=True, output_fmt="NLC", **options)
        size = images.shape[-1] // stages[0].stride
        return [stage_tokens.unflatten(1, (size, size)).permute(0, 3, 1, 2) for stage_tokens in tokens]


class ModuleExtractor(StageExtractor):
    """Any module from images to a list of feature maps. It is built with a fixed seed, so that resuming is exact."""

    def __init__(self, build_network: Callable[[], nn.Module], hardware: Hardware) -> None:
        super().__init__()
        with seed_cpu_rng(0):
            network = build_network().eval().requires_grad_(False)
        self.network, self.dtype = hardware.move_module(network).to(hardware.dtype), hardware.dtype

    def _extract_feature_maps(self, images: Tensor, stages: tuple[StageSpec, ...]) -> list[Tensor]:
        feature_maps = self.network(images.to(self.dtype))
        return [feature_maps[stage.layer_index] for stage in stages]


class TimmFeatures(nn.Module):
    """The intermediate outputs of any pretrained timm model. Its weights load from safetensors only."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        import timm

        super().__init__()
        config = timm.get_pretrained_cfg(name)
        if not config or not config.hf_hub_id:
            raise UserError(
                f"timm has no pretrained weights for {name!r} on the Hugging Face Hub. Use another backbone."
            )
        path = hub.download_repository(config.hf_hub_id, patterns=("model.safetensors",)) / "model.safetensors"
        self.network = timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": str(path)})
        if not hasattr(self.network, "forward_intermediates"):
            raise UserError(f"The timm model {name!r} has no forward_intermediates method. Use another backbone.")
        self.fixed_size = config.input_size[1:] if config.fixed_input_size else None
        self.register_buffer("mean", torch.tensor(config.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(config.std).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.fixed_size:
            images = F.interpolate(images, self.fixed_size, mode="bilinear")
        return self.network.forward_intermediates(((images + 1) / 2 - self.mean) / self.std, intermediates_only=True)


@dataclass(frozen=True)
class CriticBackbone:
    build_extractor: Callable[[Hardware], Any]
    known_stages: tuple[StageSpec, ...] = ()

    @cached_property
    def stages(self) -> tuple[StageSpec, ...]:
        """Up to four stages, finest first. Unless they are known, a forward pass finds them."""
        if self.known_stages:
            return self.known_stages
        with torch.device("cpu"), torch.no_grad():
            network = self.build_extractor(Hardware.resolve("cpu", "fp32")).network
            return _select_stages(network(torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE)))


CRITIC_BACKBONES = Registry[CriticBackbone]("backbone")


def register_backbone(name: str) -> Decorator:
    """Return a decorator for a class or function that builds a module, for `recipe.backbone=NAME`.

    The module maps N x 3 x S x S images in [-1, 1] to a list of N x C x H x W feature maps, finest first.
    """
    CRITIC_BACKBONES.register(name)  # Validates the name.

    def decorate(build_network: Any) -> Any:
        CRITIC_BACKBONES.add(name, CriticBackbone(partial(ModuleExtractor, build_network)), build_network.__module__)
        return build_network

    return decorate


def get_critic_backbone(name: str) -> CriticBackbone:
    """Return the registered backbone `name`, or else the timm model."""
    return CRITIC_BACKBONES[name] if name in CRITIC_BACKBONES else _get_timm_backbone(name.removeprefix("timm/"))


@cache
def _get_timm_backbone(name: str) -> CriticBackbone:
    import timm

    if name not in timm.list_models() and name not in timm.list_pretrained():
        raise UserError(
            f"There is no backbone {name!r:.80}. Use {', '.join(CRITIC_BACKBONES)} or a name from "
            "timm.list_pretrained(), or load the plugin that registers it with --plugin."
        )
    return CriticBackbone(partial(ModuleExtractor, partial(TimmFeatures, name)))


def _select_stages(feature_maps: list[Tensor]) -> tuple[StageSpec, ...]:
    """Select the last map of each of the coarsest strides or, in a network with one stride, evenly spaced maps."""
    if not isinstance(feature_maps, list | tuple) or not feature_maps or any(x.ndim != 4 for x in feature_maps):
        raise UserError("A backbone must return a non-empty list of N x C x H x W feature maps.")
    stages = [
        StageSpec(index, x.shape[1], 2 ** max(0, round(math.log2(PROBE_SIZE / x.shape[-1]))))
        for index, x in enumerate(feature_maps)
    ]
    by_stride = {stage.stride: stage for stage in stages}
    if len(by_stride) > 1:
        return tuple(by_stride[stride] for stride in sorted(by_stride)[-STAGE_COUNT:])
    return tuple(stages[:: -max(1, len(stages) // STAGE_COUNT)][:STAGE_COUNT][::-1])


def _make_pyramid(channels: int) -> tuple[StageSpec, ...]:
    return tuple(StageSpec(depth - STAGE_COUNT, channels << depth, 4 << depth) for depth in range(STAGE_COUNT))


for _name, _stages in {
    "resnet18": _make_pyramid(64),
    "convnext": _make_pyramid(40),
    "convnext_tiny": _make_pyramid(96),
    "vit": tuple(StageSpec(block, 384, 16) for block in (2, 5, 8, 11)),
}.items():
    CRITIC_BACKBONES.add(_name, CriticBackbone(partial(PinnedExtractor, _name), _stages), __name__)
