import shutil
from unittest.mock import Mock

import numpy as np
import pytest

from hdgan.data.config import DataConfig
from hdgan.evaluation.config import EvaluationConfig
from hdgan.evaluation.samples import generate_image_set
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.models.config import ModelConfig
from hdgan.models.generator import Generator
from hdgan.text import embeddings, on_demand
from hdgan.text.config import TextConfig
from hdgan.text.embeddings import embed_split
from hdgan.text.on_demand import OnDemandEmbeddings
from hdgan.text.registry import build_encoder
from tests.helpers import read_weight_bytes

CAPTIONS = [str(index % 20) for index in range(30)]
EXPECTED_EMBEDDINGS = np.array([[int(caption), -1] for caption in CAPTIONS], np.float32)


@pytest.fixture(autouse=True)
def _use_small_limits(monkeypatch):
    monkeypatch.setattr(on_demand, "MIN_REQUEST_SIZE", 4)
    monkeypatch.setattr(on_demand, "MAX_REQUEST_SIZE", 8)
    monkeypatch.setattr(embeddings, "MAX_EAGER_CAPTIONS", 8)


def open_table(directory):
    """Return the embeddings of `CAPTIONS`, and a list that receives each caption that is encoded."""
    encoded_captions = []

    def encode(captions):
        encoded_captions.extend(captions)
        return EXPECTED_EMBEDDINGS[list(map(int, captions))]

    return OnDemandEmbeddings(CAPTIONS, 2, encode, directory), encoded_captions


@pytest.mark.parametrize("indices", [25, slice(None, None, 7), [3, 23, 3], np.array([[29, 0], [5, 9]])], ids=repr)
def test_on_demand_indexing_matches_an_array(tmp_path, indices):
    np.testing.assert_array_equal(open_table(tmp_path)[0][indices], EXPECTED_EMBEDDINGS[indices], strict=True)


def test_on_demand_encodes_each_caption_once_across_instances(tmp_path):
    first, first_captions = open_table(tmp_path)
    np.testing.assert_array_equal(first[[17]], EXPECTED_EMBEDDINGS[[17]])
    assert len(first_captions) == 4
    assert first.encoding_seconds > 0
    second, second_captions = open_table(tmp_path)
    np.testing.assert_array_equal(second[:], EXPECTED_EMBEDDINGS)
    assert sorted(first_captions + second_captions) == sorted(set(CAPTIONS))


def test_on_demand_recomputes_incomplete_records(tmp_path):
    np.testing.assert_array_equal(open_table(tmp_path)[0][:], EXPECTED_EMBEDDINGS)
    (path,) = tmp_path.iterdir()
    path.write_bytes(bytes(16) + path.read_bytes()[16:-3])
    (tmp_path / "empty.records").touch()
    table, encoded_captions = open_table(tmp_path)
    np.testing.assert_array_equal(table[:], EXPECTED_EMBEDDINGS)
    assert encoded_captions == ["0", "19"]


def test_on_demand_continues_after_a_failed_write(tmp_path, caplog):
    table, _ = open_table(tmp_path)
    np.testing.assert_array_equal(table[:4], EXPECTED_EMBEDDINGS[:4])
    shutil.move(tmp_path, tmp_path.with_suffix(".moved"))
    tmp_path.mkdir()
    np.testing.assert_array_equal(table[:], EXPECTED_EMBEDDINGS)
    assert caplog.text.count(f"Cannot write {tmp_path}") == 1


def test_embed_split_gives_the_same_bits_on_demand(make_dataset, cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("HDGAN_CACHE", str(tmp_path))
    dataset = make_dataset()
    encoder = build_encoder(TextConfig(), dataset, cpu)
    table = embed_split(encoder, dataset.train, cpu, TextConfig())
    assert isinstance(table, OnDemandEmbeddings)
    rows = np.concatenate([table[start : start + 8] for start in range(0, len(table), 8)])
    monkeypatch.setattr(embeddings, "MAX_EAGER_CAPTIONS", len(table))
    eager_rows = embed_split(encoder, dataset.train, cpu)
    assert isinstance(eager_rows, np.ndarray)
    np.testing.assert_array_equal(rows, eager_rows)


def test_evaluation_embeds_only_the_sampled_captions(make_dataset, cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("HDGAN_CACHE", str(tmp_path))
    dataset = make_dataset()
    encoder = build_encoder(TextConfig(), dataset, cpu)
    monkeypatch.setattr(encoder, "encode", Mock(wraps=encoder.encode))
    generator = Generator(ModelConfig(scales=(16,), width=16), encoder.dim)
    model = TextToImagePipeline(generator, encoder, cpu, DataConfig())
    images = generate_image_set(model, dataset.train, EvaluationConfig(samples=2))
    encoded_captions = [caption for call in encoder.encode.call_args_list for caption in call.args[0]]
    assert set(images.captions) <= set(encoded_captions)
    assert len(encoded_captions) == on_demand.MIN_REQUEST_SIZE < len(set(dataset.train.captions))


def test_resume_is_exact_with_on_demand_embeddings_and_an_empty_cache(train_model, run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HDGAN_CACHE", str(tmp_path / "cache"))
    train_model(tmp_path / "uninterrupted", "text=minilm", "train.max_steps=4")
    assert list(tmp_path.glob("cache/embeddings/*/*.records"))
    train_model(tmp_path / "resumed", "text=minilm", "train.max_steps=2")
    run_cli("cache", "clear")
    run_cli("resume", tmp_path / "resumed", "train.max_steps=4")
    assert read_weight_bytes(tmp_path / "resumed") == read_weight_bytes(tmp_path / "uninterrupted")
