"""The objectives of both networks, and every loss formula."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hdgan.models.base import Logits
from hdgan.models.layers import promote_to_fp32
from hdgan.runtime.errors import UserError
from hdgan.runtime.registry import Registry
from hdgan.training.config import RunConfig
from hdgan.training.schedule import StepPlan, StepScalars

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class LossContext:
    """The argument of a registered loss: one micro-batch. Images are N x 3 x S x S in [-1, 1], smallest scale first."""

    fake_images: list[Tensor]  # The active side outputs.
    real_images: list[Tensor]  # The real images of the same captions, at the same scales.
    text_embedding: Tensor  # N x text_dim
    kl: Tensor  # Conditioning augmentation's KL term.
    config: RunConfig


LOSSES = Registry[Callable[..., Tensor]]("loss")
register_loss = LOSSES.register


class GANLoss:
    """Each method returns named terms, already weighted, whose sum is that part of the objective."""

    def __init__(self, config: RunConfig) -> None:
        self.recipe = config.recipe
        for name in config.recipe.extra_losses:
            if name in BUILTIN_LOSSES or re.fullmatch(r"(pair|local|critic)_\d+", name):
                raise UserError(f"recipe.extra_losses.{name}: the built-in term g_{name} has its own weight in recipe.")
        names = *BUILTIN_LOSSES, *config.recipe.extra_losses
        self._loss_functions = {name: LOSSES.bind_settings(name, config.plugins) for name in names}

    def compute_discriminator_losses(self, logits: Mapping[str, Logits]) -> Losses:
        losses = {}
        for name, (real, fake, mismatched) in logits.items():
            if mismatched is None:
                losses[f"d_{name}"] = self.recipe.local_weight * local_loss(real, fake)
            elif name.startswith("pair"):
                losses[f"d_{name}"] = pair_loss(real, mismatched, fake)
            else:
                losses[f"d_{name}"] = hinge_loss(real, mismatched, fake, self.recipe.mismatch_weight)
        return losses

    def compute_generator_losses(
        self, logits: Mapping[str, Tensor], plan: StepPlan, scalars: StepScalars[Tensor]
    ) -> Losses:
        losses = {}
        for scale in plan.discriminator_scales:
            losses[f"g_pair_{scale}"] = least_squares_loss(logits[f"pair_{scale}"], 1)
            losses[f"g_local_{scale}"] = self.recipe.local_weight * least_squares_loss(logits[f"local_{scale}"], 1)
        for group in plan.critic_groups:
            weight = -scalars.top_scale_weight if group.scale == plan.top_scale else -1
            losses |= {f"g_{name}": apply_weight(logits[name].mean(), weight) for name in group.names}
        return losses

    def compute_auxiliary_losses(self, context: LossContext, plan: StepPlan, scalars: StepScalars[Tensor]) -> Losses:
        """Return the generator's terms that need no discriminator: those in `LOSSES` that have a weight."""
        recipe, config = self.recipe, context.config
        weights: dict[str, Tensor | float] = {"l1": recipe.l1_weight} if config.init.grow else {"kl": recipe.kl_weight}
        if plan.has_color_loss:
            weights["colour"] = scalars.color_weight
        if recipe.grain_weight and not config.init.grow:
            weights["grain"] = recipe.grain_weight
        if recipe.agreement_weight and _get_consistency_target_index(config) and not config.init.grow:
            weights["agreement"] = recipe.agreement_weight
        losses = {}
        for name, weight in (weights | recipe.extra_losses).items():
            loss = self._loss_functions[name](context)
            if not isinstance(loss, Tensor) or loss.ndim:
                actual = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
                raise UserError(f"The loss {name!r} must return a 0-dimensional tensor; it returned {actual}.")
            losses[f"g_{name}"] = apply_weight(loss, weight)
        return losses


def apply_weight(loss: Tensor, weight: Tensor | float) -> Tensor:
    """Multiply in the dtype of `loss`. A CPU's scheduled values are float64."""
    return loss * (weight.to(loss.dtype) if isinstance(weight, Tensor) else weight)


