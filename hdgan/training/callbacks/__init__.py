"""Everything that a run does besides updating weights. Importing this package registers the built-in callbacks."""

from hdgan.training.callbacks import checkpoint, collapse, console, evaluation, logging, tracking
from hdgan.training.callbacks.base import CALLBACKS, Callback, LoopState, RunContext, register_callback
from hdgan.training.config import RunConfig

__all__ = ["CALLBACKS", "Callback", "LoopState", "RunContext", "build_callbacks", "register_callback"]

# Every run has these, in this order. The checkpoint follows the log, so that it never precedes its log rows.
DEFAULT_CALLBACKS: dict[str, type[Callback]] = {
    "evaluation": evaluation.EvaluationCallback,
    "logging": logging.LoggingCallback,
    "sample_grid": logging.SampleGridCallback,
    "mode_collapse": collapse.ModeCollapseCallback,
    "checkpoint": checkpoint.CheckpointCallback,
    "console": console.ConsoleCallback,
}
for name, callback_type in DEFAULT_CALLBACKS.items():
    register_callback(name)(callback_type)
register_callback("mlflow", tracking.TrackingSettings)(tracking.MLflowCallback)
register_callback("wandb", tracking.TrackingSettings)(tracking.WandbCallback)


def build_callbacks(config: RunConfig) -> list[Callback]:
    """Return the default callbacks, then those of `log.backends` and `train.callbacks`."""
    names = dict.fromkeys([*DEFAULT_CALLBACKS, *config.log.backends, *config.train.callbacks])
    return [CALLBACKS.bind_settings(name, config.plugins)() for name in names]
