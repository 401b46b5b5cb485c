"""Evaluation results, whose JSON `hdgan evaluate --json` prints, and their storage in a run directory.

A run stores them as `evaluations/WEIGHTS/PROTOCOL.json`, where both names are hashes. A result therefore never
replaces one of another protocol, and is never attributed to other weights.
"""

import hashlib
import shutil
from pathlib import Path
from typing import Any, Self

from pydantic import field_validator

from hdgan.evaluation.registry import BUILTIN_METRICS, COPYING_METRIC, METRICS, Direction
from hdgan.runtime.cache import compute_hash
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import read_json, write_json
from hdgan.runtime.locks import hold_lock
from hdgan.runtime.settings import Settings

RESULT_FORMAT = 1  # Also increment it when a metric's definition changes, since older scores then no longer compare.
DEFAULT_PROTOCOL_NAME = "default"
GENERATED_FILE_FORMAT = "PNG"  # A model's samples have the pixels of the PNG files that `hdgan generate` writes.


def get_decimal_places(value: float) -> int:
    return 1 if abs(value) >= 20 else 2 if abs(value) > 1 else 4


class Interval(Settings):
    """A value and its 95% confidence interval. For a metric that estimates none, both bounds equal the value."""

    value: float
    low: float
    high: float

    @property
    def has_width(self) -> bool:
        return self.low != self.high

    def __str__(self) -> str:
        digits = get_decimal_places(self.value)
        bounds = f" [{self.low:.{digits}f}, {self.high:.{digits}f}]" if self.has_width else ""
        return f"{self.value:.{digits}f}{bounds}"


class RealScore(Interval):
    """The score of `samples` real images of `split`."""

    split: str
    samples: int


class Score(Interval):
    better: Direction  # Stored, so that a plugin's score can be ranked without the plugin.
    real: RealScore | None = None
    trained_against: bool = False  # The model trained against this metric's network, which biases the score.
    details: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)


class Comparability(Settings):
    """Whether the scores of `metrics` compare with the figures published for `dataset`, and if not, why."""

    comparable: bool = False
    dataset: str | None = None
    metrics: list[str] = []  # noqa: RUF012
    deviations: list[str] = ["the default protocol has its own preprocessing; see --protocol"]  # noqa: RUF012


class EvaluationProtocol(Settings):
    """Everything besides the model that a score depends on."""

    name: str = DEFAULT_PROTOCOL_NAME
    data: str  # A hash of the prepared pixels, captions and labels.
    split: str
    references: int
    reference_statistics: str | None = None  # The SHA-256 of FID's statistics file; None: computed from `split`.
    size: int
    resizing: str  # Of the real images. Each network's resizing is under `metrics`.
    samples: int
    file_format: str | None = None  # Of the samples, such as PNG or JPEG+PNG. None if the result does not record it.
    captions: str | None  # A hash of the samples' sorted captions.
    seed: int | None  # None for images whose manifest records no common seed.
    precision: str
    metrics: dict[str, dict[str, Any]]  # By metric: its network's weights and input, its evaluator and its settings.
    published: Comparability = Comparability()

    def get_common_fields(self) -> dict[str, Any]:
        """Return the fields that apply to all metrics and identify a stored result; defaults are omitted."""
        return self.model_dump(exclude={"metrics", "file_format", "published"}, exclude_defaults=True)


class Result(Settings):
    format: int = RESULT_FORMAT
    metrics: dict[str, Score]
    skipped: dict[str, str]  # The reason for each requested metric that has no score.
    protocol: EvaluationProtocol

    @field_validator("metrics", mode="before")
    @classmethod
    def _add_missing_directions(cls, scores: Any) -> Any:
        """Results of earlier releases have no `better`, and only built-in metrics."""
        if not isinstance(scores, dict):
            return scores
        return scores | {
            name: {"better": METRICS[name].better} | score
            for name, score in scores.items()
            if name in BUILTIN_METRICS and isinstance(score, dict)
        }

    @classmethod
    def read(cls, path: Path) -> Self:
        values = read_json(path)
        if values.get("format") != RESULT_FORMAT:
            raise UserError(f"{path} is not a format {RESULT_FORMAT} result. Create one with `hdgan evaluate --json`.")
        return cls.parse(values, path)

    def merge(self, newer: Self) -> Self:
        """Return `newer`, a result for the same images, with the metrics that only this result has."""
        metrics = self.metrics | newer.metrics
        skipped = {name: reason for name, reason in (self.skipped | newer.skipped).items() if name not in metrics}
        protocol = newer.protocol.model_copy(update={"metrics": self.protocol.metrics | newer.protocol.metrics})
        return newer.model_copy(update={"metrics": metrics, "skipped": skipped, "protocol": protocol})


def get_results_directory(run_directory: Path) -> Path | None:
    """Return the directory for the results of the run's current model; None if it is not a run with a model."""
    weights_path = run_directory / "model" / "model.safetensors"
    if not (weights_path.is_file() and (run_directory / "config.yaml").is_file()):
        return None
    with weights_path.open("rb") as file:
        return run_directory / "evaluations" / hashlib.file_digest(file, "sha256").hexdigest()[:12]


def save_result(result: Result, directory: Path) -> Path:
    """Merge `result` into any stored result of the same protocol, and copy the copying check's figure beside it."""
    path = directory / f"{compute_hash(RESULT_FORMAT, result.protocol.get_common_fields())[:12]}.json"
    directory.mkdir(parents=True, exist_ok=True)
    with hold_lock(directory / ".lock"):
        result = result.model_copy(deep=True)
        if score := result.metrics.get(COPYING_METRIC):
            figure_path = directory / f"{path.stem}-{COPYING_METRIC}.png"
            shutil.copyfile(score.details["picture"], figure_path)
            score.details["picture"] = figure_path.name
        write_json(path, (Result.read(path).merge(result) if path.exists() else result).model_dump())
    return path


def load_results(directory: Path) -> list[Result]:
    """Return the stored results, newest first."""
    return [Result.read(path) for path in sorted(directory.glob("*.json"), key=lambda path: -path.stat().st_mtime)]
