import pytest
import torch
import torch.nn.functional as F

from hdgan.models import tiled_convolution
from hdgan.models.convolution import Conv2d, Conv3x3, UpsampleConv, select_tiling
from hdgan.models.padding import REFLECT, REPLICATE
from hdgan.models.tiled_convolution import WINOGRAD, WINOGRAD_UPSAMPLE, Tiling, convolve_tiled, transform_weight

TILINGS = [WINOGRAD, WINOGRAD_UPSAMPLE, Tiling(3, 1, 1), Tiling(3, 2, 1), Tiling(5, 1, 1, padding=0)]


@pytest.fixture(params=[2, 7, 256])
def _tiles_per_block(request, monkeypatch):
    """Bands of one image, uneven groups of images, and a single block."""
    monkeypatch.setattr(tiled_convolution, "TILES_PER_BLOCK", request.param)
    monkeypatch.setattr(tiled_convolution, "_list_blocks", tiled_convolution._list_blocks.__wrapped__)


@pytest.mark.usefixtures("_tiles_per_block")
@pytest.mark.parametrize("reflects", [False, True])
@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize(("height", "width"), [(8, 8), (12, 8)])
def test_convolve_tiled_matches_conv2d_and_its_gradients(tiling, reflects, height, width):
    torch.manual_seed(0)
    upsamples, kernel_size = tiling == WINOGRAD_UPSAMPLE, 3 if tiling.padding else 5
    shapes = (3, 4, height, width), (5, 4, kernel_size, kernel_size), (5,)
    x, weight, bias = inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    padded = F.pad(
        F.interpolate(x, scale_factor=2) if upsamples else x,
        [tiling.padding] * 4,
        "reflect" if reflects else "constant",
    )
    expected = F.conv2d(padded, weight, bias, stride=tiling.stride if tiling.output_size == 1 else 1)

    inset = (REPLICATE if upsamples else REFLECT) if reflects else None
    actual = convolve_tiled(x, transform_weight(weight, tiling), bias, tiling, inset)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (actual, expected)), rtol=0, atol=1e-10)


@pytest.mark.parametrize("layer_type", [Conv3x3, UpsampleConv])
def test_winograd_error_in_fp32_is_small(layer_type):
    torch.manual_seed(0)
    conv, x = layer_type(128, 128, "reflect"), torch.randn(1, 128, 8, 8)
    assert select_tiling(conv, x, 1, conv.upsamples) in (WINOGRAD, WINOGRAD_UPSAMPLE)
    actual = conv(x)
    expected = conv.double().to_standard_layers()(x.double())
    assert (actual - expected).abs().max() < 2e-5 * expected.abs().max()


def test_select_tiling_leaves_reduced_precision_to_the_library():
    conv, x = Conv2d(128, 128, 3, padding=1), torch.zeros(1, 128, 8, 8)
    assert select_tiling(conv, x, 1) == WINOGRAD
    assert select_tiling(conv, x.bfloat16(), 1) is None
    with torch.autocast("cpu", torch.bfloat16):
        assert select_tiling(conv, x, 1) is None


def test_conv2d_with_a_frozen_weight_gives_the_input_gradient():
    conv = Conv2d(64, 64, 3, 2, 1).double().requires_grad_(False)
    x = torch.randn(2, 64, 7, 7, dtype=torch.float64, requires_grad=True)
    outputs = conv(x), F.conv2d(x, conv.weight, conv.bias, 2, 1)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in outputs))


@pytest.mark.parametrize("tiling", [WINOGRAD, Tiling(3, 2, 1)])
def test_convolve_tiled_supports_a_gradient_penalty(tiling):
    x, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 4, 8, 8), (5, 4, 3, 3)))
    outputs = (
        convolve_tiled(x, transform_weight(weight, tiling), None, tiling, None),
        F.conv2d(x, weight, stride=tiling.stride if tiling.output_size == 1 else 1, padding=1),
    )
    penalties = (torch.autograd.grad(y.tanh().sum(), x, create_graph=True)[0].square().sum() for y in outputs)
    torch.testing.assert_close(*(torch.autograd.grad(penalty, (x, weight)) for penalty in penalties))


@pytest.mark.slow
def test_compiled_layers_with_different_tilings_match_eager_mode():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(UpsampleConv(128, 128, "zeros"), Conv3x3(128, 128, "zeros"), Conv2d(128, 128, 3, 2, 1))
    x = torch.randn(1, 128, 4, 4, requires_grad=True)
    torch.compiler.reset()
    tiled_convolution._get_transforms.cache_clear()  # As in a new process.
    outputs = torch.compile(layers, backend="aot_eager", dynamic=False)(x), layers(x)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [x, *layers.parameters()]) for y in outputs))
