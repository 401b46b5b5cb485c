"""hdgan compare RUN RUN..."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from hdgan.evaluation.compare import Ranking, rank_results, read_results
from hdgan.evaluation.report import FEATURE_LEAKAGE_NOTE, format_protocol, format_score, format_table
from hdgan.evaluation.result import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="an evaluated run, or a saved --json result")
    parser.add_argument("--json", action="store_true", help="print the results and their rankings as JSON")


def run_command(args: argparse.Namespace) -> None:
    results = read_results(args.runs)
    rankings = rank_results(results)
    if args.json:
        document = {
            "results": {name: result.model_dump() for name, result in results.items()},
            "rankings": {metric: asdict(ranking) for metric, ranking in rankings.items()},
        }
        print(json.dumps(document, indent=2))
        return
    print(format_protocol(next(iter(results.values())).protocol), end="\n\n")
    header = "metric", "better", *results, "real images"
    print(format_table([header, *(_get_row(metric, ranking, results) for metric, ranking in rankings.items())]))
    if any(results[name].metrics[metric].trained_against for metric in rankings for name in rankings[metric].order):
        print(FEATURE_LEAKAGE_NOTE)
    print("", format_table([(metric, _format_ranking(ranking)) for metric, ranking in rankings.items()]), "", sep="\n")
    print("The intervals cover sampling noise only, not the variance between training seeds.")


def _get_row(metric: str, ranking: Ranking, results: dict[str, Result]) -> tuple[str, ...]:
    scores = [result.metrics.get(metric) for result in results.values()]
    real_score = next((str(score.real) for score in scores if score and score.real), "")
    return metric, ranking.better, *(format_score(score) if score else "-" for score in scores), real_score


def _format_ranking(ranking: Ranking) -> str:
    order, ties = ranking.order, ranking.within_noise
    if len(ties) == len(order) * (len(order) - 1) // 2:
        return "within the noise"
    text = f"best first: {', '.join(order)}"
    if not ranking.has_intervals:
        return f"{text} (no intervals, so no significance test)"
    tied_pairs = "; ".join(f"{first} and {second}" for first, second in ties)
    return f"{text} (within the noise: {tied_pairs})" if ties else text
