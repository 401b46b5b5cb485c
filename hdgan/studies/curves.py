"""Plots of each run's periodic evaluation scores and losses against the step."""

from collections import defaultdict

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

from hdgan.inference.grids import to_data_url
from hdgan.studies.summary import StudySummary
from hdgan.training.logger import read_metrics_log

LOSS_TITLES = {"d": "discriminator loss", "g": "generator loss"}
MAX_CURVE_POINTS = 20  # Longer curves are averaged in this many bins, since a single step's loss is noisy.


def get_variant_colors(summary: StudySummary) -> dict[str, str]:
    """Return a distinct hex color for each variant."""
    count = len(summary.variants)
    palette = colormaps["tab10"] if count <= 10 else colormaps["turbo"].resampled(count)
    return {variant: to_hex(palette(index)) for index, variant in enumerate(summary.variants)}


def plot_curves(summary: StudySummary) -> dict[str, str]:
    """Return a plot per metric and loss, as a data URL, with a curve per run in its variant's color."""
    curves: dict[str, dict[tuple[str, int], list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for job, _ in summary.runs:
        for row in read_metrics_log(job.run):
            losses = {title: row["losses"][key] for key, title in LOSS_TITLES.items()}
            for title, value in (row["metrics"] | losses).items():
                curves[title][job.variant, job.config.seed].append((row["step"], value))

    plots, colors = {}, get_variant_colors(summary)
    for title in sorted(curves, key=lambda title: title in LOSS_TITLES.values()):
        canvas = FigureCanvasAgg(Figure((4.6, 3), 150, layout="constrained"))
        axes = canvas.figure.add_subplot(xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
        for (variant, _), points in curves[title].items():
            bins = np.array_split(np.array(points), min(len(points), MAX_CURVE_POINTS))
            means = np.array([binned_points.mean(0) for binned_points in bins])
            axes.plot(*means.T, ".-", color=colors[variant], linewidth=1, markersize=3)
        canvas.draw()
        plots[title] = to_data_url(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    return plots
