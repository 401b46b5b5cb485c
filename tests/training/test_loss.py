import numpy as np
import pytest
import torch

from hdgan.models.critic import FeatureCritic
from hdgan.training.loss import GANLoss, high_frequency_loss, hinge_loss, low_res_color_loss, scale_consistency_loss
from hdgan.training.schedule import Schedule, TrainState
from tests.helpers import make_config


def test_hinge_loss_matches_a_worked_example():
    matched, mismatched, fake = torch.tensor([[2.0, 0.5], [-3.0, 1.0], [0.0, -0.5]])
    assert hinge_loss(matched, mismatched, fake, 0.25).item() == pytest.approx(0.25 + 0.25 * 1 + 0.75 * 0.75)


def test_critic_generator_loss_is_the_negative_mean_logit_with_warmup():
    run_config = make_config("model=large", "train.max_steps=100", "recipe.scale_warmup_steps=40")
    plan, scalars = Schedule(run_config, 10).get_step_settings(TrainState(20, 0, activation_steps=(11,)))
    logits = {f"critic_{number}": torch.tensor([number - 1.0, number + 1.0]) for number in range(1, 8)}
    losses = GANLoss(run_config).compute_generator_losses(logits, plan, scalars)
    assert [loss.item() for loss in losses.values()] == [-1, -2, -3, -4 / 4, -5 / 4, -6 / 4, -7 / 4]


def test_feature_critic_matches_numpy():
    torch.manual_seed(0)
    critic = FeatureCritic(6, downsampling=1, width=8, text_dim=5, spectral_norm=False, normalize=False).double()
    features, text = torch.randn(3, 6, 1, 1).double(), torch.randn(3, 5).double()
    state = {name: tensor.numpy() for name, tensor in critic.state_dict().items()}
    x = features.numpy()[..., 0, 0]
    for layer, tap in (("encode.0", 0), ("encode.2", 1)):  # On one pixel, only the central tap contributes.
        x = x @ state[f"{layer}.weight"][..., tap, tap].T + state[f"{layer}.bias"]
        x = np.maximum(x, 0.2 * x)
    projection = (x * (text.numpy() @ state["text.weight"].T + state["text.bias"])).sum(1) / np.sqrt(8)
    expected = x @ state["local_head.weight"].ravel() + state["local_head.bias"] + projection
    np.testing.assert_allclose(critic(features, text)[0].detach().ravel(), expected)


def test_color_loss_ignores_detail():
    gray, stripes = torch.zeros(1, 3, 8, 8), torch.tensor([1.0, -1.0]).repeat(1, 3, 8, 4)
    assert low_res_color_loss(stripes, gray) == 0
    assert low_res_color_loss(stripes + 0.5, gray) == 0.25


def test_scale_consistency_loss_moves_only_the_lower_output():
    top = torch.rand(2, 3, 8, 8, requires_grad=True)
    lower = (top.detach().view(2, 3, 4, 2, 4, 2).mean((3, 5)) + 0.5).requires_grad_()
    (loss := scale_consistency_loss([lower], top)).backward()
    assert loss.item() == pytest.approx(0.5)
    assert top.grad is None
    assert (lower.grad > 0).all()


def test_high_frequency_loss_penalizes_only_excess_noise():
    real = torch.zeros(4, 3, 64, 64).index_fill(3, torch.arange(20), 1.0)
    noise = 0.05 * torch.randn(real.shape, generator=torch.Generator().manual_seed(0))
    assert high_frequency_loss(real.transpose(2, 3), real) == pytest.approx(0, abs=1e-6)
    assert high_frequency_loss(real, real + noise) == 0
    colored, gray, sharper = (high_frequency_loss(x, real) for x in (real + noise, real + noise[:, :1], 2 * real))
    assert colored > gray > sharper > 0
