import csv
import json
import os
import pkgutil
import re
import signal
import statistics
from types import SimpleNamespace

import pytest
import yaml

from hdgan.cli import main
from hdgan.runtime.signals import STOP_SIGNALS
from hdgan.studies.curves import get_variant_colors
from hdgan.studies.launch import INTERRUPTION_MESSAGE
from hdgan.studies.study import Study
from tests.helpers import (
    TINY_OVERRIDES,
    read_directory_contents,
    read_metrics_rows,
    read_weight_bytes,
    run_cli_process,
    start_cli_process,
    wait_for_step,
    write_patch_dataset,
)

SPECIAL_CHARACTER_NAME = "=1+1 <i>&_%|$x\\"
STUDY = {
    "title": "<script>throw 1</script>",
    "overrides": [*TINY_OVERRIDES, "data.test_share=0.34", "train.max_steps=3"],
    "variants": {"plain": [], SPECIAL_CHARACTER_NAME: ["recipe.local_weight=0"]},
    "seeds": 2,
    "evaluation": {"metrics": ["agreement"], "samples": 12},
}


@pytest.fixture
def make_ablate_arguments(patch_dataset, tmp_path):
    """Return a function that writes STUDY with some changes, and returns the command's arguments."""

    def make_arguments(directory_name="out", **changes):
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(STUDY | changes, sort_keys=False))
        return "ablate", tmp_path / "study.yaml", "--data", patch_dataset, "--out", tmp_path / directory_name

    return make_arguments


def read_results_csv(output_directory):
    with (output_directory / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_ablate_writes_reports_and_skips_finished_jobs(make_ablate_arguments, run_cli, tmp_path):
    output_directory = tmp_path / "out"
    assert run_cli(*make_ablate_arguments(), "--dry-run").count("waiting") == 4
    assert not output_directory.exists()
    run_cli(*make_ablate_arguments())
    rows = read_results_csv(output_directory)
    assert [(row["variant"], row["seed"]) for row in rows] == [
        (v, s) for s in "01" for v in ("plain", f"'{SPECIAL_CHARACTER_NAME}")
    ]
    output = run_cli(
        "evaluate", output_directory / "plain" / "seed1", "--metrics", "agreement", "--samples", 12, "--json"
    )
    assert float(rows[2]["agreement"]) == json.loads(output)["metrics"]["agreement"]["value"]

    values = [float(row["agreement"]) for row in rows[::2]]
    markdown = (output_directory / "results.md").read_text(encoding="utf-8")
    mean, std = markdown.splitlines()[2].split("|")[3].split("±")
    assert (float(mean), float(std)) == pytest.approx((statistics.mean(values), statistics.stdev(values)), abs=1e-3)
    assert r"=1+1 \<i\>\&\_%\|\$x\\ |" in markdown
    assert (
        r"=1+1 \textless{}i\textgreater{}\&\_\%\textbar{}\$x\textbackslash{} &"
        in (output_directory / "results.tex").read_text()
    )

    original_contents = read_directory_contents(output_directory)
    run_cli(*make_ablate_arguments())
    assert read_directory_contents(output_directory) == original_contents
    assert "train.max_steps=3" in run_cli(*make_ablate_arguments(), "train.max_steps=4", expect_error=True)


def test_ablate_reports_a_failed_job_and_continues(make_ablate_arguments, run_cli, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_cli(*make_ablate_arguments(seeds=1, variants={"broken": ["train.batch_size=64"], "plain": []}))
    assert "1 of 2 runs failed" in capsys.readouterr().err
    failed_row, successful_row = read_results_csv(tmp_path / "out")
    assert (failed_row["status"], successful_row["status"]) == ("failed", "done")
    assert "train.batch_size" in failed_row["error"]
    assert "train.batch_size" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ({"a": ["train.bach_size=4"]}, "Variant a"),
        ({"a": [], "b": ["train.max_steps=9"]}, "budget"),
        ({"a": [], "A": []}, "rename 'A'"),
        ({"..": []}, "rename '..'"),
        ({"a": ["seed=${oc.env:HOME}"]}, "plain overrides"),
        ({"a": ["+hydra.callbacks.x._target_=os.getcwd"]}, "plain overrides"),
        ({}, "variants"),
    ],
)
def test_ablate_rejects_an_invalid_study_before_training(make_ablate_arguments, run_cli, tmp_path, variants, message):
    assert message in run_cli(*make_ablate_arguments(variants=variants), expect_error=True)
    assert not (tmp_path / "out").exists()


