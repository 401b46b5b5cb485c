"""The optimizers of both networks, with a learning rate multiplier for each parameter group."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hdgan.models.base import BaseGenerator
from hdgan.models.multi_scale import MultiScaleDiscriminator
from hdgan.runtime.hardware import Hardware
from hdgan.training.config import RunConfig
from hdgan.training.recipe_config import RecipeConfig
from hdgan.training.soap import SOAP, is_soap_parameter


class OptimizerGroup:
    """Adam for `network`, and with `recipe.soap_rate`, SOAP for the convolution weights of `soap_module`."""

    def __init__(
        self,
        network: nn.Module,
        soap_module: nn.Module,
        lr_scales: Mapping[nn.Parameter, float],
        recipe: RecipeConfig,
        hardware: Hardware,
        capturable: bool,
    ) -> None:
        soap_weights = dict.fromkeys(filter(is_soap_parameter, soap_module.parameters()) if recipe.soap_rate else ())
        adam_groups = _group_weights((w for w in network.parameters() if w not in soap_weights), lr_scales, 1)
        soap_groups = _group_weights(soap_weights, lr_scales, recipe.soap_rate / recipe.learning_rate)
        self.adam = torch.optim.Adam(adam_groups, betas=recipe.betas, fused=True, capturable=capturable)
        self.adam.register_load_state_dict_pre_hook(_keep_hyperparameters)
        self.soap = SOAP(soap_groups, recipe, hardware) if soap_groups else None

    def step(self, learning_rate: Tensor, scaler: torch.GradScaler) -> None:
        """Apply and clear the gradients. `learning_rate` is Adam's, as a 0-dimensional tensor."""
        for optimizer in filter(None, (self.adam, self.soap)):
            # GradScaler rejects an optimizer that has no gradient.
            if any(weight.grad is not None for group in optimizer.param_groups for weight in group["params"]):
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * group["lr_scale"]
                scaler.step(optimizer)
                optimizer.zero_grad()


def build_optimizers(
    generator: BaseGenerator,
    discriminator: MultiScaleDiscriminator,
    config: RunConfig,
    hardware: Hardware,
    capturable: bool,
) -> tuple[OptimizerGroup, OptimizerGroup]:
    """Return the generator's optimizers and the discriminator's."""
    recipe, weights = config.recipe, [*generator.parameters(), *discriminator.nested.parameters()]
    lr_scales = {weight: config.conv_lr_scale for weight in weights if weight.ndim == 4}
    # No BatchNorm follows a compression layer, so an update moves its output in proportion to its input channels.
    if recipe.full_rate_head_width:
        for weight in generator.list_output_weights():
            lr_scales[weight] = min(lr_scales.get(weight, 1), recipe.full_rate_head_width / weight.shape[1])
    return (
        OptimizerGroup(generator, generator, lr_scales, recipe, hardware, capturable),
        OptimizerGroup(discriminator, discriminator.critics, lr_scales, recipe, hardware, capturable),
    )


def _group_weights(
    weights: Iterable[nn.Parameter], lr_scales: Mapping[nn.Parameter, float], factor: float
) -> list[dict[str, Any]]:
    by_scale = defaultdict(list)
    for weight in weights:
        by_scale[lr_scales.get(weight, 1)].append(weight)
    return [{"params": group, "lr_scale": factor * scale} for scale, group in by_scale.items()]


def _keep_hyperparameters(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` with the hyperparameters of `optimizer`, since the config or hardware may have changed."""
    pairs = zip(optimizer.param_groups, state["param_groups"], strict=True)
    return state | {"param_groups": [current | {"params": stored["params"]} for current, stored in pairs]}
