"""A pretrained text model, MiniLM by default, from the Hugging Face Hub or from a directory."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from hdgan.data.dataset import PreparedDataset
from hdgan.runtime import hub
from hdgan.runtime.cache import compute_hash, get_or_build, hash_file
from hdgan.runtime.errors import UserError, summarize_error
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.settings import Settings
from hdgan.text.bert import BertSentenceModel
from hdgan.text.bert_config import BertSpec, read_bert_spec
from hdgan.text.config import TextConfig
from hdgan.text.coverage import TokenCoverage, measure_by_characters
from hdgan.text.encoder import MAX_DIM, STATE_DIRECTORY, TextEncoder
from hdgan.text.library_model import LibraryModel
from hdgan.text.model_validation import MODEL_FILES, list_model_files, validate_model_directory
from hdgan.text.pretrained_model import PretrainedModel

MAX_UNKNOWN_FRACTION = 0.1  # A subword vocabulary lacks only whole scripts and symbols, so the tolerance is low.
DEFAULT_COMMIT = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"  # Of MiniLM. It is pinned because metrics depend on it.


class HubRevision(Settings):
    name: str = Field(pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$", max_length=200)
    commit: str = Field(pattern=r"^[0-9a-f]{40}$")


class EncoderMetadata(Settings):
    encoder: Literal["minilm"] = "minilm"
    dim: int = Field(ge=1, le=MAX_DIM)
    hub: HubRevision | None  # None if the model directory contains the text model.


class SentenceEncoder(TextEncoder):
    """The model is loaded on first use, so that a run with cached embeddings does not load it."""

    def __init__(self, source: HubRevision | Path, hardware: Hardware) -> None:
        super().__init__(hardware)
        self.source = source
        if isinstance(source, HubRevision):
            self.key = compute_hash(source.name, source.commit)
        else:
            self.key = compute_hash({file.as_posix(): hash_file(source / file) for file in list_model_files(source)})

    @classmethod
    def build(
        cls, config: TextConfig, dataset: PreparedDataset, hardware: Hardware, settings: Settings | None = None
    ) -> Self:
        encoder = cls(_resolve_source(config.name), hardware)

        def write_dim(directory: Path) -> None:
            (directory / "dim.txt").write_text(str(encoder._model.encode(["a"], batch_invariant=False).shape[1]))

        encoder.dim = int((get_or_build("encoders", encoder.key, write_dim) / "dim.txt").read_text())
        return encoder

    @classmethod
    def load(cls, entry: dict[str, Any], directory: Path, hardware: Hardware, settings: Settings | None = None) -> Self:
        metadata = EncoderMetadata.parse(entry, directory)
        encoder = cls(metadata.hub or (directory / STATE_DIRECTORY).resolve(), hardware)
        encoder.dim = metadata.dim
        return encoder

    def save(self, directory: Path) -> dict[str, Any]:
        if isinstance(self.source, HubRevision):
            return EncoderMetadata(dim=self.dim, hub=self.source).model_dump()
        target = directory / STATE_DIRECTORY
        if self.source != target.resolve():
            shutil.rmtree(target, ignore_errors=True)
            for file in list_model_files(self.source):
                (target / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.source / file, target / file)
        return EncoderMetadata(dim=self.dim, hub=None).model_dump()

    @property
    def supports_on_demand(self) -> bool:
        return self._bert_spec is not None

    def encode(self, captions: Sequence[str], batch_invariant: bool = False, truncate: bool = False) -> Tensor:
        if not captions:
            return torch.empty(0, self.dim)
        segments = [[caption] for caption in captions] if truncate else _split_into_segments(self._model, captions)
        embeddings = self._model.encode(list(chain.from_iterable(segments)), batch_invariant)
        if embeddings.shape[1] != self.dim:
            raise UserError(f"The text encoder gives {embeddings.shape[1]} values, but the model expects {self.dim}.")
        if len(embeddings) == len(captions):
            return embeddings
        return torch.stack(
            list(map(_merge_segments, embeddings.split(list(map(len, segments))), segments, strict=True))
        )

    def measure_coverage(self, captions: Sequence[str]) -> list[TokenCoverage]:
        if not captions:
            return []
        window = self._model.window
        return [
            measure_by_characters(caption, unknown_tokens, max(token_count - window, 0), MAX_UNKNOWN_FRACTION)
            for caption, (token_count, unknown_tokens) in zip(captions, self._model.tokenize(captions), strict=True)
        ]

    @cached_property
    def _validated_directory(self) -> Path:
        source = self.source
        directory = (
            hub.download_repository(source.name, source.commit, MODEL_FILES)
            if isinstance(source, HubRevision)
            else source
        )
        with self._translate_load_errors():
            validate_model_directory(directory)
        return directory

    @cached_property
    def _bert_spec(self) -> BertSpec | None:
        directory = self._validated_directory
        with self._translate_load_errors():
            return read_bert_spec(directory)

    @cached_property
    def _model(self) -> PretrainedModel:
        directory, spec, device = self._validated_directory, self._bert_spec, self.hardware.device
        with self._translate_load_errors():
            return BertSentenceModel(directory, spec, device) if spec else LibraryModel(directory, device)

    @contextmanager
    def _translate_load_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Four libraries are involved, and their exceptions have no common base class.
            name = self.source.name if isinstance(self.source, HubRevision) else self.source
            raise UserError(
                f"Cannot load the text encoder {name}: {summarize_error(error)}. "
                "Use a sentence-transformers or Hugging Face text model with safetensors weights and no custom code."
            ) from error


def get_hub_name(entry: dict[str, Any]) -> str | None:
    """Return the Hub name in the `entry` of a saved encoder, or None if it has none."""
    return HubRevision.parse(entry["hub"], "text.hub").name if entry.get("hub") else None


def _resolve_source(name: str) -> HubRevision | Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.is_absolute() or name.startswith(".") or len(path.parts) > 2:
        raise UserError(f"text.name: there is no directory {path}. Give a model directory or a Hub name.")
    commit = DEFAULT_COMMIT if name == TextConfig().name else None
    return HubRevision.parse({"name": name, "commit": hub.download_repository(name, commit, MODEL_FILES).name}, "text")


def _split_into_segments(model: PretrainedModel, captions: Sequence[str]) -> list[list[str]]:
    """Bisect each caption, at a space if possible, until every segment fits in the model's window."""
    segments = []
    for caption, (token_count, _) in zip(captions, model.tokenize(captions), strict=True):
        if token_count <= model.window or len(caption) < 2:
            segments.append([caption])
            continue
        middle = len(caption) // 2
        boundary = space if (space := caption.rfind(" ", 0, middle + 1)) > middle // 2 else middle
        first, second = _split_into_segments(model, [caption[:boundary], caption[boundary:].lstrip()])
        segments.append(first + second)
    return segments


def _merge_segments(embeddings: Tensor, segments: list[str]) -> Tensor:
    """K x dim -> dim: the length-weighted mean, rescaled to the segments' mean norm."""
    if len(segments) == 1:
        return embeddings[0]
    weights = torch.tensor([float(len(segment)) for segment in segments])
    return F.normalize((weights[:, None] * embeddings).sum(dim=0), dim=0) * embeddings.norm(dim=1).mean()
