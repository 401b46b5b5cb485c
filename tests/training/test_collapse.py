import pytest
import torch
from PIL import Image

from hdgan.cli import main
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.training.callbacks import collapse, logging
from hdgan.training.callbacks.collapse import DiversityProbe
from tests.helpers import COLORS, make_train_arguments


def make_samples(kind, count):
    """Return `count` noisy patches. Sample i and sample i + count / 2 have the same caption."""
    rng = torch.Generator().manual_seed(0)
    colors = torch.tensor(list(COLORS.values()))[torch.arange(count) % (count // 2) % 3][..., None, None]
    detail = torch.randint(-20, 20, (count, 3, 16, 16), generator=rng)
    repeated_detail = detail[: count // 2].repeat(2, 1, 1, 1)
    return {
        "varied": colors + detail,
        "one image": colors[:1] + 0 * detail,
        "independent of the noise": colors + repeated_detail,
        "one layout in different colors": colors + repeated_detail + detail[..., :1, :1] // 2,
    }[kind].byte()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("varied", None),
        ("one image", "across captions"),
        ("independent of the noise", "within a caption"),
        ("one layout in different colors", "repeat one layout"),
    ],
)
def test_train_warns_of_mode_collapse(patch_dataset, tmp_path, monkeypatch, capsys, kind, message):
    describe_collapse = DiversityProbe.describe_collapse

    def describe_synthetic_samples(probe, model):
        with monkeypatch.context() as patch:
            patch.setattr(TextToImagePipeline, "generate_from_seed", lambda _, x, seed: [make_samples(kind, len(x))])
            return describe_collapse(probe, model)

    monkeypatch.setattr(DiversityProbe, "describe_collapse", describe_synthetic_samples)
    monkeypatch.setattr(collapse, "MIN_COLLAPSE_STEP", 1)
    main([*make_train_arguments(str(patch_dataset), str(tmp_path)), "train.max_steps=1"])
    errors = capsys.readouterr().err
    assert message in errors if message else "Mode collapse" not in errors


def test_sample_grid_has_several_noise_vectors_per_caption(train_model, tmp_path, monkeypatch):
    grids = []
    monkeypatch.setattr(
        logging, "make_captioned_grid", lambda entries: grids.append(entries) or Image.new("RGB", (1, 1))
    )
    train_model(tmp_path, "train.max_steps=1")
    for _, images in grids[0]:
        assert [image.width for image in images] == [8, 16, 16, 16, 16]
        assert len({image.tobytes() for image in images}) == 5
