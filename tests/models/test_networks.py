import copy

import pytest
import torch
import torch.nn.functional as F

from hdgan.models import convolution
from hdgan.models.config import ModelConfig
from hdgan.models.convolution import Conv3x3, ConvForms, UpsampleConv
from hdgan.models.discriminator import Discriminator
from hdgan.models.generator import Generator
from hdgan.models.layers import ResBlock, StretchingLayer
from hdgan.runtime.errors import UserError


@pytest.fixture(autouse=True)
def _seed_rng():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "forms",
    [ConvForms("edge_corrected", "window_sum"), ConvForms("padded", "transposed"), ConvForms("padded", "plain")],
)
@pytest.mark.parametrize("upsample", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "reflect"])
@pytest.mark.parametrize("shape", [(2, 5, 4, 4), (1, 5, 3, 7), (3, 5, 14, 11)])
def test_convolution_forms_match_standard_layers(upsample, padding, shape, forms, device, monkeypatch):
    monkeypatch.setattr(convolution, "FORMS", {"cpu": forms, "gpu": forms})
    conv = (UpsampleConv if upsample else Conv3x3)(5, 6, padding).to(device, torch.float64)
    x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    upsampled = F.interpolate(x, scale_factor=2) if upsample else x
    expected = F.conv2d(F.pad(upsampled, (1, 1, 1, 1), "reflect" if padding == "reflect" else "constant"), conv.weight)
    actual, output_gradient = conv(x), torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, [x, conv.weight], output_gradient) for y in (actual, expected)))


ARCHITECTURES = [
    {"scales": [8]},
    {"scales": [16, 64], "res_blocks": 2, "local_maps": {64: 13, 16: 5}},
    {"scales": [8, 32], "res_blocks": 0, "halve_at": [16]},
    {"scales": [32], "halve_at": [8, 32], "padding": "reflect"},
    {"scales": [32], "halve_at": [8, 32], "always_stretch": True},
    {"scales": [8, 16, 64], "residual_above": 8},
]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_networks_give_the_output_shapes_of_their_scales(architecture):
    config = ModelConfig(width=32, discriminator_width=16, **architecture)
    generator, text_embedding = Generator(config, 7), torch.randn(2, 7)
    images, _ = generator(text_embedding, torch.randn(2, generator.noise_dim))
    for scale, image in zip(config.scales, images, strict=True):
        assert image.shape == (2, 3, scale, scale)
        local, pair = Discriminator(config, scale, 7)(image, text_embedding)
        map_size = config.local_maps.get(scale, 1)
        assert (local.shape, pair.shape) == ((2, 1, map_size, map_size), (2, 1, 1, 1))


def test_generator_adds_corrections_before_the_tanh():
    generator = Generator(ModelConfig(scales=(8, 16, 32), width=32, residual_above=8), 7).double()
    inputs = torch.randn(2, 7).double(), torch.randn(2, generator.noise_dim).double()
    lowest, middle, _ = generator(*inputs)[0]
    torch.testing.assert_close(middle.atanh(), F.interpolate(lowest.atanh(), scale_factor=2, mode="bilinear"))

    corrections = []
    torch.nn.init.normal_(generator.heads["32"].weight, 0, 0.1)
    generator.heads["32"].register_forward_hook(lambda layer, inputs, output: corrections.append(output))
    top = generator(*inputs)[0][-1]
    torch.testing.assert_close(top.atanh(), F.interpolate(middle.atanh(), 32, mode="bilinear") + corrections[0])


def test_generator_stops_at_top_scale():
    generator = Generator(ModelConfig(scales=(8, 16, 32), width=32), 7)
    inputs = torch.randn(2, 7), torch.randn(2, generator.noise_dim)
    torch.testing.assert_close(generator(*inputs, top_scale=16)[0], generator(*inputs)[0][:2])


@pytest.mark.parametrize(("always_stretch", "stretching_layer_count"), [(False, 2), (True, 3)])
def test_always_stretch_sets_the_stretching_layer_count(always_stretch, stretching_layer_count):
    config = ModelConfig(scales=(32,), width=16, halve_at=(8, 32), always_stretch=always_stretch, res_blocks=2)
    layer_types = [type(layer) for layer in Generator(config, 4).modules()]
    assert (layer_types.count(StretchingLayer), layer_types.count(ResBlock)) == (stretching_layer_count, 8)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_fuse_batch_norm_changes_no_image(architecture):
    generator = Generator(ModelConfig(width=32, **architecture), 7).double()
    inputs = torch.randn(4, 7).double(), torch.randn(4, generator.noise_dim).double()
    for _ in range(30):  # Until the running statistics matter.
        generator(*inputs)
    torch.testing.assert_close(copy.deepcopy(generator).fuse_batch_norm()(*inputs), generator.eval()(*inputs))


@pytest.mark.parametrize(
    ("values", "expected_key"),
    [
        ({"scales": [64, 32]}, "scales"),
        ({"scales": [48]}, "scales"),
        ({"scales": []}, "scales"),
        ({"width": 4}, "width"),
        ({"local_maps": {64: 3}}, "local_maps"),
    ],
)
def test_model_config_error_names_the_invalid_key(values, expected_key):
    with pytest.raises(UserError, match=expected_key):
        ModelConfig.parse(values, "config")
