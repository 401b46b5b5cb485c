"""Pretrained models that the sentence-transformers and transformers libraries run."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hdgan.runtime.progress import suppress_transformers_output
from hdgan.text.model_validation import is_plain_model, validate_network_sizes
from hdgan.text.plain_model import PlainTextModel
from hdgan.text.pretrained_model import Tokenization

BATCH_SIZE, EXACT_BATCH_SIZE = 128, 16


class LibraryModel:
    """Implements `PretrainedModel` for a directory that `validate_model_directory` has accepted."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        with suppress_transformers_output(), torch.random.fork_rng(devices=[]):
            validate_network_sizes(directory)
            self._model = _load_model(directory, device)
        self._tokenizer = self._model.tokenizer
        self.window = max(self._model.max_seq_length - self._tokenizer.num_special_tokens_to_add(), 1)

    def tokenize(self, captions: Sequence[str]) -> list[Tokenization]:
        tokenizer, unknown_id = self._tokenizer, self._tokenizer.unk_token_id
        has_offsets = tokenizer.is_fast
        encoded = tokenizer(list(captions), add_special_tokens=False, verbose=False, return_offsets_mapping=has_offsets)
        tokenizations = []
        for index, (caption, token_ids) in enumerate(zip(captions, encoded["input_ids"], strict=True)):
            unknown_tokens = [
                caption[slice(*encoded["offset_mapping"][index][position])] if has_offsets else tokenizer.unk_token
                for position, token_id in enumerate(token_ids)
                if token_id == unknown_id
            ]
            tokenizations.append(Tokenization(len(token_ids), unknown_tokens))
        return tokenizations

    def encode(self, captions: Sequence[str], batch_invariant: bool) -> Tensor:
        if not batch_invariant:
            return self._encode_batches(captions)
        # A kernel's summation order depends on its input's shape, so each batch is full and has one sequence length.
        by_length = defaultdict(list)
        encoded = self._tokenizer(list(captions), truncation=True)
        for caption, token_ids in zip(captions, encoded["input_ids"], strict=True):
            by_length[len(token_ids)].append(caption)
        embeddings: dict[str, Tensor] = {}
        for group in by_length.values():
            for batch in batched(group, EXACT_BATCH_SIZE):
                full_batch = list(islice(cycle(batch), EXACT_BATCH_SIZE))
                embeddings.update(zip(full_batch, self._encode_batches(full_batch), strict=True))
        return torch.stack([embeddings[caption] for caption in captions])

    def _encode_batches(self, captions: Sequence[str]) -> Tensor:
        with suppress_transformers_output():
            embeddings = self._model.encode(
                list(captions), batch_size=BATCH_SIZE, convert_to_tensor=True, show_progress_bar=False
            )
        # The library returns an inference tensor, which autograd rejects as an input.
        return embeddings.to("cpu", torch.float32, copy=True)


def _load_model(directory: Path, device: torch.device) -> Any:
    if is_plain_model(directory):
        return PlainTextModel(directory, device)
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(
        str(directory),
        device=str(device),
        local_files_only=True,
        trust_remote_code=False,
        model_kwargs={"use_safetensors": True},
    ).float()
