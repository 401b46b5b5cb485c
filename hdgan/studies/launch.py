"""Running a study's jobs, in this process or through a Hydra launcher."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from omegaconf import DictConfig

from hdgan.data.prepare import prepare_dataset
from hdgan.runtime.compose import quote_override_value
from hdgan.runtime.errors import Terminated, TrainingInterrupted
from hdgan.runtime.hydra_application import run_application
from hdgan.studies.jobs import Job
from hdgan.training.config import RunConfig

INTERRUPTION_MESSAGE = "The study was interrupted. Repeat the same `hdgan ablate` command to continue it."


def run_jobs(jobs: Sequence[Job], launcher_overrides: Sequence[str], output_directory: Path) -> None:
    """Execute the jobs that are not done: sequentially, or with overrides such as hydra/launcher=joblib."""
    if started_jobs := [job for job in jobs if job.run.has_config()]:  # Their scores apply only to the same dataset.
        dataset = prepare_dataset(jobs[0].config.data, jobs[0].config.model.top_scale)
        for job in started_jobs:
            job.run.check_data(dataset)
    pending_indices = [index for index, job in enumerate(jobs) if job.get_status() != "done"]
    if not launcher_overrides or not pending_indices:
        for index in pending_indices:
            jobs[index].execute(index, len(jobs))
        return

    def execute_job(config: DictConfig) -> None:
        index = pending_indices[config.job]
        with translate_interruptions():  # A cluster job has its own log.
            jobs[index].execute(index, len(jobs))

    sweep_arguments = [
        "--multirun",
        f"+job=range({len(pending_indices)})",
        f"hydra.sweep.dir={quote_override_value(str(output_directory / '.launcher'))}",
    ]
    run_application(execute_job, [*sweep_arguments, *launcher_overrides], RunConfig().to_dict())


@contextmanager
def translate_interruptions() -> Iterator[None]:
    """Replace the advice of an interruption: `hdgan resume` would continue only one run, and not evaluate it."""
    try:
        yield
    except (TrainingInterrupted, Terminated) as interruption:
        raise TrainingInterrupted(interruption.signal, INTERRUPTION_MESSAGE) from None
    except KeyboardInterrupt:
        raise TrainingInterrupted(signal.SIGINT, INTERRUPTION_MESSAGE) from None
