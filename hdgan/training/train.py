"""Starting or continuing a run: validate the config, build the components, restore their state and run the loop."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hdgan.data.dataset import NO_HASHES
from hdgan.data.prepare import prepare_dataset
from hdgan.data.sampler import BatchSampler
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.inference.serialization import ModelDirectory, save_model
from hdgan.runtime.distributed import DistributedContext, init_distributed
from hdgan.runtime.errors import UserError, summarize_error
from hdgan.runtime.hardware import Hardware, is_out_of_memory
from hdgan.runtime.plugins import is_builtin_module
from hdgan.runtime.progress import logger
from hdgan.text.embeddings import embed_split
from hdgan.text.registry import build_encoder
from hdgan.training.callbacks import Callback, RunContext, build_callbacks
from hdgan.training.clock import TrainingClock
from hdgan.training.config import RunConfig
from hdgan.training.config_resolver import resolve_config
from hdgan.training.initialization import find_source_model, initialize_networks
from hdgan.training.logger import MetricsLogger
from hdgan.training.loop import run_loop
from hdgan.training.run import RunDirectory
from hdgan.training.schedule import Schedule, TrainState
from hdgan.training.trainer import Trainer, build_networks

MAX_PARAMETERS = 10**9  # Fifteen times the paper's.


def run_training(
    config: RunConfig,
    run_directory: Path,
    resume: bool = False,
    overrides: Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
) -> None:
    """Train into `run_directory`. With `resume`, continue the run there if there is one.

    `overrides` are those that `config` was composed from. `callbacks` run after the built-in ones.
    """
    run = RunDirectory(run_directory)
    config = resolve_config(config, run, overrides)
    callbacks = callbacks if isinstance(callbacks, Sequence) else [callbacks]
    if invalid_callbacks := [callback for callback in callbacks if not isinstance(callback, Callback)]:
        raise UserError(f"callbacks must be instances of a subclass of hdgan.Callback; got {invalid_callbacks[0]!r}.")
    callbacks = [*build_callbacks(config), *callbacks]
    check_parameter_count(config)
    hardware = Hardware.resolve(config.train.device, config.train.precision)
    if hardware.device.type == "cuda":
        check_determinism_support(config)
    try:
        with init_distributed(hardware.device) as distributed, ExitStack() as stack:
            check_batch_divisibility(config, distributed)
            if hardware.device.type == "cuda":
                stack.enter_context(configure_cuda(config.train.deterministic))
            _build_and_run(config, run, resume, hardware, distributed, stack, callbacks)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"{hardware.device} ran out of memory. Resume with gradient accumulation (train.accumulate=2) or "
            "gradient checkpointing (train.recompute=true), or start a new run with a lower train.batch_size."
        ) from None


def _build_and_run(
    config: RunConfig,
    run: RunDirectory,
    resume: bool,
    hardware: Hardware,
    distributed: DistributedContext,
    stack: ExitStack,
    callbacks: Sequence[Callback],
) -> None:
    with distributed.main_process_first():
        if distributed.is_main_process:
            stack.enter_context(run.acquire_lock(config, resume))
        checkpoint = run.load_latest_checkpoint()
        dataset = prepare_dataset(config.data, config.model.top_scale)
        run.check_data(dataset)
        BatchSampler.check_size(dataset.train, config.train.batch_size)
        source = find_source_model(config, run)
        encoder = (
            source.load_encoder(hardware) if source else build_encoder(config.text, dataset, hardware, config.plugins)
        )
        embeddings = embed_split(encoder, dataset.train, hardware, config.text)

    has_custom_callbacks = not all(is_builtin_module(type(callback).__module__) for callback in callbacks)
    trainer = Trainer(config, encoder.dim, hardware, distributed, has_custom_callbacks)
    sampler = BatchSampler(
        dataset.train,
        embeddings,
        batch_size=config.train.batch_size,
        crop_size=config.model.top_scale,
        flip=config.train.flip,
        captions_per_text=config.recipe.captions_per_text,
        noise_dim=trainer.generator.noise_dim,
        seed=config.seed,
        flip_directional=config.train.flip_directional,
    )
    schedule, state = Schedule(config, sampler.steps_per_epoch), TrainState()
    if checkpoint:
        state = _load_checkpoint(trainer, checkpoint, run)
        del checkpoint
    else:
        initialize_networks(trainer, sampler, source.load_generator() if source else None)
    trained_against = tuple(sorted({*config.trained_against, *(source.metadata.trained_against if source else ())}))
    training_hashes = np.union1d(dataset.train.image_hashes, source.load_training_hashes() if source else NO_HASHES)

    @lru_cache(maxsize=1)
    def get_model(step: int) -> TextToImagePipeline:
        generator = trainer.get_inference_generator(sampler)
        return TextToImagePipeline(generator, encoder, hardware, config.data, trained_against, training_hashes)

    exhausted_budgets = [budget for budget, fraction in schedule.get_progress_by_budget(state).items() if fraction >= 1]
    stored_config = run.read_config() if distributed.is_main_process else config
    was_finished = Schedule(stored_config, sampler.steps_per_epoch).get_progress(state) >= 1
    if distributed.is_main_process and (was_finished or exhausted_budgets):
        _save_model_if_stale(run, trainer, partial(get_model, state.step))
    if exhausted_budgets:
        logger.info(
            "This run has reached %s, at step %d. To continue, raise it.", " and ".join(exhausted_budgets), state.step
        )
        return

    context = RunContext(
        run, dataset, sampler, schedule, trainer, MetricsLogger(run), TrainingClock(sampler), get_model
    )
    if distributed.is_main_process:
        if was_finished:
            logger.info("The finished model and its checkpoint are kept in %s", run.archive_finished_run(state.step))
        if state.step and schedule.depends_on_budget and config.budget != stored_config.budget:
            logger.info("The budget has changed, so the schedule is rescaled to the new budget.")
        for key, old, new in run.diff_config(config):
            if key in config.recipe.learning_rates:
                logger.info("Changing %s from %s to %s, as provenance.json records.", key, old, new)
        run.write_provenance(config, dataset, str(hardware), state.step)
        run.write_config(config)
        context.metrics_logger.start(state.step)
    run_loop(context, state, callbacks if distributed.is_main_process else ())


def _save_model_if_stale(run: RunDirectory, trainer: Trainer, get_model: Callable[[], TextToImagePipeline]) -> None:
    """Save only if the weights differ: recalibrating on other hardware would invalidate the stored scores."""
    generator = (trainer.ema or trainer).generator
    with suppress(UserError, OSError):
        stored = ModelDirectory(run / "model").load_generator().state_dict()
        if all(torch.equal(stored[name], weight.cpu()) for name, weight in generator.named_parameters()):
            return
    save_model(get_model(), run / "model")


def check_parameter_count(config: RunConfig) -> None:
    if (config.model.generator, config.model.discriminator) != ("hdgan", "hdgan"):
        return  # A plugin's constructor may not work on the meta device.
    with torch.device("meta"):
        networks = build_networks(config, text_dim=1)
    if (count := sum(weight.numel() for network in networks for weight in network.parameters())) > MAX_PARAMETERS:
        raise UserError(
            f"These networks have {count:,} parameters; the limit is {MAX_PARAMETERS:,}. "
            "Lower model.width, model.res_blocks or model.discriminator_width."
        )


def check_batch_divisibility(config: RunConfig, distributed: DistributedContext) -> None:
    batch_size, divisor = config.train.batch_size, distributed.size * config.train.accumulate
    if batch_size % divisor or batch_size // divisor < 2:
        raise UserError(
            f"train.batch_size={batch_size} must be a multiple of {divisor} ({distributed.size} processes x "
            f"train.accumulate={config.train.accumulate}), with a micro-batch size of at least 2."
        )


def check_determinism_support(config: RunConfig) -> None:
    """Call this only for a CUDA device."""
    if config.train.deterministic and config.model.residual_at and not config.init.grow:
        raise UserError(
            "Fine-tuning a grown model needs the gradient of bicubic upsampling, which is not deterministic on CUDA. "
            "Omit train.deterministic."
        )


@contextmanager
def configure_cuda(deterministic: bool) -> Iterator[None]:
    """Apply the process-wide settings of training on CUDA, and restore the caller's afterwards."""

    def apply_settings(matmul_precision: str, benchmark: bool, deterministic: bool) -> None:
        torch.set_float32_matmul_precision(matmul_precision)
        torch.backends.cudnn.benchmark = benchmark
        if deterministic != torch.are_deterministic_algorithms_enabled():  # The call imports the compiler.
            torch.use_deterministic_algorithms(deterministic)

    previous_precision, previous_benchmark = torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    apply_settings("high", not deterministic, deterministic)  # "high" is TF32.
    try:
        yield
    finally:
        apply_settings(previous_precision, previous_benchmark, was_deterministic)


def _load_checkpoint(trainer: Trainer, checkpoint: dict[str, Any], run: RunDirectory) -> TrainState:
    try:
        trainer.load_state_dict(checkpoint)
        return TrainState(**checkpoint["train_state"])
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"The last checkpoint in {run.path} does not fit its config.yaml: {summarize_error(error)}"
        ) from None
