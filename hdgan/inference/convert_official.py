"""Converting the generators that HDGAN's authors published: state dicts named G_epochN.pth."""

import pickle
import warnings
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from hdgan.data.config import DataConfig
from hdgan.inference.legacy_torch_load import load_legacy_state_dict
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.inference.serialization import build_meta_generator
from hdgan.models.config import BASE_RESOLUTION, ModelConfig
from hdgan.models.generator import Generator
from hdgan.models.layers import StretchingLayer
from hdgan.runtime.cache import compute_hash
from hdgan.runtime.compose import CONFIG_DIRECTORY
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import read_yaml
from hdgan.runtime.hardware import Hardware
from hdgan.text.encoder import MAX_DIM
from hdgan.text.precomputed import PrecomputedEncoder

FIRST_STAGE_PREFIX = "generator_256."  # A 512 px model's keys for its 256 px stage start with it.
BATCH_COUNT_BUFFER = "num_batches_tracked"  # Files from PyTorch 0.3 lack it, and inference does not use it.
DEVICE_BUFFERS = ("device_id", "condEmbedding.device_id")  # Buffers in early files that only record the GPU.


def convert_official_checkpoint(path: Path) -> TextToImagePipeline:
    """Return the model in the file `path`, whose keys and shapes must all match.

    The model takes char-CNN-RNN embeddings. The file does not contain their encoder.
    """
    source_state = _read_state_dict(path)
    prefix = FIRST_STAGE_PREFIX if any(key.startswith(FIRST_STAGE_PREFIX) for key in source_state) else ""
    config, text_dim = _infer_config(source_state, prefix, path)
    generator = build_meta_generator(config, text_dim)
    source_layer_names, converted_state = dict(_iter_layer_names(generator, prefix)), {}
    for key, expected in generator.state_dict().items():
        layer_name, _, tensor_name = key.rpartition(".")
        source_key = f"{source_layer_names[layer_name]}.{tensor_name}"
        if tensor_name == BATCH_COUNT_BUFFER:
            converted_state[key] = torch.tensor(0)
        elif source_key not in source_state:
            raise UserError(f"{path} is not a complete HDGAN generator: it lacks {source_key}.")
        else:
            converted_state[key] = _convert_tensor(source_state.pop(source_key), expected.shape, source_key, path)
    if source_state:
        raise UserError(f"{path} contains {next(iter(source_state))!r:.100}, which HDGAN's generator does not have.")
    generator.load_state_dict(converted_state, assign=True)
    encoder = PrecomputedEncoder(text_dim, compute_hash("char-CNN-RNN"))
    return TextToImagePipeline(generator, encoder, Hardware.resolve("cpu"), DataConfig(fit="squash"))


def _convert_tensor(tensor: Tensor, expected_shape: torch.Size, key: str, path: Path) -> Tensor:
    if tensor.shape != expected_shape:
        raise UserError(f"{path}: {key} has the shape {list(tensor.shape)}; expected {list(expected_shape)}.")
    if not (tensor.is_floating_point() and tensor.layout == torch.strided and tensor.is_cpu):
        raise UserError(f"{path}: {key} is not a dense floating-point tensor.")
    if not (converted := tensor.to(torch.float32, copy=True)).isfinite().all():
        raise UserError(f"{path}: {key} contains values that are not finite.")
    return converted


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the tensors in the file `path`, without DataParallel's prefixes and the buffers that inference ignores."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            is_zip = file.peek().startswith(b"PK")
            state = torch.load(file, map_location="cpu", weights_only=True) if is_zip else load_legacy_state_dict(file)
        except pickle.UnpicklingError:
            raise UserError(f"{path} is corrupt or contains more than tensors, so it was not loaded.") from None
        except Exception:  # The exception type depends on which bytes are corrupt.
            raise UserError(f"{path} is corrupt, or is not a PyTorch file. Download it again.") from None
    if not isinstance(state, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items()
    ):
        raise UserError(f"{path} is not a state dict. Pass one of the authors' G_epochN.pth files.")
    # A view with a stride of 0 can have any shape.
    if (element_count := sum(tensor.numel() for tensor in state.values())) > 4 * path.stat().st_size:
        raise UserError(f"{path} declares {element_count:,} tensor elements, more than a file of its size can store.")
    # DataParallel adds `module.`, around either stage.
    tensors = {key.replace("module.", ""): tensor for key, tensor in state.items()}
    if len(tensors) < len(state):
        raise UserError(f"{path} contains the same layer twice, with and without `module.`.")
    return {
        key: tensor
        for key, tensor in tensors.items()
        if not key.endswith(f".{BATCH_COUNT_BUFFER}") and key.removeprefix(FIRST_STAGE_PREFIX) not in DEVICE_BUFFERS
    }


