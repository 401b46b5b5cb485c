"""A job trains and evaluates one variant at one seed. Creating, validating and executing jobs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from hdgan.data.dataset import DatasetSplit
from hdgan.data.prepare import prepare_dataset
from hdgan.evaluation.config import EvaluationConfig
from hdgan.evaluation.evaluate import evaluate, resolve_metric_settings
from hdgan.evaluation.result import Result, get_results_directory, save_result
from hdgan.inference.grids import to_data_url
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.inference.serialization import load_model
from hdgan.runtime.compose import flatten_dict
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import read_json, write_json
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.progress import logger
from hdgan.runtime.settings import Settings
from hdgan.studies.gpus import acquire_device
from hdgan.studies.study import REPORT_FILENAMES, Study, get_directory_name
from hdgan.text.embeddings import embed_split
from hdgan.training.config import MUTABLE_ON_RESUME, RunConfig
from hdgan.training.config_resolver import resolve_config
from hdgan.training.run import RunDirectory
from hdgan.training.train import run_training

JOB_RESULT_FILENAME = "outcome.json"
BUDGET_KEY_PREFIX = "train.max_"
# Unlike a single run, a job keeps these when it resumes. The other jobs would not match it otherwise.
FIXED_KEY_PREFIXES = (BUDGET_KEY_PREFIX, "train.precision")
DEFAULT_STEPS = 2000
SAMPLE_CAPTION_COUNT = 8


class JobResult(Settings):
    """The scores or the error of a finished job, stored in its run directory."""

    evaluation: EvaluationConfig
    result: Result | None = None
    samples: tuple[tuple[str, str], ...] = ()  # (caption, image as a data URL)
    error: str = ""


@dataclass(frozen=True)
class Job:
    variant: str
    config: RunConfig
    evaluation: EvaluationConfig
    run: RunDirectory

    def load_result(self) -> JobResult | None:
        """Return the stored result, or None if the job has not finished with the current evaluation settings."""
        path = self.run / JOB_RESULT_FILENAME
        values = read_json(path) if path.exists() else {}
        # Compared before parsing, because an earlier evaluation may name a plugin metric that is not loaded.
        is_current = values.get("evaluation") == self.evaluation.model_dump(mode="json")
        return JobResult.parse(values, path) if is_current else None

    def get_status(self) -> Literal["waiting", "started", "done", "failed"]:
        if job_result := self.load_result():
            return "done" if job_result.result else "failed"
        return "started" if self.run.has_config() else "waiting"

    def execute(self, job_index: int, job_count: int) -> None:
        """Finish training, evaluate, and store the result. An exception is stored as the result's error."""
        logger.info("Starting run %d of %d: %s, seed %d", job_index + 1, job_count, self.variant, self.config.seed)
        try:
            with acquire_device(self.config.train.device) as device:
                job_result = self._train_and_evaluate(_update_train_config(self.config, device=device))
        except Exception as error:
            is_user_error = isinstance(error, UserError | OSError)
            reason = str(error) if is_user_error else repr(error)
            logger.error("%s, seed %d, failed: %s", self.variant, self.config.seed, reason, exc_info=not is_user_error)
            job_result = JobResult(evaluation=self.evaluation, error=reason)
        write_json(self.run / JOB_RESULT_FILENAME, job_result.model_dump(mode="json"))

    def _train_and_evaluate(self, config: RunConfig) -> JobResult:
        hardware = Hardware.resolve(config.train.device, config.train.precision)
        dataset = prepare_dataset(config.data, config.model.top_scale)
        if not len(dataset.test):
            raise UserError("A study needs test images to score against. Hold some out with data.test_share.")
        run_training(config, self.run.path, resume=True)
        model = load_model(self.run.path, hardware)
        result = evaluate(model, dataset, self.evaluation, hardware, plugin_settings=config.plugins)
        if results_directory := get_results_directory(self.run.path):
            save_result(result, results_directory)
        return JobResult(evaluation=self.evaluation, result=result, samples=_generate_samples(model, dataset.test))


