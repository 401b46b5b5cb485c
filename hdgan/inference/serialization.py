"""Saving and loading a model directory: config.json, model.safetensors and the text encoder's files, but no code."""

import glob
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch.overrides import TorchFunctionMode

from hdgan.data.config import FORMAT_1_DATA, DataConfig
from hdgan.data.dataset import NO_HASHES
from hdgan.inference.output_directory import OutputDirectory
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.models.base import BaseGenerator
from hdgan.models.config import ModelConfig
from hdgan.models.generator import Generator
from hdgan.models.migration import FORMAT_1_MODEL, FORMAT_2_LAYER_NAMES, FORMAT_2_MODEL, rename_state_keys
from hdgan.models.registry import GENERATORS, build_generator
from hdgan.runtime.errors import UserError, summarize_error
from hdgan.runtime.files import atomic_write, read_json, write_json, write_text
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.hub import download_repository
from hdgan.runtime.settings import Settings
from hdgan.text.encoder import TextEncoder
from hdgan.text.registry import load_encoder

MODEL_FORMAT = 3
CONFIG_FILENAME, WEIGHTS_FILENAME = "config.json", "model.safetensors"
TRAINING_HASHES_FILENAME = "training_images.safetensors"
PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "pretrained"


class ModelMetadata(Settings):
    """The contents of config.json."""

    format: int
    model: ModelConfig
    text_dim: Annotated[int, Field(ge=1, le=65536)]
    text: dict[str, Any]
    data: DataConfig
    trained_against: tuple[str, ...]
    plugins: dict[str, dict[str, Any]] = Field(default_factory=dict)  # The settings of a plugin's generator.


def save_model(model: TextToImagePipeline, directory: Path, half: bool = False) -> None:
    """Write `model` to `directory`, or replace the weights of an earlier model of the same run there.

    Each file is written atomically. With `half`, weight matrices are stored in float16. They load as float32.
    """
    weights = {}
    for name, tensor in model.generator.state_dict().items():
        dtype = torch.float16 if half and tensor.is_floating_point() and tensor.ndim > 1 else tensor.dtype
        # A copy, because safetensors rejects tied weights.
        weights[name] = tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    with atomic_write(directory / WEIGHTS_FILENAME) as temporary_path:
        temporary_path.write_bytes(save(weights))
    if not (directory / CONFIG_FILENAME).exists():
        if len(model.training_hashes):
            with atomic_write(directory / TRAINING_HASHES_FILENAME) as temporary_path:
                temporary_path.write_bytes(save({"hashes": torch.tensor(model.training_hashes)}))
        metadata = ModelMetadata(
            format=MODEL_FORMAT,
            model=model.generator.config,
            text_dim=model.generator.text_dim,
            text=model.encoder.save(directory),
            data=model.data.model_copy(update={"path": None}),
            trained_against=model.trained_against,
            plugins=model.generator.plugin_settings,
        )
        write_json(directory / CONFIG_FILENAME, metadata.model_dump(mode="json"))


def create_model_directory(
    model: TextToImagePipeline,
    output_directory: OutputDirectory,
    half: bool = False,
    format_model_card: Callable[[ModelMetadata], str] | None = None,
) -> None:
    """Save `model` as a new model directory. config.json appears last, so an unfinished directory does not load."""
    with output_directory.open():
        staging_directory = output_directory.staging_directory
        save_model(model, staging_directory, half)
        if format_model_card:
            write_text(staging_directory / "README.md", format_model_card(ModelDirectory(staging_directory).metadata))
        paths = (path.relative_to(staging_directory) for path in staging_directory.rglob("*") if path.is_file())
        names = sorted(map(Path.as_posix, paths), key=lambda name: name == CONFIG_FILENAME)
        output_directory.declare_outputs(list(map(glob.escape, names)))
        for name in names:
            output_directory.commit_file(staging_directory / name, name)