def _infer_config(state: dict[str, Tensor], prefix: str, path: Path) -> tuple[ModelConfig, int]:
    """Return `model=paper` or `paper512` with the widths, scales and residual block count of `state`, and text_dim."""
    try:
        mean_and_std_dim, text_dim = state[f"{prefix}condEmbedding.linear.weight"].shape
        stem_width, latent_dim = state[f"{prefix}vec_to_tensor.out.0.weight"].shape
    except KeyError, ValueError:
        raise UserError(
            f"{path} is not an HDGAN generator: it lacks the matrices condEmbedding.linear.weight and "
            "vec_to_tensor.out.0.weight. Pass a G_epochN.pth, not a D_epochN.pth."
        ) from None
    if not 1 <= text_dim <= MAX_DIM:
        raise UserError(f"{path} takes text embeddings of {text_dim:,} dimensions; expected 1 to {MAX_DIM:,}.")
    code_dim = mean_and_std_dim // 2
    widths = {"width": stem_width // BASE_RESOLUTION**2, "code_dim": code_dim, "noise_dim": latent_dim - code_dim}
    preset = read_yaml(CONFIG_DIRECTORY / "model" / "paper.yaml")
    # Side outputs are optional: the published COCO generator has none at 128 px.
    *lower_scales, top_scale = preset["scales"]
    scales = [size for size in lower_scales if f"{prefix}tensor_to_img_{size}.1.weight" in state] + [top_scale]
    block_count = next(
        index for index in count(1) if f"{prefix}scale_{BASE_RESOLUTION}.{index}.res_block.0.1.weight" not in state
    )
    config = ModelConfig.parse(preset | widths | {"scales": scales, "res_blocks": block_count}, path)
    return config.with_added_stage() if prefix else config, text_dim


def _iter_layer_names(generator: Generator, first_stage_prefix: str) -> Iterator[tuple[str, str]]:
    """Yield each layer's name in `generator` and in the source, whose stages are Sequentials with upsampling layers."""
    yield "condition.linear", f"{first_stage_prefix}condEmbedding.linear"
    yield from ((f"stem.{index}", f"{first_stage_prefix}vec_to_tensor.out.{index}") for index in (0, 1))
    for size, stage in generator.stages.items():
        prefix, source_index = "" if int(size) in generator.config.grown_at else first_stage_prefix, 0
        yield f"heads.{size}", f"{prefix}tensor_to_img_{size}.1"
        for index, layer in enumerate(stage.children()):
            is_stretching = isinstance(layer, StretchingLayer)
            source_index += is_stretching or bool(layer.upsamples)
            suffixes = {"": ""} if is_stretching else {".conv1": ".res_block.0", ".conv2": ".res_block.1"}
            for suffix, source_suffix in suffixes.items():
                name = f"stages.{size}.{index}{suffix}"
                source_name = f"{prefix}scale_{size}.{source_index}{source_suffix}"
                yield from ((f"{name}.conv", f"{source_name}.1"), (f"{name}.norm", f"{source_name}.2"))
            source_index += 1