def least_squares_loss(logits: Tensor, target: float) -> Tensor:
    return (promote_to_fp32(logits) - target).square().mean()


def pair_loss(matched: Tensor, mismatched: Tensor, fake: Tensor) -> Tensor:
    """The paper's pair loss: the target is 1 only for a real image with its own caption."""
    return least_squares_loss(matched, 1) + (least_squares_loss(mismatched, 0) + least_squares_loss(fake, 0)) / 2


def local_loss(real: Tensor, fake: Tensor) -> Tensor:
    """The paper's local image loss, on N x 1 x R x R logits."""
    return least_squares_loss(real, 1) + least_squares_loss(fake, 0)


def hinge_loss(matched: Tensor, mismatched: Tensor, fake: Tensor, mismatch_weight: float) -> Tensor:
    """Mismatched captions and fake images are both negatives, with weights that sum to 1."""
    mismatched_loss, fake_loss = ((1 + logits).relu().mean() for logits in (mismatched, fake))
    return (1 - matched).relu().mean() + mismatch_weight * mismatched_loss + (1 - mismatch_weight) * fake_loss


def upsampled_l1_loss(lower_image: Tensor, top_image: Tensor) -> Tensor:
    """The L1 distance between `top_image` and the bilinearly upsampled `lower_image`."""
    return (top_image - F.interpolate(promote_to_fp32(lower_image), scale_factor=2, mode="bilinear")).abs().mean()


def scale_consistency_loss(lower_images: Sequence[Tensor], target: Tensor) -> Tensor:
    """The sum of L1 distances from each of `lower_images` to the downsampled `target`, which gets no gradient."""
    target = promote_to_fp32(target.detach())
    errors = ((lower - F.adaptive_avg_pool2d(target, lower.shape[-1])).abs().mean() for lower in lower_images)
    return sum(errors, target.new_zeros(()))


def low_res_color_loss(fake: Tensor, real: Tensor) -> Tensor:
    """The squared error of 4 x 4 thumbnails. It speeds up learning colors, but causes blur if kept."""
    return F.avg_pool2d(fake - real, real.shape[-1] // 4).square().mean()


def high_frequency_loss(fake: Tensor, real: Tensor) -> Tensor:
    """The excess of high-frequency energy in `fake` over `real`. A deficit is not penalized."""
    return (_compute_high_pass_statistics(fake) - _compute_high_pass_statistics(real)).relu().square().mean()


def _compute_high_pass_statistics(images: Tensor) -> Tensor:
    """Return the logs of the mean and geometric mean magnitude, in luminance and two chroma channels."""
    images = promote_to_fp32(images)
    # A stride of 3 still samples every phase of the patterns that upsampling by 2 leaves.
    red, green, blue = (images[..., 1:-1:3, 1:-1:3] - F.avg_pool2d(images, 3)).unbind(1)
    magnitudes = (torch.stack([(red + green + blue) / 3, red - green, blue - green]).flatten(1).square() + 1e-5).sqrt()
    return torch.cat([magnitudes.mean(1).log(), magnitudes.log().mean(1)])


def _get_consistency_target_index(config: RunConfig) -> int:
    """Return the index of the smallest side output that has critics, or else of the top one."""
    return config.model.scales.index(min(config.critic_scales, default=config.model.top_scale))


def _compute_scale_consistency_loss(context: LossContext) -> Tensor:
    index = _get_consistency_target_index(context.config)
    return scale_consistency_loss(context.fake_images[:index], context.fake_images[index])


# By their names in metrics.jsonl.
BUILTIN_LOSSES: dict[str, Callable[[LossContext], Tensor]] = {
    "kl": lambda context: context.kl,
    "l1": lambda context: upsampled_l1_loss(*context.fake_images[-2:]),
    "colour": lambda context: low_res_color_loss(context.fake_images[-1], context.real_images[-1]),
    "grain": lambda context: high_frequency_loss(context.fake_images[-1], context.real_images[-1]),
    "agreement": _compute_scale_consistency_loss,
}
for _name, _function in BUILTIN_LOSSES.items():
    register_loss(_name)(_function)
