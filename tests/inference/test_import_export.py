"""Importing the authors' state dicts, and exporting to ONNX and for the Hub."""

import io
import pickle
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from torch import nn

import hdgan
from benchmarks import baseline
from hdgan.inference.legacy_torch_load import load_legacy_state_dict
from tests.helpers import MaliciousPickle, read_directory_contents, to_array
from tests.inference.helpers import get_block_layers_by_key, make_official_state_dict, randomize_weights


@pytest.fixture
def baseline_generator():
    torch.manual_seed(0)
    return randomize_weights(baseline.Generator(64))


def assert_images_match(directory, reference_forward):
    model, embedding = hdgan.load(directory, precision="fp32"), torch.randn(1, 1024) / 5
    noise = model.sample_noise(0, range(1))
    for actual, expected in zip(
        model.generate_from_seed(embedding, seed=0),
        reference_forward(embedding, noise[:, 128:], noise[:, :128]),
        strict=True,
    ):
        assert expected.std() > 0.05
        assert (actual - (expected + 1) * 127.5).abs().max() <= 0.51


@pytest.mark.parametrize("is_legacy", [False, True])
def test_import_matches_the_baseline_generator(baseline_generator, run_cli, tmp_path, is_legacy):
    state = make_official_state_dict(baseline_generator)
    if is_legacy:
        state = {f"module.{key}": value for key, value in state.items() if "num_batches" not in key}
    torch.save(state, tmp_path / "G.pth", _use_new_zipfile_serialization=not is_legacy)
    run_cli("import", tmp_path / "G.pth", "--out", tmp_path / "model.v1")
    assert_images_match(tmp_path / "model.v1", lambda *inputs: baseline_generator(*inputs)[0])

    (tmp_path / "embeddings.pickle").write_bytes(pickle.dumps([np.ones((2, 1024), np.float32)], protocol=2))
    run_cli(
        "generate", tmp_path / "model.v1", "--embeddings", tmp_path / "embeddings.pickle", "--out", tmp_path / "images"
    )
    assert len(list(tmp_path.glob("images/*.png"))) == 2


@pytest.mark.slow
def test_import_converts_the_full_size_512_px_generator(run_cli, tmp_path):
    torch.manual_seed(0)
    stretching_layers = nn.Upsample(scale_factor=2), baseline.make_reflect_conv(64, 32), nn.BatchNorm2d(32), nn.ReLU()
    second_stage = nn.Sequential(
        baseline.ResidualBlock(64), baseline.ResidualBlock(64), *stretching_layers, baseline.make_reflect_conv(32, 3)
    )
    baseline_generator, features = randomize_weights(baseline.Generator()), []
    baseline_generator.stages["256"].register_forward_hook(lambda module, inputs, output: features.append(output))
    torch.save(make_official_state_dict(baseline_generator, randomize_weights(second_stage)), tmp_path / "G.pth")
    run_cli("import", tmp_path / "G.pth", "--out", tmp_path / "model")
    assert_images_match(
        tmp_path / "model", lambda *inputs: [*baseline_generator(*inputs)[0], second_stage(features[0]).tanh()]
    )


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (lambda state, _: state.pop("scale_8.1.1.weight"), "lacks scale_8.1.1.weight"),
        (lambda state, _: state.pop("condEmbedding.linear.weight"), "not a D_epochN.pth"),
        (lambda state, _: state.update(extra=torch.ones(1)), "contains 'extra'"),
        (lambda state, _: state.update({"tensor_to_img_64.1.weight": torch.ones(3)}), "has the shape [3]"),
        (lambda state, _: state["scale_8.1.2.bias"].fill_(torch.nan), "not finite"),
        (lambda state, _: state.update({"scale_8.1.2.bias": state["scale_8.1.2.bias"].long()}), "floating-point"),
        (lambda state, _: state.update({"condEmbedding.linear.weight": torch.ones(2, 20000)}), "20,000 dimensions"),
        (lambda state, _: state.update(huge=torch.ones(1).expand(10**12)), "more than a file of its size"),
        (lambda state, directory: state.update(payload=MaliciousPickle(directory)), "more than tensors"),
    ],
)
@pytest.mark.parametrize("is_zip", [False, True])
def test_import_rejects_invalid_state_dict(baseline_generator, run_cli, tmp_path, corrupt_state, message, is_zip):
    state = make_official_state_dict(baseline_generator)
    corrupt_state(state, tmp_path / "marker")
    torch.save(state, tmp_path / "G.pth", _use_new_zipfile_serialization=is_zip)
    assert message in run_cli("import", tmp_path / "G.pth", "--out", tmp_path / "model", expect_error=True)
    assert [path.name for path in tmp_path.iterdir()] == ["G.pth"]


@pytest.mark.parametrize("is_zip", [False, True])
def test_import_accepts_device_buffers_and_a_missing_side_output(baseline_generator, run_cli, tmp_path, is_zip):
    del baseline_generator.heads["128"]
    state = make_official_state_dict(baseline_generator)
    state |= {key: torch.zeros(1, dtype=torch.int32) for key in ("device_id", "condEmbedding.device_id")}
    state = {f"module.{key}": value for key, value in state.items()}
    torch.save(state, tmp_path / "G.pth", _use_new_zipfile_serialization=is_zip)
    run_cli("import", tmp_path / "G.pth", "--out", tmp_path / "model")
    assert_images_match(tmp_path / "model", lambda *inputs: baseline_generator(*inputs)[0])


