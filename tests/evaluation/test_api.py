"""`hdgan.evaluate`."""

import argparse
import inspect
import json
import subprocess
import sys

import pytest

import hdgan
from hdgan import evaluate
from hdgan.cli.evaluate import add_arguments
from hdgan.evaluation.result import Result


def test_evaluate_has_the_options_and_defaults_of_the_command():
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    expected = vars(parser.parse_args(["source"])) | {"overrides": ()}
    del expected["source"], expected["json"]
    _, *parameters = inspect.signature(evaluate).parameters.values()
    assert {parameter.name: parameter.default for parameter in parameters} == expected


def test_evaluate_equals_the_command_for_each_form_of_a_model(pattern_run, pattern_dataset, run_cli):
    options = "--metrics", "fid,agreement", "--samples", 100, "--seed", 3, "--references", 110, "--json"
    expected = Result.parse(json.loads(run_cli("evaluate", pattern_run, *options)), "stdout")
    for source, data in [
        (pattern_run, None),
        (str(pattern_run), str(pattern_dataset)),
        (pattern_run / "model", pattern_dataset),
        (hdgan.load(pattern_run), pattern_dataset),
    ]:
        assert evaluate(source, data, metrics=["fid", "agreement"], samples=100, seed=3, references=110) == expected


def test_evaluate_equals_the_command_for_images(pattern_dataset, stub_backbones, run_cli, tmp_path):
    images, override = pattern_dataset / "red", "data.test_share=0.4"
    output = run_cli("evaluate", images, "--data", pattern_dataset, override, "--metrics", "fid,is", "--json")
    result = evaluate(images, pattern_dataset, metrics="fid, is", overrides=[override])
    assert result == Result.parse(json.loads(output), "stdout")


def test_evaluate_saves_the_result_of_a_run_for_compare(pattern_run, run_cli, tmp_path):
    other_run = pattern_run.copy(tmp_path / "other")
    results = [evaluate(run, metrics="agreement", samples=12) for run in (pattern_run, other_run)]
    assert str(results[0].metrics["agreement"]) in run_cli("compare", pattern_run, other_run)


def test_evaluate_returns_the_result_if_the_stored_one_is_corrupt(pattern_run):
    expected = evaluate(pattern_run, metrics="agreement", samples=12)
    (path,) = pattern_run.glob("evaluations/*/*.json")
    path.write_text("{")
    assert evaluate(pattern_run, metrics="agreement", samples=12) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "Pass the dataset's directory"),
        ({"source": ["a.png"]}, "not a list"),
        ({"split": "train"}, "Use val or test"),
        ({"metrics": []}, "metrics is empty"),
        ({"samples": 0}, "samples"),
        ({"precision": "fp16"}, "load it with precision='fp16'"),
    ],
)
def test_evaluate_rejects_invalid_arguments(pattern_run, pattern_dataset, options, message):
    with pytest.raises(hdgan.UserError, match=message):
        evaluate(**{"source": hdgan.load(pattern_run), "data": pattern_dataset} | options)


@pytest.mark.parametrize("command", ["evaluate", "compare", "ablate"])
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "hdgan", command, "--help"]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    module_names = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "hdgan.evaluation.registry" in module_names
    assert "torch" not in module_names
