"""The base class of text encoders."""

import tempfile
from collections.abc import Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from hdgan.data.dataset import DatasetSplit, PreparedDataset
from hdgan.runtime.cache import compute_hash, hash_file
from hdgan.runtime.errors import UserError
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.rng import seed_cpu_rng
from hdgan.runtime.settings import Settings
from hdgan.text.config import TextConfig
from hdgan.text.coverage import TokenCoverage

MAX_DIM = 16384  # The largest embedding dimension that a stored model may declare.
STATE_DIRECTORY = "text"  # In a model directory.


class TextEncoder:
    """A frozen function from a caption to an embedding.

    A subclass sets `dim` and implements `encode_batch`. One that learns from the dataset also implements `fit`,
    `save_state` and `load_state`. The other methods have defaults that are derived from those.
    """

    name: ClassVar[str]  # Set by `register_text_encoder`, as is `source_hash`.
    source_hash: ClassVar[str]
    can_encode_text: ClassVar[bool] = True  # False if embeddings come only from `get_stored_embeddings`.
    batch_size: ClassVar[int] = 128
    dim: int

    def __init__(self, hardware: Hardware, settings: Any = None) -> None:
        self.hardware, self.settings = hardware, settings

    def encode_batch(self, captions: list[str]) -> Tensor:
        """N captions -> N x dim, on any device."""
        raise NotImplementedError(f"{type(self).__name__} must implement encode_batch(captions).")

    def fit(self, split: DatasetSplit) -> None:
        """Learn from the training `split`. It is called when a run starts, with a fixed torch seed."""

    def save_state(self, directory: Path) -> None:
        """Write what `fit` learned into the existing `directory`, in a format that holds no code."""

    def load_state(self, directory: Path) -> None:
        """Read what `save_state` wrote."""

    @classmethod
    def build(
        cls, config: TextConfig, dataset: PreparedDataset, hardware: Hardware, settings: Settings | None = None
    ) -> Self:
        """Return the encoder for a new run."""
        with seed_cpu_rng(0):
            encoder = cls(hardware, settings)
            encoder.fit(dataset.train)
        return encoder

    @classmethod
    def load(cls, entry: dict[str, Any], directory: Path, hardware: Hardware, settings: Settings | None = None) -> Self:
        """Return the encoder whose `save(directory)` returned `entry`."""
        with seed_cpu_rng(0):
            encoder = cls(hardware, settings)
            encoder.load_state(directory / STATE_DIRECTORY)
        return encoder

    def save(self, directory: Path) -> dict[str, Any]:
        """Write the encoder's files into the model `directory`, and return its entry for config.json."""
        (state_directory := directory / STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        self.save_state(state_directory)
        return {"encoder": self.name, "settings": self._dump_settings()}

    @cached_property
    def key(self) -> str:
        """A hash of everything that determines the embeddings. It is a component of their cache key."""
        with tempfile.TemporaryDirectory() as name:
            self.save_state(Path(name))
            file_hashes = [hash_file(path) for path in sorted(Path(name).rglob("*")) if path.is_file()]
        return compute_hash(self.name, self.source_hash, self._dump_settings(), file_hashes)

    @property
    def supports_on_demand(self) -> bool:
        """True if encoding is slow and `batch_invariant` adds little, so that a CPU should embed only what it uses."""
        return False

    @torch.no_grad()
    def encode(self, captions: Sequence[str], batch_invariant: bool = False, truncate: bool = False) -> Tensor:
        """Return N x dim float32 embeddings on the CPU.

        With `batch_invariant`, each row is bitwise independent of the other captions. With `truncate`, the tokens
        past the encoder's window are dropped.
        """
        embeddings = [torch.empty(0, self.dim)]
        for batch in batched(captions, 1 if batch_invariant else self.batch_size):
            output = torch.as_tensor(self.encode_batch(list(batch))).to("cpu", torch.float32)
            if output.shape != (len(batch), self.dim):
                raise UserError(
                    f"The text encoder {self.name!r} returned the shape {list(output.shape)} for {len(batch)} "
                    f"captions; with dim={self.dim}, it must be {[len(batch), self.dim]}."
                )
            if not (is_finite := output.isfinite().all(dim=1)).all():
                caption = batch[int(is_finite.byte().argmin())]
                raise UserError(f"The text encoder {self.name!r} returned NaN or infinity for {caption!r:.200}.")
            embeddings.append(output)
        return torch.cat(embeddings)

    def measure_coverage(self, captions: Sequence[str]) -> list[TokenCoverage]:
        """Return the unknown tokens of each caption, and the number of tokens that `truncate` would drop."""
        return [TokenCoverage()] * len(captions)

    def get_stored_embeddings(self, split: DatasetSplit) -> np.ndarray | None:
        """Return the M x dim embeddings that the dataset provides, or None if the captions must be encoded."""
        return None

    def _dump_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json") if self.settings else {}
