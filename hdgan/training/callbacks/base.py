"""The callback interface, and the state that callbacks receive. Only the main process has callbacks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torch import Tensor

from hdgan.data.dataset import PreparedDataset
from hdgan.data.sampler import BatchSampler
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.runtime.registry import Registry
from hdgan.training.clock import TrainingClock
from hdgan.training.config import RunConfig
from hdgan.training.logger import MetricsLogger
from hdgan.training.run import RunDirectory
from hdgan.training.schedule import Schedule, TrainState
from hdgan.training.trainer import Trainer


@dataclass(frozen=True)
class RunContext:
    """The components of a run, which do not change between steps."""

    run: RunDirectory
    dataset: PreparedDataset
    sampler: BatchSampler
    schedule: Schedule
    trainer: Trainer
    metrics_logger: MetricsLogger
    clock: TrainingClock
    get_model: Callable[[int], TextToImagePipeline]  # Its argument, the current step, is a cache key.


@dataclass(frozen=True)
class LoopState:
    """The argument of every callback method. The `should_*` flags are read-only: all processes agree on them."""

    context: RunContext
    train_state: TrainState
    learning_rate: float = 0
    loss_tensors: Mapping[str, Tensor] = field(default_factory=dict)
    should_evaluate: bool = False
    should_log: bool = False
    should_sample: bool = False
    should_save: bool = False
    metrics: dict[str, float] = field(default_factory=dict)  # The scores of this step, if it was evaluated.

    @property
    def step(self) -> int:
        """The number of completed updates."""
        return self.train_state.step

    @property
    def image_count(self) -> int:
        return self.step * self.config.train.batch_size

    @property
    def epoch(self) -> float:
        return self.step / self.context.sampler.steps_per_epoch

    @property
    def progress(self) -> float:
        """The used fraction of the budget. Training ends at 1."""
        return self.context.schedule.get_progress(self.train_state)

    @property
    def config(self) -> RunConfig:
        return self.trainer.config

    @property
    def trainer(self) -> Trainer:
        return self.context.trainer

    @property
    def run_directory(self) -> Path:
        return self.context.run.path

    @cached_property
    def losses(self) -> dict[str, float]:
        """This step's weighted loss terms, and their sums `d` and `g`. Reading them waits for the device.

        On a step that is logged or saved they are means over the processes, and otherwise the main process's.
        """
        terms = {name: float(loss) for name, loss in self.loss_tensors.items()}
        return {key: sum(loss for name, loss in terms.items() if name.startswith(f"{key}_")) for key in "dg"} | terms

    def get_model(self) -> TextToImagePipeline:
        """Return the current model, as `hdgan.load` would. Training state is not modified."""
        return self.context.get_model(self.step)


class Callback:
    """Override any of these methods."""

    def on_train_start(self, state: LoopState) -> None:
        """Called before the first update, also when a run resumes."""

    def on_step_end(self, state: LoopState) -> None:
        """Called after each update."""

    def on_train_end(self, state: LoopState) -> None:
        """Called once the budget is exhausted."""

    def close(self) -> None:
        """Called last, also after an interruption or an error, if `on_train_start` has returned."""


CALLBACKS = Registry[Callable[..., Callback]]("callback")
register_callback = CALLBACKS.register
