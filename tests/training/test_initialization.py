import numpy as np
import torch

from hdgan.data.config import DataConfig
from hdgan.data.prepare import prepare_dataset
from hdgan.data.sampler import BatchSampler
from hdgan.training.critic_groups import get_critic_groups
from hdgan.training.initialization import initialize_networks
from tests.helpers import NESTED_OVERRIDES, TEXT_DIM, make_trainer


def test_initialize_networks_fits_statistics_and_scales_weights(patch_dataset):
    trainer = make_trainer(*NESTED_OVERRIDES, "recipe.full_rate_width=64", "recipe.code_init_gain=4")
    generator, discriminator = trainer.generator, trainer.discriminator
    split = prepare_dataset(DataConfig(path=str(patch_dataset)), 32).train
    embeddings = np.random.default_rng(0).normal(3, 7, (len(split.captions), TEXT_DIM)).astype(np.float32)
    sampler = BatchSampler(split, embeddings, 4, 32, True, 1, generator.noise_dim, seed=0)
    head, condition = generator.heads["16"].weight, generator.condition.linear.weight
    initial_head, (initial_mean, initial_log_std) = head.detach().clone(), condition.detach().clone().chunk(2)
    initialize_networks(trainer, sampler, source=None)

    torch.testing.assert_close(head, initial_head / 4)
    torch.testing.assert_close(condition, torch.cat([4 * initial_mean, initial_log_std]))
    torch.testing.assert_close(trainer.ema.generator.state_dict(), generator.state_dict())
    for normalizer in (generator.text_normalizer, discriminator.text_normalizer):
        normalized = normalizer(torch.from_numpy(embeddings)).numpy()
        np.testing.assert_allclose(normalized.mean(0), 0, atol=1e-5)
        np.testing.assert_allclose(normalized.std(0, ddof=1).mean(), 0.5, rtol=1e-5)

    groups, batches = get_critic_groups(trainer.config), trainer.iter_calibration_batches(sampler, 8)
    inputs = [trainer.preprocessor(batch.real_images, batch.real_augment_samples, (), groups) for batch in batches]
    for name, critic in discriminator.critics.items():
        std, mean = torch.std_mean(critic.normalizer(torch.cat([real.features[name] for real in inputs])), (0, 2, 3))
        assert mean.abs().max() < 1e-3
        assert 0.7 < std.median() < 1
