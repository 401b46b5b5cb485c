"""Readers of generated files, a playground server, and state dicts with the keys of the HDGAN authors' files."""

import json
from contextlib import contextmanager

from PIL import Image
from torch import nn

from tests.helpers import start_cli_process, to_array


def read_manifest(directory):
    return [json.loads(line) for line in (directory / "manifest.jsonl").read_text().splitlines()]


def read_images(directory):
    """Return the PNG files in `directory` as an N x S x S x 3 array, sorted by name."""
    return to_array(Image.open(path) for path in sorted(directory.glob("*.png")))


@contextmanager
def start_server(*arguments):
    """Run `hdgan serve` on a free loopback port, and yield its URL."""
    with start_cli_process("serve", *arguments, "--port", 0) as server:
        try:
            url = server.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), url or server.stderr.read()
            yield url
        finally:
            server.kill()


def get_block_layers_by_key(prefix, block):
    return {
        f"{prefix}.res_block.{name}": block[index] for name, index in (("0.1", 0), ("0.2", 1), ("1.1", 3), ("1.2", 4))
    }


def make_official_state_dict(baseline_generator, second_stage=None):
    """Return the weights of a `baseline.Generator` and an optional 512 px stage, under the authors' keys."""
    layers = {
        "condEmbedding.linear": baseline_generator.condition,
        **{f"vec_to_tensor.out.{index}": baseline_generator.stem[index] for index in (0, 1)},
    }
    layers |= get_block_layers_by_key("scale_4.0", baseline_generator.stages["4"])
    for size in (8, 16, 32, 64, 128, 256):
        stage = baseline_generator.stages[str(size)]
        if size not in (16, 64):
            layers |= {f"scale_{size}.1.1": stage[1], f"scale_{size}.1.2": stage[2]}
        layers |= get_block_layers_by_key(f"scale_{size}.{1 if size in (16, 64) else 2}", stage[-1])
    layers |= {f"tensor_to_img_{size}.1": head for size, head in baseline_generator.heads.items()}
    if second_stage:
        layers = {f"generator_256.{key}": layer for key, layer in layers.items()}
        layers |= get_block_layers_by_key("scale_512.0", second_stage[0]) | get_block_layers_by_key(
            "scale_512.1", second_stage[1]
        )
        layers |= {
            "scale_512.3.1": second_stage[3],
            "scale_512.3.2": second_stage[4],
            "tensor_to_img_512.1": second_stage[6],
        }
    return {f"{key}.{name}": value for key, layer in layers.items() for name, value in layer.state_dict().items()}


def randomize_weights(network):
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.xavier_normal_(layer.weight)
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor, mean in ((layer.weight, 1), (layer.bias, 0), (layer.running_mean, 0), (layer.running_var, 1)):
                nn.init.normal_(tensor, mean, 0.1)
    return network.eval().requires_grad_(False)
