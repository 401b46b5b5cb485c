"""The training loop."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import torch

from hdgan.runtime.errors import TrainingInterrupted, UserError
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.signals import defer_signals
from hdgan.training.callbacks import Callback, LoopState, RunContext
from hdgan.training.loss import Losses
from hdgan.training.schedule import TrainState

MAX_PREFETCH_THREADS = 6


def run_loop(context: RunContext, train_state: TrainState, callbacks: Sequence[Callback]) -> None:
    """Train from `train_state` until the budget is exhausted."""
    trainer, schedule, state = context.trainer, context.schedule, LoopState(context, train_state)
    config, distributed = trainer.config, trainer.distributed
    with ExitStack() as stack:
        for callback in callbacks:
            callback.on_train_start(state)
            stack.callback(callback.close)
        shard = slice(distributed.rank, None, distributed.size)
        thread_count = get_prefetch_thread_count(trainer.hardware)
        batches = stack.enter_context(closing(context.sampler.iter_batches(state.step, shard, thread_count)))
        stop_request = stack.enter_context(defer_signals())
        start_time, last_save_seconds = context.clock.read_seconds() - train_state.seconds, train_state.seconds

        while state.progress < 1:
            learning_rate = schedule.get_learning_rate(train_state)
            with trainer.seed_global_rng(train_state.step):
                losses = trainer.step(next(batches), schedule.get_step_settings(train_state))

            # Every process follows the main process's clock, and stops if any has received a signal.
            elapsed_seconds = (context.clock.read_seconds() - start_time) * distributed.is_main_process
            seconds, signal = distributed.all_reduce_max(elapsed_seconds, stop_request.signal)
            train_state = schedule.advance_state(train_state, seconds)
            step, is_last = train_state.step, schedule.get_progress(train_state) >= 1
            should_evaluate = config.evaluate.is_due(step, is_last)
            state = LoopState(
                context,
                train_state,
                learning_rate,
                losses,
                should_evaluate=should_evaluate,
                should_log=is_last or should_evaluate or step % config.log.every_steps == 0,
                should_sample=is_last or step % config.log.samples_every_steps == 0,
                should_save=is_last or bool(signal) or config.checkpoint.is_due(step, seconds - last_save_seconds),
            )
            if state.should_log or state.should_save:
                state = replace(state, loss_tensors=_reduce_finite_losses(state))

            for callback in callbacks:
                callback.on_step_end(state)
            if state.should_save:
                last_save_seconds = seconds
            if signal and not is_last:
                raise TrainingInterrupted(int(signal), f"Saved at step {step}. Continue with `hdgan resume`.")
        for callback in callbacks:
            callback.on_train_end(state)
    if signal := distributed.all_reduce_max(stop_request.signal)[0]:  # A sweep or a study must not start its next job.
        raise TrainingInterrupted(int(signal), f"Stopped after the run had finished and saved, at step {state.step}.")


def get_prefetch_thread_count(hardware: Hardware) -> int:
    """When the CPU trains, it has no idle core for prefetching."""
    return 0 if hardware.device.type == "cpu" else min(MAX_PREFETCH_THREADS, os.process_cpu_count() or 1)


def _reduce_finite_losses(state: LoopState) -> Losses:
    """Wait for the device, and average the losses over the processes. Raise UserError if training has diverged."""
    values = state.trainer.distributed.all_reduce_mean(torch.stack(list(state.loss_tensors.values())))
    if not values.isfinite().all() or (state.should_save and not state.trainer.has_finite_weights()):
        raise UserError(
            f"Training diverged: a loss or weight is not finite by step {state.step}. The last checkpoint is "
            "unchanged. Resume with train.precision=fp32, or with a lower recipe.learning_rate and, if the "
            "recipe has one, recipe.soap_rate."
        )
    return dict(zip(state.loss_tensors, values, strict=True))
