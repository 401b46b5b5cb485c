"""One function per built-in metric: check its preconditions, gather its inputs, and call `hdgan.metrics`."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hdgan.data.dataset import get_evenly_spaced_indices
from hdgan.evaluation import joint_embedding, linear_probe
from hdgan.evaluation.context import MetricContext, MetricUnavailableError, require_count
from hdgan.evaluation.image_set import ImageSet, downsample_images, select_images
from hdgan.evaluation.nearest_neighbors import render_nearest_neighbors
from hdgan.evaluation.reference import TEXT_CONFIG
from hdgan.metrics import ms_ssim, official_ms_ssim
from hdgan.metrics.agreement import estimate_agreement
from hdgan.metrics.class_accuracy import compute_class_accuracy
from hdgan.metrics.copying import CopyDetector, select_control_indices
from hdgan.metrics.estimate import Estimate
from hdgan.metrics.frechet import Gaussian, estimate_frechet_distance
from hdgan.metrics.inception_score import inception_score
from hdgan.metrics.kid import estimate_kernel_distance
from hdgan.metrics.pairwise import FeatureSet, PairwiseStatistics, compute_pairwise_statistics
from hdgan.metrics.precision_recall import estimate_precision, estimate_recall
from hdgan.metrics.r_precision import DISTRACTOR_COUNT, r_precision
from hdgan.metrics.visual_semantic import visual_semantic_similarity
from hdgan.runtime.cache import compute_hash

MIN_FITTING_IMAGES = 100
MIN_COPYING_IMAGES = 50  # Of each split.
MAX_DISTRACTOR_CAPTIONS = 5000
COPYING_INPUT_SIZE = 96  # Small, because the check processes every training image.


def run_inception_score(context: MetricContext) -> Estimate:
    head = context.reference.extractor.get_network(context.spec.network).classifier
    return inception_score(F.linear(context.get_features(context.images), head.weight.cpu(), head.bias.cpu()))


def run_fitted_inception_score(context: MetricContext) -> Estimate:
    labels = context.get_reference_labels()
    require_count(len(labels), MIN_FITTING_IMAGES, "test images to fit its classifier")
    classifier = context.reference.get_classifier(context.spec, labels)
    context.protocol["classifier"] = linear_probe.PROTOCOL_DESCRIPTION
    if context.images.parent:
        logits = classifier["held_out"][context.images.parent[1]]
    else:
        logits = F.linear(context.get_features(context.images), classifier["weight"], classifier["bias"])
    return inception_score(logits).with_details(
        class_count=len(classifier["bias"]), held_out_accuracy=float(classifier["accuracy"])
    )


def run_ms_ssim(context: MetricContext) -> Estimate:
    return ms_ssim.compute_pairwise_ms_ssim(context.images.pixels)


def run_intra_class_ms_ssim(context: MetricContext) -> Estimate:
    return ms_ssim.compute_intra_class_ms_ssim(context.images.pixels, context.get_sample_labels())


def run_official_ms_ssim(context: MetricContext) -> Estimate:
    estimate = _run_official_ms_ssim(context, torch.zeros(len(context.images), dtype=torch.long))
    return replace(estimate, details={"dropped_fraction": estimate.details["dropped_fraction"]})


def run_official_intra_class_ms_ssim(context: MetricContext) -> Estimate:
    return _run_official_ms_ssim(context, context.get_sample_labels())


def _run_official_ms_ssim(context: MetricContext, labels: Tensor) -> Estimate:
    context.protocol["pairs"] = official_ms_ssim.PROTOCOL_DESCRIPTION
    if estimate := official_ms_ssim.compute_official_ms_ssim(context.images.pixels, labels):
        return estimate
    raise MetricUnavailableError(f"needs at least {ms_ssim.MIN_CLASS_SIZE} images that are not black")


def embed_pairs(context: MetricContext) -> tuple[Tensor, Tensor]:
    """Return the images and their captions in the joint space, both N x D."""
    captions, reference = context.get_captions(), context.reference
    require_count(len(reference.dataset.train), MIN_FITTING_IMAGES, "training images to fit its joint space")
    weights = reference.get_joint_embedding(context.spec)
    context.protocol |= {
        "joint_space": joint_embedding.PROTOCOL_DESCRIPTION,
        "text": TEXT_CONFIG.name,
        "text_key": reference.text_encoder.key,
    }
    images = joint_embedding.project_features(weights, "image", context.get_features(context.images))
    return images, _project_text(context, reference.embed_captions(captions))


def _project_text(context: MetricContext, embeddings: Tensor) -> Tensor:
    weights = context.reference.get_joint_embedding(context.spec)
    return joint_embedding.project_features(weights, "text", embeddings)


def run_visual_semantic_similarity(context: MetricContext) -> Estimate:
    return visual_semantic_similarity(*embed_pairs(context))


def run_r_precision(context: MetricContext) -> Estimate:
    test = context.reference.dataset.test
    indices = get_evenly_spaced_indices(len(test.captions), MAX_DISTRACTOR_CAPTIONS)
    distractor_groups = torch.from_numpy(test.groups[context.reference.get_image_indices(indices)])
    eligible_count = len(indices) - int(distractor_groups.bincount().max())
    require_count(eligible_count, DISTRACTOR_COUNT, "test captions of other classes or images")
    groups = context.get_source_values(test.groups)
    context.protocol["rival_captions"] = len(indices)
    images, captions = embed_pairs(context)
    embeddings = context.reference.get_distractor_embeddings([test.captions[index] for index in indices])
    distractors = _project_text(context, embeddings)
    return r_precision(images, captions, groups, distractors, distractor_groups)


def run_class_accuracy(context: MetricContext) -> Estimate:
    real_labels, labels = context.get_reference_labels(), context.get_sample_labels()
    features, real = context.get_features(context.images), context.get_features(context.reference.test)
    return compute_class_accuracy(features, labels, real, real_labels, leave_one_out=bool(context.images.parent))


def run_frechet_distance(context: MetricContext) -> Estimate:
    reference = context.reference
    gaussian = context.reference_gaussian or reference.get_or_compute(
        ("gaussian", context.spec), lambda: Gaussian.fit(context.get_features(reference.test))
    )
    return estimate_frechet_distance(context.get_features(context.images), gaussian)


def _get_pairwise_statistics(context: MetricContext) -> PairwiseStatistics:
    reference = context.reference
    real = reference.get_or_compute(("set", context.spec), lambda: FeatureSet(context.get_features(reference.test)))
    return reference.get_or_compute(
        ("pairwise", context.spec, context.images),
        lambda: compute_pairwise_statistics(FeatureSet(context.get_features(context.images)), real),
    )


def run_copying(context: MetricContext) -> Estimate:
    images, reference, train = context.images, context.reference, context.reference.dataset.train
    require_count(len(reference.test), MIN_COPYING_IMAGES, "test images")
    require_count(len(train), MIN_COPYING_IMAGES, "training images")
    context.feature_spec = replace(context.spec, size=COPYING_INPUT_SIZE)
    training_images = reference.get_real_images(train, len(train))

    extractor, mirrored_spec = reference.extractor, replace(context.spec, mirrored=True)

    def get_views(image_set: ImageSet) -> Tensor:
        return torch.stack([context.get_features(image_set), extractor.get_features(image_set, mirrored_spec)], 1)

    def build_detector() -> CopyDetector:
        # Only queries are mirrored, so the other training images need one pass through the network.
        features, indices = context.get_features(training_images), select_control_indices(len(train))
        controls = ImageSet(
            select_images(training_images.pixels, indices), key=compute_hash(training_images.key, indices.tolist())
        )
        control_views = torch.stack([features[indices], extractor.get_features(controls, mirrored_spec)], 1)
        return CopyDetector(get_views(reference.test), features, control_views)

    detector = reference.get_or_compute("copy detector", build_detector)
    if images.parent:
        return detector.score_held_out(images.parent[1])
    estimate = detector.score_samples(get_views(images))
    pairs = estimate.details["closest"]
    return estimate.with_details(
        closest=[{"sample": sample, "training_image": train.names[index]} for sample, index in pairs],
        picture=str(render_nearest_neighbors(images, training_images, train.names, pairs)),
    )


def run_agreement(context: MetricContext) -> Estimate:
    outputs = context.images.outputs
    if len(outputs) < 2:
        raise MetricUnavailableError("needs a model with side outputs")
    *lower_scales, top_scale = context.protocol["scales"] = sorted(outputs)
    return estimate_agreement(
        {scale: (outputs[scale], downsample_images(outputs[top_scale], scale)) for scale in lower_scales}
    )


METRIC_RUNNERS: dict[str, Callable[[MetricContext], Estimate]] = {
    "is": run_inception_score,
    "is_fitted": run_fitted_inception_score,
    "ms_ssim": run_ms_ssim,
    "ms_ssim_class": run_intra_class_ms_ssim,
    "vs": run_visual_semantic_similarity,
    "r_precision": run_r_precision,
    "class_accuracy": run_class_accuracy,
    "fid": run_frechet_distance,
    "kid": lambda context: estimate_kernel_distance(_get_pairwise_statistics(context)),
    "fd_dino": run_frechet_distance,
    "precision": lambda context: estimate_precision(_get_pairwise_statistics(context)),
    "recall": lambda context: estimate_recall(_get_pairwise_statistics(context)),
    "copying": run_copying,
    "agreement": run_agreement,
    "ms_ssim_hdgan": run_official_ms_ssim,
    "ms_ssim_class_hdgan": run_official_intra_class_ms_ssim,
}