def test_import_accepts_two_residual_blocks(baseline_generator, run_cli, tmp_path):
    state = make_official_state_dict(baseline_generator)
    for size, stage in list(baseline_generator.stages.items()):
        first_block, index = (stage, 1) if size == "4" else (stage[-1], 2 if size in ("16", "64") else 3)
        block = randomize_weights(baseline.ResidualBlock(first_block[0].in_channels))
        baseline_generator.stages[size] = nn.Sequential(stage, block)
        for prefix, layer in get_block_layers_by_key(f"scale_{size}.{index}", block).items():
            state |= layer.state_dict(prefix=f"{prefix}.")
    torch.save(state, tmp_path / "G.pth")
    run_cli("import", tmp_path / "G.pth", "--out", tmp_path / "model")
    assert_images_match(tmp_path / "model", lambda *inputs: baseline_generator(*inputs)[0])


def test_import_requires_the_top_output(baseline_generator, run_cli, tmp_path):
    del baseline_generator.heads["256"]
    torch.save(make_official_state_dict(baseline_generator), tmp_path / "G.pth")
    assert "lacks tensor_to_img_256" in run_cli(
        "import", tmp_path / "G.pth", "--out", tmp_path / "model", expect_error=True
    )


def test_legacy_loader_reads_views_and_rejects_truncated_files():
    matrix = torch.arange(12.0).view(3, 4)
    state = {"transposed": matrix.T, "slice": matrix[1:, 2:], "half": matrix.half(), "count": torch.tensor(7)}
    torch.save(state, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    # PyTorch 0.3 names the function without its suffix.
    for content in (file.getvalue(), file.getvalue().replace(b"_rebuild_tensor_v2", b"_rebuild_tensor")):
        torch.testing.assert_close(load_legacy_state_dict(io.BytesIO(content)), state, rtol=0, atol=0)
    for length in range(len(content)):
        with pytest.raises((pickle.UnpicklingError, EOFError, ValueError)):
            load_legacy_state_dict(io.BytesIO(content[:length]))


def test_legacy_loader_rejects_oversized_memo_index():
    content = pickle.NONE + pickle.LONG_BINPUT + (2**20).to_bytes(4, "little") + pickle.STOP
    with pytest.raises(pickle.UnpicklingError, match="memo index"):
        load_legacy_state_dict(io.BytesIO(content))


@pytest.mark.parametrize("override", ["recipe=fast", pytest.param("model.padding=reflect", marks=pytest.mark.slow)])
def test_export_onnx_accepts_any_batch_size(train_model, run_cli, tmp_path, override):
    onnxruntime = pytest.importorskip("onnxruntime")
    run, path = train_model(tmp_path / "run", override, "train.max_steps=5"), tmp_path / "model.onnx"
    run_cli("export", run, "--out", path)
    model, session = hdgan.load(run), onnxruntime.InferenceSession(path)
    for batch_size in (1, 7):
        inputs = {
            "text": model.encode(["red"] * batch_size).numpy(),
            "noise": model.sample_noise(0, range(batch_size)).numpy(),
        }
        (images,) = session.run(["image_16"], inputs)
        assert (
            abs((images.transpose(0, 2, 3, 1) + 1) * 127.5 - to_array(model.generate("red", batch_size))).max() <= 0.6
        )
    assert b"hdgan/models" not in path.read_bytes()


def test_export_directory_has_the_model_and_no_local_paths(trained_run, patch_dataset, run_cli, tmp_path):
    run_cli("export", trained_run, "--out", tmp_path)
    assert ModelCard.load(tmp_path / "README.md").data.pipeline_tag == "text-to-image"
    np.testing.assert_equal(*(to_array(hdgan.load(directory).generate("red")) for directory in (trained_run, tmp_path)))
    assert not any(
        str(patch_dataset.parent).encode() in content for content in read_directory_contents(tmp_path).values()
    )
    assert "already contains" in run_cli("export", trained_run, "--out", tmp_path, expect_error=True)


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [("onnxscript", ["export", "--out", "a.onnx"], "onnx"), ("flask", ["serve"], "serve")],
)
def test_command_names_its_missing_extra(trained_run, run_cli, monkeypatch, module, arguments, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"[{extra}]" in run_cli(*arguments, trained_run, expect_error=True)


def test_export_half_is_smaller_and_generates_the_same_images(trained_run, run_cli, tmp_path):
    run_cli("export", trained_run, "--out", tmp_path / "half", "--half")
    half_size, full_size = (
        (path / "model.safetensors").stat().st_size for path in (tmp_path / "half", trained_run / "model")
    )
    assert half_size < 0.7 * full_size
    half_images, full_images = (
        to_array(hdgan.load(path, "cpu").generate("a red patch", n=4)) for path in (tmp_path / "half", trained_run)
    )
    assert abs(half_images - full_images).max() <= 1
    assert "--half" in run_cli("export", trained_run, "--out", tmp_path / "model.onnx", "--half", expect_error=True)
