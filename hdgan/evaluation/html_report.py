"""The HTML report of one evaluation: where the model fails, on one self-contained page."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hdgan.evaluation.context import MetricContext
from hdgan.evaluation.evaluate import EvaluationOutput
from hdgan.evaluation.features import FeatureSpec
from hdgan.evaluation.metric_runners import embed_pairs
from hdgan.evaluation.registry import BUILTIN_METRICS, COPYING_METRIC, METRICS
from hdgan.evaluation.report import format_notes, format_protocol, get_score_rows
from hdgan.evaluation.samples import select_caption_indices
from hdgan.evaluation.templates import render_template
from hdgan.inference.grids import to_data_url
from hdgan.inference.pipeline import TextToImagePipeline, to_image
from hdgan.runtime.files import write_text
from hdgan.text.embeddings import embed_split

REPORT_METRICS = ("vs", "class_accuracy", "ms_ssim_class", COPYING_METRIC)
RANKED_SAMPLE_COUNT = 8  # Of the best, and of the worst.
REPEATED_CAPTION_COUNT = 4
SAMPLES_PER_CAPTION = 8


@dataclass(frozen=True)
class GalleryFigure:
    caption: str
    images: list[tuple[str, str]]  # (label, data URL)
    detail: str = ""


@torch.no_grad()
def write_html_report(evaluation: EvaluationOutput, model: TextToImagePipeline | None, title: str, path: Path) -> None:
    """Write the page. `model` is None for a directory of images."""
    result, images = evaluation.result, evaluation.images
    source_indices = np.full(len(images), -1)
    if images.captions:
        source_indices = evaluation.reference.match_captions_to_images(images)
    similarities = _compute_similarities(evaluation) if "vs" in result.metrics else None
    best_figures, worst_figures = (
        ([], []) if similarities is None else _rank_samples(evaluation, similarities, source_indices)
    )
    page = render_template(
        Path(__file__).with_name("report.html.jinja"),
        title=title,
        result=result,
        protocol=format_protocol(result.protocol),
        score_rows=get_score_rows(result),
        notes=format_notes(result),
        class_rows=_get_class_rows(evaluation, similarities, source_indices),
        best=best_figures,
        worst=worst_figures,
        repeated=_generate_repeated_captions(evaluation, model) if model else _find_repeated_captions(evaluation),
        nearest=_get_nearest_training_images(evaluation),
    )
    write_text(path, page)


def _compute_similarities(evaluation: EvaluationOutput) -> Tensor:
    """Return each sample's term of `vs`. The features are already in memory."""
    context = MetricContext(evaluation.images, evaluation.reference, FeatureSpec(str(METRICS["vs"].network)))
    return F.cosine_similarity(*embed_pairs(context))


def _get_class_rows(
    evaluation: EvaluationOutput, similarities: Tensor | None, source_indices: np.ndarray
) -> list[list[str]]:
    """Return a header and a row per class, in ascending order of the first metric; nothing without classes."""
    dataset, scores = evaluation.reference.dataset, evaluation.result.metrics
    if dataset.test.labels is None:
        return []
    labels = np.where(source_indices >= 0, dataset.test.labels[source_indices], -1)
    masks = {dataset.classes[label]: labels == label for label in np.unique(labels[labels >= 0])}
    columns = {
        name: score.details["classes"]
        for name, score in scores.items()
        if name in BUILTIN_METRICS and "classes" in score.details
    }
    if similarities is not None:
        columns["vs"] = {name: float(similarities.numpy()[mask].mean()) for name, mask in masks.items()}
    if not masks or not columns:
        return []
    metrics = sorted(columns, key=lambda metric: METRICS[metric].better)  # "higher" first, so the worst class is first.
    rows = [["class", "samples", *(f"{metric} ({METRICS[metric].better} is better)" for metric in metrics)]]
    for name in sorted(masks, key=lambda name: [columns[metric].get(name, np.inf) for metric in metrics]):
        cells = (f"{columns[metric][name]:.3f}" if name in columns[metric] else "-" for metric in metrics)
        rows.append([name, f"{masks[name].sum():,}", *cells])
    return rows


def _rank_samples(
    evaluation: EvaluationOutput, similarities: Tensor, source_indices: np.ndarray
) -> tuple[list[GalleryFigure], list[GalleryFigure]]:
    """Return the samples with the highest and the lowest similarity, each beside its caption's real image."""
    images, test = evaluation.images, evaluation.reference.dataset.test
    real_images = evaluation.reference.get_real_images(test, len(test))

    def make_figure(index: int) -> GalleryFigure:
        tiles, detail = [(f"sample {index}", to_data_url(images.get_image(index)))], f"vs {similarities[index]:.3f}"
        if (source := source_indices[index]) >= 0:
            tiles.append(("real", to_data_url(real_images.get_image(source))))
            detail += f" · {test.names[source]}"
        return GalleryFigure(images.captions[index] if images.captions else "", tiles, detail)

    order = similarities.argsort(descending=True, stable=True).tolist()
    best_indices, worst_indices = order[:RANKED_SAMPLE_COUNT], order[::-1][:RANKED_SAMPLE_COUNT]
    return list(map(make_figure, best_indices)), list(map(make_figure, worst_indices))


def _generate_repeated_captions(evaluation: EvaluationOutput, model: TextToImagePipeline) -> list[GalleryFigure]:
    test, images = evaluation.reference.dataset.test, evaluation.images
    embeddings, figures = embed_split(model.encoder, test, model.hardware), []
    for index in select_caption_indices(test, min(REPEATED_CAPTION_COUNT, len(test))):
        outputs = model.generate_from_seed(
            torch.from_numpy(embeddings[[index] * SAMPLES_PER_CAPTION]), images.seed or 0
        )
        samples = outputs[model.scales.index(images.size)]
        tiles = [(f"noise {noise_index}", to_data_url(to_image(pixels))) for noise_index, pixels in enumerate(samples)]
        figures.append(GalleryFigure(test.captions[index], tiles))
    return figures


def _find_repeated_captions(evaluation: EvaluationOutput) -> list[GalleryFigure]:
    images, indices_by_caption = evaluation.images, defaultdict(list)
    for index, caption in enumerate(images.captions or ()):
        indices_by_caption[caption].append(index)
    repeated = [(caption, indices) for caption, indices in indices_by_caption.items() if len(indices) > 1]
    return [
        GalleryFigure(
            caption, [(f"sample {i}", to_data_url(images.get_image(i))) for i in indices[:SAMPLES_PER_CAPTION]]
        )
        for caption, indices in repeated[:: max(1, len(repeated) // REPEATED_CAPTION_COUNT)][:REPEATED_CAPTION_COUNT]
    ]


def _get_nearest_training_images(evaluation: EvaluationOutput) -> list[GalleryFigure]:
    if not (score := evaluation.result.metrics.get(COPYING_METRIC)):
        return []
    train = evaluation.reference.dataset.train
    training_images, figures = evaluation.reference.get_real_images(train, len(train)), []
    for pair in score.details["closest"]:
        sample, name = pair["sample"], pair["training_image"]
        tiles = [
            (f"sample {sample}", to_data_url(evaluation.images.get_image(sample))),
            ("training", to_data_url(training_images.get_image(train.names.index(name)))),
        ]
        figures.append(GalleryFigure("", tiles, name))
    return figures
