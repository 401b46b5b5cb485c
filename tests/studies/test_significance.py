"""The significance test, and the conclusion and tables that are built on it."""

import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import t as student_t

from hdgan.evaluation.registry import METRICS
from hdgan.evaluation.result import EvaluationProtocol, RealScore, Result, Score
from hdgan.studies.latex import format_latex
from hdgan.studies.significance import SeedStatistics, estimate_difference
from hdgan.studies.summary import StudySummary

PROTOCOL = EvaluationProtocol(
    data="d", split="test", references=9, size=8, resizing="r", samples=9, captions=None, seed=0, precision="fp32",
    metrics={},
)  # fmt: skip
SPECIAL_CHARACTER_NAME = r"[*λ=1 é 花 ð \input{x} &_%#$^~<|"


def make_summary(scores_by_variant):
    """Each variant maps to one entry per seed: a dict of scores by metric, or None for a failed run."""
    jobs = []
    for variant, runs in scores_by_variant.items():
        for seed, values in enumerate(runs):
            real = RealScore(value=1, low=1, high=1, split="test", samples=9)
            scores = {
                name: Score(value=v, low=v, high=v, real=real, better=METRICS[name].better)
                for name, v in (values or {}).items()
            }
            result = Result(metrics=scores, skipped={}, protocol=PROTOCOL) if values else None
            job_result = SimpleNamespace(result=result, error="out of memory")
            run, config = SimpleNamespace(path=f"{variant}/{seed}"), SimpleNamespace(seed=seed)
            jobs.append(
                SimpleNamespace(variant=variant, run=run, config=config, load_result=lambda value=job_result: value)
            )
    return StudySummary(jobs)


def make_runs(fid, inception_score):
    return [{"fid": fid + offset, "is": inception_score + offset / 100} for offset in (-1, 0, 1)]


def test_estimate_difference_matches_the_welch_formula():
    first, second = np.array([1.0, 2.5, 4.5]), np.array([7.0, 7.5, 9.0, 8.0])
    variances = np.array([values.var(ddof=1) / len(values) for values in (first, second)])
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / [2, 3]).sum()
    half_width = student_t.ppf(1 - 0.025 / 6, degrees_of_freedom) * variances.sum() ** 0.5
    difference = estimate_difference(SeedStatistics(first.tolist()), SeedStatistics(second.tolist()), 6)
    assert difference.value == pytest.approx(first.mean() - second.mean())
    assert difference.interval == pytest.approx((difference.value - half_width, difference.value + half_width))


@pytest.mark.parametrize(("first", "second"), [([0], [9, 10]), ([0, 1], [9]), ([0, 0], [0, 0]), ([0, 0], [1, 1])])
def test_estimate_difference_needs_a_variance(first, second):
    difference = estimate_difference(SeedStatistics(first), SeedStatistics(second), 1)
    assert difference.interval is None
    assert not difference.is_significant


@pytest.mark.parametrize(("seed_count", "variant_count"), [(2, 2), (3, 2), (3, 3)])
def test_summary_false_positive_rate_is_at_most_alpha(seed_count, variant_count):
    rng, study_count, false_positive_count = np.random.default_rng(0), 400, 0
    metrics = ("fid", "is", "vs")
    for scores in rng.normal(size=(study_count, variant_count, seed_count, len(metrics))).tolist():
        summary = make_summary(
            {str(index): [dict(zip(metrics, run, strict=True)) for run in runs] for index, runs in enumerate(scores)}
        )
        false_positive_count += any(difference.is_significant for difference in summary.differences.values())
    print(f"false positives: {false_positive_count / study_count:.3f}")
    assert false_positive_count <= 0.05 * study_count


@pytest.mark.parametrize(
    ("metric", "offset", "expected"),
    [("fid", -30, "better"), ("fid", 30, "worse"), ("is", 30, "better"), ("is", -30, "worse"), ("is", 1, "tie")],
)
def test_summary_verdict_follows_the_direction_of_the_metric(metric, offset, expected):
    reference_runs, variant_runs = ([{metric: mean + noise} for noise in (-1, 0, 1)] for mean in (50, 50 + offset))
    summary = make_summary({"base": reference_runs, "variant": variant_runs})
    assert summary.get_verdict("variant", metric) == expected
    assert (r"\textbf" in format_latex(summary, "title")) == (expected == "better")


def test_summary_conclusion_names_wins_losses_ties_and_failures():
    summary = make_summary(
        {
            "base": make_runs(50, 3),
            "winner": make_runs(20, 4),
            "mixed": make_runs(80, 4),
            "same": make_runs(49, 3),
            "broken": [None, None, {"fid": 1, "is": 9}],
        }
    )
    assert summary.format_conclusion() == (
        "Compared with 'base', 'winner' is better on fid and is; 'mixed' is better on is, but worse on fid; "
        "'same' ties (no significant difference on any metric); "
        "'broken' could not be tested (too few scored seeds, or no variance); 2 of 15 runs failed."
    )
    fid_cells = [row[1] for row in summary.get_difference_rows()[1:]]
    assert fid_cells == [
        "-30.0 [-34.3, -25.7] better",
        "+30.0 [+25.7, +34.3] worse",
        "-1.0 [-5.3, +3.3] tie",
        "-49.0 untested",
    ]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"base": make_runs(50, 3)}, "'base' is the only variant."),
        ({"base": [None], "other": make_runs(50, 3)}, "'other' could not be tested"),
        ({"base": [None], "other": [None]}, "2 of 2 runs failed."),
    ],
)
def test_summary_conclusion_without_a_comparison(scores, expected):
    summary = make_summary(scores)
    assert expected in summary.format_conclusion()
    assert expected in format_latex(summary, "title")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
@pytest.mark.parametrize("entry_point", ["results.tex", "paper.tex"])
def test_latex_compiles_alone_and_in_a_paper(tmp_path, entry_point):
    def add_metrics(runs):
        return [run | dict.fromkeys(("vs", "fd_dino", "ms_ssim_class"), run["is"] / 10) for run in runs]

    scores = {"base": make_runs(250, 3), SPECIAL_CHARACTER_NAME: make_runs(120, 2), "same": make_runs(249, 3)}
    scores |= {f"variant {index}": make_runs(249, 3) for index in range(20)}
    summary = make_summary({name: add_metrics(runs) for name, runs in scores.items()} | {"broken": [None]})
    (tmp_path / "results.tex").write_text(format_latex(summary, SPECIAL_CHARACTER_NAME), encoding="utf-8")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\begin{document}\input{results}\typeout{after the table}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", entry_point]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout
    assert "Overfull" not in process.stdout
    assert "Float too large" not in process.stdout
    assert ("after the table" in process.stdout) == (entry_point == "paper.tex")
