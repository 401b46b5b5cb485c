import json
import shutil

import pytest
import torch

from hdgan.runtime import hub
from hdgan.runtime.errors import UserError
from hdgan.text.config import TextConfig
from hdgan.text.registry import build_encoder, load_encoder

CAPTIONS = ["a red flower", "a", "a blue flower with a red centre " * 80]
ENCODER_METADATA = {"encoder": "minilm", "dim": 6, "hub": None}


def encode_with_library(name):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(name), device="cpu")
    return torch.cat([model.encode([caption], convert_to_tensor=True) for caption in CAPTIONS])


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    """Return a model that the library saved, with its own pooling and a Dense layer."""
    from sentence_transformers import SentenceTransformer, models
    from transformers import BertConfig, BertModel, BertTokenizerFast

    bert, directory = tmp_path_factory.mktemp("bert"), tmp_path_factory.mktemp("tiny")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "blue", "flower"]
    (bert / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(bert)
    BertTokenizerFast.from_pretrained(bert).save_pretrained(bert)
    modules = [models.Transformer(str(bert)), models.Pooling(8, "max"), models.Dense(8, 6), models.Normalize()]
    SentenceTransformer(modules=modules, device="cpu").save(str(directory), create_model_card=False)
    return directory


@pytest.fixture
def model_copy(saved_model, tmp_path):
    return shutil.copytree(saved_model, tmp_path / "text")


def test_exact_embeddings_are_batch_invariant(make_dataset, cpu):
    encoder = build_encoder(TextConfig(), make_dataset(), cpu)
    captions = [f"a flower with {count} {'long ' * (count % 3)}petals" for count in range(60)]
    batch_embeddings = encoder.encode(captions, batch_invariant=True)
    assert all(
        torch.equal(encoder.encode([captions[index]], batch_invariant=True)[0], batch_embeddings[index])
        for index in (0, 7, 59)
    )
    torch.testing.assert_close(batch_embeddings, encoder.encode(captions))


def test_save_copies_a_local_model_into_the_model_directory(saved_model, tmp_path, make_dataset, cpu, capfd):
    expected, source = encode_with_library(saved_model), shutil.copytree(saved_model, tmp_path / "source")
    (source / "pytorch_model.bin").write_bytes(b"a pickle")
    capfd.readouterr()
    built_encoder = build_encoder(TextConfig(name=str(source)), make_dataset(), cpu)
    built_encoder.save(tmp_path / "model")
    entry = built_encoder.save(tmp_path / "model")
    shutil.rmtree(source)
    loaded = load_encoder(entry, tmp_path / "model", cpu)
    assert loaded.save(tmp_path / "model") == entry == ENCODER_METADATA
    assert loaded.key == built_encoder.key
    assert not list(tmp_path.rglob("*.bin"))
    embeddings = loaded.encode(CAPTIONS, truncate=True)
    torch.testing.assert_close(embeddings, expected)
    torch.nn.Linear(6, 1)(embeddings).sum().backward()
    assert capfd.readouterr() == ("", "")


def test_library_model_exact_embeddings_are_batch_invariant(saved_model, make_dataset, cpu):
    encoder = build_encoder(TextConfig(name=str(saved_model)), make_dataset(), cpu)
    captions = [f"a {'red ' * (count % 3)}flower {count}" for count in range(60)]
    expected = encoder.encode(captions, batch_invariant=True)
    assert torch.equal(encoder.encode(captions[7:9], batch_invariant=True), expected[7:9])
    torch.testing.assert_close(encoder.encode(captions), expected)


def test_minilm_is_pinned_loads_lazily_and_matches_the_library(tmp_path, make_dataset, cpu, monkeypatch):
    built_encoder = build_encoder(TextConfig(), make_dataset(), cpu)
    entry = built_encoder.save(tmp_path)
    assert not list(tmp_path.iterdir())
    with monkeypatch.context() as patch:
        patch.delattr(hub, "download_repository")
        loaded = load_encoder(entry, tmp_path, cpu)
        assert (loaded.dim, loaded.key) == (384, built_encoder.key)
    torch.testing.assert_close(loaded.encode(CAPTIONS, truncate=True), encode_with_library(TextConfig().name))


@pytest.mark.parametrize(
    ("file", "change", "reason"),
    [
        ("modules.json", {"type": "os.system"}, "os.system"),
        ("modules.json", {"type": "sentence_transformers.models.WordEmbeddings"}, "WordEmbeddings"),
        ("modules.json", {"path": "../elsewhere"}, "subdirectory"),
        ("2_Dense/config.json", {"activation_function": "torch.hub.load"}, "activation"),
        ("2_Dense/config.json", {"in_features": 10**10}, "far larger"),
        ("sentence_bert_config.json", {"model_args": {"weights_only": False}}, "model_args"),
        ("sentence_bert_config.json", {"tokenizer_name_or_path": "elsewhere"}, "tokenizer_name"),
        ("sentence_bert_config.json", {"modality_config": {"text": {"method": "save_pretrained"}}}, "modality"),
        ("config.json", {"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ("config.json", {"_attn_implementation": "someone/kernel"}, "attn_implementation"),
        ("config.json", {"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
        ("config.json", {"num_hidden_layers": 10**6}, "num_hidden_layers"),
        ("config.json", {"hidden_size": 10**6}, "far larger"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["code.Tokenizer", None]}}, "auto_map"),
        ("adapter_config.json", {"base_model_name_or_path": "elsewhere"}, "another model"),
    ],
)
def test_validation_rejects_code_and_oversized_networks(model_copy, cpu, file, change, reason):
    config = json.loads((model_copy / file).read_text()) if (model_copy / file).exists() else {}
    (config[0] if isinstance(config, list) else config).update(change)
    (model_copy / file).write_text(json.dumps(config))
    with pytest.raises(UserError, match=reason):
        load_encoder(ENCODER_METADATA, model_copy.parent, cpu).encode(["a"])


@pytest.mark.parametrize("module", ["", "2_Dense"])
def test_validation_rejects_pickled_weights(model_copy, cpu, module):
    (model_copy / module / "model.safetensors").rename(model_copy / module / "pytorch_model.bin")
    with pytest.raises(UserError, match="never loaded"):
        load_encoder(ENCODER_METADATA, model_copy.parent, cpu).encode(["a"])


def test_build_encoder_names_an_invalid_directory(tmp_path, make_dataset, cpu):
    with pytest.raises(UserError, match="no directory"):
        build_encoder(TextConfig(name=str(tmp_path / "missing")), make_dataset(), cpu)
    with pytest.raises(UserError, match=r"modules\.json"):
        build_encoder(TextConfig(name=str(tmp_path)), make_dataset(), cpu)
