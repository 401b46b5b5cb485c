"""The exponential moving average of the generator's weights, which becomes the saved model."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hdgan.models.base import BaseGenerator


class GeneratorEMA(nn.Module):
    def __init__(self, generator: BaseGenerator) -> None:
        super().__init__()
        self.generator = copy.deepcopy(generator).requires_grad_(False)

    @torch.no_grad()
    def update(self, generator: BaseGenerator, weight: Tensor) -> None:
        """Move the average towards `generator` by the 0-dimensional `weight`."""
        averages = list(self.generator.parameters())
        # _foreach_lerp_ launches a kernel for each parameter when its weight is a tensor.
        differences = torch._foreach_sub(list(generator.parameters()), list(averages))
        torch._foreach_mul_(differences, weight.to(averages[0].dtype))
        torch._foreach_add_(list(averages), differences)

    @torch.no_grad()
    def copy_with_updated_batch_norm(self, inputs: Iterable[tuple[Tensor, Tensor]]) -> BaseGenerator:
        """Return a copy whose BatchNorm statistics are the mean over `inputs`, batches of embeddings and noise."""
        generator = copy.deepcopy(self.generator)
        for layer in generator.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and layer.training:
                layer.reset_running_stats()
                layer.momentum = None  # A cumulative average.
        for text_embedding, noise in inputs:
            generator(text_embedding, noise)
        return generator
