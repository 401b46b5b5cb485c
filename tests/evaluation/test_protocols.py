"""Named protocols, reference statistics files, and the sample file format."""

import io
import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import plain_fid
from hdgan.data.config import DataConfig
from hdgan.data.dataset import get_evenly_spaced_indices
from hdgan.data.prepare import prepare_dataset
from hdgan.evaluation.features import FeatureExtractor, FeatureSpec
from hdgan.evaluation.image_set import ImageSet
from hdgan.evaluation.protocols import PROTOCOLS, PublishedSplit, identify_split
from hdgan.evaluation.registry import METRICS
from hdgan.evaluation.result import EvaluationProtocol, Result, save_result
from hdgan.runtime.hardware import Hardware
from tests.helpers import TINY_OVERRIDES, MaliciousPickle

TEST_SPLIT_OVERRIDE = "data.test_share=0.4"
STUB_DIM = 51
IMAGES_PER_SET = 12  # Per set, for the pretrained Inception-v3.
PUBLISHED_CUB_SETTINGS = {
    **{"data": "d", "split": "test", "references": 2933, "size": 256, "resizing": "r", "samples": 29_330},
    **{"captions": None, "seed": 0, "precision": "fp32", "file_format": "PNG", "metrics": {}},
}


def write_samples(directory, pixels, extension="png"):
    directory.mkdir()
    for index, image in enumerate(pixels):
        Image.fromarray(image.transpose(1, 2, 0)).save(directory / f"{index:03}.{extension}")
    return directory


@pytest.fixture
def sample_pixels(dataset):
    return dataset.train.get_center_crops(np.arange(100), 32)


@pytest.fixture
def sample_directory(sample_pixels, tmp_path):
    return write_samples(tmp_path / "samples", sample_pixels)


@pytest.fixture
def run_evaluate(run_cli, pattern_dataset, stub_backbones):
    def run_with_dataset(source, *options, expect_error=False):
        return run_cli(
            "evaluate",
            source,
            "--data",
            pattern_dataset,
            TEST_SPLIT_OVERRIDE,
            "--device",
            "cpu",
            *options,
            expect_error=expect_error,
        )

    return run_with_dataset


@pytest.mark.parametrize(
    ("image_count", "class_count", "expected"),
    [
        (2933, 50, 29_330),
        (1155, 20, 17_325),
        (40_504, 0, 40_504),
        (40_470, 0, 40_470),
        (2933, 3, 30_000),
        (9, 0, 30_000),
    ],
)
def test_dfgan_sample_count_follows_the_dataset(image_count, class_count, expected):
    assert PROTOCOLS["dfgan"].get_sample_count(identify_split(image_count, class_count), image_count) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"samples": 30_000}, []),
        ({"references": 5, "reference_statistics": "abc"}, []),
        ({"samples": 2933}, ["the sample count is 2,933, not 29,330"]),
        ({"size": 64}, ["the image size is 64 px, not 256"]),
        ({"precision": "bf16"}, ["the precision is bf16, not fp32"]),
        ({"references": 500}, ["only 500 of the 2,933 test images are references"]),
        ({"file_format": "JPEG"}, ["the samples are JPEG files, not PNG"]),
    ],
)
def test_comparability_lists_each_deviation(changes, expected):
    used_protocol = EvaluationProtocol(**PUBLISHED_CUB_SETTINGS | changes)
    comparability = PROTOCOLS["dfgan"].check_comparability(used_protocol, identify_split(2933, 50), 2933)
    assert comparability.deviations == expected
    assert comparability.comparable == (not expected)


def test_dfgan_protocol_configures_model_evaluation(
    run_evaluate, run_cli, pattern_dataset, dataset, monkeypatch, tmp_path
):
    run = tmp_path / "run"
    options = [*TINY_OVERRIDES, "model.scales=[32,64]", "train.max_steps=1", "data.fit=squash", TEST_SPLIT_OVERRIDE]
    run_cli("train", "--data", pattern_dataset, "--out", run, *options)
    split = PublishedSplit("Patterns", len(dataset.test), 3)
    spec = replace(PROTOCOLS["dfgan"], size=32, passes={split: 2})
    monkeypatch.setitem(PROTOCOLS, "dfgan", spec)
    monkeypatch.setattr("hdgan.evaluation.evaluate.identify_split", lambda *_: split)

    result = json.loads(run_evaluate(run, "--protocol", "dfgan", "--json"))
    protocol = result["protocol"]
    assert list(result["metrics"]) == ["fid"]
    assert (protocol["samples"], protocol["size"], protocol["precision"]) == (2 * len(dataset.test), 32, "fp32")
    assert protocol["published"] == {"comparable": True, "dataset": "Patterns", "metrics": ["fid"], "deviations": []}
    assert "references were computed from the test split" in run_evaluate(run, "--protocol", "dfgan")
    assert "the sample count is 100" in run_evaluate(run, "--protocol", "dfgan", "--samples", 100)
    assert "fixes data.fit=crop" in run_evaluate(run, "--protocol", "dfgan", "data.fit=squash", expect_error=True)


