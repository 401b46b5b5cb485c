"""A study's results as a LaTeX table that needs no package, and that compiles alone or through `\\input`."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import batched, product

from hdgan.studies.summary import StudySummary

MAX_TABLE_METRICS, MAX_TABLE_VARIANTS = 3, 10  # What fits on a page of the article class.
GREEK_LETTERS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi "
    "omicron pi rho varsigma sigma tau upsilon phi chi psi omega"
)
ESCAPES = (
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {chr(0x3B1 + index): f"$\\{name}$" for index, name in enumerate(GREEK_LETTERS.split()) if name != "omicron"}
)
# LaTeX sets \@nodocument to \relax at \begin{document}, which distinguishes \input from direct compilation.
PREAMBLE = r"""% Use \input{results} in a paper, or run pdflatex on this file.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\hdganfinish{}
\else
  \documentclass{article}\def\hdganfinish{\end{document}}\begin{document}
\fi"""


def format_latex(summary: StudySummary, title: str) -> str:
    """Return one table, followed by continuation tables if the metrics or the variants do not fit on a page."""
    title = title.rstrip(".")
    label = "-".join(re.findall("[a-z0-9]+", title.lower())) or "results"
    notes = [summary.format_conclusion(), *summary.list_notes(), "Bold: better. Italic: worse."]
    metric_groups = list(batched(summary.metrics, MAX_TABLE_METRICS)) or [()]
    variant_groups = batched(summary.variants, MAX_TABLE_VARIANTS)
    lines = [PREAMBLE]
    for index, (metrics, variants) in enumerate(product(metric_groups, variant_groups)):
        caption = f"{title} (continued)." if index else " ".join([f"{title}.", *notes])
        lines += [
            r"\begin{table*}",
            r"\centering\footnotesize",
            rf"\caption{{{_escape(caption)}}}",
            rf"\label{{tab:{label}{f'-{index + 1}' if index else ''}}}",
            r"\medskip",
            rf"\begin{{tabular}}{{@{{}}p{{0.22\textwidth}}{'c' * (1 + len(metrics))}@{{}}}}",
            *_iter_rows(summary, metrics, variants),
            r"\hline",
            r"\end{tabular}",
            r"\end{table*}",
        ]
    return "\n".join([*lines, r"\hdganfinish", ""])


def _iter_rows(summary: StudySummary, metrics: Sequence[str], variants: Sequence[str]) -> Iterator[str]:
    arrows = (r"$\uparrow$" if summary.directions[metric] == "higher" else r"$\downarrow$" for metric in metrics)
    yield r"\hline"
    yield _format_row("Variant", "Seeds", *(f"{_escape(m)} {arrow}" for m, arrow in zip(metrics, arrows, strict=True)))
    yield r"\hline"
    for variant in variants:
        scores = (_format_score(summary, variant, metric) for metric in metrics)
        yield _format_row(_escape(variant), str(summary.seed_counts[variant]), *scores)
        differences = [summary.format_difference(variant, metric) for metric in metrics]
        for label, cells in zip(("difference", "interval"), zip(*differences, strict=True), strict=False):
            if any(cells):
                yield _format_row(
                    rf"\quad\scriptsize {label}", "", *(cell and rf"\scriptsize${cell}$" for cell in cells)
                )
    if summary.real_scores:
        yield _format_row("Real images", "", *(_escape(str(summary.real_scores.get(m, ""))) for m in metrics))


def _format_score(summary: StudySummary, variant: str, metric: str) -> str:
    text = _escape(str(summary.statistics.get((variant, metric), "--")))
    command = {"better": "textbf", "worse": "textit"}.get(summary.get_verdict(variant, metric))
    return rf"\{command}{{{text}}}" if command else text


def _format_row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def _escape(text: str) -> str:
    return "".join(map(_escape_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def _escape_character(character: str) -> str:
    """pdfLaTeX's default fonts have ASCII and the accented letters of Latin-1. Others become their code points."""
    if character in ESCAPES:
        return ESCAPES[character]
    has_glyph = (
        ord(character) < 0x100 and character.isprintable() and unicodedata.normalize("NFD", character)[0].isascii()
    )
    return character if has_glyph or character in "ßæøÆØ" else f"(U+{ord(character):04X})"
