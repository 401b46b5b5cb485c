"""Recognition of the sentence-transformers models that `BertSentenceModel` reproduces."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, PositiveInt, ValidationError
from safetensors import safe_open

from hdgan.text.model_validation import WEIGHTS_FILENAME, is_plain_model, list_modules, read_config

TOKENIZER = "tokenizer.json"
LEGACY_POOLING_MODES = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}


class BertConfig(BaseModel):
    """The keys of config.json that affect the forward pass. Each `Literal` is the only supported value."""

    model_type: Literal["bert"]
    vocab_size: PositiveInt
    type_vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    dtype: Literal["float32"] | None = None
    torch_dtype: Literal["float32"] | None = None


class BertSpec(NamedTuple):
    config: BertConfig
    max_length: int  # In tokens, including the special ones.
    unknown_token: str
    pooling: str  # "mean" or "cls"
    normalize: bool


def read_bert_spec(directory: Path) -> BertSpec | None:
    """Return the description of the validated model in `directory`, or None if it uses an unsupported feature."""
    if is_plain_model(directory) or not (directory / TOKENIZER).is_file():
        return None
    kinds, paths = zip(*list_modules(directory), strict=True)
    if kinds not in (("Transformer", "Pooling"), ("Transformer", "Pooling", "Normalize")) or paths[0] != directory:
        return None
    try:
        config = BertConfig.model_validate(read_config(directory / "config.json"))
    except ValidationError:
        return None
    model_config = read_config(directory / "config_sentence_transformers.json", {})
    module_config = read_config(directory / "sentence_bert_config.json", {})
    tokenizer_config = read_config(directory / "tokenizer_config.json", {})
    pooling = _read_pooling_mode(paths[1])
    max_length = module_config.get("max_seq_length") or min(
        tokenizer_config.get("model_max_length", config.max_position_embeddings), config.max_position_embeddings
    )
    is_supported = (
        pooling in LEGACY_POOLING_MODES.values()
        and isinstance(max_length, int)
        and 2 < max_length <= config.max_position_embeddings
        and config.hidden_size % config.num_attention_heads == 0
        and not (model_config.get("default_prompt_name") or model_config.get("truncate_dim"))
        and not module_config.get("do_lower_case")
        and all(map(_applies_to_sentence_embedding, paths[2:]))
        and _is_tokenizer_self_contained(directory, tokenizer_config)
        and _has_expected_weights(directory / WEIGHTS_FILENAME, config)
    )
    if not is_supported:
        return None
    return BertSpec(config, max_length, tokenizer_config["unk_token"], pooling, normalize="Normalize" in kinds)


def iter_weight_shapes(config: BertConfig) -> Iterator[tuple[str, list[int]]]:
    """Yield the name and shape of each tensor that the forward pass reads."""
    width = config.hidden_size
    yield "embeddings.word_embeddings.weight", [config.vocab_size, width]
    yield "embeddings.position_embeddings.weight", [config.max_position_embeddings, width]
    yield "embeddings.token_type_embeddings.weight", [config.type_vocab_size, width]
    layer_shapes = {
        **{f"attention.self.{projection}": [width, width] for projection in ("query", "key", "value")},
        "attention.output.dense": [width, width],
        "attention.output.LayerNorm": [width],
        "intermediate.dense": [config.intermediate_size, width],
        "output.dense": [width, config.intermediate_size],
        "output.LayerNorm": [width],
    }
    module_shapes = {"embeddings.LayerNorm": [width]}
    for index in range(config.num_hidden_layers):
        module_shapes |= {f"encoder.layer.{index}.{name}": shape for name, shape in layer_shapes.items()}
    for name, shape in module_shapes.items():
        yield f"{name}.weight", shape
        yield f"{name}.bias", shape[:1]


def _read_pooling_mode(directory: Path) -> Any:
    config = read_config(directory / "config.json", {})
    if "pooling_mode" in config:
        return config["pooling_mode"]
    enabled = [key for key, value in config.items() if key.startswith("pooling_mode_") and value]
    is_unambiguous = len(enabled) == 1 and "pooling_mode_mean_tokens" in config  # The mean is on by default.
    return LEGACY_POOLING_MODES.get(enabled[0]) if is_unambiguous else None


def _applies_to_sentence_embedding(directory: Path) -> bool:
    """Test whether a Normalize module has its default input and output."""
    return all(value in (None, "sentence_embedding") for value in read_config(directory / "config.json", {}).values())


def _is_tokenizer_self_contained(directory: Path, config: dict[str, Any]) -> bool:
    """Test whether transformers would use tokenizer.json unchanged, given tokenizer_config.json's `config`."""
    if (
        (directory / "added_tokens.json").exists()
        or not isinstance(config.get("unk_token"), str)
        or config.get("truncation_side", "right") != "right"
        or any(map(config.get, ("split_special_tokens", "additional_special_tokens", "extra_special_tokens")))
    ):
        return False
    if config.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend"):
        return True
    if config.get("tokenizer_class") not in ("BertTokenizer", "BertTokenizerFast"):
        return False
    # BertTokenizer rebuilds these components from its config.
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        "strip_accents": config.get("strip_accents"),
        "lowercase": config.get("do_lower_case", True),
    }
    stored = read_config(directory / TOKENIZER, max_bytes=2**26)
    return (
        stored.get("normalizer") == normalizer
        and stored.get("pre_tokenizer") == {"type": "BertPreTokenizer"}
        and (stored.get("post_processor") or {}).get("type") in ("TemplateProcessing", "BertProcessing")
    )


def _has_expected_weights(path: Path, config: BertConfig) -> bool:
    with safe_open(path, "pt") as file:
        names = set(file.keys())
        return all(
            name in names and file.get_slice(name).get_shape() == shape for name, shape in iter_weight_shapes(config)
        )
