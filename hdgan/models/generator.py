"""One generator, with a side output at each scale."""

from collections.abc import Iterable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hdgan.models.base import BaseGenerator
from hdgan.models.conditioning import ConditioningAugmentation, EmbeddingNormalizer
from hdgan.models.config import BASE_RESOLUTION, RESOLUTIONS, ModelConfig
from hdgan.models.layers import CompressionLayer, ConvNorm, ResBlock, StretchingLayer, init_weights, promote_to_fp32

STYLE_DIM = 256


class Generator(BaseGenerator):
    def __init__(self, config: ModelConfig, text_dim: int) -> None:
        super().__init__(config, text_dim)
        self.skip_scales = config.skip_scales

        stem_width = config.width * BASE_RESOLUTION**2
        self.text_normalizer = EmbeddingNormalizer(text_dim) if config.standardise_text else nn.Identity()
        self.condition = ConditioningAugmentation(text_dim, config.code_dim, config.augment_conditioning)
        self.stem = nn.Sequential(nn.Linear(self.noise_dim, stem_width), nn.BatchNorm1d(stem_width))
        self.style = (
            nn.Sequential(nn.Linear(self.noise_dim, STYLE_DIM), nn.LeakyReLU(0.2)) if config.modulation else None
        )
        sizes = [size for size in (BASE_RESOLUTION, *RESOLUTIONS) if size <= config.top_scale]
        self.stages = nn.ModuleDict({str(size): GeneratorStage(config, size) for size in sizes})
        self.heads = nn.ModuleDict(
            {str(size): CompressionLayer(config.get_channels(size), config.padding) for size in config.scales}
        )
        self.apply(init_weights)
        for size in (*config.residual_at, *config.skip_scales):  # A correction starts at zero.
            self.heads[str(size)].get_parameter("weight").data.zero_()

    def forward(
        self, text_embedding: Tensor, noise: Tensor, top_scale: int | None = None
    ) -> tuple[list[Tensor], Tensor]:
        """Return the N x 3 x S x S side output in [-1, 1] at each scale up to `top_scale`, and the KL term.

        text_embedding: N x text_dim.
        noise: N x noise_dim, standard normal. Its first `code_dim` columns are conditioning augmentation's.
        """
        config = self.config
        eps, z = noise.split([config.code_dim, config.noise_dim], dim=1)
        code, kl = self.condition(self.text_normalizer(text_embedding), eps)
        latent = torch.cat([code, z], dim=1)
        style = self.style(latent) if self.style else None
        x = self.stem(latent).unflatten(1, (-1, BASE_RESOLUTION, BASE_RESOLUTION))
        x = x.contiguous(memory_format=torch.channels_last)

        images: list[Tensor] = []
        pre_activations: list[Tensor] = []
        for key, stage in self.stages.items():
            if (size := int(key)) > (top_scale or config.top_scale):
                break
            if self.gradient_checkpointing:
                x = checkpoint(stage, x, style, use_reentrant=False, preserve_rng_state=False)
            else:
                x = stage(x, style)
            if key not in self.heads:
                continue
            output = self.heads[key](x)
            if size in self.skip_scales:
                output = output + F.interpolate(promote_to_fp32(pre_activations[-1]), size, mode="bilinear")
            image = output.tanh()
            if size in config.residual_at:
                upsampled = F.interpolate(promote_to_fp32(images[-1]), scale_factor=2, mode="bicubic")
                image = (upsampled + image).clamp(-1, 1).to(x.dtype)
            pre_activations.append(output)
            images.append(image)
        return images, kl

    def list_output_weights(self) -> list[nn.Parameter]:
        return list(self.heads.parameters())

    def list_compilation_units(self) -> Iterable[nn.Module]:
        """The stages, so that activating a scale compiles only the stage that it adds."""
        return self.stages.values()

    def freeze_lower_stages(self) -> None:
        """Freeze the weights and BatchNorm statistics of all layers except the top stage and its head."""
        self.eval().requires_grad_(False)
        for layers in (self.stages, self.heads):
            layers[str(self.config.top_scale)].train().requires_grad_(True)

    def fuse_batch_norm(self) -> Self:
        """Convert this network for inference only, by merging each BatchNorm into its convolution."""
        for layer in list(self.eval().requires_grad_(False).modules()):
            if isinstance(layer, ConvNorm):
                layer.fuse_batch_norm()
        return self


class GeneratorStage(nn.ModuleList):
    """The layers of one resolution: upsampling from the one below, then K ResBlocks.

    A grown stage is the paper's second one: two ResBlocks at the size below, and then a stretching layer.
    """

    def __init__(self, config: ModelConfig, size: int) -> None:
        super().__init__()
        in_channels, width = config.get_channels(size // 2), config.get_channels(size)
        style_dim = STYLE_DIM if config.modulation else 0
        if size in config.grown_at:
            self.extend(ResBlock(in_channels, config.padding, style_dim) for _ in range(2))
            self.append(StretchingLayer(in_channels, width, config.padding, style_dim))
            return
        block_count = config.get_res_block_count(size)
        if size > BASE_RESOLUTION and (in_channels != width or config.always_stretch or not block_count):
            self.append(StretchingLayer(in_channels, width, config.padding, style_dim))
        for _ in range(block_count):
            self.append(ResBlock(width, config.padding, style_dim, upsample=size > BASE_RESOLUTION and not len(self)))

    def forward(self, x: Tensor, style: Tensor | None) -> Tensor:
        for layer in self:
            x = layer(x, style)
        return x
