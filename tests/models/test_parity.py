"""The tuned networks and step against the plain ones in benchmarks/baseline.py, in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks import baseline
from hdgan.data.sampler import Batch
from hdgan.models.discriminator import Discriminator
from hdgan.models.generator import Generator
from hdgan.runtime.distributed import DistributedContext
from hdgan.runtime.hardware import Hardware
from hdgan.training.trainer import Trainer
from tests.helpers import get_settings, make_config, record_gradients


def make_paper_config(*overrides):
    return make_config("model=paper", "recipe=paper", "train.max_steps=1", *overrides)


def pair_parameters(tuned, reference):
    """Return the corresponding parameters of two networks. Only the order of a discriminator's heads differs."""
    if isinstance(reference, baseline.Discriminator):
        reference = torch.nn.ModuleList(
            [reference.encoder, reference.downsample, reference.local, reference.text, reference.pair]
        )
    return list(zip(tuned.parameters(), reference.parameters(), strict=True))


def assert_close(tuned, reference):
    torch.testing.assert_close(tuned, reference, rtol=1e-7, atol=1e-9)


def test_paper_model_has_the_official_parameter_counts():
    model = make_paper_config().model
    with torch.device("meta"):
        generator, discriminators = (
            Generator(model, 1024),
            [Discriminator(model, scale, 1024) for scale in model.scales],
        )
    assert sum(p.numel() for p in generator.parameters()) == 41_378_496
    assert sum(p.numel() for discriminator in discriminators for p in discriminator.parameters()) == 25_693_606


@pytest.mark.parametrize("width", [64, pytest.param(1024, marks=pytest.mark.slow)])
def test_trainer_matches_the_baseline_images_logits_losses_and_gradients(width):
    torch.manual_seed(0)
    trainer = Trainer(
        make_paper_config(f"model.width={width}"), 1024, Hardware.resolve("cpu", "fp32"), DistributedContext()
    )
    generator, discriminators = trainer.generator.double(), list(trainer.discriminator.double().nested.values())
    baseline_generator = baseline.Generator(width).double()
    baseline_discriminators = [baseline.Discriminator(scale).double() for scale in baseline.SCALES]
    generator_pairs = pair_parameters(generator, baseline_generator)
    discriminator_pairs = [
        pair
        for networks in zip(discriminators, baseline_discriminators, strict=True)
        for pair in pair_parameters(*networks)
    ]
    for tuned, reference in generator_pairs + discriminator_pairs:
        assert tuned.shape == reference.shape
        reference.data.copy_(tuned.data)

    pixels = np.random.default_rng(0).integers(256, size=(3, 256, 256, 3), dtype=np.uint8)
    text_embedding, eps, z = (torch.randn(3, size, dtype=torch.float64) for size in (1024, 128, 100))
    text_embedding, noise = text_embedding * 0.2, torch.cat([eps, z], dim=1)
    top = torch.from_numpy(pixels).permute(0, 3, 1, 2).double() / 127.5 - 1
    reals = [F.interpolate(top, scale, mode="area") for scale in baseline.SCALES]

    fakes, kl = baseline_generator(text_embedding, z, eps)
    with torch.no_grad():
        assert_close(generator(text_embedding, noise), (fakes, kl))
        for discriminator, baseline_discriminator, real in zip(
            discriminators, baseline_discriminators, reals, strict=True
        ):
            local, pair = discriminator(real, text_embedding)
            assert_close((pair, local), baseline_discriminator(real, text_embedding))

    # The baseline rolls the images to form mismatched pairs. The trainer's equivalent is to roll the embeddings back.
    scale_inputs = zip(baseline_discriminators, reals, fakes, strict=True)
    expected_discriminator_loss = sum(
        baseline.discriminator_loss(network, real, real.roll(1, 0), fake.detach(), text_embedding)
        for network, real, fake in scale_inputs
    )
    fake_logits = [
        logits
        for baseline_discriminator, fake in zip(baseline_discriminators, fakes, strict=True)
        for logits in baseline_discriminator(fake, text_embedding)
    ]
    expected_generator_loss = 4 * kl + sum(baseline.least_squares_loss(logits, 1) for logits in fake_logits)
    expected = [
        *torch.autograd.grad(expected_discriminator_loss, [reference for _, reference in discriminator_pairs]),
        *torch.autograd.grad(expected_generator_loss, [reference for _, reference in generator_pairs]),
    ]

    actual = record_gradients(trainer)
    losses = trainer.step(
        Batch(pixels, text_embedding.numpy(), text_embedding.roll(-1, 0).numpy(), noise.numpy(), np.zeros((3, 4))),
        get_settings(trainer, learning_rate=0),
    )
    assert_close(
        sum(loss for name, loss in losses.items() if name.startswith("d_")), expected_discriminator_loss.detach()
    )
    assert_close(sum(loss for name, loss in losses.items() if name.startswith("g_")), expected_generator_loss.detach())
    assert_close(actual, expected)


@pytest.fixture(autouse=True)
def _use_float64_losses(monkeypatch):
    """The baseline rounds logits to float32, which would hide differences below that."""
    monkeypatch.setattr(baseline, "least_squares_loss", lambda logits, target: (logits - target).square().mean())
