"""The definition of a study: named variants of one config, in a YAML file."""

from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from hdgan.evaluation.config import EvaluationConfig
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import read_yaml
from hdgan.runtime.settings import Settings

BUILTIN_STUDY_DIRECTORY = Path(__file__).with_name("builtin")
REPORT_FILENAMES = ("results.csv", "results.md", "results.tex", "report.html")
RESERVED_CSV_COLUMNS = ("variant", "seed", "status", "error")
DEFAULT_STUDY_METRICS = ("is", "vs", "ms_ssim", "fid", "fd_dino")
MAX_VARIANTS, MAX_SEEDS, MAX_NAME_BYTES = 100, 100, 80


def is_hydra_override(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra.", "hydra/"))


def _validate_override(override: str) -> str:
    """A study file is untrusted input. Hydra's own keys name classes, and interpolation reads the environment."""
    if is_hydra_override(override.strip()) or "$" in override or "@" in override.partition("=")[0]:
        raise ValueError(
            "a study accepts only plain overrides; pass Hydra's keys, `@` and `${...}` on the command line"
        )
    return override


Overrides = Annotated[
    tuple[Annotated[str, AfterValidator(_validate_override)], ...], BeforeValidator(lambda value: value or ())
]


class Study(Settings):
    title: str = ""
    """The title of the reports. The default is the file's stem."""

    description: str = ""
    """A paragraph for the HTML report."""

    overrides: Overrides = ()
    """The config overrides for every variant."""

    variants: dict[str, Overrides] = Field(min_length=1, max_length=MAX_VARIANTS)
    """Each variant's name and overrides. The first variant is the reference."""

    seeds: int = Field(default=3, ge=1, le=MAX_SEEDS)
    """The number of runs per variant, with consecutive seeds."""

    evaluation: EvaluationConfig = EvaluationConfig(metrics=DEFAULT_STUDY_METRICS)
    """The settings of each run's final evaluation."""

    @field_validator("evaluation", mode="before")
    @classmethod
    def _add_default_metrics(cls, values: Any) -> Any:
        return {"metrics": DEFAULT_STUDY_METRICS} | values if isinstance(values, dict) else values

    @field_validator("evaluation")
    @classmethod
    def _validate_metric_names(cls, evaluation: EvaluationConfig) -> EvaluationConfig:
        for name in evaluation.metrics:
            if name in RESERVED_CSV_COLUMNS:
                raise ValueError(f"rename the metric {name!r}: results.csv has another column of that name")
        return evaluation

    @field_validator("variants")
    @classmethod
    def _validate_variant_names(cls, variants: dict[str, Any]) -> dict[str, Any]:
        used_names = set(REPORT_FILENAMES)
        for name in variants:
            if not name.isprintable() or not 0 < len(name.encode()) <= MAX_NAME_BYTES or name != name.strip(". "):
                raise ValueError(
                    f"rename {name!r:.100}: use one line of up to {MAX_NAME_BYTES} bytes, with no dot at either end"
                )
            if name.casefold() in used_names:
                raise ValueError(f"rename {name!r}: its directory would have the name of another variant or a report")
            used_names.add(name.casefold())
        return variants


def get_directory_name(variant: str) -> str:
    """Return `variant` with the characters that a file system may reserve percent-encoded."""
    return "".join(quote(character, safe="") if character in '%/\\:*?"<>|' else character for character in variant)


def list_builtin_studies() -> list[str]:
    return sorted(path.stem for path in BUILTIN_STUDY_DIRECTORY.glob("*.yaml"))


def read_study(source: str) -> Study:
    """Read the YAML file `source`, or the built-in study of that name."""
    path = Path(source).expanduser()
    if not path.is_file():
        if source not in (names := list_builtin_studies()):
            raise UserError(f"There is no study {source}. Pass a YAML file, or one of {', '.join(names)}.")
        path = BUILTIN_STUDY_DIRECTORY / f"{source}.yaml"
    study = Study.parse(read_yaml(path, _StringLoader), path)
    return study.model_copy(update={"title": study.title or path.stem})


class _StringLoader(yaml.BaseLoader):
    """Loads all scalars as strings, so that a variant can be named `off` or `1e-3`, and rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="duplicate key", problem_mark=node.start_mark)
        return mapping
