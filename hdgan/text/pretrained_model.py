"""The interface through which `SentenceEncoder` runs a pretrained model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Tokenization(NamedTuple):
    token_count: int  # Without special tokens, and before truncation.
    unknown_tokens: list[str]  # The text of the tokens that the vocabulary lacks.


class PretrainedModel(Protocol):
    window: int  # The number of a caption's tokens that fit in one forward pass.

    def tokenize(self, captions: Sequence[str]) -> list[Tokenization]: ...

    def encode(self, captions: Sequence[str], batch_invariant: bool) -> Tensor:
        """Return N x dim float32 embeddings on the CPU, of the first `window` tokens of each caption."""
