"""BERT sentence embeddings in plain PyTorch, which avoids the seconds that importing transformers takes."""

from collections.abc import Sequence
from itertools import accumulate, chain, groupby
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor

from hdgan.text.bert_config import TOKENIZER, BertSpec, iter_weight_shapes
from hdgan.text.model_validation import WEIGHTS_FILENAME
from hdgan.text.pretrained_model import Tokenization

BATCH_TOKENS = 8192  # Per forward pass.
BLOCK_TOKENS = 256  # Per matrix product, with `batch_invariant`.

type SequenceGroup = tuple[
    int, int
]  # The count and the length of consecutive sequences that one kernel call processes.


class BertSentenceModel:
    """Implements `PretrainedModel`. The tokens of all captions are packed into one matrix, without padding.

    A kernel's summation order depends on its input's shape. With `batch_invariant`, the token-wise layers therefore
    run on blocks of `BLOCK_TOKENS` rows, and attention and pooling on one caption at a time.
    """

    def __init__(self, directory: Path, spec: BertSpec, device: torch.device) -> None:
        self._spec, self._config, self._device = spec, spec.config, device
        serialized = (directory / TOKENIZER).read_text(encoding="utf-8")
        self._tokenizer = Tokenizer.from_str(serialized)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if max(self._tokenizer.get_vocab().values()) >= self._config.vocab_size:
            raise ValueError(f"{TOKENIZER} has token IDs beyond vocab_size={self._config.vocab_size}")
        self._unknown_id = self._tokenizer.token_to_id(spec.unknown_token)
        self.window = max(spec.max_length - self._tokenizer.num_special_tokens_to_add(False), 1)
        with safe_open(directory / WEIGHTS_FILENAME, "pt") as file:
            self._weights = {
                name: file.get_tensor(name).to(device, torch.float32) for name, _ in iter_weight_shapes(self._config)
            }
        self._cast_weights: dict[tuple[str, torch.dtype], Tensor] = {}

    def tokenize(self, captions: Sequence[str]) -> list[Tokenization]:
        tokenizations = []
        encodings = self._tokenizer.encode_batch(list(captions), add_special_tokens=False)
        for caption, encoding in zip(captions, encodings, strict=True):
            token_ids, unknown_tokens = encoding.ids, []
            if self._unknown_id in token_ids:
                spans = zip(token_ids, encoding.offsets, strict=True)
                unknown_tokens = [caption[slice(*span)] for token_id, span in spans if token_id == self._unknown_id]
            tokenizations.append(Tokenization(len(token_ids), unknown_tokens))
        return tokenizations

    @torch.no_grad()
    def encode(self, captions: Sequence[str], batch_invariant: bool) -> Tensor:
        sequences = []
        for encoding in self._tokenizer.encode_batch(list(captions), add_special_tokens=False):
            encoding.truncate(self.window)
            sequences.append(self._tokenizer.post_process(encoding).ids)
        order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
        end_offsets = dict(zip(order, accumulate(len(sequences[index]) for index in order), strict=True))
        embeddings = torch.empty(len(sequences), self._config.hidden_size)
        for _, batch in groupby(order, key=lambda index: end_offsets[index] // BATCH_TOKENS):
            indices = list(batch)
            embeddings[indices] = self._embed_sequences([sequences[index] for index in indices], batch_invariant).cpu()
        return embeddings

    def _embed_sequences(self, sequences: list[list[int]], batch_invariant: bool) -> Tensor:
        """N lists of token IDs, sorted by length -> N x hidden_size"""
        lengths = list(map(len, sequences))
        if batch_invariant:
            groups, block_size = [(1, length) for length in lengths], BLOCK_TOKENS
        else:
            groups = [(len(list(equal_lengths)), length) for length, equal_lengths in groupby(lengths)]
            block_size = sum(lengths)
        padding = [0] * (-sum(lengths) % block_size)
        token_ids = torch.tensor([*chain(*sequences), *padding], device=self._device)
        positions = torch.tensor([*chain(*map(range, lengths)), *padding], device=self._device)
        inputs = (
            self._weights["embeddings.word_embeddings.weight"][token_ids]
            + self._weights["embeddings.token_type_embeddings.weight"][0]
            + self._weights["embeddings.position_embeddings.weight"][positions]
        )
        blocks = [self._apply_layer_norm("embeddings.LayerNorm", block) for block in inputs.split(block_size)]
        for index in range(self._config.num_hidden_layers):
            layer = f"encoder.layer.{index}"
            contexts = self._apply_attention(layer, blocks, groups).split(block_size)
            blocks = [self._apply_feed_forward(layer, *pair) for pair in zip(blocks, contexts, strict=True)]
        return torch.cat([self._pool_states(states) for states in _split_into_groups(torch.cat(blocks), groups)])

    def _apply_attention(self, layer: str, blocks: list[Tensor], groups: list[SequenceGroup]) -> Tensor:
        """Blocks of T x hidden_size states in all -> T x hidden_size attention outputs, zero for padding."""
        projections = [
            torch.cat([self._apply_linear(f"{layer}.attention.self.{name}", block) for block in blocks])
            for name in ("query", "key", "value")
        ]
        context = torch.zeros_like(projections[0])
        head_views = (
            [view.transpose(1, 2) for view in _split_into_groups(tensor, groups)]
            for tensor in (t.unflatten(1, (self._config.num_attention_heads, -1)) for t in (context, *projections))
        )
        for output, query, key, value in zip(*head_views, strict=True):
            output.copy_(F.scaled_dot_product_attention(query, key, value))
        return context

    def _apply_feed_forward(self, layer: str, states: Tensor, context: Tensor) -> Tensor:
        """The token-wise remainder of a layer: the attention's output projection, and the MLP."""
        states = states + self._apply_linear(f"{layer}.attention.output.dense", context)
        states = self._apply_layer_norm(f"{layer}.attention.output.LayerNorm", states)
        hidden = F.gelu(self._apply_linear(f"{layer}.intermediate.dense", states))
        states = states + self._apply_linear(f"{layer}.output.dense", hidden)
        return self._apply_layer_norm(f"{layer}.output.LayerNorm", states)

    def _apply_linear(self, name: str, inputs: Tensor) -> Tensor:
        weight, device_type = self._weights[f"{name}.weight"], self._device.type
        if torch.is_autocast_enabled(device_type):  # Autocast would convert the weight again for each block.
            dtype = torch.get_autocast_dtype(device_type)
            if (name, dtype) not in self._cast_weights:
                self._cast_weights[name, dtype] = weight.to(dtype)
            weight = self._cast_weights[name, dtype]
        return F.linear(inputs, weight, self._weights[f"{name}.bias"])

    def _apply_layer_norm(self, name: str, inputs: Tensor) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return F.layer_norm(inputs, weight.shape, weight, bias, self._config.layer_norm_eps)

    def _pool_states(self, states: Tensor) -> Tensor:
        """N x length x hidden_size -> N x hidden_size"""
        pooled = states.mean(dim=1) if self._spec.pooling == "mean" else states[:, 0]
        return F.normalize(pooled) if self._spec.normalize else pooled


def _split_into_groups(packed: Tensor, groups: list[SequenceGroup]) -> list[Tensor]:
    """T x ... -> a count x length x ... view for each group. The padding at the end is dropped."""
    sizes = [count * length for count, length in groups]
    chunks = packed[: sum(sizes)].split(sizes)
    return [chunk.unflatten(0, group) for chunk, group in zip(chunks, groups, strict=True)]
