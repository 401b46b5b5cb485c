"""Training and serialization of the encoders that learn from the dataset."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hdgan.data.dataset import DatasetSplit, PreparedDataset
from hdgan.runtime.cache import compute_hash, get_or_build
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import atomic_write
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.rng import seed_cpu_rng
from hdgan.runtime.settings import Settings
from hdgan.text.config import TextConfig
from hdgan.text.coverage import TokenCoverage, check_training_coverage, summarize_coverage
from hdgan.text.encoder import TextEncoder
from hdgan.text.image_features import extract_image_features
from hdgan.text.ranking import LookupTable, train_ranking

ENCODER_WEIGHTS_FILENAME = "text.safetensors"
ENCODER_CACHE_VERSION = 2  # Of the training procedure. Incrementing it invalidates cached encoders.
TRAINING_SEED = 0  # Independent of the run's seed, so that all runs use the same encoder.
EMBEDDING_STD = 0.3
BATCH_SIZE, CALIBRATION_CAPTION_COUNT = 128, 2048
MAX_VOCABULARY_SIZE, MAX_ENCODER_FILE_BYTES = 20_000, 2**26


class TextNetwork(nn.Module):
    """N captions -> N x dim. A subclass defines the tokenization, and maps padded token IDs in `forward`."""

    dim: ClassVar[int]
    window: ClassVar[int]  # The number of tokens that `truncate` keeps.
    ranking_options: ClassVar[dict[str, Any]] = {}  # Keyword arguments of `train_ranking`.
    centre: Tensor  # The spelling is that of the key in stored models.
    scale: Tensor

    def __init__(self, vocabulary: Sequence[str]) -> None:
        super().__init__()
        self.token_ids = {token: token_id for token_id, token in enumerate(vocabulary, start=1)}  # 0 is padding.
        self.register_buffer("centre", torch.zeros(self.dim))
        self.register_buffer("scale", torch.ones(()))

    @staticmethod
    def build_vocabulary(captions: Sequence[str]) -> list[str]:
        raise NotImplementedError

    def tokenize(self, caption: str) -> list[int]:
        raise NotImplementedError

    def measure_coverage(self, captions: Sequence[str]) -> list[TokenCoverage]:
        raise NotImplementedError

    def encode_batch(self, captions: Sequence[str], truncate: bool = False) -> Tensor:
        """Return N x dim vectors in the joint space. An empty caption is one padding token."""
        max_length, device = self.window if truncate else None, self.centre.device
        sequences = [torch.tensor(self.tokenize(caption)[:max_length] or [0]) for caption in captions]
        lengths = torch.tensor(list(map(len, sequences)), device=device)
        return self(pad_sequence(sequences, batch_first=True).to(device), lengths).float()

    @torch.no_grad()
    def embed_captions(self, captions: Sequence[str], truncate: bool = False) -> Tensor:
        """Return N x dim embeddings: L2-normalized, so that caption length has no effect, then centered and scaled."""
        with _use_deterministic_cudnn():
            vectors = torch.cat([self.encode_batch(batch, truncate) for batch in batched(captions, BATCH_SIZE)])
        return (F.normalize(vectors) - self.centre) * self.scale

    def fit_statistics(self, captions: Sequence[str], truncate: bool = False) -> None:
        """Set the buffers so that the embeddings of `captions` have mean 0 and standard deviation `EMBEDDING_STD`."""
        variance, self.centre = torch.var_mean(self.embed_captions(captions, truncate), dim=0, correction=0)
        self.scale = EMBEDDING_STD / variance.mean().sqrt().clamp(min=1e-3)


class TrainedEncoder(TextEncoder):
    """A frozen `network_type`. It is always loaded from its file, so a new and a cached encoder are identical."""

    network_type: ClassVar[type[TextNetwork]]

    def __init__(self, directory: Path, hardware: Hardware) -> None:
        super().__init__(hardware)
        path = directory / ENCODER_WEIGHTS_FILENAME
        try:
            network = _load_network(self.network_type, path)
        except (OSError, SafetensorError, ValueError, RuntimeError) as error:
            raise UserError(
                f"{path} is missing, damaged or not a {self.name} encoder. Get a complete copy of the directory."
            ) from error
        self._network, self._content = network.eval().to(hardware.device), path.read_bytes()
        self.dim, self.key = network.dim, compute_hash(hashlib.sha256(self._content).hexdigest())

    @classmethod
    def build(
        cls, config: TextConfig, dataset: PreparedDataset, hardware: Hardware, settings: Settings | None = None
    ) -> Self:
        """Train the network on the training split, unless the cache has it."""

        def write_entry(directory: Path) -> None:
            network = _train_network(cls.network_type, cls.name, config, dataset.train, hardware)
            _save_network(network, directory / ENCODER_WEIGHTS_FILENAME)

        options = (config.steps, config.features, config.truncate)
        key = compute_hash(
            ENCODER_CACHE_VERSION, cls.name, options, dataset.train.key, hardware.device.type, hardware.precision
        )
        return cls(get_or_build("encoders", key, write_entry), hardware)

    @classmethod
    def load(cls, entry: dict[str, Any], directory: Path, hardware: Hardware, settings: Settings | None = None) -> Self:
        return cls(directory, hardware)

    def save(self, directory: Path) -> dict[str, Any]:
        with atomic_write(directory / ENCODER_WEIGHTS_FILENAME) as partial_path:
            partial_path.write_bytes(self._content)
        return {"encoder": self.name}

    def encode(self, captions: Sequence[str], batch_invariant: bool = False, truncate: bool = False) -> Tensor:
        if not captions:
            return torch.empty(0, self.dim)
        groups = [[caption] for caption in captions] if batch_invariant else [captions]
        return torch.cat([self._network.embed_captions(group, truncate) for group in groups]).cpu()

    def measure_coverage(self, captions: Sequence[str]) -> list[TokenCoverage]:
        return self._network.measure_coverage(captions)


class _TextTower(nn.Module):
    """N caption indices -> N x dim"""

    def __init__(self, network: TextNetwork, captions: list[str], hardware: Hardware, truncate: bool) -> None:
        super().__init__()
        self.network, self.captions, self.hardware, self.truncate = network, captions, hardware, truncate

    def forward(self, indices: Tensor) -> Tensor:
        # fp16 would need loss scaling, and gains little with networks of this size.
        with torch.autocast(self.hardware.device.type, torch.bfloat16, enabled=self.hardware.precision == "bf16"):
            return self.network.encode_batch([self.captions[index] for index in indices.tolist()], self.truncate)


def _train_network(
    network_type: type[TextNetwork], name: str, config: TextConfig, split: DatasetSplit, hardware: Hardware
) -> TextNetwork:
    with seed_cpu_rng(TRAINING_SEED):
        network = network_type(network_type.build_vocabulary(split.captions)).to(hardware.device)
        summary = summarize_coverage(network.measure_coverage, split.captions)
        check_training_coverage(summary, config.max_unreadable_fraction)
        with torch.random.fork_rng(devices=[]):  # Building a backbone must not advance the seeded generator.
            features = extract_image_features(config.features, split, hardware)
        image_tower = nn.Sequential(LookupTable(features), nn.Linear(features.shape[1], network.dim, bias=False))
    with _use_deterministic_cudnn():
        train_ranking(
            image_tower.to(hardware.device),
            _TextTower(network, split.captions, hardware, config.truncate),
            split,
            steps=config.steps,
            seed=TRAINING_SEED,
            description=f"Training the {name} encoder",
            **network.ranking_options,
        )
    indices = np.random.default_rng(TRAINING_SEED).permutation(len(split.captions))[:CALIBRATION_CAPTION_COUNT]
    network.fit_statistics(sorted((split.captions[index] for index in indices), key=len), config.truncate)
    return network


def _save_network(network: TextNetwork, path: Path) -> None:
    # The tensors are copied, because cuDNN keeps a recurrent layer's weights in one buffer.
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict().items()}
    path.write_bytes(save(weights, {"vocabulary": json.dumps(list(network.token_ids))}))


def _load_network(network_type: type[TextNetwork], path: Path) -> TextNetwork:
    if not path.is_file() or path.stat().st_size > MAX_ENCODER_FILE_BYTES:
        raise ValueError(f"the file is missing or exceeds {MAX_ENCODER_FILE_BYTES:,} bytes")
    with safe_open(path, "pt") as file:
        vocabulary = json.loads((file.metadata() or {}).get("vocabulary", "null"))
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    if not isinstance(vocabulary, list) or len(vocabulary) > MAX_VOCABULARY_SIZE or set(map(type, vocabulary)) - {str}:
        raise ValueError(f"the vocabulary is not a list of at most {MAX_VOCABULARY_SIZE:,} strings")
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise ValueError("a weight is not finite")
    with torch.random.fork_rng(devices=[]):
        network = network_type(vocabulary)
    network.load_state_dict(weights)
    return network


def _use_deterministic_cudnn() -> AbstractContextManager[None]:
    return torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False)
