"""Each metric against an independent implementation, on the same inputs."""

import numpy as np
import pytest
import pytorch_msssim
import torch
import torch.nn.functional as F
from scipy.signal import fftconvolve
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_isc import isc_features_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric

from hdgan.metrics import chunking, ms_ssim
from hdgan.metrics.class_accuracy import compute_class_accuracy
from hdgan.metrics.frechet import frechet_distance
from hdgan.metrics.inception_score import inception_score
from hdgan.metrics.kid import kernel_distance
from hdgan.metrics.official_ms_ssim import compute_official_ms_ssim
from hdgan.metrics.precision_recall import precision, recall
from hdgan.metrics.r_precision import r_precision

LEVEL_WEIGHTS = np.array([0.0448, 0.2856, 0.3001, 0.2363, 0.1333])


def make_features(count, dim, seed, shift=0.0):
    rng = torch.Generator().manual_seed(seed)
    mixing_matrix = torch.randn(8, dim, generator=torch.Generator().manual_seed(0))
    latent = torch.randn(count, 8, generator=rng) + shift
    return (latent @ mixing_matrix + torch.randn(count, dim, generator=rng)).relu()


def make_textured_pairs(size):
    """Three pairs of images with structure at every scale, from nearly equal to unrelated."""
    rng = torch.Generator().manual_seed(0)
    layers = [F.interpolate(torch.rand(6, 3, s, s, generator=rng), size, mode="bilinear") for s in (3, 12, 48)]
    first, other = (sum(layers) * 85).chunk(2)
    return first.byte(), first.lerp(other, torch.tensor([0.1, 0.5, 1.0]).view(3, 1, 1, 1)).byte()


