"""Plugins outside the package. Each runs in a subprocess, so that its registrations stay out of other tests."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from hdgan.runtime.errors import UserError
from hdgan.runtime.plugins import load_plugins
from hdgan.runtime.registry import Registry
from tests.helpers import (
    TINY_OVERRIDES,
    make_torchrun_command,
    read_metrics_rows,
    read_weight_bytes,
    run_cli_process,
    write_patch_dataset,
)

PLUGIN_PATH = Path(__file__).parent / "plugins" / "every_component.py"
EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "examples"
PLUGIN_OVERRIDES = [
    "model.generator=linear",
    "+plugins.linear.width=6",
    "model.discriminator=projection",
    "recipe.feature_critics=true",
    "recipe.backbone=random_pyramid",
    "text.encoder=letters",
    "+recipe.extra_losses.brightness=0.5",
    "train.callbacks=[step_file]",
    "evaluate.metrics=[mean_red]",
    "evaluate.samples=4",
]


@pytest.fixture(scope="module")
def pairs_dataset(tmp_path_factory):
    directory = write_patch_dataset(tmp_path_factory.mktemp("pairs"))
    for path in directory.glob("*/*.txt"):
        path.unlink()
    lines = (f"{path.parent.name}/{path.name}=a {path.parent.name} patch\n" for path in sorted(directory.glob("*/*")))
    (directory / "index.pairs").write_text("".join(lines))
    return directory


@pytest.fixture(scope="module")
def plugin_run(pairs_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin_run")
    overrides = [*TINY_OVERRIDES, *PLUGIN_OVERRIDES, "train.max_steps=4", "checkpoint.every_steps=2"]
    run_cli_process("train", "--plugin", PLUGIN_PATH, "--data", pairs_dataset, "--out", directory, *overrides)
    return directory


def test_train_uses_a_component_of_every_registry(plugin_run):
    last_row = read_metrics_rows(plugin_run)[-1]
    assert last_row["losses"]["g_brightness"] > 0
    assert [name for name in last_row["losses"] if name.startswith("d_critic")] == ["d_critic_1", "d_critic_2"]
    assert 0 < last_row["metrics"]["mean_red"] < 255
    assert (plugin_run / "steps.txt").read_text().split() == ["1", "2", "3", "4"]
    metadata = json.loads((plugin_run / "model" / "config.json").read_text())
    assert (metadata["text_dim"], metadata["plugins"]) == (26, {"linear": {"width": 6}})


def test_train_stores_plugin_settings_with_their_defaults(plugin_run):
    stored = yaml.safe_load((plugin_run / "config.yaml").read_text())["plugins"]
    assert stored == {"linear": {"width": 6}, "step_file": {"file_name": "steps.txt"}}


def test_train_leaves_a_discriminators_frozen_weights_unchanged(plugin_run):
    state = torch.load(plugin_run / "checkpoints" / "step_000000004.pt")["discriminator"]
    assert state["nested.16.frozen_gain"] == 1


def test_resume_is_exact_with_a_plugin_that_uses_dropout(plugin_run, tmp_path):
    run = shutil.copytree(plugin_run, tmp_path / "run")
    (run / "checkpoints" / "step_000000004.pt").unlink()
    shutil.rmtree(run / "model")
    run_cli_process("resume", run, "--plugin", PLUGIN_PATH.stem, cwd=PLUGIN_PATH.parent)
    assert read_weight_bytes(run) == read_weight_bytes(plugin_run)
    assert read_metrics_rows(run) == read_metrics_rows(plugin_run)


def test_generate_finds_a_plugin_by_its_entry_point(plugin_run, tmp_path):
    (distribution := tmp_path / "my_plugin-1.0.dist-info").mkdir()
    (distribution / "METADATA").write_text("Name: my-plugin\nVersion: 1.0\n")
    (distribution / "entry_points.txt").write_text(f"[hdgan.plugins]\nmine = {PLUGIN_PATH.stem}\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(PLUGIN_PATH.parent)])}
    run_cli_process("generate", plugin_run, "red", "--out", tmp_path / "images", env=environment)
    assert len(list(tmp_path.glob("images/*.png"))) == 1


def test_commands_name_the_component_of_a_missing_plugin(plugin_run, run_cli, tmp_path):
    assert "metric 'mean_red'" in run_cli("resume", plugin_run, "train.max_steps=5", expect_error=True)
    assert "generator 'linear'" in run_cli("generate", plugin_run, "red", "--out", tmp_path, expect_error=True)


@pytest.mark.parametrize(("source", "message"), [("absent.py", "not a Python file"), ("absent", "no plugin module")])
def test_load_plugins_rejects_a_missing_source(source, message, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    with pytest.raises(UserError, match=message):
        load_plugins([source])


def test_registry_lets_only_the_same_module_replace_a_name():
    registry = Registry("loss")
    registry.add("mine", 1, "notebook")
    registry.add("mine", 2, "notebook")
    assert registry["mine"] == 2
    with pytest.raises(UserError, match="already registered"):
        registry.add("mine", 3, "other")


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "seed=0,1"], "torchrun"], ids=str
)
def test_worker_processes_load_the_plugin(pairs_dataset, tmp_path, launcher):
    arguments = [
        "train",
        "--plugin",
        PLUGIN_PATH,
        "--data",
        pairs_dataset,
        "--out",
        tmp_path,
        *TINY_OVERRIDES,
        *PLUGIN_OVERRIDES,
    ]
    arguments.append("train.max_steps=2")
    if launcher == "torchrun":
        subprocess.run(make_torchrun_command(*arguments), check=True)
    else:
        run_cli_process(*arguments, *launcher)
    run = tmp_path if launcher == "torchrun" else tmp_path / "1"
    assert "g_brightness" in read_metrics_rows(run)[-1]["losses"]
    assert (run / "steps.txt").read_text().split() == ["1", "2"]


def test_example_loss_and_generator_train_and_generate(patch_dataset, tmp_path):
    plugins = [
        "--plugin",
        EXAMPLE_DIRECTORY / "total_variation.py",
        "--plugin",
        EXAMPLE_DIRECTORY / "dcgan_generator.py",
    ]
    overrides = [
        "model.generator=dcgan",
        "+recipe.extra_losses.total_variation=0.1",
        "+plugins.total_variation.power=2",
    ]
    run_cli_process(
        "train", *plugins, "--data", patch_dataset, "--out", tmp_path, *TINY_OVERRIDES, *overrides, "train.max_steps=2"
    )
    assert read_metrics_rows(tmp_path)[-1]["losses"]["g_total_variation"] > 0
    run_cli_process("generate", *plugins, tmp_path, "red", "--out", tmp_path / "images")
    assert len(list(tmp_path.glob("images/*.png"))) == 1


@pytest.mark.slow
def test_example_notebook_runs_and_shows_progress_and_images(tmp_path):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(EXAMPLE_DIRECTORY / "quickstart.ipynb", as_version=4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source += "\nstep_count = 20\noverrides.append('text.steps=5')"
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert "\rTraining" in text
    assert "Finished at step 40" in text
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