def create_jobs(study: Study, overrides: Sequence[str], output_directory: Path) -> list[Job]:
    """Return the jobs in order of seed, so that an interrupted study still covers every variant.

    The study's overrides apply first, then `overrides`, then the variant's. A budget in `overrides` replaces all the
    study's budget keys.
    """
    study_overrides = study.overrides
    if any(override.startswith(BUDGET_KEY_PREFIX) for override in overrides):
        study_overrides = tuple(override for override in study_overrides if not override.startswith(BUDGET_KEY_PREFIX))
    configs = {
        variant: _compose_variant_config(variant, [*study_overrides, *overrides, *variant_overrides])
        for variant, variant_overrides in study.variants.items()
    }
    jobs = []
    for seed_offset in range(study.seeds):
        for variant, config in configs.items():
            seed = config.seed + seed_offset
            run = RunDirectory(output_directory / get_directory_name(variant) / f"seed{seed}")
            job_config = resolve_config(config.model_copy(update={"seed": seed}), run)
            jobs.append(Job(variant, job_config, study.evaluation, run))
    for job in jobs:
        _check_comparable(job, jobs[0])
        _check_resumable(job)
    _check_report_overwrite(jobs, output_directory)
    return jobs


def _compose_variant_config(variant: str, overrides: list[str]) -> RunConfig:
    # Hydra rejects `+a.b=1` if an earlier override has added that key. `++` adds or replaces it.
    overrides = [re.sub(r"^\+(?=\w+\.[\w.]+=)", "++", override) for override in overrides]
    try:
        config = RunConfig.from_overrides(overrides)
    except UserError as error:
        raise UserError(f"Variant {variant}: {error}") from None
    if config.data.path is None and config.data.layout != "demo":
        raise UserError("A study needs a dataset. Pass --data PATH.")
    # In steps, unlike a single run's default, so that the results depend on neither interruptions nor machine load.
    return config if any(config.budget) else _update_train_config(config, max_steps=DEFAULT_STEPS)


def _check_comparable(job: Job, reference: Job) -> None:
    expected_settings = _get_protocol_settings(reference)
    for key, value in _get_protocol_settings(job).items():
        if value != expected_settings[key]:
            raise UserError(
                f"Variants {reference.variant} and {job.variant} differ in their {key}, so their scores would not "
                "compare. Set it for the whole study."
            )


def _get_protocol_settings(job: Job) -> dict[str, Any]:
    """Return the settings that must be equal in all jobs."""
    config = job.config
    metric_settings = resolve_metric_settings(job.evaluation, config.plugins)
    return (
        {"budget": config.budget, "top scale": config.model.top_scale, "precision": config.train.precision}
        | flatten_dict({"data": config.data.model_dump()})
        | {f"plugins.{name}": settings for name, settings in metric_settings.items()}
    )


def _check_resumable(job: Job) -> None:
    for key, old_value, new_value in job.run.diff_config(job.config):
        if key.startswith(FIXED_KEY_PREFIXES) or not key.startswith(MUTABLE_ON_RESUME):
            raise UserError(
                f"{job.run.path} was trained with {key}={old_value}, not {new_value}. "
                "Repeat the earlier settings, or use another --out."
            )


def _check_report_overwrite(jobs: list[Job], output_directory: Path) -> None:
    """Raise UserError if the existing reports contain results that the new ones would not."""
    if not any((output_directory / name).exists() for name in REPORT_FILENAMES):
        return
    run_paths = {path.parent for path in output_directory.glob("*/seed*/config.yaml")}
    if other_paths := sorted(run_paths - {job.run.path for job in jobs}):
        raise UserError(
            f"The reports in {output_directory} cover {other_paths[0]}, which this study omits. "
            f"Use another --out, or remove {', '.join(REPORT_FILENAMES)} there to have them replaced."
        )
    if all(job.get_status() == "waiting" for job in jobs):
        raise UserError(f"{output_directory} contains the results of another study. Use another --out.")


def _update_train_config(config: RunConfig, **changes: Any) -> RunConfig:
    return config.model_copy(update={"train": config.train.model_copy(update=changes)})


def _generate_samples(model: TextToImagePipeline, test: DatasetSplit) -> tuple[tuple[str, str], ...]:
    """Return (caption, data URL) pairs. The captions and the noise are the same for every job."""
    indices = test.caption_offsets[np.random.default_rng(0).permutation(len(test))[:SAMPLE_CAPTION_COUNT]]
    images = model.iter_images(torch.from_numpy(embed_split(model.encoder, test, model.hardware)[indices]))
    return tuple(
        (test.captions[index], to_data_url(outputs[-1])) for index, outputs in zip(indices, images, strict=True)
    )
