import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hdgan
from hdgan.inference import serialization
from hdgan.runtime.files import read_json
from tests.helpers import read_directory_contents, to_array
from tests.inference.helpers import read_images, read_manifest

SPECIAL_CHARACTER_CAPTIONS = ["a red, 'round' (patch)", "blue=é", "green patch ${oc.env:HOME} ${...}", "red 赤い 🌸"]


def test_generate_command_matches_python_api(trained_run, run_cli, tmp_path):
    captions = SPECIAL_CHARACTER_CAPTIONS
    stdout = run_cli("generate", trained_run, *captions[:2], "--out", tmp_path, *captions[2:], "-n", 3, "--seed", 5)
    assert stdout == f"{tmp_path}\n"
    names = sorted(path.name for path in tmp_path.iterdir())
    assert read_manifest(tmp_path) == [
        {"file_name": names[index], "caption": captions[index // 3], "seed": 5} for index in range(12)
    ]
    assert len(names) == 13
    np.testing.assert_equal(
        read_images(tmp_path), to_array(hdgan.load(trained_run / "model").generate(captions, n=3, seed=5))
    )


def test_generate_depends_only_on_caption_seed_and_index(trained_run):
    model = hdgan.load(trained_run)
    small_batch = to_array(model.generate(["red", "red"]))
    large_batch = to_array(model.generate(["blue and so on", "red", *["green"] * 99]))
    assert abs(small_batch[1] - large_batch[1]).max() <= 3
    for other_image in (small_batch[1], large_batch[0], to_array(model.generate("red", seed=1))[0]):
        assert abs(small_batch[0] - other_image).max() > 3


def test_generate_is_batch_invariant_in_bf16(train_model, tmp_path):
    run = train_model(tmp_path, "model.scales=[128]", "model.width=128", "train.max_steps=20", "train.batch_size=2")
    model = hdgan.load(run, precision="bf16")
    large_batch = model.generate(
        ["a red patch", *(f"something blue, number {number} " * number for number in range(1, 9))]
    )
    np.testing.assert_equal(to_array(model.generate("a red patch"))[0], to_array(large_batch)[0])


def test_generate_reads_captions_file_with_bom_and_crlf(trained_run, run_cli, tmp_path):
    (tmp_path / "captions.txt").write_bytes("\ufeffred é \r\n\r\nblue\r\n\r\n".encode())
    run_cli("generate", trained_run, "green", "--captions", tmp_path / "captions.txt", "--out", tmp_path)
    assert [entry["caption"] for entry in read_manifest(tmp_path)] == ["green", "red é", "blue"]


def test_generate_writes_grids_and_side_outputs(trained_run, run_cli, tmp_path):
    run_cli("generate", trained_run, "red", "blue", "-n", 50, "--grid", "--side-outputs", "--out", tmp_path)
    assert read_images(tmp_path).shape == (100, 16, 16, 3)
    assert read_images(tmp_path / "side_outputs" / "8").shape == (100, 8, 8, 3)
    assert len(list((tmp_path / "grids").iterdir())) == 2


def test_generate_manifest_names_the_class_and_source_image(trained_run, patch_dataset, run_cli, tmp_path):
    run_cli("generate", trained_run, "--data", patch_dataset, "--out", tmp_path, "-n", 2)
    entries = read_manifest(tmp_path)
    assert len(entries) == 4
    for entry in entries:
        source_path = patch_dataset / entry["source_image"]
        assert entry["class"] == source_path.parent.name
        assert entry["caption"] == source_path.with_suffix(".txt").read_text().splitlines()[0]


def test_generate_from_embeddings_matches_test_split(trained_run, patch_dataset, run_cli, tmp_path):
    run_cli("generate", trained_run, "--data", patch_dataset, "--out", tmp_path / "split")
    captions = [entry["caption"] for entry in read_manifest(tmp_path / "split")]
    np.save(tmp_path / "text.npy", hdgan.load(trained_run).encode(captions).numpy())
    run_cli("generate", trained_run, "--embeddings", tmp_path / "text.npy", "--out", tmp_path / "array")
    assert len(captions) == 2
    assert abs(read_images(tmp_path / "split") - read_images(tmp_path / "array")).max() <= 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["red", " "], "Caption 2 is empty"),
        ([""], "Caption 1 is empty"),
        ([], "exactly one"),
        (["x" * 5000], "limit"),
        (["red", "-n", 0], "at least 1"),
        (["red", "-n", 10**12], "limit"),
        (["red", "--seed", -1], "seed"),
        (["--captions", "missing.txt"], "missing.txt"),
        (["--embeddings", __file__], "not a .npy"),
    ],
)
def test_generate_rejects_invalid_arguments(trained_run, run_cli, tmp_path, arguments, message):
    assert message in run_cli("generate", trained_run, *arguments, "--out", tmp_path / "out", expect_error=True)
    assert not list(tmp_path.iterdir())


