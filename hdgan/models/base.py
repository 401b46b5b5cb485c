"""The interfaces of generators and discriminators."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from hdgan.models.config import ModelConfig
from hdgan.runtime.errors import UserError


class BaseGenerator(nn.Module):
    """A subclass implements `forward`. The other methods are optional."""

    def __init__(self, config: ModelConfig, text_dim: int) -> None:
        super().__init__()
        self.config, self.text_dim = config, text_dim
        self.noise_dim = config.code_dim + config.noise_dim
        self.gradient_checkpointing = False  # Set by train.recompute.
        self.plugin_settings: dict[str, dict[str, Any]] = {}  # Set by `build_generator`, and saved with the model.

    def forward(
        self, text_embedding: Tensor, noise: Tensor, top_scale: int | None = None
    ) -> tuple[list[Tensor], Tensor]:
        """Return an N x 3 x S x S image in [-1, 1] for each of `config.scales` up to `top_scale`, and the KL term.

        text_embedding: N x text_dim.
        noise: N x noise_dim, standard normal. It must be the only source of randomness in evaluation mode.
        """
        raise NotImplementedError

    def list_output_weights(self) -> list[nn.Parameter]:
        """Return the weights of the layers that produce RGB values, to which `recipe.full_rate_head_width` applies."""
        return []

    def list_compilation_units(self) -> Iterable[nn.Module]:
        """Return the modules that train.compile compiles separately."""
        return [self]

    def freeze_lower_stages(self) -> None:
        """For --grow: leave only the layers of the top scale trainable."""
        raise UserError(f"model.generator={self.config.generator} does not support --grow. Omit that option.")

    def fuse_batch_norm(self) -> Self:
        """Convert this network for inference only."""
        return self.eval().requires_grad_(False)


class Logits(NamedTuple):
    real: Tensor
    fake: Tensor
    mismatched: Tensor | None = None  # Real images with other captions. A local head takes no caption.


class BaseDiscriminator(nn.Module):
    """The discriminator of one side output, constructed as `cls(config, scale, text_dim)`.

    A subclass implements `forward`. The other methods are optional.
    """

    def forward(self, images: Tensor, text_embedding: Tensor) -> tuple[Tensor, Tensor]:
        """Return the local logits and the pair logits, each N x ..., of N x 3 x S x S images in [-1, 1]."""
        raise NotImplementedError

    def compute_training_logits(
        self, real: Tensor, fake: Tensor, text_embedding: Tensor, mismatched_embedding: Tensor
    ) -> tuple[Logits, Logits]:
        """Return the local logits and the pair logits for the D phase."""
        (real_local, real_pair), (fake_local, fake_pair) = self(real, text_embedding), self(fake, text_embedding)
        return Logits(real_local, fake_local), Logits(real_pair, fake_pair, self(real, mismatched_embedding)[1])

    def list_output_weights(self) -> list[nn.Parameter]:
        """Return the weights of the layers that produce logits."""
        return []

    def tie_top_layers(self, other: Self) -> None:
        """For model.shared_discriminator: use the layers of `other` that do not depend on the scale."""
        raise UserError(f"{type(self).__name__} does not support model.shared_discriminator=true. Omit that setting.")
