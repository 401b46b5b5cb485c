"""The plain PyTorch forward pass, against sentence-transformers."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from hdgan.runtime import hub
from hdgan.runtime.errors import UserError
from hdgan.runtime.hardware import Hardware
from hdgan.text.bert import BertSentenceModel
from hdgan.text.bert_config import read_bert_spec
from hdgan.text.config import TextConfig
from hdgan.text.library_model import LibraryModel
from hdgan.text.model_validation import MODEL_FILES
from hdgan.text.registry import build_encoder, load_encoder
from hdgan.text.sentence_transformer import DEFAULT_COMMIT

CAPTIONS = ["a red flower", "A Blue FLOWER!", "", "café 红色 🌹 [SEP] flower", "a blue flower with a red center " * 80]
CPU = torch.device("cpu")


def save_bert_model(directory, pooling="mean", normalize=True):
    from sentence_transformers import SentenceTransformer, models
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "blue", "flower"]
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    network = BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=32, **sizes))
    for parameter in network.parameters():  # The default biases and gains would hide a missing term.
        torch.nn.init.normal_(parameter, std=0.5)
    network.save_pretrained(directory / "bert")
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(directory / "bert")
    modules = [
        models.Transformer(str(directory / "bert")),
        models.Pooling(8, pooling),
        *[models.Normalize()] * normalize,
    ]
    SentenceTransformer(modules=modules, device="cpu").save(str(directory / "text"), create_model_card=False)
    return directory / "text"


def assert_matches_library(directory):
    model, reference = BertSentenceModel(directory, read_bert_spec(directory), CPU), LibraryModel(directory, CPU)
    assert model.window == reference.window
    assert model.tokenize(CAPTIONS) == reference.tokenize(CAPTIONS)
    for batch_invariant in (False, True):
        torch.testing.assert_close(
            model.encode(CAPTIONS, batch_invariant), reference.encode(CAPTIONS, batch_invariant=False)
        )


def update_json(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    return save_bert_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model_copy(saved_model, tmp_path):
    return shutil.copytree(saved_model, tmp_path / "text")


@pytest.mark.parametrize(("pooling", "normalize"), [("mean", False), ("cls", True)])
def test_bert_matches_library_with_random_weights(tmp_path, pooling, normalize):
    assert_matches_library(save_bert_model(tmp_path, pooling, normalize))


def test_bert_matches_library_with_minilm():
    assert_matches_library(hub.download_repository(TextConfig().name, DEFAULT_COMMIT, MODEL_FILES))


@pytest.mark.parametrize(("precision", "thread_count"), [("fp32", 1), ("fp32", 3), ("bf16", 1)])
def test_bert_exact_embeddings_are_batch_invariant(make_dataset, device, precision, thread_count, request):
    previous_thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(previous_thread_count))
    torch.set_num_threads(thread_count)
    hardware = Hardware.resolve(device, precision)
    encoder = build_encoder(TextConfig(), make_dataset(), hardware)
    captions = [f"a flower with {count} {'long ' * (count % 13)}petals" for count in range(24)]
    with hardware.autocast():
        expected = encoder.encode(captions, batch_invariant=True)
        assert torch.equal(encoder.encode(captions[5:], batch_invariant=True), expected[5:])
        assert torch.equal(encoder.encode(captions[12:13], batch_invariant=True), expected[12:13])


@pytest.mark.parametrize(
    ("file_name", "changes"),
    [
        ("config.json", {"hidden_act": "relu"}),
        ("config.json", {"is_decoder": True}),
        ("config.json", {"model_type": "roberta"}),
        ("1_Pooling/config.json", {"pooling_mode": "max"}),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}),
        ("tokenizer_config.json", {"do_lower_case": False}),
        ("tokenizer_config.json", {"truncation_side": "left"}),
    ],
)
def test_read_bert_spec_leaves_other_features_to_the_library(model_copy, file_name, changes):
    assert read_bert_spec(model_copy) is not None
    update_json(model_copy / file_name, changes)
    assert read_bert_spec(model_copy) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"), ({"hidden_size": 10**6}, "far larger")],
)
def test_bert_model_directory_is_validated(model_copy, cpu, changes, message):
    update_json(model_copy / "config.json", changes)
    with pytest.raises(UserError, match=message):
        load_encoder({"encoder": "minilm", "dim": 8, "hub": None}, model_copy.parent, cpu).encode(["a"])


@pytest.mark.parametrize("file_name", ["model.safetensors", "tokenizer.json"])
def test_bert_model_with_a_truncated_file_is_rejected(model_copy, cpu, file_name):
    (model_copy / file_name).write_bytes((model_copy / file_name).read_bytes()[:100])
    with pytest.raises(UserError, match="Cannot load the text encoder"):
        load_encoder({"encoder": "minilm", "dim": 8, "hub": None}, model_copy.parent, cpu).encode(["a"])


def test_generate_with_minilm_does_not_import_transformers(tmp_path):
    arguments = ["-X", "importtime", "-m", "hdgan", "generate", "flowers-small", "a red flower", "--out", tmp_path]
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr.splitlines()[-1]
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert modules & {"tokenizers", "transformers", "sentence_transformers"} == {"tokenizers"}
