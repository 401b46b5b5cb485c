"""Inference commands on a model whose generator is registered by a plugin."""

import json
import subprocess
import urllib.request
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import hdgan
from hdgan.inference.grids import to_data_url
from hdgan.inference.serialization import save_model
from hdgan.models.registry import build_generator
from hdgan.runtime.plugins import load_plugins
from hdgan.text.registry import TEXT_ENCODERS
from tests.helpers import make_cli_command, to_array
from tests.inference.helpers import read_images, start_server

# The generator has settings, tied weights, an integer matrix, a non-persistent buffer and an expanded output.
PLUGIN_SOURCE = """
import torch
from torch import nn

from hdgan.models.base import BaseGenerator
from hdgan.models.registry import register_generator
from hdgan.runtime.settings import Settings
from hdgan.text.encoder import TextEncoder
from hdgan.text.registry import register_text_encoder


@register_text_encoder("caption_length")
class CaptionLengthEncoder(TextEncoder):
    dim = 256

    def encode_batch(self, captions):
        return torch.tensor([[len(caption) / 100] * self.dim for caption in captions])


class FlatColorSettings(Settings):
    hidden_dim: int = 4


@register_generator("flat_color", settings=FlatColorSettings)
class FlatColorGenerator(BaseGenerator):
    def __init__(self, config, text_dim, settings):
        super().__init__(config, text_dim)
        self.input_layer = nn.Linear(text_dim + self.noise_dim, settings.hidden_dim)
        self.heads = nn.ModuleList([nn.Linear(settings.hidden_dim, 3)] * len(config.scales))
        self.register_buffer("divisor", torch.tensor([[100_000]]))
        self.register_buffer("gain", torch.tensor(200_000.0), persistent=False)

    def forward(self, text_embedding, noise, top_scale=None):
        hidden = self.input_layer(torch.cat([text_embedding, noise], dim=1)) * self.gain / self.divisor
        images = [
            head(hidden).tanh()[..., None, None].expand(-1, -1, scale, scale)
            for head, scale in zip(self.heads, self.config.scales)
        ]
        return images, hidden.new_zeros(())
"""


@pytest.fixture(scope="module")
def plugin_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "flat_color_plugin.py"
    path.write_text(PLUGIN_SOURCE)
    return path


@pytest.fixture(scope="module")
def model(trained_run, plugin_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hdgan.runtime.plugins._loaded_sources", {})  # Later tests' subprocesses must not load it.
        load_plugins([plugin_path])
        model = hdgan.load(trained_run)
        config = model.generator.config.model_copy(update={"generator": "flat_color"})
        model.generator = build_generator(config, model.encoder.dim, {"flat_color": {"hidden_dim": 7}})
        yield model


@pytest.fixture(scope="module")
def model_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    save_model(model, directory)
    return directory


def test_generate_uses_plugin_generator(model, model_directory, plugin_path, run_cli, tmp_path):
    run_cli("generate", model_directory, "red", "-n", 3, "--side-outputs", "--plugin", plugin_path, "--out", tmp_path)
    expected = to_array(model.generate("red", n=3))
    assert expected.std(axis=0).mean() > 1
    np.testing.assert_equal(read_images(tmp_path), expected)
    np.testing.assert_equal(read_images(tmp_path / "side_outputs/8"), expected[:, :8, :8])


def test_interpolate_uses_plugin_generator(model, model_directory, plugin_path, run_cli, tmp_path):
    run_cli("interpolate", model_directory, "red", "blue", "--plugin", plugin_path, "--out", tmp_path / "grid.png")
    first_frame = to_array([Image.open(tmp_path / "grid.png")])[:, :, :16]
    assert abs(first_frame - to_array(model.generate("red"))).max() <= 1


def test_serve_uses_plugin_generator(model, model_directory, plugin_path):
    pytest.importorskip("hdgan.inference.playground")
    with start_server(model_directory, "--plugin", plugin_path) as url:
        body, headers = json.dumps({"caption": "red", "n": 1}).encode(), {"Content-Type": "application/json"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(f"{url}/generate", body, headers), timeout=60) as response:
            (side_outputs,) = json.load(response)["samples"]
    assert side_outputs[-1]["url"] == to_data_url(model.generate("red")[0])


def test_export_names_the_plugin_in_the_model_card(model, model_directory, plugin_path, run_cli, tmp_path):
    run_cli("export", model_directory, "--half", "--plugin", plugin_path, "--out", tmp_path)
    model_card = (tmp_path / "README.md").read_text()
    assert "The generator `flat_color` requires the plugin `flat_color_plugin`" in model_card
    assert 'hdgan generate MODEL "a caption" --plugin flat_color_plugin -n 8' in model_card
    assert str(plugin_path.parent) not in model_card
    assert abs(to_array(hdgan.load(tmp_path).generate("red")) - to_array(model.generate("red"))).max() <= 1


def test_export_names_the_plugin_of_the_text_encoder(model, run_cli, tmp_path):
    model = replace(model, encoder=TEXT_ENCODERS["caption_length"](model.hardware))
    save_model(model, tmp_path / "model")
    run_cli("export", tmp_path / "model", "--out", tmp_path / "exported")
    model_card = (tmp_path / "exported/README.md").read_text()
    assert "The text encoder `caption_length` requires the plugin `flat_color_plugin`" in model_card
    assert '"a caption" --plugin flat_color_plugin -n 8' in model_card
    np.testing.assert_equal(
        to_array(hdgan.load(tmp_path / "exported").generate("red")), to_array(model.generate("red"))
    )


def test_export_names_no_plugin_for_builtin_generator(trained_run, run_cli, tmp_path):
    run_cli("export", trained_run, "--out", tmp_path)
    assert "plugin" not in (tmp_path / "README.md").read_text()


def test_export_onnx_uses_plugin_generator(model, model_directory, plugin_path, run_cli, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run_cli("export", model_directory, "--plugin", plugin_path, "--out", tmp_path / "model.onnx")
    inputs = {"text": model.encode("red").numpy(), "noise": model.sample_noise(0, range(1)).numpy()}
    (images,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["image_16"], inputs)
    assert abs((images.transpose(0, 2, 3, 1) + 1) * 127.5 - to_array(model.generate("red"))).max() <= 0.6


def test_export_onnx_rejects_untraceable_generator(model, model_directory, run_cli, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(type(model.generator), "forward", lambda self, text_embedding, noise: noise.numpy().sum())
    message = run_cli("export", model_directory, "--out", tmp_path / "model.onnx", expect_error=True)
    assert "cannot export the generator 'flat_color'" in message
    assert not list(tmp_path.iterdir())


def test_generate_names_unregistered_generator(model_directory, tmp_path):
    command = make_cli_command("generate", model_directory, "red", "--out", tmp_path / "images")
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 1
    assert process.stderr.startswith(f"Error: {model_directory / 'config.json'}: there is no generator 'flat_color'")
    assert "--plugin" in process.stderr
    assert not list(tmp_path.iterdir())
