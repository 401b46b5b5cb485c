"""The paper's encoder, Reed et al.'s char-CNN-RNN (CVPR 2016), trained on the dataset."""

import string
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdgan.text.coverage import TokenCoverage, measure_by_characters
from hdgan.text.trainable import TextNetwork, TrainedEncoder

ALPHABET = string.ascii_lowercase + string.digits + " " + string.punctuation
PAPER_CHARACTERS = 201
MAX_UNKNOWN_FRACTION = 0.2  # Tolerates the accents of languages that use the Latin script.
CONV_STRIDE, RECEPTIVE_FIELD = 9, 48  # Of the convolutions, in characters: 18 steps for 201.


class CharCnnRnn(TextNetwork):
    dim, window = 1024, PAPER_CHARACTERS
    ranking_options: ClassVar = {
        "margin": 1.0,
        "cosine": False,
        "build_optimizer": partial(torch.optim.RMSprop, lr=7e-4),
        "batch_size": 40,
    }

    def __init__(self, vocabulary: Sequence[str]) -> None:
        super().__init__(vocabulary)
        self.convolutions = nn.Sequential(
            *(nn.Conv1d(len(vocabulary), 384, 4), nn.MaxPool1d(3), nn.ReLU()),
            *(nn.Conv1d(384, 512, 4), nn.MaxPool1d(3), nn.ReLU()),
            *(nn.Conv1d(512, 256, 4), nn.ReLU()),
        )
        self.recurrent = nn.GRU(256, 256, batch_first=True)
        self.output = nn.Linear(256, self.dim)

    @staticmethod
    def build_vocabulary(captions: Sequence[str]) -> list[str]:
        return list(ALPHABET)

    def tokenize(self, caption: str) -> list[int]:
        """A character outside the alphabet is all zeros, as padding is."""
        return [self.token_ids.get(character, 0) for character in caption.lower()]

    def measure_coverage(self, captions: Sequence[str]) -> list[TokenCoverage]:
        return [
            measure_by_characters(
                caption,
                [character for character in caption if character not in self.token_ids],
                max(len(caption) - self.window, 0),
                MAX_UNKNOWN_FRACTION,
            )
            for caption in map(str.lower, captions)
        ]

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """N x T characters, of which `lengths` (N) are not padding -> N x dim"""
        # Steps that cover only padding are neither computed nor averaged.
        steps = (lengths.clamp(max=PAPER_CHARACTERS - RECEPTIVE_FIELD + 1) - 1) // CONV_STRIDE + 1
        # A caption over PAPER_CHARACTERS gets as many steps as cover it.
        steps = steps.maximum((lengths - RECEPTIVE_FIELD + CONV_STRIDE - 1) // CONV_STRIDE + 1)
        tokens = F.pad(tokens, (0, (int(steps.max()) - 1) * CONV_STRIDE + RECEPTIVE_FIELD - tokens.shape[1]))
        one_hot = F.one_hot(tokens, len(self.token_ids) + 1)[..., 1:].float()
        states, _ = self.recurrent(self.convolutions(one_hot.mT).mT)
        mask = torch.arange(states.shape[1], device=states.device) < steps[:, None]
        return self.output((states * mask[..., None]).sum(dim=1) / steps[:, None])


class CharCnnRnnEncoder(TrainedEncoder):
    network_type = CharCnnRnn
