"""Frozen, pretrained image networks, each with its own preprocessing and a pinned revision."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from hdgan.runtime import hub
from hdgan.runtime.errors import UserError
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.progress import suppress_transformers_output


@dataclass(frozen=True)
class BackboneSpec:
    """A published network, and the input that it expects. The whole image is resized, with antialiasing."""

    repository: str
    revision: str
    size: int
    resizing: str
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)


_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BACKBONES = {
    "resnet18": BackboneSpec(
        "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf", 224, "bicubic", *_IMAGENET
    ),
    "convnext": BackboneSpec(
        "timm/convnext_atto.d2_in1k", "435c0a8d02d5b872e90c8cde36887465982cb399", 224, "bicubic", *_IMAGENET
    ),
    "convnext_tiny": BackboneSpec(
        "timm/convnext_tiny.fb_in22k", "342f2588bb2ea79d793d0712c9be16ec6ae0149a", 224, "bicubic", *_IMAGENET
    ),
    "vit": BackboneSpec(
        "timm/vit_small_patch16_224.augreg_in21k_ft_in1k", "7e2c55630205e1266030f18370f4c6ed1a514b52", 224, "bicubic"
    ),
    # Bilinear, as FID and IS have always resized.
    "inception": BackboneSpec("timm/inception_v3.tv_in1k", "393d84cc85c467d8fbc0dc81a65c04e87a32572c", 299, "bilinear"),
    "inception_resnet": BackboneSpec(
        "timm/inception_resnet_v2.tf_in1k", "836b07d7d599da247de92f148c7a07fda18afced", 299, "bicubic"
    ),
    "dino": BackboneSpec(
        "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", 224, "bicubic", *_IMAGENET
    ),
}


class Backbone(nn.Module):
    """Maps each image to a feature vector of size `dim`."""

    dim: int
    mean: Tensor
    std: Tensor

    def __init__(self, network: Any, spec: BackboneSpec, hardware: Hardware) -> None:
        super().__init__()
        self.network, self.spec, self.hardware = network, spec, hardware
        self.register_buffer("mean", torch.tensor(spec.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(spec.std).view(3, 1, 1))
        # Autocast would convert frozen weights again on every call.
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.to(hardware.dtype)

    @torch.no_grad()
    def forward(self, images: Tensor, size: int | None = None) -> Tensor:
        """uint8 N x 3 x H x W -> float32 N x dim, on the network's device. A smaller `size` is faster."""
        pixels = images.to(self.mean.device).float() / 255
        pixels = F.interpolate(pixels, size or self.spec.size, mode=self.spec.resizing, antialias=True)
        with self.hardware.autocast():
            return self._compute_features(self.normalize(pixels))

    def normalize(self, pixels: Tensor) -> Tensor:
        return ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def _compute_features(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError


class TimmBackbone(Backbone):
    """An ImageNet classifier from timm. `classifier` turns its features into the 1,000 logits."""

    def __init__(self, directory: Path, spec: BackboneSpec, hardware: Hardware) -> None:
        import timm

        # Linear layers give the same sums as 1 x 1 convolutions, and a CPU's GELU is ten times as fast after them.
        options = {"conv_mlp": False} if "convnext" in spec.repository else {}
        options |= {"dynamic_img_size": True} if "/vit" in spec.repository else {}
        # Nothing is initialized on the meta device, which saves the time and leaves the RNG state unchanged.
        with torch.device("meta"):
            network = timm.create_model(spec.repository.removeprefix("timm/"), **options).eval()
        state = load_file(directory / "model.safetensors")
        reshaped_state = {key: state[key].view_as(expected) for key, expected in network.state_dict().items()}
        network.load_state_dict(reshaped_state, assign=True)
        classifier = network.get_classifier()
        network.reset_classifier(0)
        _fuse_batch_norms(network)
        _fuse_layer_scales(network)
        super().__init__(network, spec, hardware)
        self.classifier, self.dim = classifier, classifier.in_features

    def _compute_features(self, inputs: Tensor) -> Tensor:
        return self.network.forward_head(self.network.forward_features(inputs).float(), pre_logits=True).float()


class DinoBackbone(Backbone):
    """DINOv2's class token."""

    def __init__(self, directory: Path, spec: BackboneSpec, hardware: Hardware) -> None:
        from transformers import Dinov2Model

        with suppress_transformers_output(), torch.random.fork_rng(devices=[]):
            network = Dinov2Model.from_pretrained(directory, use_safetensors=True)
        super().__init__(network, spec, hardware)
        self.dim = network.config.hidden_size

    def _compute_features(self, inputs: Tensor) -> Tensor:
        return self.network(pixel_values=inputs).pooler_output.float()


def load_backbone(name: str, hardware: Hardware) -> Backbone:
    """Return the frozen network `name` on the hardware's device. The global RNG state is not modified."""
    if name not in BACKBONES:
        raise UserError(f"There is no image network {name!r}. Use {', '.join(BACKBONES)}.")
    spec = BACKBONES[name]
    directory = hub.download_repository(spec.repository, spec.revision, ("config.json", "model.safetensors"))
    backbone = (DinoBackbone if name == "dino" else TimmBackbone)(directory, spec, hardware)
    return hardware.move_module(backbone.eval().requires_grad_(False))


def _fuse_batch_norms(network: nn.Module) -> None:
    """Merge each BatchNorm into the convolution before it. timm's may hold the activation too, which stays."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))


def _fuse_layer_scales(network: Any) -> None:
    """Merge the scale at the end of each ConvNeXt block into the layer before it."""
    for block in network.modules():
        if getattr(block, "gamma", None) is not None:
            output_layer, scale, block.gamma = block.mlp.fc2, block.gamma.data, None
            output_layer.weight.data, output_layer.bias.data = (
                output_layer.weight.data * scale[:, None],
                output_layer.bias.data * scale,
            )
