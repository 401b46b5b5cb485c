from itertools import combinations

import pytest
import torch

from hdgan.evaluation.compare import is_insignificant, rank_results
from hdgan.evaluation.result import EvaluationProtocol, Result, Score
from hdgan.metrics.frechet import frechet_distance
from hdgan.metrics.kid import kernel_distance
from hdgan.runtime.errors import UserError
from tests.metrics.synthetic import REAL_FEATURES, sample_features


def make_result(value, better="lower", revision="a", **changes):
    protocol = {"data": "d", "split": "test", "references": 9, "size": 64, "resizing": "r", "samples": 9}
    protocol |= {"captions": None, "seed": 0, "precision": "fp32", "metrics": {"score": {"revision": revision}}}
    scores = {"score": Score(value=value, low=value - 1, high=value + 1, better=better)}
    return Result(metrics=scores, skipped={}, protocol=EvaluationProtocol(**protocol | changes))


@pytest.mark.parametrize(
    ("better", "expected_order", "expected_ties"), [("lower", "bca", [("b", "c")]), ("higher", "acb", [("c", "b")])]
)
def test_rank_results_follows_the_direction(better, expected_order, expected_ties):
    results = {name: make_result(value, better) for name, value in {"a": 20, "b": 10, "c": 11}.items()}
    ranking = rank_results(results)["score"]
    assert ranking.order == list(expected_order)
    assert ranking.within_noise == expected_ties


@pytest.mark.parametrize(("name", "expected"), [("fid", "lower"), ("is", "higher")])
def test_result_without_a_stored_direction_uses_the_builtin_one(name, expected):
    values = make_result(1).model_dump() | {"metrics": {name: {"value": 1, "low": 0, "high": 2}}}
    assert Result.parse(values, "result").metrics[name].better == expected


def test_rank_results_corrects_for_the_number_of_comparisons():
    results = {"a": make_result(10), "b": make_result(11.5)}
    assert not rank_results(results)["score"].within_noise
    assert rank_results(results | {"c": make_result(50)})["score"].within_noise == [("a", "b")]


@pytest.mark.parametrize(
    "change",
    [{"samples": 8}, {"size": 32}, {"data": "e"}, {"precision": "bf16"}, {"revision": "b"}, {"better": "higher"}],
)
def test_rank_results_rejects_different_protocols(change):
    with pytest.raises(UserError, match=f"different protocols.*{next(iter(change))} is"):
        rank_results({"a": make_result(1), "b": make_result(2, **change)})


@pytest.mark.parametrize("metric", [frechet_distance, kernel_distance])
def test_is_insignificant_has_few_false_positives_and_high_power(metric):
    rng = torch.Generator().manual_seed(0)
    equal_scores = [metric(sample_features(rng, 100), REAL_FEATURES) for _ in range(100)]
    worse_scores = [metric(sample_features(rng, 100, shift=2), REAL_FEATURES) for _ in range(100)]
    false_positives = [not is_insignificant(*pair) for pair in combinations(equal_scores, 2)]
    true_positives = [not is_insignificant(*pair) for pair in zip(equal_scores, worse_scores, strict=True)]
    assert sum(false_positives) <= 0.06 * len(false_positives)
    assert sum(true_positives) >= 0.8 * len(true_positives)
