"""The manual's commands run, on tiny data and networks, and its links and keys are real."""

import pickle
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import hdgan
from benchmarks import baseline
from hdgan.inference.serialization import resolve_model_path
from hdgan.runtime.compose import flatten_dict
from hdgan.studies.study import read_study
from hdgan.training.config import RunConfig
from hdgan.training.run import RunDirectory
from scripts.generate_config_reference import format_reference
from tests.helpers import (
    FORMAT_DIRECTORIES,
    TINY_OVERRIDES,
    make_config,
    read_metrics_rows,
    run_cli_process,
    to_array,
    write_patch_dataset,
)
from tests.inference.helpers import make_official_state_dict

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
COMMANDS = {
    name: [
        shlex.split(line, comments=True)
        for line in re.findall(r"^ *hdgan ([a-z]+ .*--.*|[a-z]+ \S*[/A-Z].*)$", text, re.M)
    ]
    for name, text in PAGES.items()
    if name != "paper.md"  # Its networks are too large: see test_pretrained_init.py.
}
SHORT_RUN_OVERRIDES = ["train.max_steps=2", "train.batch_size=4", "evaluate.metrics=[]"]
EVALUATION_OPTIONS = ["--metrics", "ms_ssim", "--samples", "12"]
EXTRA_ARGUMENTS = {
    "train": [*TINY_OVERRIDES, *SHORT_RUN_OVERRIDES],
    "resume": ["train.max_steps=3"],
    "evaluate": EVALUATION_OPTIONS,
    "ablate": [*TINY_OVERRIDES, *SHORT_RUN_OVERRIDES, "model.scales=[8,16,32]", "--seeds", "1", *EVALUATION_OPTIONS],
    "serve": ["--port", "0"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, commands in COMMANDS.items() if commands])
def test_page_commands_run_in_order(name, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HDGAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("waitress.server.BaseWSGIServer.run", lambda server: server.close())
    write_patch_dataset(tmp_path / "FOLDER", per_class=40)
    # The word encoder rejects prompts outside its vocabulary, so the dataset includes those of the page.
    prompts = "".join(f"\n{word}" for words in COMMANDS[name] for word in words if " " in word)
    for sidecar in Path("FOLDER/red").glob("*.txt"):
        sidecar.write_text(sidecar.read_text() + prompts)
    Path("examples").symlink_to(ROOT / "examples")
    Path("captions.txt").write_text("a red patch")
    np.save("FILE.npy", np.ones((1, 256)))
    Path("char-CNN-RNN-embeddings.pickle").write_bytes(pickle.dumps(np.ones((1, 1024))))
    torch.save(make_official_state_dict(baseline.Generator(16)), "G_epoch500.pth")
    if "--out runs/mine" not in PAGES[name]:
        run_cli("train", "--data", "FOLDER", "--out", "runs/mine", *EXTRA_ARGUMENTS["train"])
        run_cli("generate", "runs/mine", "red", "-n", 12, "--out", "pictures")
        Path("saved.json").write_text(run_cli("evaluate", "runs/mine", *EVALUATION_OPTIONS, "--json"))
        shutil.copytree("runs/mine", "runs/other")

    for index, words in enumerate(COMMANDS[name]):
        substitutions = {"data/flowers": "FOLDER", "PATH": "FOLDER", "MODEL": "runs/mine", "DIR": f"out{index}"}
        extra_arguments = SHORT_RUN_OVERRIDES if "--from" in words else EXTRA_ARGUMENTS.get(words[0], [])
        arguments = [*(substitutions.get(word, word) for word in words), *extra_arguments]
        # A subprocess keeps a plugin's registrations out of the other tests.
        assert run_cli_process(*arguments).stdout if "--plugin" in words else run_cli(*arguments)


def test_links_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / (path or page.name)
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.M)
                assert anchor in (re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings), (page, anchor)


def test_config_reference_matches_the_settings():
    assert PAGES["config.md"] == format_reference(), "Run scripts/generate_config_reference.py."
    assert set(flatten_dict(RunConfig().to_dict())) <= set(re.findall(r"^\| `([\w.]+)` \|", PAGES["config.md"], re.M))


def test_plugin_snippets_register_their_components(tmp_path):
    snippets = re.findall(r"```python\n(.*?)```", PAGES["extending.md"], re.S)
    (tmp_path / "snippets.py").write_text("\n".join(snippets))
    (data := write_patch_dataset(tmp_path / "data")).joinpath("index.pairs").write_text(
        "".join(f"red/{index}.png=a red patch\n" for index in range(8))
    )
    overrides = *TINY_OVERRIDES, "train.max_steps=1", "text.encoder=letters", "+recipe.extra_losses.total_variation=1"
    process = run_cli_process(
        "train", "--plugin", tmp_path / "snippets.py", "--data", data, "--out", tmp_path, *overrides
    )
    assert "layout pairs" in process.stderr
    assert read_metrics_rows(tmp_path)[0]["losses"]["g_total_variation"] > 0


def test_example_study_is_valid(tmp_path):
    (tmp_path / "study.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGES["ablations.md"], re.S)[1])
    assert len(read_study(str(tmp_path / "study.yaml")).variants) == 2


def test_changelog_overrides_give_the_format_1_recipe():
    overrides = re.findall(r"^    (recipe\..*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)
    composed = make_config(*" ".join(overrides).split(), "recipe.feature_critics=false")
    stored = RunDirectory(FORMAT_DIRECTORIES[0] / "run").read_config()
    assert composed.recipe == stored.recipe
    assert (composed.model.outer_res_blocks, composed.model.residual_above) == (True, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "subject", "colors"),
    [
        ("flowers-small", "flower", ["yellow", "red", "purple"]),
        ("flowers-256", "flower", ["yellow", "red", "purple"]),
        ("birds-256", "bird", ["yellow", "red", "blue"]),
    ],
)
def test_shipped_model_is_small_and_generates_the_requested_color(name, subject, colors):
    assert sum(path.stat().st_size for path in resolve_model_path(name).iterdir()) <= 15e6
    images = hdgan.load(name).generate([f"a {color} {subject}" for color in colors], n=8)
    thumbnails = to_array([image.resize((64, 64)) for image in images])
    for color, (red, green, blue) in zip(colors, thumbnails[:, 20:44, 20:44].reshape(3, -1, 3).mean(1), strict=True):
        matches = {"yellow": green > blue + 60, "red": red > green + 60, "purple": blue > green + 20}
        matches["blue"] = blue > max(red + 40, green)
        assert matches[color], (color, red, green, blue)
