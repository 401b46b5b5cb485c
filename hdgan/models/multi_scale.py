"""All discriminators of a run as one module that returns logits by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hdgan.models.base import Logits
from hdgan.models.conditioning import EmbeddingNormalizer
from hdgan.models.config import ModelConfig
from hdgan.models.critic import FeatureCritic
from hdgan.models.registry import build_discriminator
from hdgan.models.stage_extractor import StageSpec
from hdgan.runtime.cuda_streams import map_concurrently
from hdgan.runtime.registry import PluginSettings


@dataclass(frozen=True)
class CriticGroup:
    """The critics on one backbone's features of one side output, one for each stage."""

    backbone: str
    scale: int  # Of the side output.
    input_size: int  # The side output is resized to this for the backbone.
    stages: tuple[StageSpec, ...]
    first_number: int  # Critics are numbered from 1, across groups.
    text_weight: float  # Multiplies the text embedding when the generator is updated.
    is_high_res: bool = False

    @property
    def names(self) -> list[str]:
        return [f"critic_{self.first_number + offset}" for offset in range(len(self.stages))]


class DiscriminatorInput(NamedTuple):
    """A batch as the discriminators take it. Those without an entry are skipped."""

    images: Mapping[int, Tensor]  # By scale: N x 3 x S x S.
    features: Mapping[str, Tensor]  # By critic name: N x C x H x W.


class MultiScaleDiscriminator(nn.Module):
    """A discriminator at each of `scales`, with logits `pair_S` and `local_S`; and critics, with logits `critic_N`."""

    def __init__(
        self,
        config: ModelConfig,
        scales: Sequence[int],
        groups: Sequence[CriticGroup],
        text_dim: int,
        spectral_norm: bool = False,
        normalize_features: bool = False,
        plugin_settings: PluginSettings | None = None,
    ) -> None:
        super().__init__()
        self.text_normalizer = EmbeddingNormalizer(text_dim) if config.standardise_text else nn.Identity()
        nested = [build_discriminator(config, scale, text_dim, plugin_settings or {}) for scale in scales]
        for discriminator in nested[1:] if config.shared_discriminator else ():
            discriminator.tie_top_layers(nested[0])
        self.nested: Any = nn.ModuleDict(dict(zip(map(str, scales), nested, strict=True)))
        self.critics: Any = nn.ModuleDict()
        self.text_weights = {name: group.text_weight for group in groups for name in group.names}
        for group in groups:
            for name, stage in zip(group.names, group.stages, strict=True):
                downsampling = group.stages[-1].stride // stage.stride  # A group's logits all have one size.
                self.critics[name] = FeatureCritic(
                    stage.channels, downsampling, config.critic_width, text_dim, spectral_norm, normalize_features
                )

    def forward(
        self, real: DiscriminatorInput, fake: DiscriminatorInput, text_embedding: Tensor, mismatched_embedding: Tensor
    ) -> dict[str, Logits]:
        """Return the logits for the D phase. No gradient reaches `fake`. Embeddings are N x text_dim."""
        embeddings = self.text_normalizer(text_embedding), self.text_normalizer(mismatched_embedding)
        batch_size = len(text_embedding)

        def compute_logits(key: int | str) -> dict[str, Logits]:
            matched, mismatched = embeddings
            if isinstance(key, str):  # A critic has no BatchNorm, so real and fake features can share one pass.
                features = torch.cat([real.features[key], fake.features[key].detach()])
                logits, mismatched_logits = self.critics[key](features, matched.repeat(2, 1), mismatched.repeat(2, 1))
                return {key: Logits._make([*logits.chunk(2), mismatched_logits[:batch_size]])}
            local, pair = self.nested[str(key)].compute_training_logits(
                real.images[key], fake.images[key].detach(), matched, mismatched
            )
            return {f"pair_{key}": pair, f"local_{key}": local}

        return _merge_results(compute_logits, fake, text_embedding)

    def compute_fake_logits(self, fake: DiscriminatorInput, text_embedding: Tensor) -> dict[str, Tensor]:
        """Return the logits for the G phase."""
        embedding = self.text_normalizer(text_embedding)

        def compute_logits(key: int | str) -> dict[str, Tensor]:
            if isinstance(key, str):
                return {key: self.critics[key](fake.features[key], self.text_weights[key] * embedding)[0]}
            local, pair = self.nested[str(key)](fake.images[key], embedding)
            return {f"pair_{key}": pair, f"local_{key}": local}

        return _merge_results(compute_logits, fake, text_embedding)


def _merge_results[Value](
    function: Callable[[int | str], dict[str, Value]], inputs: DiscriminatorInput, reference: Tensor
) -> dict[str, Value]:
    """Call `function` with each scale and each critic name in `inputs`."""
    keys: list[int | str] = [*inputs.images, *inputs.features]
    return {name: value for result in map_concurrently(function, keys, reference) for name, value in result.items()}