def test_dfgan_protocol_disables_tf32(run_evaluate, sample_directory, monkeypatch):
    flags, get_features = [], FeatureExtractor.get_features

    def record_flag(*arguments):
        flags.append(torch.backends.cudnn.allow_tf32)
        return get_features(*arguments)

    monkeypatch.setattr(FeatureExtractor, "get_features", record_flag)
    original_flag = torch.backends.cudnn.allow_tf32
    run_evaluate(sample_directory, "--protocol", "dfgan")
    assert set(flags) == {False}
    assert torch.backends.cudnn.allow_tf32 == original_flag


def test_protocols_do_not_share_cached_features_or_rankings(run_evaluate, run_cli, sample_directory, tmp_path):
    values = []
    for name in "default", "dfgan":
        output = run_evaluate(sample_directory, "--protocol", name, "--metrics", "fid", "--precision", "fp32", "--json")
        (tmp_path / name).write_text(output)
        values.append(json.loads(output)["metrics"]["fid"]["value"])
        assert not json.loads(output)["protocol"]["published"]["comparable"]
    # The stub's features are affine in the pixels, so scaling both sets by about 0.226 scales FID by its square.
    assert values[1] / values[0] == pytest.approx(0.226**2, rel=0.05)
    assert "name is 'default' and 'dfgan'" in run_cli(
        "compare", tmp_path / "default", tmp_path / "dfgan", expect_error=True
    )


def test_hdgan_protocol_reports_the_official_ms_ssim(run_evaluate, sample_directory):
    result = json.loads(run_evaluate(sample_directory, "--protocol", "hdgan", "--json"))
    assert list(result["metrics"]) == ["ms_ssim_hdgan"]
    assert "manifest.jsonl" in result["skipped"]["ms_ssim_class_hdgan"]


def test_reference_statistics_replace_the_test_images(run_evaluate, dataset, sample_directory, sample_pixels, tmp_path):
    extractor = FeatureExtractor(Hardware.resolve("cpu", "fp32"), 16)
    spec = FeatureSpec("inception", input_scaling="dfgan")
    generated, real = (
        plain_fid.compute_moments(extractor.get_features(ImageSet(torch.from_numpy(pixels)), spec).double().numpy())
        for pixels in (sample_pixels, 255 - dataset.train.get_center_crops(np.arange(70, 170), 32))
    )
    np.savez_compressed(tmp_path / "real.npz", mu=real[0], sigma=real[1].astype(np.float32))
    options = "--protocol", "dfgan", "--reference-statistics", tmp_path / "real.npz", "--references", 5, "--json"
    result = json.loads(run_evaluate(sample_directory, *options))
    assert result["metrics"]["fid"]["value"] == pytest.approx(plain_fid.compute_fid(generated, real), rel=1e-3)
    assert len(result["protocol"]["reference_statistics"]) == 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sigma": None}, "sigma.npy"),
        ({"mu": np.zeros(3)}, "not [3] and [51, 51]"),
        ({"mu": np.zeros(3), "sigma": np.eye(3)}, "mu has 3 values, but the inception features have 51"),
        ({"mu": np.full(STUB_DIM, np.nan)}, "not finite"),
        ({"mu": np.array(["a"] * STUB_DIM)}, "dtype"),
        ({"sigma": -np.eye(STUB_DIM)}, "not a covariance matrix"),
        ({"sigma": np.tri(STUB_DIM)}, "not a covariance matrix"),
        ({"sigma": np.zeros((3000, 3000))}, "the limit is"),
    ],
)
def test_reference_statistics_reject_invalid_arrays(run_evaluate, sample_directory, tmp_path, changes, message):
    arrays = {"mu": np.zeros(STUB_DIM), "sigma": np.eye(STUB_DIM)} | changes
    np.savez_compressed(tmp_path / "a.npz", **{name: array for name, array in arrays.items() if array is not None})
    options = "--protocol", "dfgan", "--reference-statistics", tmp_path / "a.npz"
    assert message in run_evaluate(sample_directory, *options, expect_error=True)


