"""`hdgan.evaluate`: resolve the protocol, load the source, prepare the dataset, score, and save the result."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict

from hdgan.data.config import DataConfig
from hdgan.data.prepare import prepare_dataset, with_dataset_path
from hdgan.evaluation.config import EvaluationConfig
from hdgan.evaluation.evaluate import STATISTICS_METRIC, run_evaluation
from hdgan.evaluation.html_report import REPORT_METRICS, write_html_report
from hdgan.evaluation.image_set import ImageSet
from hdgan.evaluation.protocols import PROTOCOLS, ProtocolSpec, get_protocol
from hdgan.evaluation.reference_statistics import ReferenceStatistics, load_reference_statistics
from hdgan.evaluation.registry import METRICS
from hdgan.evaluation.result import DEFAULT_PROTOCOL_NAME, Result, get_results_directory, save_result
from hdgan.evaluation.samples import load_source, resolve_scale
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.runtime.compose import apply_overrides
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import read_yaml
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.progress import logger, show_progress
from hdgan.runtime.registry import PluginSettings
from hdgan.runtime.settings import Settings
from hdgan.runtime.tuning import keep_freed_memory_temporarily


class _RunDataSection(Settings):
    model_config = ConfigDict(extra="ignore")
    path: str | None = None


class _RunSections(Settings):
    """The keys of a run's config.yaml that evaluation reads. The others may name plugins that are not loaded."""

    model_config = ConfigDict(extra="ignore")
    data: _RunDataSection = _RunDataSection()
    plugins: dict[str, dict[str, Any]] = {}  # noqa: RUF012 (pydantic copies defaults)


@show_progress()
@keep_freed_memory_temporarily()
def evaluate(
    source: str | Path | TextToImagePipeline,
    data: str | Path | None = None,
    *,
    metrics: str | Sequence[str] | None = None,
    samples: int | None = None,
    split: Literal["val", "test"] = "test",
    protocol: str = DEFAULT_PROTOCOL_NAME,
    reference_statistics: str | Path | None = None,
    report: str | Path | None = None,
    references: int | None = None,
    scale: int | None = None,
    seed: int | None = None,
    score_real: bool = True,
    batch_size: int | None = None,
    overrides: str | Sequence[str] = (),
    device: str = "auto",
    precision: str = "auto",
) -> Result:
    """Score a model or a directory of images, as `hdgan evaluate` does. None selects an option's default.

    The result of a run directory is also saved there, for `hdgan compare`.

    Args:
        source: A run directory, a model directory, a shipped model's name, a Hub name, a directory of images, or a
            model from `hdgan.load`, which keeps its device and precision.
        data: The dataset's directory. A run directory defaults to the dataset that it was trained on.
        metrics: Metric names, as a sequence or separated by commas. The default is the protocol's selection.
        samples: The number of images to score: by default one per reference image, or all of a directory.
        split: The split that provides the references.
        protocol: "default", or a published protocol: "dfgan" or "hdgan".
        reference_statistics: An .npz file with `mu` and `sigma` for FID, under the protocol "dfgan".
        report: The path of an HTML report to write. It adds the metrics that it shows.
        references: The maximum number of reference images, by default 30,000.
        scale: The side output to score, or the size to resize a directory's images to.
        seed: The seed of a model's noise, by default 0.
        score_real: Also score real images, as a baseline for each metric.
        batch_size: The batch size of the feature networks, by default 16.
        overrides: `data.KEY=VALUE` for the dataset, and `plugins.METRIC.KEY=VALUE` for a plugin's metric.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "fp32", "bf16" or "fp16".
    """
    if not isinstance(source, str | Path | TextToImagePipeline):
        raise UserError(f"source must be a path, a model's name or a loaded model, not a {type(source).__name__}.")
    if split not in ("val", "test"):
        raise UserError(f"Unknown split {split!r:.40}. Use val or test.")
    protocol_spec, report_path = get_protocol(protocol), Path(report).expanduser() if report else None
    config = protocol_spec.apply_defaults(
        _parse_options(
            metrics=[name.strip() for name in metrics.split(",")] if isinstance(metrics, str) else metrics,
            samples=samples,
            references=references,
            scale=scale,
            seed=seed,
            score_real=score_real,
            batch_size=batch_size,
        )
    )
    statistics = _load_statistics(Path(reference_statistics), protocol_spec, config) if reference_statistics else None
    if report_path:
        if report_path.exists():
            raise UserError(f"{report_path} already exists. Pass another path to --report, or remove it.")
        config = config.model_copy(update={"metrics": tuple(dict.fromkeys(config.metrics + REPORT_METRICS))})
    if precision == "auto" and protocol_spec.precision:
        precision = protocol_spec.precision

    loaded: TextToImagePipeline | ImageSet
    if isinstance(source, TextToImagePipeline):
        _check_model_hardware(source, device, precision)
        loaded, hardware, run_sections, results_directory = source, source.hardware, _RunSections(), None
    else:
        path, hardware = Path(source).expanduser(), Hardware.resolve(device, precision)
        run_sections, results_directory = _read_run_sections(path, data), get_results_directory(path)
        loaded = load_source(source, config, hardware)
    if isinstance(loaded, ImageSet):
        model, data_config, size = None, DataConfig(), loaded.size
    else:
        if protocol_spec.size in loaded.scales:
            config = protocol_spec.apply_defaults(config, scale=protocol_spec.size)
        model, data_config, size = loaded, loaded.data, resolve_scale(loaded, config)
    if data_path := data or run_sections.data.path:
        data_config = with_dataset_path(data_config, str(data_path))
    data_config, plugin_settings = _apply_overrides(
        [overrides] if isinstance(overrides, str) else overrides, data_config, run_sections, config, protocol_spec
    )

    dataset = prepare_dataset(data_config, size)
    evaluation = run_evaluation(loaded, dataset, config, hardware, protocol_spec, statistics, split, plugin_settings)
    result = evaluation.result
    if not result.metrics:
        raise UserError(" ".join(f"{name} {reason}." for name, reason in result.skipped.items()))
    if results_directory:
        try:
            logger.info("Saved for `hdgan compare` in %s", save_result(result, results_directory))
        except (OSError, UserError) as error:
            logger.warning("The result could not be saved in the run directory: %s", error)
    if report_path:
        write_html_report(evaluation, model, "Evaluation" if source is model else str(source), report_path)
        logger.info("Report: %s", report_path)
    return result


