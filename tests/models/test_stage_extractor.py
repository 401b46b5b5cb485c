import pytest
import timm
import torch
from safetensors.torch import save_file

from hdgan.models import stage_extractor
from hdgan.models.stage_extractor import get_critic_backbone
from hdgan.runtime.errors import UserError
from hdgan.runtime.hardware import Hardware
from tests.helpers import read_metrics_rows


@pytest.fixture
def save_timm_weights(tmp_path, monkeypatch):
    """Replace the download with random weights."""
    monkeypatch.setattr(stage_extractor.hub, "download_repository", lambda *_, **__: tmp_path)
    monkeypatch.setattr(stage_extractor, "_get_timm_backbone", stage_extractor._get_timm_backbone.__wrapped__)

    def save_weights(name):
        network = timm.create_model(name).eval()
        save_file(network.state_dict(), tmp_path / "model.safetensors")
        return network

    return save_weights


@pytest.mark.parametrize(
    ("name", "strides"), [("test_resnet.r160_in1k", [4, 8, 16, 32]), ("test_vit.r160_in1k", [32, 32, 32, 32])]
)
def test_timm_backbone_gives_the_networks_intermediate_features(save_timm_weights, name, strides):
    network, backbone = save_timm_weights(name), get_critic_backbone(f"timm/{name}")
    assert [stage.stride for stage in backbone.stages] == strides
    images = torch.rand(1, 3, 160, 160)
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = network.forward_intermediates((images - mean) / std, intermediates_only=True)
    actual = backbone.build_extractor(Hardware.resolve("cpu", "fp32"))(2 * images - 1, backbone.stages)
    torch.testing.assert_close(actual, [expected[stage.layer_index] for stage in backbone.stages], atol=1e-4, rtol=1e-4)


def test_train_accepts_a_timm_backbone(save_timm_weights, train_model, tmp_path):
    save_timm_weights("test_vit.r160_in1k")
    overrides = "recipe.feature_critics=true", "recipe.backbone=test_vit.r160_in1k", "train.max_steps=1"
    assert "g_critic_3" in read_metrics_rows(train_model(tmp_path / "run", *overrides))[0]["losses"]


@pytest.mark.parametrize("name", ["absent", "hf-hub:someone/model", "local-dir:/tmp", "resnet50.absent"])
def test_get_critic_backbone_rejects_an_unknown_name(name):
    with pytest.raises(UserError, match="There is no backbone"):
        get_critic_backbone(name)