@pytest.fixture(params=[chunking.MAX_CHUNK_VALUES, 1000], ids=["one chunk", "many chunks"])
def _set_chunk_size(request, monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNK_VALUES", request.param)


def test_inception_score_matches_torch_fidelity():
    logits = make_features(503, 40, 1)
    order = torch.randperm(503, generator=torch.Generator().manual_seed(0))
    splits = [
        isc_features_to_metric(logits[indices], splits=1)["inception_score_mean"] for indices in order.tensor_split(10)
    ]
    actual = inception_score(logits)
    assert (actual.value, actual.details["std"]) == pytest.approx((np.mean(splits), np.std(splits)))


def test_inception_score_shuffles_samples_sorted_by_class():
    assert inception_score(100 * torch.eye(10).repeat_interleave(200, 0)).value > 9.5


@pytest.mark.usefixtures("_set_chunk_size")
@pytest.mark.parametrize(("count", "real_count"), [(300, 200), (30, 200), (300, 40), (30, 40)])
def test_frechet_distance_matches_torch_fidelity_at_any_rank(count, real_count):
    fake, real = make_features(count, 64, 1, 0.3), make_features(real_count, 64, 2)
    statistics = [fid_features_to_statistics(values.double()) for values in (fake, real)]
    expected = fid_statistics_to_metric(*statistics, verbose=False)["frechet_inception_distance"]
    assert frechet_distance(fake, real).value == pytest.approx(expected, rel=1e-5)


@pytest.mark.usefixtures("_set_chunk_size")
def test_kernel_distance_matches_torch_fidelity():
    fake, real = make_features(200, 64, 1, 0.3), make_features(200, 64, 2)
    expected = kid_features_to_metric(fake.double(), real.double(), kid_subsets=1, kid_subset_size=200, verbose=False)
    assert kernel_distance(fake, real).value == pytest.approx(expected["kernel_inception_distance_mean"], rel=1e-5)


@pytest.mark.usefixtures("_set_chunk_size")
def test_precision_and_recall_match_torch_fidelity():
    fake, real = 0.8 * make_features(300, 64, 1, 0.5), make_features(200, 64, 2)
    expected = prc_features_to_metric(fake, real, verbose=False)
    assert 0.05 < expected["recall"] < expected["precision"] < 1
    assert precision(fake, real).value == pytest.approx(expected["precision"])
    assert recall(fake, real).value == pytest.approx(expected["recall"])


def test_ms_ssim_matches_pytorch_msssim():
    first, second = make_textured_pairs(256)
    expected = pytorch_msssim.ms_ssim(first.float(), second.float(), size_average=False)
    torch.testing.assert_close(ms_ssim.ms_ssim(first, second), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [16, 64])
def test_ms_ssim_reduces_its_window_on_small_images(size):
    """No library goes below 161 px, so the reference is the definition in float64."""
    first, second = (images[1:2] for images in make_textured_pairs(size))
    expected = (compute_level_terms(first[0], second[0]) ** LEVEL_WEIGHTS).prod(1).mean()
    assert ms_ssim.ms_ssim(first, second).item() == pytest.approx(expected, abs=1e-4)


def compute_level_terms(first, second):
    """Return the 3 x 5 terms of MS-SSIM, by channel and level, from the definition in float64."""
    x, y, terms = first.double().numpy(), second.double().numpy(), []
    for level in range(5):
        window_size = min(11, x.shape[-1])
        gaussian = np.exp(
            -(np.linspace(-(window_size - 1) / 2, (window_size - 1) / 2, window_size) ** 2)
            / (2 * (1.5 * window_size / 11) ** 2)
        )
        window = np.outer(gaussian, gaussian)[None] / gaussian.sum() ** 2
        mx, my, xx, yy, xy = (fftconvolve(m, window, "valid", axes=(1, 2)) for m in (x, y, x * x, y * y, x * y))
        term = (2 * (xy - mx * my) + 7.65**2) / (xx - mx**2 + yy - my**2 + 7.65**2)
        if level == 4:
            term *= (2 * mx * my + 2.55**2) / (mx**2 + my**2 + 2.55**2)
        else:
            x, y = ((m[:, ::2, ::2] + m[:, 1::2, ::2] + m[:, ::2, 1::2] + m[:, 1::2, 1::2]) / 4 for m in (x, y))
        terms.append(term.mean((1, 2)))
    return np.stack(terms, 1)


def test_official_ms_ssim_includes_self_pairs_and_drops_nan_pairs():
    coarse = torch.rand(21, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    images = (255 * F.interpolate(coarse, 32, mode="bilinear")).byte()
    images[7] = 0
    order = [index for index in torch.randperm(21, generator=torch.Generator().manual_seed(0)) if index != 7]
    terms = np.array([compute_level_terms(images[i], images[j]).mean(0) for i in order[:-1] for j in order[1:]])
    valid_terms = terms[(terms >= 0).all(1)]
    assert 18 < len(valid_terms) < len(terms) == 361
    estimate = compute_official_ms_ssim(images, torch.zeros(21, dtype=torch.long))
    assert estimate.value == pytest.approx((valid_terms**LEVEL_WEIGHTS).prod(1).mean(), abs=1e-4)
    assert estimate.details["dropped_fraction"] == pytest.approx(1 - len(valid_terms) / 361)


def test_official_ms_ssim_is_undefined_for_black_images():
    assert compute_official_ms_ssim(torch.zeros(9, 3, 16, 16).byte(), torch.zeros(9, dtype=torch.long)) is None


@pytest.mark.parametrize("leave_one_out", [False, True])
def test_class_accuracy_matches_explicit_centroids(leave_one_out):
    real_labels = torch.tensor([0, 1, 3] * 8 + [4])  # Class 2 is absent, and class 4 has one image.
    real = make_features(25, 16, 1) + 0.7 * real_labels[:, None]
    samples = real if leave_one_out else make_features(25, 16, 2) + 0.7 * real_labels[:, None]
    labels = torch.cat([torch.tensor([-1]), real_labels[1:]])
    hits = []
    for index in range(1, 25):
        mask = (torch.arange(25) != index) | (not leave_one_out)
        centroids = {int(label): real[mask & (real_labels == label)].mean(0) for label in real_labels[mask]}
        distances = {label: (samples[index] - centroid).norm() for label, centroid in centroids.items()}
        hits.append(min(distances, key=distances.get) == labels[index].item())
    estimate = compute_class_accuracy(samples, labels, real, real_labels, leave_one_out)
    assert 0 < np.mean(hits) < 1
    assert estimate.value == pytest.approx(np.mean(hits))
    assert estimate.details["classes"][1] == pytest.approx(np.mean(hits[::3][:8]))


def test_ms_ssim_of_inverted_images_is_zero():
    first, _ = make_textured_pairs(64)
    assert ms_ssim.ms_ssim(first, 255 - first).tolist() == [0, 0, 0]


@pytest.mark.parametrize("count", [5, 6, 29, 500])
def test_ms_ssim_pairs_are_distinct_and_exclude_self_pairs(count, monkeypatch):
    recorded_pairs = []
    monkeypatch.setattr(
        ms_ssim,
        "compute_ms_ssim_for_pairs",
        lambda _, __, pairs: recorded_pairs.extend(pairs.tolist()) or torch.zeros(len(pairs)),
    )
    ms_ssim.compute_intra_class_ms_ssim(None, torch.zeros(count, dtype=torch.long))
    assert len(recorded_pairs) == min(400, count * (count - 1) // 2)
    assert len({frozenset(pair) for pair in recorded_pairs if pair[0] != pair[1]}) == len(recorded_pairs)


@pytest.mark.usefixtures("_set_chunk_size")
def test_r_precision_matches_sampled_distractors():
    rng = torch.Generator().manual_seed(0)
    captions, groups = F.normalize(torch.randn(300, 8, generator=rng)), torch.arange(300) % 5
    images = captions + 0.3 * torch.randn(300, 8, generator=rng)
    scores, hits = images @ captions.T, []
    for _ in range(30):
        distractors = (groups[:, None] != groups).float().multinomial(99, generator=rng)
        hits.append(scores.diagonal() > scores.gather(1, distractors).amax(1))
    expected = torch.cat(hits).float().mean().item()
    assert r_precision(images, captions, groups, captions, groups).value == pytest.approx(expected, abs=0.01)
