import pytest
import torch

from tests.helpers import NESTED_OVERRIDES, compute_gradients, get_settings, make_batch, make_trainer


def test_accumulation_gives_the_mean_of_micro_batch_gradients(device):
    halves = [compute_gradients(make_trainer(device=device), make_batch(half)) for half in (slice(4), slice(4, 8))]
    accumulated = compute_gradients(make_trainer("train.accumulate=2", device=device), make_batch())
    torch.testing.assert_close(accumulated, sum(halves) / 2)


def test_gradient_checkpointing_changes_no_gradient():
    reference, recomputed = (
        make_trainer("model.padding=reflect", f"train.recompute={is_enabled}") for is_enabled in (False, True)
    )
    assert torch.equal(compute_gradients(reference, make_batch()), compute_gradients(recomputed, make_batch()))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_losses_are_close_to_fp32(precision, device):
    expected, actual = (
        {name: loss.cpu() for name, loss in trainer.step(make_batch(), get_settings(trainer)).items()}
        for trainer in (make_trainer(), make_trainer(device=device, precision=precision))
    )
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "size"),
    [
        (["model.padding=reflect", "model.scales=[8]"], 8),
        (
            [
                "recipe=fast",
                "model.scales=[16]",
                "recipe.nested_every=1",
                "recipe.close_up_share=0",
                "recipe.soap_rate=0",
            ],
            16,
        ),
    ],
)
def test_compilation_changes_no_gradient(overrides, size):
    reference, compiled = (make_trainer(*overrides, f"train.compile={is_enabled}") for is_enabled in (False, True))
    batch = make_batch(size=size)
    torch.testing.assert_close(
        compute_gradients(compiled, batch), compute_gradients(reference, batch), rtol=1e-3, atol=1e-4
    )


def test_step_trains_only_the_active_scales(device):
    trainer = make_trainer(*NESTED_OVERRIDES, device=device)
    weights = trainer.generator.heads["32"].weight, trainer.discriminator.critics["critic_7"].text.weight
    initial = [weight.detach().clone() for weight in weights]
    for step, activation_steps in enumerate([(), (1,)]):
        losses = trainer.step(make_batch(size=32), get_settings(trainer, step, activation_steps=activation_steps))
        assert ("g_critic_7" in losses) == bool(activation_steps)
        assert [torch.equal(*pair) for pair in zip(weights, initial, strict=True)] == [not activation_steps] * 2


def test_generator_phase_raises_the_critics_logits():
    trainer = make_trainer(
        "recipe=fast", "recipe.warm_start_steps=0", "recipe.kl_weight=0", "recipe.agreement_weight=0"
    )
    settings, logits = get_settings(trainer), []
    settings = settings._replace(scalars=settings.scalars._replace(discriminator_lr=0, generator_lr=1e-4))
    for critic in trainer.discriminator.critics.values():
        critic.register_forward_hook(lambda critic, inputs, output: logits.append(output[0].mean().item()))
    totals = []
    for _ in range(2):
        trainer.step(make_batch(), settings)
        totals.append(sum(logits[-3:]))
    assert totals[1] > totals[0]


def measure_first_updates(*overrides):
    trainer = make_trainer("recipe=fast", "model.width=64", "recipe.full_rate_head_width=null", *overrides)
    generator, discriminator = trainer.generator, trainer.discriminator
    layers = generator.stages["8"][0].conv, generator.heads["16"], discriminator.nested["16"].pair_head
    weights = [layer.weight for layer in (*layers, generator.stem[0], discriminator.critics["critic_1"].encode[2])]
    initial = [weight.detach().clone() for weight in weights]
    trainer.step(make_batch(), get_settings(trainer, step=4, learning_rate=1e-3))
    return torch.stack(
        [(weight.detach() - initial_weight).norm() for weight, initial_weight in zip(weights, initial, strict=True)]
    )


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("recipe.full_rate_width=128", [1, 1, 1, 1, 1]),
        ("recipe.full_rate_width=32", [0.25, 0.25, 0.25, 1, 1]),
        ("recipe.full_rate_head_width=8", [1, 0.5, 1, 1, 1]),
        ("recipe.soap_rate=7e-3", [2, 1, 1, 1, 2]),
    ],
)
def test_lr_scales_apply_to_their_parameter_groups(override, expected):
    ratios = measure_first_updates(override) / measure_first_updates("recipe.full_rate_width=null")
    assert ratios.tolist() == pytest.approx(expected, rel=0.05)
