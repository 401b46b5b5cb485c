"""The start of a new run: statistics fitted to the data, and the weights of a source model."""

import torch

from hdgan.data.sampler import BatchSampler
from hdgan.inference.serialization import CONFIG_FILENAME, ModelDirectory, resolve_model_path
from hdgan.models.base import BaseGenerator
from hdgan.models.conditioning import ConditioningAugmentation, EmbeddingNormalizer
from hdgan.training.config import RunConfig
from hdgan.training.critic_groups import get_critic_groups
from hdgan.training.run import RunDirectory
from hdgan.training.trainer import Trainer

MAX_NORMALIZER_CAPTIONS = 4096


def initialize_networks(trainer: Trainer, sampler: BatchSampler, source: BaseGenerator | None) -> None:
    """Fit the networks' fixed statistics to the training set, and copy the weights of `source`."""
    generator, discriminator, config = trainer.generator, trainer.discriminator, trainer.config
    embeddings = sampler.embeddings[:: 1 + len(sampler.embeddings) // MAX_NORMALIZER_CAPTIONS]
    for layer in (*generator.modules(), *discriminator.modules()):
        if isinstance(layer, EmbeddingNormalizer):
            layer.fit(torch.tensor(embeddings, dtype=torch.float32))
    for group in get_critic_groups(config) if config.recipe.standardise_features else ():
        batches = trainer.iter_calibration_batches(sampler, config.recipe.normalizer_images)
        with torch.no_grad():
            inputs = [trainer.preprocessor(b.real_images, b.real_augment_samples, (), (group,)) for b in batches]
        for name in group.names:
            discriminator.critics[name].normalizer.fit(torch.cat([real.features[name] for real in inputs]))

    # No BatchNorm follows an output layer, so a wide one would start saturated. A tied weight is scaled once.
    networks = generator, *discriminator.nested.values()
    for weight in {weight for network in networks for weight in network.list_output_weights()}:
        weight.data.mul_(config.conv_lr_scale)
    for layer in generator.modules():
        if isinstance(layer, ConditioningAugmentation):
            layer.scale_mean_weights(config.recipe.code_init_gain)
    if source:
        generator.load_state_dict(generator.state_dict() | source.state_dict())
    if trainer.ema:
        trainer.ema.generator.load_state_dict(generator.state_dict())


def find_source_model(config: RunConfig, run: RunDirectory) -> ModelDirectory | None:
    """Return the model whose text encoder the run must keep: its own, or the one that it starts from."""
    if (run / "model" / CONFIG_FILENAME).exists():
        return ModelDirectory(run / "model")
    return ModelDirectory(resolve_model_path(config.init.model)) if config.init.model else None
