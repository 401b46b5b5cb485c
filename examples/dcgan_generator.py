"""A new generator: DCGAN's transposed convolutions, with HDGAN's conditioning and side outputs.

hdgan train --plugin examples/dcgan_generator.py data=demo model.generator=dcgan --out runs/dcgan
hdgan generate --plugin examples/dcgan_generator.py runs/dcgan "a small red circle" --out images
"""

from itertools import pairwise

import torch
from torch import nn

import hdgan
from hdgan.models.conditioning import ConditioningAugmentation, EmbeddingNormalizer


def make_block(in_channels, out_channels, stride, padding):
    conv = nn.ConvTranspose2d(in_channels, out_channels, 4, stride, padding, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())


@hdgan.register_generator("dcgan")
class DCGANGenerator(hdgan.BaseGenerator):
    def __init__(self, config, text_dim):
        super().__init__(config, text_dim)
        self.text_normalizer = EmbeddingNormalizer(text_dim)  # Fitted to the training captions before the first step.
        self.condition = ConditioningAugmentation(text_dim, config.code_dim)
        channels = [config.get_channels(2**power) for power in range(2, config.top_scale.bit_length())]
        self.stem = make_block(self.noise_dim, channels[0], stride=1, padding=0)
        self.blocks = nn.ModuleList(make_block(*pair, stride=2, padding=1) for pair in pairwise(channels))
        self.heads = nn.ModuleDict({str(s): nn.Conv2d(config.get_channels(s), 3, 3, padding=1) for s in config.scales})

    def forward(self, text_embedding, noise, top_scale=None):
        """Return the N x 3 x S x S image at each scale up to `top_scale`, and the KL term."""
        eps, z = noise.split([self.config.code_dim, self.config.noise_dim], dim=1)
        code, kl = self.condition(self.text_normalizer(text_embedding), eps)
        x, images = self.stem(torch.cat([code, z], dim=1)[..., None, None]), []
        for block in self.blocks:
            x = block(x)
            if str(size := x.shape[-1]) in self.heads:
                images.append(self.heads[str(size)](x).tanh())
            if size == top_scale:
                break
        return images, kl
