"""A study's scores over its seeds, their differences from the reference variant, and the conclusion."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from hdgan.evaluation.compare import check_protocols
from hdgan.evaluation.result import Result, get_decimal_places
from hdgan.studies.jobs import Job, JobResult
from hdgan.studies.significance import ALPHA, MeanDifference, SeedStatistics, estimate_difference

Verdict = Literal["better", "worse", "tie", "untested"]


class StudySummary:
    """The first variant is the reference."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.runs: list[tuple[Job, JobResult | None]] = [(job, job.load_result()) for job in jobs]
        self.variants = list(dict.fromkeys(job.variant for job in jobs))
        self.reference = self.variants[0]
        self.scored_runs: list[tuple[Job, Result]] = [
            (job, job_result.result) for job, job_result in self.runs if job_result and job_result.result
        ]
        self.seed_counts = Counter(job.variant for job, _ in self.scored_runs)
        self.directions = {
            name: score.better for _, result in self.scored_runs for name, score in result.metrics.items()
        }
        self.metrics = list(self.directions)
        self.comparison_count = (len(self.variants) - 1) * len(self.metrics)
        check_protocols({str(job.run.path): result for job, result in self.scored_runs})

    @cached_property
    def statistics(self) -> dict[tuple[str, str], SeedStatistics]:
        """By (variant, metric), where there is at least one score."""
        values: dict[tuple[str, str], list[float]] = {}
        for job, result in self.scored_runs:
            for metric, score in result.metrics.items():
                values.setdefault((job.variant, metric), []).append(score.value)
        return {key: SeedStatistics(scores) for key, scores in values.items()}

    @cached_property
    def differences(self) -> dict[tuple[str, str], MeanDifference]:
        """By (variant, metric), where both that variant and the reference have a score."""
        return {
            (variant, metric): estimate_difference(scores, reference, self.comparison_count)
            for (variant, metric), scores in self.statistics.items()
            if variant != self.reference and (reference := self.statistics.get((self.reference, metric)))
        }

    @cached_property
    def real_scores(self) -> dict[str, SeedStatistics]:
        scores = (item for _, result in self.scored_runs for item in result.metrics.items())
        return {name: SeedStatistics([score.real.value]) for name, score in scores if score.real}

    def get_verdict(self, variant: str, metric: str) -> Verdict:
        difference = self.differences.get((variant, metric))
        if difference is None or difference.interval is None:
            return "untested"
        if not difference.is_significant:
            return "tie"
        return "better" if (difference.value > 0) == (self.directions[metric] == "higher") else "worse"

    def format_conclusion(self) -> str:
        """Return the result of the study as one sentence."""
        clauses: list[str] = []
        ties: list[str] = []
        untested_variants: list[str] = []
        for variant in self.variants[1:]:
            verdicts = {metric: self.get_verdict(variant, metric) for metric in self.metrics}
            verdict_phrases = [
                f"{verdict} on {_join_names(metrics)}"
                for verdict in ("better", "worse")
                if (metrics := [metric for metric in verdicts if verdicts[metric] == verdict])
            ]
            if verdict_phrases:
                clauses.append(f"{_quote_name(variant)} is {', but '.join(verdict_phrases)}")
            else:
                (ties if "tie" in verdicts.values() else untested_variants).append(_quote_name(variant))
        if ties:
            verb = "ties" if len(ties) == 1 else "tie"
            clauses.append(f"{_join_names(ties)} {verb} (no significant difference on any metric)")
        if untested_variants:
            clauses.append(
                f"{_join_names(untested_variants)} could not be tested (too few scored seeds, or no variance)"
            )
        reference = _quote_name(self.reference)
        prefix = f"Compared with {reference}, " if clauses else f"{reference} is the only variant"
        failure_count = len(self.list_failures())
        suffix = f"; {failure_count} of {len(self.runs)} runs failed." if failure_count else "."
        return prefix + "; ".join(clauses) + suffix

    def format_method(self) -> str:
        correction = f", Bonferroni-corrected for {count} comparisons" if (count := self.comparison_count) > 1 else ""
        return (
            f"Scores are the mean ± standard deviation over seeds. Differences from {_quote_name(self.reference)} have "
            f"Welch {1 - ALPHA:.0%} intervals{correction}. A tie is an interval that contains 0; it does not show that "
            "the variants are equal."
        )

    def format_difference(self, variant: str, metric: str) -> tuple[str, str]:
        """Return the difference and its interval as text; either is empty if it does not exist."""
        if not (difference := self.differences.get((variant, metric))):
            return "", ""
        digits = get_decimal_places(self.statistics[self.reference, metric].mean)
        bounds = ", ".join(f"{bound:+.{digits}f}" for bound in difference.interval or ())
        return f"{difference.value:+.{digits}f}", bounds and f"[{bounds}]"

    def get_score_rows(self) -> list[list[str]]:
        """Return a header, a row per variant, and a row for the real images."""
        rows = [["variant", "seeds", *self._get_metric_headers()]]
        for variant in self.variants:
            cells = (str(self.statistics.get((variant, metric), "-")) for metric in self.metrics)
            rows.append([variant, str(self.seed_counts[variant]), *cells])
        if self.real_scores:
            rows.append(["(real images)", "", *(str(self.real_scores.get(metric, "")) for metric in self.metrics)])
        return rows

    def get_difference_rows(self) -> list[list[str]]:
        """Return a header and a row per variant other than the reference."""
        rows = [[f"difference from {self.reference}", *self._get_metric_headers()]]
        for variant in self.variants[1:]:
            cells = ((*self.format_difference(variant, m), self.get_verdict(variant, m)) for m in self.metrics)
            rows.append([variant, *(" ".join(filter(None, cell)) for cell in cells)])
        return rows

    def list_notes(self) -> list[str]:
        notes = [self.format_method()]
        for job, result in self.scored_runs:
            notes += [f"No {name}: it {reason}." for name, reason in result.skipped.items()]
            notes += [
                f"{job.variant} trained against the network of {name}, which biases that score in its favor."
                for name, score in result.metrics.items()
                if score.trained_against
            ]
        return list(dict.fromkeys(notes))

    def list_failures(self) -> list[str]:
        return [
            f"{job.variant}, seed {job.config.seed}: {job_result.error if job_result else 'it has not finished.'}"
            for job, job_result in self.runs
            if not (job_result and job_result.result)
        ]

    def _get_metric_headers(self) -> list[str]:
        return [f"{name} ({self.directions[name]} is better)" for name in self.metrics]


def _quote_name(variant: str) -> str:
    """Without quotes, a variant such as `with` or `same` would read as part of the sentence."""
    return f"'{variant}'"


def _join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
