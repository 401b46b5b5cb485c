"""Scoring a model or a set of images against a dataset."""

import json
import math
import reprlib
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hdgan.data.dataset import PreparedDataset, get_stored_size
from hdgan.data.overlap import check_reference_overlap
from hdgan.data.records import SplitName
from hdgan.data.subsets import select_reference_split
from hdgan.evaluation.config import EvaluationConfig
from hdgan.evaluation.context import MetricContext, MetricUnavailableError, require_count
from hdgan.evaluation.features import FeatureExtractor, FeatureSpec
from hdgan.evaluation.image_set import ImageSet
from hdgan.evaluation.protocols import DEFAULT_PROTOCOL, ProtocolSpec, identify_split
from hdgan.evaluation.reference import ReferenceData
from hdgan.evaluation.reference_statistics import ReferenceStatistics
from hdgan.evaluation.registry import BUILTIN_METRICS, COPYING_METRIC, METRICS, MetricSpec
from hdgan.evaluation.result import EvaluationProtocol, RealScore, Result, Score
from hdgan.evaluation.samples import generate_image_set
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.metrics.estimate import Estimate
from hdgan.models.backbones import BACKBONES
from hdgan.runtime.cache import compute_hash
from hdgan.runtime.errors import UserError, summarize_error
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.registry import PluginSettings
from hdgan.runtime.rng import seed_cpu_rng
from hdgan.runtime.settings import Settings

STATISTICS_METRIC = "fid"  # The metric whose references a statistics file replaces.


@dataclass(frozen=True)
class EvaluationOutput:
    """A result, with the images and features that it was computed from."""

    result: Result
    images: ImageSet
    reference: ReferenceData


def evaluate(
    source: TextToImagePipeline | ImageSet,
    dataset: PreparedDataset,
    config: EvaluationConfig,
    hardware: Hardware,
    split_name: SplitName = "test",
    plugin_settings: PluginSettings | None = None,
) -> Result:
    """Score `source` against a split under the default protocol. The global RNG state is not modified.

    `dataset` must be prepared for the size of the images, or for the model's top scale.
    `split_name="train"` selects a fixed sample of the training split.
    `plugin_settings` is the `plugins` config section, for the plugin metrics that declare settings.
    """
    return run_evaluation(
        source, dataset, config, hardware, split_name=split_name, plugin_settings=plugin_settings
    ).result


@torch.no_grad()
def run_evaluation(
    source: TextToImagePipeline | ImageSet,
    dataset: PreparedDataset,
    config: EvaluationConfig,
    hardware: Hardware,
    protocol: ProtocolSpec = DEFAULT_PROTOCOL,
    statistics: ReferenceStatistics | None = None,
    split_name: SplitName = "test",
    plugin_settings: PluginSettings | None = None,
) -> EvaluationOutput:
    """As `evaluate`, under any protocol. Fields that are set explicitly in `config` override the protocol's."""
    test = select_reference_split(dataset, split_name)
    if split_name != "train" and isinstance(source, TextToImagePipeline):
        check_reference_overlap(source.training_hashes, test, dataset)
    dataset = replace(dataset, test=test)  # The metrics read their references from `dataset.test`.
    class_count = 0 if test.labels is None else len(np.unique(test.labels))
    split = identify_split(len(test), class_count) if split_name == "test" else None
    config = protocol.apply_defaults(config, samples=protocol.get_sample_count(split, len(test)))
    metric_settings = resolve_metric_settings(config, plugin_settings or {})
    extractor = FeatureExtractor(hardware, config.batch_size)
    if statistics:
        _check_feature_dim(statistics, extractor)

    scores, skipped, metric_protocols = {}, {}, {}
    with _disable_tf32() if protocol.precision == "fp32" else nullcontext():
        images = source if isinstance(source, ImageSet) else generate_image_set(source, test, config)
        trained_against = () if isinstance(source, ImageSet) else source.trained_against
        reference = ReferenceData(dataset, _get_crop_size(dataset, images), images.size, config.references, extractor)
        for name in config.metrics:
            metric, settings = METRICS[name], metric_settings[name]
            network = metric.network
            if settings is not None:
                metric = replace(metric, compute=partial(metric.compute, settings=settings))
            context = MetricContext(
                images,
                reference,
                FeatureSpec(network, input_scaling=protocol.input_scaling.get(name)) if network else None,
                statistics.gaussian if statistics and name == STATISTICS_METRIC else None,
            )
            try:
                if name == COPYING_METRIC and split_name == "train":
                    raise MetricUnavailableError("needs held-out images (data.val_fraction)")
                estimate = _run_metric(name, metric, context)
            except MetricUnavailableError as reason:
                skipped[name] = str(reason)
                continue
            metric_protocols[name] = (context.spec.describe() if network else {}) | context.protocol
            if settings is not None:
                metric_protocols[name]["settings"] = settings.model_dump(mode="json")
            scores[name] = Score(
                **_get_interval(estimate),
                better=metric.better,
                real=_score_real_images(name, metric, context, split_name) if config.score_real else None,
                trained_against=network in trained_against,
                details=_replace_labels_with_names(estimate.details, dataset)
                if name in BUILTIN_METRICS
                else estimate.details,
            )

    used_protocol = EvaluationProtocol(
        name=protocol.name,
        data=dataset.key,
        split=split_name,
        references=len(reference.test),
        reference_statistics=statistics.sha256 if statistics else None,
        size=images.size,
        resizing=reference.resizing,
        samples=len(images),
        file_format=images.file_format,
        captions=compute_hash(sorted(images.captions)) if images.captions else None,
        seed=images.seed,
        precision=hardware.precision,
        metrics=metric_protocols,
    )
    used_protocol = used_protocol.model_copy(
        update={"published": protocol.check_comparability(used_protocol, split, len(test))}
    )
    return EvaluationOutput(Result(metrics=scores, skipped=skipped, protocol=used_protocol), images, reference)


