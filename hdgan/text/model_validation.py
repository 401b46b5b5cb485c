"""Validation that a pretrained text model's directory contains only data, before it is loaded."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

WEIGHTS_FILENAME = "model.safetensors"
_FILE_PATTERNS = (
    *("modules.json", "config.json", "config_sentence_transformers.json", "sentence_*_config.json", WEIGHTS_FILENAME),
    *(
        "tokenizer*.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.txt",
        "vocab.json",
        "merges.txt",
        "s*piece*.model",
        "tokenizer.model",
    ),
)
# At the top level and in module directories such as 1_Pooling. This excludes ONNX and OpenVINO copies.
MODEL_FILES = tuple(f"{prefix}{name}" for prefix in ("", "[0-9]*/") for name in _FILE_PATTERNS)

ALLOWED_MODULES = ("Transformer", "Pooling", "Dense", "Normalize")
# The import paths of those classes in all versions of the library.
MODULE_TYPE = re.compile(
    r"sentence_transformers\.(?:models|(?:base|sentence_transformer)\.modules)"
    rf"(?:\.(?i:{'|'.join(ALLOWED_MODULES)}))?\.({'|'.join(ALLOWED_MODULES)})"
)
ACTIVATION_PATTERN = re.compile(r"torch\.nn\.(modules\.(linear|activation)\.)?(Identity|Tanh|ReLU|GELU|Sigmoid|SiLU)")
# Keys of transformers' configs that load code, kernels or other files.
FORBIDDEN_KEY_PATTERN = re.compile(
    r"auto_map|custom_pipelines|.*_implementation.*|quantization_config|transformers_weights|gguf_file"
    r"|configuration_files|fast_tokenizer_files"
)
# The Transformer module's config becomes keyword arguments, so any other key must be empty or have this value.
UNRESTRICTED_ARGUMENTS = ("max_seq_length", "do_lower_case", "unpad_inputs")
FIXED_ARGUMENTS = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
MAX_CONFIG_BYTES, MAX_MODULES, MAX_LAYERS, MAX_CONFIG_DIMENSION = 2**23, 16, 256, 2**21


def list_model_files(directory: Path) -> list[Path]:
    """Return the files of the model, relative to its `directory`."""
    files = (file for pattern in MODEL_FILES for file in directory.glob(pattern) if file.is_file())
    return sorted({file.relative_to(directory) for file in files})


def is_plain_model(directory: Path) -> bool:
    """Test for a Hugging Face model without a sentence-transformers configuration."""
    return not (directory / "modules.json").exists()


def list_modules(directory: Path) -> list[tuple[str, Path]]:
    """Return the class name and the directory of each module. Raise ValueError if either is not allowed."""
    if is_plain_model(directory):
        if not (directory / "config.json").is_file():
            raise ValueError(f"{directory} has neither modules.json nor config.json")
        return [("Transformer", directory)]
    entries, modules = read_config(directory / "modules.json"), []
    if not isinstance(entries, list) or not 0 < len(entries) <= MAX_MODULES:
        raise ValueError(f"modules.json must list 1 to {MAX_MODULES} modules")
    for entry in entries:
        if not (match := MODULE_TYPE.fullmatch(entry["type"])):
            raise ValueError(
                f"modules.json names {entry['type']!r:.100}, which is none of {', '.join(ALLOWED_MODULES)}"
            )
        if not re.fullmatch(r"(\d\w*)?", entry["path"]):
            raise ValueError(f"modules.json names the path {entry['path']!r:.100}, not a subdirectory like 1_Pooling")
        modules.append((match[1], directory / entry["path"]))
    return modules


def validate_model_directory(directory: Path) -> None:
    """Raise ValueError if loading `directory` could run code, unpickle or read other files."""
    modules = list_modules(directory)
    model_type = read_config(directory / "config_sentence_transformers.json", {}).get("model_type")
    if not is_plain_model(directory) and model_type not in (None, "SentenceTransformer"):
        raise ValueError("it is not a sentence embedding model")
    for kind, path in modules:
        if kind == "Transformer":
            _validate_transformer(path)
        elif kind == "Dense":
            _validate_dense(path)


def validate_network_sizes(directory: Path) -> None:
    """Raise ValueError if transformers would allocate far more than the weights in the validated `directory` hold."""
    from transformers import AutoConfig, AutoModel

    for path in (path for kind, path in list_modules(directory) if kind == "Transformer"):
        with torch.device("meta"):
            network = AutoModel.from_config(AutoConfig.from_pretrained(path, trust_remote_code=False))
        if sum(tensor.numel() for tensor in (*network.parameters(), *network.buffers())) > _get_max_element_count(path):
            raise ValueError(f"config.json describes a far larger network than {WEIGHTS_FILENAME} holds")


def _validate_transformer(directory: Path) -> None:
    for path in directory.glob("sentence_*_config.json"):
        for key, value in read_config(path).items():
            if value and key not in UNRESTRICTED_ARGUMENTS and value != FIXED_ARGUMENTS.get(key):
                raise ValueError(f"{path.name} sets {key!r:.100}")
    if (directory / "adapter_config.json").exists():
        raise ValueError("adapter_config.json would load another model")
    for path in directory.glob("*config.json"):
        for key, value in _iter_items(read_config(path)):
            if value and FORBIDDEN_KEY_PATTERN.fullmatch(key):
                raise ValueError(f"{path.name} sets {key!r:.100}")
    for key, value in _iter_items(read_config(directory / "config.json")):
        if isinstance(value, int) and value > (MAX_LAYERS if "layer" in key else MAX_CONFIG_DIMENSION):
            raise ValueError(f"config.json sets {key!r:.100} to {value}")
    _require_weights(directory)


def _validate_dense(directory: Path) -> None:
    config = read_config(directory / "config.json")
    if not ACTIVATION_PATTERN.fullmatch(config["activation_function"]):
        raise ValueError(f"{directory.name} names the activation {config['activation_function']!r:.100}")
    if int(config["in_features"]) * int(config["out_features"]) > _get_max_element_count(directory):
        raise ValueError(f"{directory.name} describes a far larger layer than its {WEIGHTS_FILENAME} holds")


def _get_max_element_count(directory: Path) -> int:
    """Return the limit on a network's size. It is loose, because T5's config also describes a decoder."""
    return 2 * _require_weights(directory).stat().st_size


def _require_weights(directory: Path) -> Path:
    if not (path := directory / WEIGHTS_FILENAME).is_file():
        raise ValueError(f"there is no {path}, and pickled weights are never loaded")
    return path


def read_config(path: Path, default: Any = None, max_bytes: int = MAX_CONFIG_BYTES) -> Any:
    """Return the JSON value in `path`, or `default` if that is given and the file is missing."""
    if not path.is_file():
        if default is None:
            raise ValueError(f"there is no {path}")
        return default
    if path.stat().st_size > max_bytes:
        raise ValueError(f"{path.name} is too large for a config")
    return json.loads(path.read_bytes())


def _iter_items(node: Any) -> Iterator[tuple[str, Any]]:
    """Yield every key and its value, at any depth of `node`."""
    if isinstance(node, dict):
        yield from node.items()
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _iter_items(child)
