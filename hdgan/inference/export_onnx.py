"""Exporting the generator as an ONNX graph. Requires the `onnx` extra."""

import copy
import warnings
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn

from hdgan.models.base import BaseGenerator
from hdgan.models.convolution import Conv3x3
from hdgan.runtime.errors import UserError, summarize_error
from hdgan.runtime.files import atomic_write, check_output_unused
from hdgan.runtime.progress import suppress_logs

MAX_PIXEL_DIFFERENCE = 1 / 255  # Half of an 8-bit level, for pixels in [-1, 1].


class ExportableGenerator(nn.Module):
    """A copy of `generator` that uses only standard layers, and returns the side outputs without the KL term."""

    def __init__(self, generator: BaseGenerator) -> None:
        super().__init__()
        self.generator = copy.deepcopy(generator)
        for name, layer in list(self.generator.named_modules()):
            if isinstance(layer, Conv3x3):
                self.generator.set_submodule(name, layer.to_standard_layers())

    def forward(self, text_embedding: Tensor, noise: Tensor) -> list[Tensor]:
        return self.generator(text_embedding, noise)[0]


def export_onnx(generator: BaseGenerator, path: Path) -> float:
    """Write a graph from `text` and `noise` to `image_S` at each scale S. Return its maximum pixel error."""
    graph = _serialize_graph(generator)
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    reference = copy.deepcopy(generator).fuse_batch_norm()
    differences = torch.stack([_compute_max_difference(session, reference, batch_size) for batch_size in (1, 3)])
    if not (max_difference := float(differences.max())) <= MAX_PIXEL_DIFFERENCE:  # Also true of NaN.
        raise UserError(f"onnxruntime's images differ from PyTorch's by {max_difference:.2g}, so nothing was written.")
    check_output_unused(path)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(graph)
    return max_difference


def _serialize_graph(generator: BaseGenerator) -> bytes:
    batch_dim = torch.export.Dim("batch")
    try:
        with suppress_logs(), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                ExportableGenerator(generator).eval(),
                tuple(_sample_inputs(generator, batch_size=2).values()),
                input_names=["text", "noise"],
                output_names=[f"image_{scale}" for scale in generator.config.scales],
                dynamic_shapes=({0: batch_dim}, {0: batch_dim}),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch.onnx cannot export the generator {generator.config.generator!r}: "
            f"{summarize_error(error.__cause__ or error)}. Export a model directory instead."
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They contain local file paths.
    return program.model_proto.SerializeToString()


def _sample_inputs(generator: BaseGenerator, batch_size: int) -> dict[str, Tensor]:
    rng = torch.Generator().manual_seed(0)
    embeddings = torch.randn(batch_size, generator.text_dim, generator=rng) / generator.text_dim**0.5
    return {"text": embeddings, "noise": torch.randn(batch_size, generator.noise_dim, generator=rng)}


def _compute_max_difference(session: onnxruntime.InferenceSession, generator: BaseGenerator, batch_size: int) -> Tensor:
    inputs = _sample_inputs(generator, batch_size)
    onnx_images = map(torch.from_numpy, session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()}))
    pairs = zip(generator(*inputs.values())[0], onnx_images, strict=True)
    return torch.stack([(expected - actual).abs().max() for expected, actual in pairs]).max()
