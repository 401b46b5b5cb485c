"""A study's results as CSV and Markdown. Names and messages are escaped in both."""

import csv
import io
import re

from hdgan.studies.summary import StudySummary


def format_csv(summary: StudySummary) -> str:
    """Return a row per run."""
    text = io.StringIO()
    writer = csv.DictWriter(text, ["variant", "seed", "status", *summary.metrics, "error"], lineterminator="\n")
    writer.writeheader()
    for job, job_result in summary.runs:
        scores = job_result.result.metrics if job_result and job_result.result else {}
        row = {"variant": _escape_formula(job.variant), "seed": job.config.seed, "status": job.get_status()}
        error = _escape_formula(job_result.error if job_result else "")
        writer.writerow(row | {name: score.value for name, score in scores.items()} | {"error": error})
    return text.getvalue()


def format_markdown(summary: StudySummary) -> str:
    sections = [
        _format_markdown_table(summary.get_score_rows()),
        _escape_markdown(summary.format_conclusion()),
        *([_format_markdown_table(summary.get_difference_rows())] if summary.differences else []),
        "\n".join(f"- {_escape_markdown(note)}" for note in summary.list_notes() + summary.list_failures()),
    ]
    return "\n\n".join(sections) + "\n"


def _format_markdown_table(rows: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def _escape_formula(text: str) -> str:
    """A spreadsheet evaluates a cell that starts with one of these characters."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))