def test_reference_statistics_reject_pickles_and_corrupt_files(run_evaluate, sample_directory, tmp_path):
    np.savez(tmp_path / "pickle.npz", mu=np.array([MaliciousPickle(tmp_path / "marker")]), sigma=np.eye(1))
    (tmp_path / "text.npz").write_text("not an archive")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**15,)})
    with zipfile.ZipFile(tmp_path / "oversized.npz", "w") as archive:
        archive.writestr("mu.npy", header.getvalue())
    for name in "pickle.npz", "text.npz", "oversized.npz":
        options = "--protocol", "dfgan", "--reference-statistics", tmp_path / name
        assert "is not an .npz file" in run_evaluate(sample_directory, *options, expect_error=True)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--protocol", "dmgan"], "Use default, dfgan, hdgan"),
        (["--reference-statistics", "a.npz"], "requires --protocol dfgan"),
        (["--protocol", "dfgan", "--metrics", "kid", "--reference-statistics", "a.npz"], "only to fid"),
        (["--protocol", "dfgan", "--reference-statistics", "missing.npz"], "missing.npz"),
    ],
)
def test_evaluate_rejects_invalid_protocol_options(run_evaluate, sample_directory, options, message):
    assert message in run_evaluate(sample_directory, *options, expect_error=True)


def test_default_protocol_result_merges_into_a_stored_one(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "formats" / "1" / "run", tmp_path / "run")
    (path,) = run.glob("evaluations/*/*.json")
    stored = Result.read(path)
    protocol = stored.protocol.model_copy(update={"file_format": "PNG", "metrics": {"ms_ssim": {}}})
    new_result = Result(metrics={"ms_ssim": stored.metrics["agreement"]}, skipped={}, protocol=protocol)
    assert save_result(new_result, path.parent) == path
    assert list(Result.read(path).metrics) == ["agreement", "ms_ssim"]


def test_compare_rejects_different_file_formats(run_evaluate, run_cli, sample_pixels, sample_directory, tmp_path):
    jpeg_directory = write_samples(tmp_path / "jpeg", sample_pixels[:12], "jpg")
    mixed_directory = shutil.copytree(sample_directory, tmp_path / "mixed")
    shutil.copyfile(jpeg_directory / "000.jpg", mixed_directory / "000.png")
    paths = {}
    for expected, directory in {"PNG": sample_directory, "JPEG": jpeg_directory, "JPEG+PNG": mixed_directory}.items():
        paths[expected] = directory.with_suffix(".json")
        paths[expected].write_text(run_evaluate(directory, "--metrics", "ms_ssim", "--samples", 12, "--json"))
        assert json.loads(paths[expected].read_text())["protocol"]["file_format"] == expected
    assert "file_format is 'PNG' and 'JPEG'" in run_cli("compare", paths["PNG"], paths["JPEG"], expect_error=True)

    # Results of earlier releases have none of these keys.
    stored_document = json.loads(paths["JPEG"].read_text())
    for key in "name", "file_format", "reference_statistics", "published":
        del stored_document["protocol"][key]
    (tmp_path / "earlier.json").write_text(json.dumps(stored_document))
    assert "within the noise" in run_cli("compare", tmp_path / "earlier.json", paths["JPEG"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))],
)
def test_dfgan_fid_matches_torchvision(run_cli, real_data, monkeypatch, tmp_path, device):
    monkeypatch.setitem(METRICS._components, "fid", replace(METRICS["fid"], min_samples=IMAGES_PER_SET))
    data_path = real_data / "birds"
    dataset = prepare_dataset(DataConfig(path=str(data_path)), 256)
    samples, real = (
        dataset.train.get_center_crops(np.arange(IMAGES_PER_SET), 256),
        dataset.test.get_center_crops(get_evenly_spaced_indices(len(dataset.test), IMAGES_PER_SET), 256),
    )
    network = plain_fid.load_inception()
    features = np.stack([plain_fid.compute_features(network, torch.from_numpy(x)) for x in (samples, real)])
    real_moments = plain_fid.compute_moments(features[1])
    # FID is the same in an orthonormal basis of the features' span, where the matrix root is 24 x 24, not 2048 x 2048.
    basis, _ = np.linalg.qr(np.concatenate(features).T)
    expected = plain_fid.compute_fid(*map(plain_fid.compute_moments, features @ basis))
    np.savez(tmp_path / "real.npz", mu=real_moments[0], sigma=real_moments[1])

    command = "evaluate", write_samples(tmp_path / "samples", samples), "--data", data_path, "--protocol", "dfgan"
    values = []
    for options in (), ("--reference-statistics", tmp_path / "real.npz"):
        result = json.loads(
            run_cli(*command, *options, "--references", IMAGES_PER_SET, "--device", device, "--no-real", "--json")
        )
        values.append(result["metrics"]["fid"]["value"])
    print(f"FID with computed references and with an .npz: {values}; torchvision: {expected}")
    assert values == pytest.approx([expected, expected], rel=1e-3)
