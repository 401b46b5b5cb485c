import numpy as np
import pytest
import torch

from hdgan.runtime.errors import UserError
from hdgan.text import embeddings
from hdgan.text.config import TextConfig
from hdgan.text.embeddings import embed_split
from hdgan.text.encoder import TextEncoder
from hdgan.text.registry import build_encoder, load_encoder

PRECOMPUTED = TextConfig(encoder="precomputed")


class RecordingEncoder(TextEncoder):
    dim, key = 2, "counting"

    def __init__(self):
        self.encoded_captions = []

    def encode(self, captions, batch_invariant=False, truncate=False):
        self.encoded_captions += captions
        return torch.tensor([[len(caption), sum(caption.encode())] for caption in captions], dtype=torch.float32)


def test_embed_split_keeps_the_order_and_encodes_each_caption_once(make_dataset, cpu, monkeypatch):
    monkeypatch.setattr(embeddings, "CAPTIONS_PER_CALL", 3)
    split, encoder = make_dataset(["a long {} one at the {}", "{}"]).train, RecordingEncoder()
    for _ in range(2):
        rows = embed_split(encoder, split, cpu)
        assert isinstance(rows, np.memmap)
        np.testing.assert_array_equal(rows, RecordingEncoder().encode(split.captions))
    assert sorted(encoder.encoded_captions) == sorted(set(split.captions))


def test_precomputed_returns_the_stored_embeddings(make_dataset, cpu, tmp_path):
    dataset = make_dataset(embeddings=np.ones((32, 5), np.float32))
    built_encoder = build_encoder(PRECOMPUTED, dataset, cpu)
    encoder = load_encoder(built_encoder.save(tmp_path), tmp_path, cpu)
    assert (encoder.dim, encoder.key) == (5, built_encoder.key)
    assert embed_split(encoder, dataset.test, cpu) is dataset.test.embeddings
    with pytest.raises(UserError, match=r"--embeddings FILE\.npy"):
        encoder.encode(["a bird"])
    with pytest.raises(UserError, match="5 values"):
        embed_split(encoder, make_dataset().test, cpu)


def test_precomputed_requires_a_dataset_with_embeddings(make_dataset, cpu):
    with pytest.raises(UserError, match="text=minilm"):
        build_encoder(PRECOMPUTED, make_dataset(), cpu)


@pytest.mark.parametrize(
    "entry",
    [
        [],
        {"encoder": ["word"]},
        {"encoder": "os.system"},
        {"encoder": "precomputed", "dim": 10**12, "key": "0" * 24},
        {"encoder": "precomputed", "dim": 4, "key": "../elsewhere"},
        {"encoder": "minilm", "dim": 4, "hub": {"name": "../elsewhere", "commit": "0" * 40}},
        {"encoder": "minilm", "dim": 4, "hub": {"name": "some/model", "commit": "main"}},
    ],
)
def test_load_encoder_rejects_an_invalid_entry(entry, cpu, tmp_path):
    with pytest.raises(UserError):
        load_encoder(entry, tmp_path, cpu)
