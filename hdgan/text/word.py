"""A small convolutional network over words, trained on the dataset."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdgan.text.coverage import TokenCoverage, measure_by_characters
from hdgan.text.trainable import MAX_VOCABULARY_SIZE, TextNetwork, TrainedEncoder

MAX_UNKNOWN_FRACTION = 2 / 3  # Unknown words are common with a small vocabulary, so the tolerance is high.
# Thai, Lao, Burmese, Khmer, kana and Han are written without spaces, so each character counts as a word.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"


class WordCnn(TextNetwork):
    dim, window = 256, 128

    def __init__(self, vocabulary: Sequence[str]) -> None:
        super().__init__(vocabulary)
        self.words = nn.Embedding(len(vocabulary) + 1, 128, padding_idx=0)
        # A small initialization keeps rare words from adding noise.
        self.words.weight.data *= 0.1
        # A kernel of five words relates a color to its object: "petals that are bright yellow".
        self.phrases = nn.Conv1d(128, 256, kernel_size=5, padding=2)
        self.output = nn.Linear(256, self.dim)

    @staticmethod
    def build_vocabulary(captions: Sequence[str]) -> list[str]:
        counts = Counter(word for caption in captions for word in tokenize_words(caption))
        return [word for word, _ in counts.most_common(MAX_VOCABULARY_SIZE)]

    def tokenize(self, caption: str) -> list[int]:
        """Unknown words are dropped."""
        return [self.token_ids[word] for word in tokenize_words(caption) if word in self.token_ids]

    def measure_coverage(self, captions: Sequence[str]) -> list[TokenCoverage]:
        coverages = []
        for words in map(tokenize_words, captions):
            unknown = [word for word in words if word not in self.token_ids]
            truncated_count = max(len(words) - len(unknown) - self.window, 0)
            coverages.append(measure_by_characters("".join(words), unknown, truncated_count, MAX_UNKNOWN_FRACTION))
        return coverages

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """N x T tokens, of which `lengths` (N) are not padding -> N x dim"""
        phrases = F.relu(self.phrases(self.words(tokens).mT))
        mask = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        return self.output((phrases * mask[:, None]).sum(dim=2) / lengths[:, None])


def tokenize_words(caption: str) -> list[str]:
    return _get_tokenizer().tokenize(unicodedata.normalize("NFKC", caption).casefold())


@cache
def _get_tokenizer() -> Any:
    from nltk.tokenize import RegexpTokenizer  # It needs no data download, but importing NLTK takes a second.

    return RegexpTokenizer(rf"[^\W{UNSPACED_SCRIPTS}]+|\S")


class WordEncoder(TrainedEncoder):
    network_type = WordCnn