def test_generate_does_not_overwrite_finished_output(trained_run, run_cli, tmp_path):
    run_cli("generate", trained_run, "red", "--out", tmp_path)
    original_contents = read_directory_contents(tmp_path)
    assert "already contains" in run_cli("generate", trained_run, "blue", "--out", tmp_path, expect_error=True)
    assert read_directory_contents(tmp_path) == original_contents


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 3', '"format": 99', "upgrade"),
        ('"width": 16', '"width": 4096', "does not fit"),
        ('"width": 16', '"_target_": "os.system"', "_target_"),
        ("{", "", "not valid JSON"),
    ],
)
def test_load_rejects_invalid_model_config(trained_run, tmp_path, old, new, message):
    config_path = shutil.copytree(trained_run / "model", tmp_path / "model") / "config.json"
    config_path.write_text(config_path.read_text().replace(old, new))
    with pytest.raises(hdgan.UserError, match=message):
        hdgan.load(tmp_path)


def test_load_downloads_hub_name_but_not_mistyped_path(trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "download_repository", {"someone/patches": trained_run / "model"}.__getitem__)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert hdgan.load("someone/patches").scales == (8, 16)
    with pytest.raises(hdgan.UserError, match="does not exist"):
        hdgan.load("runs/typo")


def test_generate_accepts_dataset_of_another_layout(trained_run, patch_dataset, run_cli, tmp_path):
    path = shutil.copytree(trained_run / "model", tmp_path / "model") / "config.json"
    path.write_text(path.read_text().replace('"layout": "auto"', '"layout": "demo"'))
    assert hdgan.load(path.parent).data.layout == "demo"
    run_cli("generate", path.parent, "--data", patch_dataset, "--out", tmp_path / "images")
    report = run_cli("evaluate", path.parent, "--data", patch_dataset, "--metrics", "agreement", "--samples", 12)
    assert "agreement" in report


@pytest.mark.parametrize("name", ["cats/0.jpg", "a/b/0.WEBP", "data/train-0.parquet", "000000.png", "grids/notes.txt"])
def test_generate_rejects_an_output_directory_with_images(trained_run, run_cli, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).touch()
    original_contents = read_directory_contents(tmp_path)
    assert str(Path(name)) in run_cli("generate", trained_run, "red", "--out", tmp_path, expect_error=True)
    assert read_directory_contents(tmp_path) == original_contents


@pytest.mark.parametrize(
    ("caption", "message"),
    [("a crimson rose", r"'a crimson rose' \(unknown tokens: crimson, rose\).*text=minilm"), ("r\0e\0d\0", "NUL")],
)
def test_generate_rejects_an_unreadable_caption(trained_run, caption, message):
    with pytest.raises(hdgan.UserError, match=message):
        hdgan.load(trained_run, "cpu").generate(["a red patch", caption])


def test_generate_warns_about_an_unknown_word(trained_run, caplog):
    assert len(hdgan.load(trained_run, "cpu").generate("a shiny red patch")) == 1
    assert "unknown tokens: shiny" in caplog.text


def test_generate_rejects_embeddings_of_another_dimension(trained_run, run_cli, tmp_path):
    np.save(tmp_path / "text.npy", np.ones((2, 3)))
    message = run_cli(
        "generate", trained_run, "--embeddings", tmp_path / "text.npy", "--out", tmp_path / "out", expect_error=True
    )
    assert "not [2, 3]" in message
    assert not (tmp_path / "out").exists()


def test_generate_imports_no_unused_library(trained_run, tmp_path):
    script = "import sys; from hdgan.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    np.save(tmp_path / "text.npy", hdgan.load(trained_run).encode("red").numpy())
    arguments = "generate", trained_run, "--embeddings", tmp_path / "text.npy", "--out", tmp_path / "out"
    modules = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split()
    unused_modules = {
        "hydra",
        "matplotlib",
        "scipy",
        "sympy",
        "timm",
        "torch._dynamo",
        "transformers",
        "hdgan.data.prepare",
    }
    assert not unused_modules & set(modules)


@pytest.mark.parametrize("name", serialization.list_pretrained_models())
def test_pretrained_model_has_valid_weights_and_a_model_card(name):
    directory = serialization.resolve_model_path(name)
    generator = serialization.ModelDirectory(directory).load_generator()
    assert all(parameter.isfinite().all() for parameter in generator.parameters())
    assert f"hdgan generate {name} " in (directory / "README.md").read_text(encoding="utf-8")
    assert read_json(directory / "config.json")["data"]["path"] is None


def test_generate_finds_every_pretrained_model_by_name(trained_run, run_cli, tmp_path, monkeypatch):
    pretrained_directory = tmp_path / "pretrained"
    for name in ("patches-a", "patches-b"):
        run_cli("export", trained_run, "--half", "--out", pretrained_directory / name)
    (pretrained_directory / ".DS_Store").touch()
    monkeypatch.setattr(serialization, "PRETRAINED_DIRECTORY", pretrained_directory)
    monkeypatch.chdir(tmp_path)
    assert "(patches-a, patches-b)" in run_cli("generate", "patches-c", "red", "--out", "images", expect_error=True)
    # A local directory with a shipped model's name takes precedence only if it is a model.
    Path("patches-b").mkdir()
    run_cli("generate", "patches-b", "red", "--out", "patches-b")
    assert len(read_images(Path("patches-b"))) == 1
    shutil.copytree(trained_run / "model", "patches-a")
    assert serialization.resolve_model_path("patches-a") == Path("patches-a")
