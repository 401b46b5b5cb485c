"""Hugging Face text models without `modules.json`."""

import json
import string

import pytest
import torch
import transformers

from hdgan.runtime.errors import UserError
from hdgan.text.config import TextConfig
from hdgan.text.registry import build_encoder, load_encoder

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "blue", "flower"]
MODEL_DIMENSIONS = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
CAPTIONS = ["a red flower", "blue"]


def save_model(kind, directory):
    """Save a random model, and return a function that computes one caption's expected embedding."""
    torch.manual_seed(0)
    if kind.startswith("clip"):
        tokens = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
        vocabulary = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
        tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
        text = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, **MODEL_DIMENSIONS}
        model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=MODEL_DIMENSIONS))
        network = model.text_model
        if kind == "clip_text":
            model = network = transformers.CLIPTextModel(transformers.CLIPTextConfig(**text))
    else:
        tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(VOCABULARY)})
        if kind == "bert":
            model = transformers.BertForMaskedLM(
                transformers.BertConfig(vocab_size=len(VOCABULARY), **MODEL_DIMENSIONS)
            )
            network = model.bert
        else:
            config = transformers.T5Config(
                vocab_size=len(VOCABULARY), d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1
            )
            model = transformers.T5ForConditionalGeneration(config)
            network = model.encoder
    model.eval().save_pretrained(directory)
    tokenizer.save_pretrained(directory)

    def embed_caption(caption):
        states = network(input_ids=tokenizer(caption, return_tensors="pt")["input_ids"]).last_hidden_state[0]
        return states[-1] if kind.startswith("clip") else states.mean(dim=0)

    return embed_caption


@pytest.mark.parametrize("kind", ["bert", "t5", "clip", "clip_text"])
def test_plain_model_matches_transformers_after_saving(kind, tmp_path, make_dataset, cpu):
    embed_caption = save_model(kind, tmp_path / "source")
    built_encoder = build_encoder(TextConfig(name=str(tmp_path / "source")), make_dataset(), cpu)
    encoder = load_encoder(built_encoder.save(tmp_path / "model"), tmp_path / "model", cpu)
    torch.testing.assert_close(encoder.encode(CAPTIONS), torch.stack(list(map(embed_caption, CAPTIONS))))
    assert all(coverage.is_readable for coverage in encoder.measure_coverage(CAPTIONS))
    assert not torch.equal(*encoder.encode(["a " * 600 + color for color in ("red", "blue")]))


@pytest.mark.parametrize(
    ("change", "message"), [({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"), ({"num_hidden_layers": 2}, "lack")]
)
def test_plain_model_rejects_custom_code_and_missing_weights(change, message, tmp_path, make_dataset, cpu):
    save_model("bert", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        build_encoder(TextConfig(name=str(tmp_path)), make_dataset(), cpu)