def test_ablate_escapes_path_separators_in_variant_names(make_ablate_arguments, run_cli, tmp_path):
    assert str(tmp_path / "out" / "a%2F..%2F..%2Fb") in run_cli(
        *make_ablate_arguments(variants={"a/../../b": []}), "--dry-run"
    )


def test_ablate_logs_the_number_of_each_run(make_ablate_arguments, capsys):
    main(list(map(str, make_ablate_arguments(seeds=1))))
    output, log = capsys.readouterr()
    assert "run 1 of 2: plain, seed 0" in log
    assert f"run 2 of 2: {SPECIAL_CHARACTER_NAME}, seed 0" in log
    assert output.startswith(f"Compared with 'plain', '{SPECIAL_CHARACTER_NAME}' could not be tested")


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_ablate_gives_the_same_reports_after_sigkill(make_ablate_arguments, run_cli, tmp_path):
    overrides = "train.max_steps=40", "checkpoint.every_steps=7"
    run_cli(*make_ablate_arguments("uninterrupted"), *overrides)
    process = start_cli_process(*make_ablate_arguments("killed"), *overrides)
    wait_for_step(process, tmp_path / "killed" / "plain" / "seed1", 15)
    process.kill()
    process.communicate()
    listing = run_cli(*make_ablate_arguments("killed"), *overrides, "--dry-run")
    assert [line.split()[0] for line in listing.splitlines()] == ["done", "done", "started", "waiting"]
    run_cli(*make_ablate_arguments("killed"), *overrides)
    for name in ("results.csv", "results.md", "results.tex", "report.html"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "uninterrupted" / name).read_bytes()


@pytest.mark.slow
def test_ablate_runs_jobs_and_plugins_through_a_hydra_launcher(make_ablate_arguments, plugin_path, tmp_path):
    options = "--plugin", plugin_path, "--metrics", "study_brightness", "+plugins.study_brightness.offset=0"
    run_cli_process(*make_ablate_arguments(), *options, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    assert [row["status"] for row in read_results_csv(tmp_path / "out")] == ["done"] * 4
    assert len({read_weight_bytes(run) for run in tmp_path.glob("out/*/seed?")}) == 4


@pytest.mark.slow
def test_report_is_self_contained_and_escaped_in_a_browser(make_ablate_arguments, run_cli, tmp_path, page):
    run_cli(*make_ablate_arguments())
    page.goto((tmp_path / "out" / "report.html").rename(tmp_path / "alone.html").as_uri())
    assert page.title() == page.inner_text("h1") == STUDY["title"]
    assert page.locator("#scores tr th:first-child").all_inner_texts() == ["variant", "plain", SPECIAL_CHARACTER_NAME]
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert widths.count(16) == 4 * 8
    assert len(widths) == 4 * 8 + 2
    assert all(widths)


@pytest.mark.slow
def test_report_states_a_winner_a_tie_and_a_failure_in_a_browser(make_ablate_arguments, run_cli, tmp_path, page):
    variants = {"plain": [], "winner": ["recipe.local_weight=0"], "same": [], "broken": ["train.batch_size=64"]}
    arguments = make_ablate_arguments(seeds=3, variants=variants)
    with pytest.raises(SystemExit):
        run_cli(*arguments)
    # Three steps give no significant difference, so the winner's stored scores are increased between two commands.
    for path in tmp_path.glob("out/winner/seed*/outcome.json"):
        job_result = json.loads(path.read_text())
        job_result["result"]["metrics"]["agreement"]["value"] += 5
        path.write_text(json.dumps(job_result))
    with pytest.raises(SystemExit):
        run_cli(*arguments)

    page.goto((tmp_path / "out" / "report.html").as_uri())
    conclusion = page.inner_text("h1 + p")
    assert conclusion.startswith("Compared with 'plain', 'winner' is better on agreement; 'same' ties")
    assert conclusion.endswith("3 of 12 runs failed.")
    better_cell, tie_cell, failure_cell = page.locator("#differences td").all()
    assert re.fullmatch(r"\+\S+ \[\+\S+, \+\S+\] better", better_cell.inner_text())
    assert re.fullmatch(r"\+0.0+ \[-\S+, \+\S+\] tie", tie_cell.inner_text())
    assert failure_cell.inner_text() == "untested"
    better_color, tie_color, text_color = (
        element.evaluate("element => getComputedStyle(element).color")
        for element in (better_cell, tie_cell, page.locator("body"))
    )
    assert better_color != tie_color == text_color
    assert page.locator("#failures li").count() == 3


def test_ablate_rejects_changed_config(make_ablate_arguments, run_cli, tmp_path):
    run_cli(*make_ablate_arguments(seeds=1))
    original_contents, other_dataset = (
        read_directory_contents(tmp_path / "out"),
        write_patch_dataset(tmp_path / "other", per_class=9),
    )
    assert "have changed" in run_cli(*make_ablate_arguments(seeds=1), "--data", other_dataset, expect_error=True)
    assert "train.precision" in run_cli(*make_ablate_arguments(seeds=1), "train.precision=fp16", expect_error=True)
    assert "omits" in run_cli(
        *make_ablate_arguments(seeds=1, variants={"plain": [], "new": ["seed=7"]}), expect_error=True
    )
    assert read_directory_contents(tmp_path / "out") == original_contents


def test_study_evaluation_keeps_its_default_metrics():
    default, modified = (
        Study(variants={"a": []}, **values).evaluation for values in ({}, {"evaluation": {"samples": 9}})
    )
    assert (modified.metrics, modified.samples) == (default.metrics, 9)


@pytest.mark.parametrize("count", [2, 11, 100])
def test_variant_colors_are_distinct(count):
    assert len(set(get_variant_colors(SimpleNamespace(variants=list(range(count)))).values())) == count


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
def test_ablate_saves_and_advises_repeating_the_command_on_sigterm(make_ablate_arguments, tmp_path):
    run, process = (
        tmp_path / "out" / "plain" / "seed0",
        start_cli_process(*make_ablate_arguments(), "train.max_steps=100000"),
    )
    wait_for_step(process, run, 2)
    process.terminate()
    _, log = process.communicate(timeout=120)
    assert process.returncode == 128 + signal.SIGTERM
    assert log.endswith(f"{INTERRUPTION_MESSAGE}\n")
    assert "Continue with `hdgan resume" not in log
    assert list(run.glob("checkpoints/*.pt"))


@pytest.mark.parametrize("signal_number", STOP_SIGNALS, ids=lambda signal_number: signal_number.name)
@pytest.mark.parametrize("target", ["hdgan.training.trainer.Trainer.step", "hdgan.studies.jobs.evaluate"])
def test_ablate_continues_after_a_signal(
    make_ablate_arguments, run_cli, monkeypatch, capsys, tmp_path, target, signal_number
):
    function, arguments = pkgutil.resolve_name(target), make_ablate_arguments(seeds=1, variants={"plain": []})

    def raise_signal_and_call(*args, **kwargs):
        signal.raise_signal(signal_number)
        return function(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + signal_number)):
        patch.setattr(target, raise_signal_and_call)
        run_cli(*arguments)
    assert capsys.readouterr().err.endswith(f"{INTERRUPTION_MESSAGE}\n")
    assert list(tmp_path.glob("out/plain/seed0/checkpoints/*.pt"))
    assert run_cli(*arguments).startswith("'plain' is the only variant.")


