import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from hdgan.runtime import hub
from hdgan.runtime.errors import UserError
from hdgan.text.config import TextConfig
from hdgan.text.registry import build_encoder, load_encoder
from hdgan.text.trainable import EMBEDDING_STD, ENCODER_WEIGHTS_FILENAME
from hdgan.text.word import tokenize_words

WORD_CONFIG = TextConfig(encoder="word", features="pixels", steps=40)
CHARACTER_CONFIG = TextConfig(encoder="char_cnn_rnn", features="pixels", steps=100)


@pytest.fixture(scope="module", params=[WORD_CONFIG, CHARACTER_CONFIG], ids=lambda config: config.encoder)
def encoder(request, make_dataset, cpu):
    return build_encoder(request.param, make_dataset(), cpu)


def test_trained_encoder_matches_paraphrases(encoder, make_dataset):
    embeddings = F.normalize(encoder.encode(make_dataset().train.captions))
    nearest = (embeddings[0::2] @ embeddings[1::2].T).argmax(dim=1)
    assert (nearest == torch.arange(16)).float().mean() >= 0.75


@pytest.mark.parametrize("name", ["word", "char_cnn_rnn"])
def test_encoder_trains_on_the_default_image_features(name, make_dataset, cpu):
    encoder = build_encoder(TextConfig(encoder=name, steps=20), make_dataset(), cpu)
    assert encoder.encode(make_dataset().train.captions).std().item() == pytest.approx(EMBEDDING_STD, rel=0.01)


def test_trained_embeddings_are_centered_and_scaled(encoder, make_dataset):
    embeddings = encoder.encode(make_dataset().train.captions)
    assert embeddings.shape == (32, encoder.dim)
    assert embeddings.dtype == torch.float32
    assert embeddings.mean(dim=0).abs().max() < 1e-4
    assert embeddings.std().item() == pytest.approx(EMBEDDING_STD, rel=0.01)


def test_trained_embeddings_are_independent_of_the_batch(encoder):
    captions = ["red", "a blue bar at the top " * 50, "", "unheard of", "红色的花 🌼", "a green bar at the left"]
    batch_embeddings = encoder.encode(captions)
    assert batch_embeddings.isfinite().all()
    torch.testing.assert_close(
        batch_embeddings, torch.cat([encoder.encode([caption]) for caption in captions]), atol=1e-4, rtol=0
    )
    assert encoder.encode([]).shape == (0, encoder.dim)


def test_save_replaces_a_truncated_file(encoder, tmp_path, cpu):
    (tmp_path / ENCODER_WEIGHTS_FILENAME).write_bytes(b"truncated")
    loaded = load_encoder(json.loads(json.dumps(encoder.save(tmp_path))), tmp_path, cpu)
    assert loaded.key == encoder.key
    assert torch.equal(loaded.encode(["a red bar"]), encoder.encode(["a red bar"]))


@pytest.mark.parametrize("config", [WORD_CONFIG, CHARACTER_CONFIG], ids=lambda config: config.encoder)
def test_training_is_independent_of_the_test_split_and_global_seed(config, make_dataset, cpu, tmp_path, monkeypatch):
    keys = set()
    for seed in range(2):
        monkeypatch.setenv("HDGAN_CACHE", str(tmp_path / str(seed)))
        state = torch.manual_seed(seed).get_state()
        dataset = replace(make_dataset(), test=make_dataset([f"other{seed} {{}} {{}}"]).test)
        keys.add(build_encoder(config.model_copy(update={"steps": 2}), dataset, cpu).key)
        assert torch.equal(state, torch.get_rng_state())
    assert len(keys) == 1


@pytest.mark.parametrize("vocabulary", ["[1]", "{}", "[", '["a"]', json.dumps(list(map(str, range(10**5))))], ids=len)
def test_load_encoder_rejects_an_invalid_vocabulary(encoder, vocabulary, tmp_path, cpu):
    entry = encoder.save(tmp_path)
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / ENCODER_WEIGHTS_FILENAME).items()}
    save_file(weights, tmp_path / ENCODER_WEIGHTS_FILENAME, {"vocabulary": vocabulary})
    with pytest.raises(UserError, match="damaged"):
        load_encoder(entry, tmp_path, cpu)


def test_load_encoder_rejects_a_missing_or_corrupt_file(tmp_path, cpu):
    with pytest.raises(UserError, match=ENCODER_WEIGHTS_FILENAME):
        load_encoder({"encoder": "word"}, tmp_path, cpu)
    (tmp_path / ENCODER_WEIGHTS_FILENAME).write_bytes(b"\xff" * 64)
    with pytest.raises(UserError, match=ENCODER_WEIGHTS_FILENAME):
        load_encoder({"encoder": "word"}, tmp_path, cpu)


def test_tokenize_words_handles_several_scripts():
    assert tokenize_words("Grüße, КРАСНЫЙ rose花び") == ["grüsse", ",", "красный", "rose", "花", "び"]


def test_char_cnn_rnn_rejects_another_script(make_dataset, cpu):
    with pytest.raises(UserError, match="text=word"):
        build_encoder(CHARACTER_CONFIG, make_dataset(["большой красный цветок {}"]), cpu)


def test_backbone_download_error_suggests_pixel_features(make_dataset, cpu, monkeypatch):
    def fail_download(*_):
        raise UserError("No network.")

    monkeypatch.setattr(hub, "download_repository", fail_download)
    with pytest.raises(UserError, match=r"text\.features=pixels"):
        build_encoder(TextConfig(encoder="word"), make_dataset(), cpu)
