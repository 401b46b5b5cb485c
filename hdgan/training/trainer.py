"""The networks with their optimizers, and one training step: the D phase, the G phase and the EMA update."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hdgan.data.sampler import Batch, BatchSampler
from hdgan.models.base import BaseGenerator
from hdgan.models.multi_scale import DiscriminatorInput, MultiScaleDiscriminator
from hdgan.models.registry import build_generator
from hdgan.runtime.distributed import DistributedContext
from hdgan.runtime.errors import UserError
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.rng import seed_cpu_rng
from hdgan.training.augment import DiscriminatorPreprocessor, resize_images
from hdgan.training.config import RunConfig
from hdgan.training.critic_groups import get_critic_groups
from hdgan.training.cuda_graphs import CudaGraphRunner, should_use_cuda_graphs
from hdgan.training.ema import GeneratorEMA
from hdgan.training.loss import GANLoss, LossContext, Losses
from hdgan.training.optimizer import build_optimizers
from hdgan.training.schedule import StepPlan, StepScalars, StepSettings

COMPILE_VARIANT_LIMIT = 64  # A compiled module has a variant for each plan and input size.


class MicroBatch(NamedTuple):
    real_images: dict[int, Tensor]  # By scale: N x 3 x S x S in [-1, 1]
    text_embedding: Tensor
    mismatched_embedding: Tensor
    noise: Tensor
    fake_augment_samples: Tensor  # N x 2 in [0, 1)
    real_augment_samples: Tensor


class GeneratorOutput(NamedTuple):
    fake: DiscriminatorInput
    auxiliary_losses: Losses


def build_networks(config: RunConfig, text_dim: int) -> tuple[BaseGenerator, MultiScaleDiscriminator]:
    recipe, model, groups = config.recipe, config.model, get_critic_groups(config)
    generator = build_generator(model, text_dim, config.plugins)
    if recipe.narrow_discriminators:
        model = model.model_copy(update={"discriminator_width": -(-model.discriminator_width // 2)})
    options = recipe.spectral_norm, recipe.standardise_features, config.plugins
    return generator, MultiScaleDiscriminator(model, config.trained_scales, groups, text_dim, *options)


class Trainer:
    def __init__(
        self,
        config: RunConfig,
        text_dim: int,
        hardware: Hardware,
        distributed: DistributedContext,
        has_custom_callbacks: bool = False,
    ) -> None:
        self.config, self.hardware, self.distributed = config, hardware, distributed
        with seed_cpu_rng(config.seed):
            generator, discriminator = build_networks(config, text_dim)
        self.generator, self.discriminator = hardware.move_module(generator), hardware.move_module(discriminator)
        generator.gradient_checkpointing = config.train.recompute
        if config.init.grow:
            generator.freeze_lower_stages()
        self.ema = GeneratorEMA(generator) if config.recipe.average else None
        self.preprocessor = DiscriminatorPreprocessor(config.recipe, get_critic_groups(config), hardware)
        self.loss = GANLoss(config)

        supports_graphs = hardware.device.type == "cuda" and distributed.size == 1
        uses_graphs = supports_graphs and should_use_cuda_graphs(config, has_custom_callbacks)
        optimizers = build_optimizers(generator, discriminator, config, hardware, capturable=uses_graphs)
        self.generator_optimizer, self.discriminator_optimizer = optimizers
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.ddp_generator: Any = distributed.wrap_ddp(generator)
        self.ddp_discriminator: Any = distributed.wrap_ddp(discriminator)
        self.graph_runner = CudaGraphRunner(self.update_networks) if uses_graphs else None
        if config.train.compile and hardware.can_compile():
            self._compile_modules()

    def step(self, batch: Batch, settings: StepSettings) -> Losses:
        """Train on one batch, and return the loss terms without waiting for the device."""
        losses = (self.graph_runner or self.update_networks)(settings.plan, *self.upload_inputs(batch, settings))
        for soap in filter(None, (self.discriminator_optimizer.soap, self.generator_optimizer.soap)):
            soap.update_preconditioners()
        return losses

    def upload_inputs(self, batch: Batch, settings: StepSettings) -> list[Tensor]:
        """Return the tensor arguments of `update_networks`. Fused Adam takes a float32 learning rate on a GPU."""
        dtype = torch.float64 if self.hardware.device.type == "cpu" else torch.float32
        tensors = torch.tensor(settings.scalars, dtype=dtype), *map(torch.from_numpy, batch)
        return list(map(self.hardware.move_tensor, tensors))

    def update_networks(self, plan: StepPlan, scalar_values: Tensor, *batch: Tensor) -> Losses:
        """The whole step on the device. It reads no tensor on the host, and depends on no Python value but `plan`."""
        scalars = StepScalars[Tensor](*scalar_values.unbind())
        micro_batches = self._split_into_micro_batches(batch, plan.top_scale)
        # One generator pass serves both phases, unless the batch is split to save memory.
        output = self._run_generator(micro_batches[0], plan, scalars) if len(micro_batches) == 1 else None

        losses = self.compute_discriminator_gradients(micro_batches, output, plan, scalars)
        self.discriminator_optimizer.step(scalars.discriminator_lr, self.scaler)
        losses |= self.compute_generator_gradients(micro_batches, output, plan, scalars)
        self.generator_optimizer.step(scalars.generator_lr, self.scaler)

        self.scaler.update()
        if self.ema:
            self.ema.update(self.generator, scalars.ema_weight)
        return losses

    def compute_discriminator_gradients(
        self,
        micro_batches: list[MicroBatch],
        output: GeneratorOutput | None,
        plan: StepPlan,
        scalars: StepScalars[Tensor],
    ) -> Losses:
        totals: Losses = {}
        for batch in micro_batches:
            with torch.no_grad():
                fake, _ = output or self._run_generator(batch, plan, scalars)
                real = self._preprocess(batch.real_images, batch.real_augment_samples, plan)
            with self._sync_gradients_if(self.ddp_discriminator, batch is micro_batches[-1]):
                with self.hardware.autocast():
                    logits = self.ddp_discriminator(real, fake, batch.text_embedding, batch.mismatched_embedding)
                self._backpropagate(self.loss.compute_discriminator_losses(logits), totals)
        return totals

    def compute_generator_gradients(
        self,
        micro_batches: list[MicroBatch],
        output: GeneratorOutput | None,
        plan: StepPlan,
        scalars: StepScalars[Tensor],
    ) -> Losses:
        totals: Losses = {}
        trainable_weights = [weight for weight in self.discriminator.parameters() if weight.requires_grad]
        self.discriminator.requires_grad_(False)
        for batch in micro_batches:
            with self._sync_gradients_if(self.ddp_generator, batch is micro_batches[-1]):
                fake, auxiliary_losses = output or self._run_generator(batch, plan, scalars)
                with self.hardware.autocast():
                    logits = self.discriminator.compute_fake_logits(fake, batch.text_embedding)
                losses = self.loss.compute_generator_losses(logits, plan, scalars)
                self._backpropagate(losses | auxiliary_losses, totals)
        for weight in trainable_weights:  # A plugin's frozen layers stay frozen.
            weight.requires_grad_(True)
        return totals

    def get_inference_generator(self, sampler: BatchSampler) -> BaseGenerator:
        """Return a copy of the EMA generator with BatchNorm statistics recomputed from `sampler`.

        Without an EMA, return the training generator. Training state is not modified.
        """
        if not self.ema:
            return self.generator
        batches = self.iter_calibration_batches(sampler, self.config.recipe.calibration_images)
        with self.hardware.autocast(), self.seed_global_rng(step=0):
            return self.ema.copy_with_updated_batch_norm((batch.text_embedding, batch.noise) for batch in batches)

    def iter_calibration_batches(self, sampler: BatchSampler, image_count: int) -> Iterator[MicroBatch]:
        """Yield micro-batches from step 0 that cover `image_count` images, times 64 / crop_size above 64 px."""
        for step in range(-(-image_count * 64 // (max(64, sampler.crop_size) * sampler.batch_size))):
            batch = [self.hardware.move_tensor(torch.from_numpy(array)) for array in sampler.get_batch(step)]
            yield from self._split_into_micro_batches(batch, self.config.model.top_scale)

    @contextmanager
    def seed_global_rng(self, step: int) -> Iterator[None]:
        """Make torch's RNG a function of the seed, `step` and the rank, for plugins that use it, as dropout does."""
        seed = int(np.random.SeedSequence([self.config.seed, step, self.distributed.rank]).generate_state(1)[0])
        is_cuda = self.hardware.device.type == "cuda"
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if is_cuda else []):
            torch.default_generator.manual_seed(seed)
            if is_cuda:
                torch.cuda.manual_seed(seed)
            yield

    def has_finite_weights(self) -> bool:
        tensors = [*self.generator.state_dict().values(), *self.discriminator.state_dict().values()]
        return bool(torch.stack([tensor.sum().isfinite() for tensor in tensors]).all())

    def state_dict(self) -> dict[str, Any]:
        return {name: component.state_dict() for name, component in self._get_stateful_components().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, component in self._get_stateful_components().items():
            if state[name] or component is not self.scaler:  # That has no state unless the run was in fp16.
                component.load_state_dict(state[name])

    def _get_stateful_components(self) -> dict[str, Any]:
        components = {
            "generator": self.generator,
            "generator_adam": self.generator_optimizer.adam,
            "generator_soap": self.generator_optimizer.soap,
            "discriminator": self.discriminator,
            "discriminator_adam": self.discriminator_optimizer.adam,
            "discriminator_soap": self.discriminator_optimizer.soap,
            "ema": self.ema,
            "scaler": self.scaler,
        }
        return {name: component for name, component in components.items() if component}

    def _split_into_micro_batches(self, batch: Sequence[Tensor], top_scale: int) -> list[MicroBatch]:
        scales = [scale for scale in self.config.model.scales if scale <= top_scale]
        micro_batches = []
        for tensors in zip(*(tensor.chunk(self.config.train.accumulate) for tensor in batch), strict=True):
            pixels, text_embedding, mismatched_embedding, noise, augment_samples = tensors
            images = pixels.permute(0, 3, 1, 2).to(noise.dtype).div_(127.5).sub_(1)
            real = {scale: resize_images(images, scale) for scale in scales}
            samples = augment_samples.chunk(2, dim=1)
            micro_batches.append(MicroBatch(real, text_embedding, mismatched_embedding, noise, *samples))
        return micro_batches

    def _run_generator(self, batch: MicroBatch, plan: StepPlan, scalars: StepScalars[Tensor]) -> GeneratorOutput:
        with self.hardware.autocast():
            side_outputs, kl = self.ddp_generator(batch.text_embedding, batch.noise, plan.top_scale)
            _check_side_outputs(side_outputs, batch, self.config.model.generator)
            images = dict(zip(batch.real_images, side_outputs, strict=True))
            context = LossContext(side_outputs, list(batch.real_images.values()), batch.text_embedding, kl, self.config)
            losses = self.loss.compute_auxiliary_losses(context, plan, scalars)
        return GeneratorOutput(self._preprocess(images, batch.fake_augment_samples, plan), losses)

    def _preprocess(self, images: dict[int, Tensor], augment_samples: Tensor, plan: StepPlan) -> DiscriminatorInput:
        return self.preprocessor(images, augment_samples, plan.discriminator_scales, plan.critic_groups)

    def _backpropagate(self, losses: Losses, totals: Losses) -> None:
        """Accumulate the gradients of one micro-batch, and add its terms to `totals`."""
        terms = torch.stack(list(losses.values())) / self.config.train.accumulate
        self.scaler.scale(terms.sum()).backward()
        for name, term in zip(losses, terms.detach(), strict=True):
            totals[name] = totals[name] + term if name in totals else term

    def _sync_gradients_if(self, ddp_network: Any, condition: bool) -> AbstractContextManager[None]:
        return nullcontext() if condition or self.distributed.size == 1 else ddp_network.no_sync()

    def _compile_modules(self) -> None:
        """Compile blocks, not whole networks, so that a new plan compiles only the blocks that it adds."""
        torch._dynamo.config.recompile_limit = COMPILE_VARIANT_LIMIT
        containers = self.preprocessor.extractors, self.discriminator.critics, self.discriminator.nested
        for module in chain(self.generator.list_compilation_units(), *(modules.values() for modules in containers)):
            module.compile(dynamic=False)


def _check_side_outputs(side_outputs: Sequence[Tensor], batch: MicroBatch, generator_name: str) -> None:
    actual, expected = ([list(x.shape) for x in images] for images in (side_outputs, batch.real_images.values()))
    if actual != expected:
        raise UserError(
            f"The generator {generator_name!r} returned images of the shapes {actual}. For model.scales up to its "
            f"argument top_scale, it must return {expected}."
        )
