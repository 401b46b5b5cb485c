"""Saving the checkpoint and the model."""

from dataclasses import asdict

from hdgan.inference.serialization import save_model
from hdgan.training.callbacks.base import Callback, LoopState


class CheckpointCallback(Callback):
    """Saves the checkpoint, then the model. After a crash between the two, resuming rebuilds the model."""

    def on_step_end(self, state: LoopState) -> None:
        if state.should_save:
            checkpoint = {"train_state": asdict(state.train_state), **state.trainer.state_dict()}
            state.context.run.checkpoints.save(state.step, checkpoint, state.config.checkpoint.keep)
            save_model(state.get_model(), state.run_directory / "model")
