import torch

from tests.helpers import TEXT_DIM, get_settings, make_batch, make_trainer


def test_ema_update_uses_decay(device):
    trainer = make_trainer("recipe.average=0.75", device=device)
    weight = trainer.generator.stem[0].weight
    initial = weight.detach().clone()
    trainer.step(make_batch(), get_settings(trainer, step=1000, learning_rate=0.1))
    torch.testing.assert_close(trainer.ema.generator.stem[0].weight, 0.75 * initial + 0.25 * weight)


def test_ema_copy_has_the_mean_batch_statistics_and_leaves_the_original():
    ema, activations = make_trainer("recipe.average=0.9").ema, []
    ema.generator.stem[1].running_mean.fill_(7)
    ema.generator.stem[0].register_forward_hook(lambda layer, inputs, output: activations.append(output))
    norm = ema.copy_with_updated_batch_norm((torch.randn(4, TEXT_DIM), torch.randn(4, 16)) for _ in range(3)).stem[1]
    torch.testing.assert_close(norm.running_mean, torch.cat(activations).mean(0))
    torch.testing.assert_close(norm.running_var, torch.stack(activations).var(1).mean(0))
    assert (ema.generator.stem[1].running_mean == 7).all()
