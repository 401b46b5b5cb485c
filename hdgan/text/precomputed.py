"""The embeddings that a dataset includes, without the network that computed them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field
from torch import Tensor

from hdgan.data.dataset import DatasetSplit, PreparedDataset
from hdgan.runtime.cache import compute_hash
from hdgan.runtime.errors import UserError
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.settings import Settings
from hdgan.text.config import TextConfig
from hdgan.text.encoder import MAX_DIM, TextEncoder

HASHED_ROW_COUNT = 16  # Sufficient to distinguish the embeddings of different encoders.


class PrecomputedMetadata(Settings):
    encoder: Literal["precomputed"] = "precomputed"
    dim: int = Field(ge=1, le=MAX_DIM)
    key: str = Field(pattern=r"^[0-9a-f]{24}$")


class PrecomputedEncoder(TextEncoder):
    can_encode_text = False

    def __init__(self, dim: int, key: str) -> None:
        self._metadata = PrecomputedMetadata.parse({"dim": dim, "key": key}, "The precomputed embeddings")
        self.dim, self.key = dim, key

    @classmethod
    def build(
        cls, config: TextConfig, dataset: PreparedDataset, hardware: Hardware, settings: Settings | None = None
    ) -> Self:
        if (embeddings := dataset.train.embeddings) is None:
            raise UserError(
                "text=precomputed needs a dataset with char-CNN-RNN-embeddings.pickle, and this one "
                f"({dataset.layout}) has no embeddings. Use text=minilm."
            )
        return cls(embeddings.shape[1], compute_hash(embeddings[:HASHED_ROW_COUNT].tolist()))

    @classmethod
    def load(cls, entry: dict[str, Any], directory: Path, hardware: Hardware, settings: Settings | None = None) -> Self:
        metadata = PrecomputedMetadata.parse(entry, directory)
        return cls(metadata.dim, metadata.key)

    def save(self, directory: Path) -> dict[str, Any]:
        return self._metadata.model_dump()

    def encode(self, captions: Sequence[str], batch_invariant: bool = False, truncate: bool = False) -> Tensor:
        raise UserError(
            "This model cannot encode new captions: it was trained on precomputed embeddings, and the dataset does "
            "not include the encoder that computed them. Use `hdgan generate MODEL --embeddings FILE.npy --out DIR`, "
            "or `hdgan generate MODEL --data PATH --out DIR` for the dataset's test split."
        )

    def get_stored_embeddings(self, split: DatasetSplit) -> np.ndarray:
        if split.embeddings is None or split.embeddings.shape[1] != self.dim:
            raise UserError(
                f"This model needs precomputed embeddings of {self.dim} values, which this dataset does not have. "
                "Use the directory of pickles that it was trained on."
            )
        return split.embeddings
