"""The report files of a study: its tables, and one self-contained HTML page."""

from pathlib import Path

from hdgan.evaluation.report import format_protocol
from hdgan.evaluation.templates import render_template
from hdgan.runtime.files import write_text
from hdgan.studies.curves import get_variant_colors, plot_curves
from hdgan.studies.latex import format_latex
from hdgan.studies.study import REPORT_FILENAMES, Study
from hdgan.studies.summary import StudySummary
from hdgan.studies.tables import format_csv, format_markdown


def write_reports(study: Study, summary: StudySummary, output_directory: Path) -> None:
    texts = (
        format_csv(summary),
        format_markdown(summary),
        format_latex(summary, study.title),
        format_html(study, summary),
    )
    for name, text in zip(REPORT_FILENAMES, texts, strict=True):
        write_text(output_directory / name, text)


def format_html(study: Study, summary: StudySummary) -> str:
    samples = [(job, job_result.samples) for job, job_result in summary.runs if job_result and job_result.samples]
    train = summary.runs[0][0].config.train
    return render_template(
        Path(__file__).with_name("report.html.jinja"),
        title=study.title,
        study=study,
        summary=summary,
        budget=", ".join(f"{key}={value}" for key, value in train if key.startswith("max_") and value),
        protocol=format_protocol(summary.scored_runs[0][1].protocol) if summary.scored_runs else "",
        colors=get_variant_colors(summary),
        curves=plot_curves(summary),
        samples_by_run=sorted(samples, key=lambda pair: summary.variants.index(pair[0].variant)),
    )