PLUGIN_SOURCE = """
import hdgan


class BrightnessSettings(hdgan.Settings):
    offset: float


@hdgan.register_metric("study_brightness", better="lower", settings=BrightnessSettings)
def compute_brightness(context, settings):
    return next(context.images.iter_batches()).float().mean() + settings.offset


@hdgan.register_loss("study_mean")
def compute_mean(context):
    return context.fake_images[-1].mean()
"""


@pytest.fixture(scope="module")
def plugin_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "study_plugin.py"
    path.write_text(PLUGIN_SOURCE)
    return path


def test_ablate_uses_plugin_metrics_and_losses(make_ablate_arguments, run_cli, plugin_path, tmp_path):
    # The variant's override replaces the key that the study's override has added.
    overrides = [*STUDY["overrides"], "+plugins.study_brightness.offset=0"]
    variants = {"plain": ["+plugins.study_brightness.offset=1000", "+recipe.extra_losses.study_mean=0.1"]}
    options = "--plugin", plugin_path, "--metrics", "study_brightness"
    output = run_cli(*make_ablate_arguments(seeds=1, overrides=overrides, variants=variants), *options)
    assert "study_brightness (lower is better)" in output
    (row,) = read_results_csv(tmp_path / "out")
    assert 1000 < float(row["study_brightness"]) < 1255
    assert "g_study_mean" in read_metrics_rows(tmp_path / "out" / "plain" / "seed0")[-1]["losses"]

    arguments = make_ablate_arguments("other", overrides=overrides, variants=variants | {"zero": []})
    assert "differ in their plugins.study_brightness" in run_cli(*arguments, *options, expect_error=True)
