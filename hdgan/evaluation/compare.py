"""Ranking results of one protocol, and testing their differences for significance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from pathlib import Path
from statistics import NormalDist

from hdgan.evaluation.registry import BUILTIN_METRICS, Direction
from hdgan.evaluation.result import Interval, Result, get_results_directory, load_results
from hdgan.runtime.errors import UserError

ALPHA = 0.05  # The family-wise error rate: the probability of any false positive in one metric.


@dataclass(frozen=True)
class Ranking:
    order: list[str]  # Best first.
    within_noise: list[tuple[str, str]]  # The pairs whose difference is not significant.
    better: Direction
    has_intervals: bool


def read_results(sources: Sequence[Path]) -> dict[str, Result]:
    """Return a result for each run directory or JSON file, under the newest protocol that all have, if any."""
    if len({source.resolve() for source in sources}) < max(2, len(sources)):
        raise UserError("Pass two or more runs to compare, each once.")
    results_by_source = {str(source): _load_source_results(source) for source in sources}
    for candidate in results_by_source[str(sources[0])]:
        matching = {
            name: result
            for name, results in results_by_source.items()
            for result in results
            if result.protocol.get_common_fields() == candidate.protocol.get_common_fields()
        }
        if len(matching) == len(results_by_source):
            return matching
    return {name: results[0] for name, results in results_by_source.items()}


def check_protocols(results: Mapping[str, Result]) -> None:
    for (first_name, first), (second_name, second) in combinations(results.items(), 2):
        if differences := _list_differences(first, second):
            raise UserError(
                f"{first_name} and {second_name} were scored under different protocols, so they cannot be ranked: "
                f"{'; '.join(differences)}. Evaluate both with the same data and options."
            )


def rank_results(results: Mapping[str, Result]) -> dict[str, Ranking]:
    """Return a ranking for each metric that two or more of `results` have."""
    check_protocols(results)
    rankings = {}
    for metric in dict.fromkeys(chain(BUILTIN_METRICS, *(result.metrics for result in results.values()))):
        scores = {name: result.metrics[metric] for name, result in results.items() if metric in result.metrics}
        if len(scores) > 1:
            better = next(iter(scores.values())).better
            order = sorted(scores, key=lambda name: scores[name].value, reverse=better == "higher")
            pairs = list(combinations(order, 2))
            ties = [(a, b) for a, b in pairs if is_insignificant(scores[a], scores[b], len(pairs))]
            rankings[metric] = Ranking(order, ties, better, any(score.has_width for score in scores.values()))
    if not rankings:
        raise UserError("These results have no metric in common. Evaluate them with the same --metrics.")
    return rankings


def is_insignificant(first: Interval, second: Interval, comparison_count: int = 1) -> bool:
    """Whether the interval of the difference contains 0, after the Bonferroni correction for `comparison_count`.

    The inner half-widths of the two intervals add in quadrature (Newcombe's method). A test for overlapping
    intervals would have less power.
    """
    lower, upper = sorted((first, second), key=lambda interval: interval.value)
    bonferroni_factor = NormalDist().inv_cdf(ALPHA / 2 / comparison_count) / NormalDist().inv_cdf(ALPHA / 2)
    return upper.value - lower.value <= bonferroni_factor * math.hypot(
        lower.high - lower.value, upper.value - upper.low
    )


def _load_source_results(source: Path) -> list[Result]:
    if source.is_file():
        return [Result.read(source)]
    if not (directory := get_results_directory(source)):
        raise UserError(f"{source} is neither a run with a model nor a file saved from `hdgan evaluate --json`.")
    if not (results := load_results(directory)):
        raise UserError(f"The current model of {source} has not been scored. Run `hdgan evaluate {source}` first.")
    return results


def _list_differences(first: Result, second: Result) -> list[str]:
    has_formats = first.protocol.file_format and second.protocol.file_format
    excluded = {"metrics", "published"} | (set() if has_formats else {"file_format"})
    sections = [("", first.protocol.model_dump(exclude=excluded), second.protocol.model_dump(exclude=excluded))]
    sections += [
        (f"{name}.", _get_metric_protocol(first, name), _get_metric_protocol(second, name))
        for name in first.metrics
        if name in second.metrics
    ]
    return [
        f"{prefix}{key} is {a.get(key)!r} and {b.get(key)!r}"
        for prefix, a, b in sections
        for key in a | b
        if a.get(key) != b.get(key)
    ]


def _get_metric_protocol(result: Result, name: str) -> dict[str, object]:
    return result.protocol.metrics.get(name, {}) | {"better": result.metrics[name].better}
