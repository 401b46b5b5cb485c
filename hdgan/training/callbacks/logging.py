"""The callbacks that write to the run's `MetricsLogger`."""

from itertools import batched

import numpy as np
import torch

from hdgan.inference.grids import make_captioned_grid
from hdgan.training.callbacks.base import Callback, LoopState

SAMPLES_PER_CAPTION = 4


class LoggingCallback(Callback):
    def on_step_end(self, state: LoopState) -> None:
        if state.should_log:
            row = {"step": state.step, "images": state.image_count, "seconds": round(state.train_state.seconds, 3)}
            values = {"learning_rate": state.learning_rate, "losses": state.losses, "metrics": state.metrics}
            state.context.metrics_logger.log_scalars(row | values)
        if state.should_save:
            state.context.metrics_logger.flush()


class SampleGridCallback(Callback):
    """For fixed captions and noise: one sample's lower side outputs, then several samples at the top scale."""

    def on_step_end(self, state: LoopState) -> None:
        if not state.should_sample:
            return
        sampler = state.context.sampler
        split, caption_count = sampler.split, min(len(sampler.split), 12 if sampler.crop_size <= 128 else 4)
        indices = split.caption_offsets[np.random.default_rng(0).choice(len(split), caption_count, replace=False)]
        samples = state.get_model().iter_images(torch.from_numpy(sampler.embeddings[indices]), SAMPLES_PER_CAPTION)
        entries = [
            (split.captions[index], [*group[0][:-1], *(side_outputs[-1] for side_outputs in group)])
            for index, group in zip(indices, batched(samples, SAMPLES_PER_CAPTION), strict=True)
        ]
        state.context.metrics_logger.log_image(state.step, make_captioned_grid(entries))