def resolve_metric_settings(config: EvaluationConfig, plugin_settings: PluginSettings) -> dict[str, Settings | None]:
    """Validate the network and the settings of each metric of `config`, and return the settings by name."""
    for name in config.metrics:
        if (network := METRICS.require(name).network) and network not in BACKBONES:
            raise UserError(f"The metric {name!r} has the unknown network {network!r}. Use {', '.join(BACKBONES)}.")
    return {name: METRICS.parse_settings(name, plugin_settings) for name in config.metrics}


def _disable_tf32() -> AbstractContextManager[None]:
    """cuDNN rounds the inputs of fp32 convolutions to TF32 by default. Matrix products default to full precision."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def _check_feature_dim(statistics: ReferenceStatistics, extractor: FeatureExtractor) -> None:
    network = str(METRICS[STATISTICS_METRIC].network)
    actual, expected = len(statistics.gaussian.mean), extractor.get_network(network).dim
    if actual != expected:
        raise UserError(f"{statistics.path}: mu has {actual} values, but the {network} features have {expected}.")


def _get_crop_size(dataset: PreparedDataset, images: ImageSet) -> int:
    """Return the scale that `dataset` was prepared for."""
    stored_size = dataset.test.images.shape[1]
    for scale in (images.size, max(images.outputs, default=images.size)):
        if stored_size in (scale, get_stored_size(scale)):
            return scale
    raise UserError(
        f"The dataset is stored at {stored_size} px. Prepare it for {images.size} px, the size of the images."
    )


def _run_metric(name: str, metric: MetricSpec, context: MetricContext) -> Estimate:
    images = context.images
    # Checked first, because more samples would not resolve it.
    if metric.compares_with_test_images and not context.reference_gaussian:
        require_count(len(context.reference.test), metric.min_samples, "test images")
    require_count(len(images), metric.min_samples, "samples (--samples)" if images.outputs else "images")
    with seed_cpu_rng(0):  # A plugin's metric may use the global generator.
        output = metric.compute(context)
    context.protocol = _to_json_values(context.protocol, f"The protocol of the metric {name!r}")
    return _to_estimate(name, output)


def _to_estimate(name: str, output: Any) -> Estimate:
    """Validate the return value of the metric `name`. A number becomes an interval of zero width."""
    estimate = output if isinstance(output, Estimate) else Estimate(output, output, output)
    try:
        value, low, high = map(float, (estimate.value, estimate.low, estimate.high))
    except TypeError, ValueError, RuntimeError:
        raise UserError(
            f"The metric {name!r} must return one number or an Estimate of numbers, not {reprlib.repr(output)}."
        ) from None
    if not all(map(math.isfinite, (value, low, high))):
        raise MetricUnavailableError(f"is not finite: {value} [{low}, {high}]")
    if name in BUILTIN_METRICS:
        return estimate
    if not low <= value <= high:
        raise UserError(f"The metric {name!r} returned the value {value}, outside its interval [{low}, {high}].")
    return Estimate(value, low, high, _to_json_values(estimate.details, f"The details of the metric {name!r}"))


def _to_json_values(values: dict[str, Any], description: str) -> dict[str, Any]:
    """Return `values` as a stored result returns them, with lists for tuples."""
    try:
        return json.loads(json.dumps(values, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UserError(f"{description} must contain only JSON values: {summarize_error(error)}.") from None


def _score_real_images(
    name: str, metric: MetricSpec, context: MetricContext, split_name: SplitName
) -> RealScore | None:
    """Score as many real images as there are samples, if the split has them: several metrics depend on the count."""
    split, reference, count = metric.baseline_split, context.reference, len(context.images)
    if split is None:
        return None
    images = (
        reference.test.get_subset(count)
        if split == "test"
        else reference.get_real_images(reference.dataset.train, count)
    )
    with suppress(MetricUnavailableError):
        estimate = _run_metric(name, metric, replace(context, images=images, protocol={}))
        return RealScore(**_get_interval(estimate), split=split_name if split == "test" else split, samples=len(images))
    return None


def _get_interval(estimate: Estimate) -> dict[str, Any]:
    return {"value": estimate.value, "low": estimate.low, "high": estimate.high}


def _replace_labels_with_names(details: dict[str, Any], dataset: PreparedDataset) -> dict[str, Any]:
    """Replace the labels in the `classes` detail with class names."""
    if "classes" not in details:
        return details
    return details | {"classes": {dataset.classes[label]: value for label, value in details["classes"].items()}}
