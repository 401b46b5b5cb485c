import json

import numpy as np
import pytest
import torch

from hdgan.runtime.errors import UserError
from hdgan.runtime.registry import Registry
from hdgan.runtime.settings import Settings
from hdgan.text import registry
from hdgan.text.config import TextConfig
from hdgan.text.embeddings import embed_split
from hdgan.text.encoder import TextEncoder
from hdgan.text.registry import build_encoder, load_encoder, register_text_encoder

TEXT_CONFIG = TextConfig(encoder="length")


class LengthSettings(Settings):
    gain: float = 1


class LengthEncoder(TextEncoder):
    dim = 1

    def fit(self, split):
        self.max_length = max(map(len, split.captions))

    def save_state(self, directory):
        (directory / "max_length.txt").write_text(str(self.max_length))

    def load_state(self, directory):
        self.max_length = int((directory / "max_length.txt").read_text())

    def encode_batch(self, captions):
        return torch.tensor([[self.settings.gain * len(caption) / self.max_length] for caption in captions])


@pytest.fixture(autouse=True)
def _use_private_registry(monkeypatch):
    monkeypatch.setattr(registry, "TEXT_ENCODERS", Registry("text encoder"))
    register_text_encoder("length", LengthSettings)(LengthEncoder)


def test_plugin_encoder_restores_its_state_and_settings(make_dataset, cpu, tmp_path):
    built_encoder = build_encoder(TEXT_CONFIG, make_dataset(["0123456789"]), cpu, {"length": {"gain": 5}})
    loaded = load_encoder(json.loads(json.dumps(built_encoder.save(tmp_path))), tmp_path, cpu)
    assert loaded.encode(["ab", "abcd"], batch_invariant=True).tolist() == [[1], [2]]
    assert loaded.key == built_encoder.key


def test_embedding_cache_depends_on_plugin_state_and_settings(make_dataset, cpu):
    split = make_dataset(["abcd"]).train
    for caption, gain, expected in (("ab", 1, 2), ("ab", 3, 6), ("abcd", 3, 3)):
        encoder = build_encoder(TEXT_CONFIG, make_dataset([caption]), cpu, {"length": {"gain": gain}})
        np.testing.assert_array_equal(embed_split(encoder, split, cpu), expected)


@pytest.mark.parametrize(
    ("output", "message"), [(torch.ones(1, 2), r"shape \[1, 2\]"), (torch.full((1, 1), torch.nan), "NaN.*'a'")]
)
def test_plugin_encoder_rejects_invalid_output(make_dataset, cpu, monkeypatch, output, message):
    monkeypatch.setattr(LengthEncoder, "encode_batch", lambda self, captions: output)
    with pytest.raises(UserError, match=message):
        build_encoder(TEXT_CONFIG, make_dataset(), cpu).encode(["a"])


def test_build_encoder_rejects_a_missing_dim(make_dataset, cpu, monkeypatch):
    monkeypatch.delattr(LengthEncoder, "dim")
    with pytest.raises(UserError, match="must set dim"):
        build_encoder(TEXT_CONFIG, make_dataset(), cpu)


def test_register_text_encoder_rejects_a_function():
    with pytest.raises(UserError, match=r"subclass of hdgan\.TextEncoder"):
        register_text_encoder("function")(len)


def test_load_encoder_names_an_unregistered_encoder(cpu, tmp_path):
    with pytest.raises(UserError, match=r"'absent'.*--plugin"):
        load_encoder({"encoder": "absent"}, tmp_path, cpu)


def test_register_text_encoder_rejects_fit_without_saved_state():
    class UnsavedEncoder(TextEncoder):
        def fit(self, split):
            self.caption_count = len(split.captions)

    with pytest.raises(UserError, match="save_state and load_state"):
        register_text_encoder("unsaved")(UnsavedEncoder)
