"""The `log.backends`: experiment trackers that receive the rows of metrics.jsonl and the sample grids."""

import time
import uuid
from pathlib import Path

from hdgan.runtime.compose import flatten_dict
from hdgan.runtime.errors import UserError, summarize_error
from hdgan.runtime.extras import require_extra
from hdgan.runtime.files import read_text, write_text
from hdgan.runtime.progress import logger, suppress_logs
from hdgan.runtime.settings import Settings
from hdgan.training.callbacks.base import Callback, LoopState


class TrackingSettings(Settings):
    project: str = "hdgan"
    """The MLflow experiment, or the Weights & Biases project."""


class TrackingCallback(Callback):
    """A resumed run continues its tracker's run. Once training has begun, a tracker's failure is only logged."""

    name: str

    def __init__(self, settings: TrackingSettings) -> None:
        require_extra(self.name, f"log.backends=[{self.name}]")
        self.project, self._is_finished, self._has_warned = settings.project, False, False

    def on_train_start(self, state: LoopState) -> None:
        path = state.run_directory / f"{self.name}_run_id.txt"
        try:
            run_id = self.start_run(read_text(path).strip() if path.exists() else None, state)
        except Exception as error:  # The clients' errors share no base class.
            raise UserError(
                f"Could not start the {self.name} run: {summarize_error(error)}. Check that service's settings, or "
                "resume with log.backends=[]."
            ) from error
        write_text(path, run_id + "\n")

    def on_step_end(self, state: LoopState) -> None:
        try:
            if state.should_log:
                values = {f"losses/{name}": value for name, value in state.losses.items()}
                values |= {f"metrics/{name}": value for name, value in state.metrics.items()}
                self.log_scalars(values | {"learning_rate": state.learning_rate}, state.step)
            if state.should_sample:
                self.log_image(state.context.metrics_logger.get_image_path(state.step), state.step)
        except Exception as error:
            self._warn_once(error)

    def on_train_end(self, state: LoopState) -> None:
        self._is_finished = True

    def close(self) -> None:
        try:
            self.end_run(self._is_finished)
        except Exception as error:
            self._warn_once(error)

    def start_run(self, run_id: str | None, state: LoopState) -> str:
        """Continue the tracker's run `run_id`, or create one, and return its ID."""
        raise NotImplementedError

    def log_scalars(self, values: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def log_image(self, path: Path, step: int) -> None:
        raise NotImplementedError

    def end_run(self, is_finished: bool) -> None:
        raise NotImplementedError

    def _warn_once(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Logging to %s failed: %s. metrics.jsonl is complete.", self.name, summarize_error(error))


class MLflowCallback(TrackingCallback):
    name = "mlflow"

    def start_run(self, run_id: str | None, state: LoopState) -> str:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        with suppress_logs():  # Creating a local database logs each schema migration.
            self._client = client = MlflowClient()
            experiment = client.get_experiment_by_name(self.project)
        if run_id:
            client.update_run(run_id, status="RUNNING")
        else:
            experiment_id = experiment.experiment_id if experiment else client.create_experiment(self.project)
            run_id = client.create_run(experiment_id, run_name=str(state.run_directory)).info.run_id
            parameters = flatten_dict(state.config.to_dict())
            client.log_batch(run_id, params=[Param(key, str(value)) for key, value in parameters.items()])
        self._run_id = run_id
        return run_id

    def log_scalars(self, values: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        timestamp = round(1000 * time.time())
        self._client.log_batch(self._run_id, [Metric(name, value, timestamp, step) for name, value in values.items()])

    def log_image(self, path: Path, step: int) -> None:
        self._client.log_artifact(self._run_id, str(path), "samples")

    def end_run(self, is_finished: bool) -> None:
        self._client.update_run(self._run_id, status="FINISHED" if is_finished else "KILLED")


class WandbCallback(TrackingCallback):
    name = "wandb"

    def start_run(self, run_id: str | None, state: LoopState) -> str:
        import wandb

        self._run = wandb.init(
            project=self.project,
            id=run_id or uuid.uuid4().hex[:16],
            name=str(state.run_directory),
            dir=state.run_directory,
            config=state.config.to_dict(),
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True),
        )
        # Its own step counter cannot go back, as a run does when it resumes from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")
        return self._run.id

    def log_scalars(self, values: dict[str, float], step: int) -> None:
        self._run.log(values | {"step": step})

    def log_image(self, path: Path, step: int) -> None:
        import wandb

        self._run.log({"samples": wandb.Image(str(path)), "step": step})

    def end_run(self, is_finished: bool) -> None:
        self._run.finish(exit_code=0 if is_finished else 1)
