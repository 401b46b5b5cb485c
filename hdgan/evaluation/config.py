"""The settings of an evaluation."""

from pydantic import Field, field_validator

from hdgan.evaluation.registry import DEFAULT_METRICS, METRICS
from hdgan.runtime.errors import UserError
from hdgan.runtime.settings import Seed, Settings

MAX_SAMPLES = 100_000
PAPER_SAMPLES = 30_000


class EvaluationConfig(Settings):
    metrics: tuple[str, ...] = DEFAULT_METRICS
    """The names of the metrics to compute, built in or registered by a plugin."""

    samples: int | None = Field(default=None, ge=1, le=MAX_SAMPLES)
    """The number of images to score. If null, a model generates one per reference image, up to 30,000."""

    seed: Seed = 0
    """The seed of the generator's noise."""

    scale: int | None = Field(default=None, ge=16, le=1024)
    """The side output to score, in pixels. If null, the top scale."""

    references: int = Field(default=PAPER_SAMPLES, ge=1, le=MAX_SAMPLES)
    """The maximum number of real images to compare the samples with."""

    score_real: bool = True
    """Also score real images, as a baseline for each metric."""

    batch_size: int = Field(default=16, ge=1, le=1024)
    """The batch size of the feature networks."""

    @field_validator("metrics")
    @classmethod
    def _validate_metric_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        try:
            for name in names:
                METRICS.require(name)
        except UserError as error:
            raise ValueError(str(error)) from None  # Pydantic then adds the key and its source.
        return tuple(dict.fromkeys(names))