class _SkipInitialization(TorchFunctionMode):
    """Skips the functions of `torch.nn.init`. On the meta device they fill nothing, but import SymPy."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})


def build_meta_generator(config: ModelConfig, text_dim: int) -> Generator:
    """Return the built-in generator on the meta device, so that an oversized `config` allocates no memory."""
    with torch.device("meta"), _SkipInitialization():
        return Generator(config, text_dim)


class ModelDirectory:
    """A stored model, whose components can be loaded separately."""

    def __init__(self, path: Path) -> None:
        values = read_json(path / CONFIG_FILENAME)
        if values.get("format") not in range(1, MODEL_FORMAT + 1):
            raise UserError(
                f"{path} is not an hdgan model of format 1 to {MODEL_FORMAT}. If a newer hdgan wrote it, upgrade."
            )
        if values["format"] == 1 and isinstance(values.get("model"), dict):
            values["model"] = FORMAT_1_MODEL | values["model"]
        if values["format"] <= 2 and isinstance(values.get("model"), dict):
            values["model"] = FORMAT_2_MODEL | values["model"]
        if values["format"] == 1 and isinstance(values.get("data"), dict):
            values["data"] = FORMAT_1_DATA | values["data"]
        self.path, self.metadata = path, ModelMetadata.parse(values, path / CONFIG_FILENAME)

    def load_generator(self) -> BaseGenerator:
        metadata = self.metadata
        if is_builtin := GENERATORS.require(metadata.model.generator, self.path / CONFIG_FILENAME) is Generator:
            generator: BaseGenerator = build_meta_generator(metadata.model, metadata.text_dim)
        else:
            # Not on the meta device: a plugin's generator can have tensors outside its state dict.
            with torch.random.fork_rng(devices=[]):
                generator = build_generator(metadata.model, metadata.text_dim, metadata.plugins)
        try:
            # Not memory-mapped: on Windows, a run in progress could not replace a mapped file.
            state = load((self.path / WEIGHTS_FILENAME).read_bytes())
            # A resumed older run writes current keys beside its original config.json. They map to themselves.
            new_names = FORMAT_2_LAYER_NAMES if metadata.format <= 2 else {}
            generator.load_state_dict(rename_state_keys(state, new_names), assign=is_builtin)
        except (SafetensorError, RuntimeError) as error:
            raise UserError(
                f"{self.path / WEIGHTS_FILENAME} is damaged, or does not fit {CONFIG_FILENAME}: "
                f"{summarize_error(error)}"
            ) from None
        return generator.float()

    def load_training_hashes(self) -> np.ndarray:
        """Return the content hashes of the training images. Format 1 and imported models record none."""
        if not (path := self.path / TRAINING_HASHES_FILENAME).exists():
            return NO_HASHES
        try:
            return load(path.read_bytes())["hashes"].numpy().astype(np.uint64, casting="no").ravel()
        except (SafetensorError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged: {summarize_error(error)}. Get a complete copy of the model.") from None

    def load_encoder(self, hardware: Hardware) -> TextEncoder:
        return load_encoder(self.metadata.text, self.path, hardware)


def load_model(source: str | Path, hardware: Hardware) -> TextToImagePipeline:
    directory = ModelDirectory(resolve_model_path(source))
    return TextToImagePipeline(
        directory.load_generator(),
        directory.load_encoder(hardware),
        hardware,
        directory.metadata.data,
        directory.metadata.trained_against,
        directory.load_training_hashes(),
    )


def list_pretrained_models() -> list[str]:
    """Return the names of the shipped models: the model directories in `PRETRAINED_DIRECTORY`."""
    return sorted(path.parent.name for path in PRETRAINED_DIRECTORY.glob(f"*/{CONFIG_FILENAME}"))


def resolve_model_path(source: str | Path) -> Path:
    """Return the model directory of `source`: a run directory, a model directory, a shipped model or a Hub name."""
    path = Path(source).expanduser()
    # `runs/typo` has the form of a Hub name too, but is a mistyped path if `runs` exists.
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) and not path.parent.exists():
        try:
            path = download_repository(source)
        except UserError as error:
            raise UserError(f"There is no directory {source}. {error}") from None
    for directory in (path / "model", path):
        if (directory / CONFIG_FILENAME).is_file():
            return directory
    if (path / "config.yaml").is_file():
        raise UserError(f"The run in {path} has no model yet. It is written with the first checkpoint.")
    if source in (pretrained_names := list_pretrained_models()):
        return PRETRAINED_DIRECTORY / source
    reason = f"it has no {CONFIG_FILENAME}" if path.exists() else "it does not exist"
    raise UserError(
        f"{path} is not a model: {reason}. Pass a run directory, a model directory, a Hub name, or a shipped model "
        f"({', '.join(pretrained_names)})."
    )