def _parse_options(**options: Any) -> EvaluationConfig:
    """Options that are None stay unset, so that a protocol can supply them."""
    config = EvaluationConfig.parse({key: value for key, value in options.items() if value is not None}, "Bad option")
    if not config.metrics:
        raise UserError("metrics is empty. Name at least one metric, or omit it for the default selection.")
    return config


def _load_statistics(path: Path, protocol: ProtocolSpec, config: EvaluationConfig) -> ReferenceStatistics:
    if not protocol.accepts_reference_statistics:
        names = " or ".join(name for name, spec in PROTOCOLS.items() if spec.accepts_reference_statistics)
        raise UserError(
            f"--reference-statistics requires --protocol {names}: the statistics are valid only for the "
            "preprocessing that they were computed with."
        )
    if STATISTICS_METRIC not in config.metrics:
        raise UserError(f"--reference-statistics applies only to {STATISTICS_METRIC}. Add it to --metrics.")
    return load_reference_statistics(path.expanduser())


def _check_model_hardware(model: TextToImagePipeline, device: str, precision: str) -> None:
    actual_values = str(model.hardware.device), model.hardware.precision
    for name, requested, actual in zip(("device", "precision"), (device, precision), actual_values, strict=True):
        if requested not in ("auto", actual):
            raise UserError(
                f"This evaluation needs the {name} {requested}, but the model was loaded with {actual}. "
                f"Pass its path instead, or load it with {name}={requested!r}."
            )


def _read_run_sections(source: Path, data: str | Path | None) -> _RunSections:
    if (path := source / "config.yaml").is_file():
        return _RunSections.parse(read_yaml(path), path)
    if not data:
        raise UserError(f"{source} is not a run directory, so it names no dataset. Pass --data PATH.")
    return _RunSections()


def _apply_overrides(
    overrides: Sequence[str], data: DataConfig, run: _RunSections, config: EvaluationConfig, protocol: ProtocolSpec
) -> tuple[DataConfig, PluginSettings]:
    """Return the dataset's config and the settings of the plugin metrics, which default to those of `run`."""
    unset_sentinel = object()  # Makes each declared field a known key, without assigning it a value.
    sections = {
        name: dict.fromkeys(settings_type.model_fields, unset_sentinel) | run.plugins.get(name, {})
        for name in config.metrics
        if (settings_type := METRICS[name].settings_type)
    }
    values: dict[str, Any] = {"data": data.model_dump() | dict(protocol.data), "plugins": dict(sections)}
    apply_overrides(overrides, values)
    for name, section in values["plugins"].items():
        if section is not sections.get(name):
            raise UserError(f"plugins.{name}: use plugins.METRIC.KEY=VALUE, for a selected metric that has settings.")
    for key, expected in protocol.data.items():
        if values["data"][key] != expected:
            raise UserError(f"--protocol {protocol.name} fixes data.{key}={expected}. Remove that override.")
    data = DataConfig.parse(values["data"], "Bad override")
    if data.path is None and data.layout != "demo":
        raise UserError("The model does not record the path of its dataset. Pass the dataset's directory as data.")
    return data, {
        name: {key: value for key, value in section.items() if value is not unset_sentinel}
        for name, section in sections.items()
    }
