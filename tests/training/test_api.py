import logging
import signal

import hydra
import pytest

import hdgan
from hdgan.runtime.signals import STOP_SIGNALS
from tests.helpers import (
    DEFAULT_RECIPE_OVERRIDES,
    TINY_OVERRIDES,
    read_metrics_rows,
    read_weight_bytes,
    run_cli_process,
)

TWO_STEP_OVERRIDES = [*DEFAULT_RECIPE_OVERRIDES, "train.max_steps=2"]


class RecordingCallback(hdgan.Callback):
    def __init__(self):
        self.events, self.losses = [], []

    def on_train_start(self, state):
        self.events.append(("start", state.step))

    def on_step_end(self, state):
        self.events.append(("step", state.step))
        self.losses.append(state.losses)

    def on_train_end(self, state):
        self.events.append(("end", state.step))

    def close(self):
        self.events.append("close")


def test_train_and_resume_give_the_weights_of_the_commands(patch_dataset, tmp_path):
    command_run = tmp_path / "command"
    run_cli_process("train", "--data", patch_dataset, "--out", command_run, *TWO_STEP_OVERRIDES)
    run = hdgan.train(str(patch_dataset), str(tmp_path / "python"), overrides=TWO_STEP_OVERRIDES)
    assert "d_critic_1" in read_metrics_rows(run)[0]["losses"]
    assert read_weight_bytes(run) == read_weight_bytes(command_run)

    run_cli_process("resume", command_run, "train.max_steps=3")
    assert hdgan.resume(str(run), overrides=["train.max_steps=3"]) == tmp_path / "python"
    assert read_weight_bytes(run) == read_weight_bytes(command_run)


def test_hydra_application_gives_the_weights_of_the_compose_api(train_model, tmp_path):
    runs = train_model(tmp_path / "a", "train.max_steps=2"), train_model(tmp_path / "b", "train.max_steps=2", "--run")
    assert read_weight_bytes(runs[0]) == read_weight_bytes(runs[1])


def test_callback_receives_every_event_and_unlogged_losses(patch_dataset, train_model, tmp_path):
    callback, overrides = RecordingCallback(), [*TINY_OVERRIDES, "train.max_steps=2", "log.every_steps=50"]
    run = hdgan.train(patch_dataset, tmp_path / "run", overrides=overrides, callbacks=[callback])
    hdgan.resume(run, overrides="train.max_steps=3", callbacks=[callback])
    first_events = [("start", 0), ("step", 1), ("step", 2), ("end", 2), "close"]
    assert callback.events == [*first_events, ("start", 2), ("step", 3), ("end", 3), "close"]
    assert callback.losses == [
        row["losses"] for row in read_metrics_rows(train_model(tmp_path / "b", "train.max_steps=3"))
    ]


def test_train_restores_signal_handlers_and_logging_after_an_interruption(patch_dataset, tmp_path, capsys):
    class InterruptingCallback(RecordingCallback):
        def on_step_end(self, state):
            if state.step == 1:
                signal.raise_signal(signal.SIGINT)

    logger, callback = logging.getLogger("hdgan"), InterruptingCallback()
    logger.setLevel(logging.NOTSET)
    original_handlers = list(map(signal.getsignal, STOP_SIGNALS)), logger.handlers[:]
    with pytest.raises(hdgan.TrainingInterrupted, match="Saved at step 2"):
        hdgan.train(patch_dataset, tmp_path, overrides=[*TINY_OVERRIDES, "train.max_steps=9"], callbacks=[callback])
    assert (list(map(signal.getsignal, STOP_SIGNALS)), logger.handlers) == original_handlers
    assert logger.level == logging.NOTSET
    assert callback.events == [("start", 0), "close"]
    assert "Recipe: paper" in capsys.readouterr().err


def test_train_runs_inside_another_hydra_application(patch_dataset, tmp_path):
    (tmp_path / "mine.yaml").write_text("value: 7")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        hdgan.train(patch_dataset, tmp_path / "run", overrides=[*TINY_OVERRIDES, "train.max_steps=1"])
        assert hydra.compose("mine").value == 7


def test_train_rejects_a_callback_class(patch_dataset, tmp_path):
    with pytest.raises(hdgan.UserError, match="instances"):
        hdgan.train(patch_dataset, tmp_path, overrides=TINY_OVERRIDES, callbacks=[RecordingCallback])


def test_package_resolves_every_exported_name():
    assert all(callable(getattr(hdgan, name)) for name in hdgan.__all__)


def test_signal_during_the_last_step_is_raised_after_the_run_finishes(patch_dataset, tmp_path):
    class InterruptingCallback(RecordingCallback):
        def on_step_end(self, state):
            signal.raise_signal(signal.SIGTERM)

    callback = InterruptingCallback()
    with pytest.raises(hdgan.TrainingInterrupted, match="had finished"):
        hdgan.train(patch_dataset, tmp_path, overrides=[*TINY_OVERRIDES, "train.max_steps=1"], callbacks=[callback])
    assert callback.events == [("start", 0), ("end", 1), "close"]
    assert read_weight_bytes(tmp_path)


def test_callback_cannot_change_the_loops_decisions(patch_dataset, tmp_path):
    class SavingCallback(hdgan.Callback):
        def on_step_end(self, state):
            state.should_save = True

    with pytest.raises(AttributeError, match="should_save"):
        hdgan.train(patch_dataset, tmp_path, overrides=TINY_OVERRIDES, callbacks=SavingCallback())
