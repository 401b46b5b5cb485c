"""The fused networks against their libraries' implementations, with the preprocessing that each repository declares."""

import json

import pytest
import torch
import torch.nn.functional as F

from hdgan.models.backbones import BACKBONES, load_backbone
from hdgan.models.stage_extractor import get_critic_backbone
from hdgan.runtime import hub
from hdgan.runtime.hardware import Hardware

pytestmark = pytest.mark.slow
CPU = Hardware.resolve("cpu", "fp32")


@pytest.mark.parametrize("name", BACKBONES)
@torch.no_grad()
def test_features_match_the_library_at_any_batch_size(name):
    import timm
    from transformers import AutoModel

    spec = BACKBONES[name]
    coarse = torch.rand(3, 3, 9, 9, generator=torch.Generator().manual_seed(0))
    images = (255 * F.interpolate(coarse, spec.size, mode="bilinear")).byte()
    state = torch.get_rng_state()
    backbone = load_backbone(name, CPU)
    actual = backbone(images)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(backbone(images[:1]), actual[:1], atol=1e-4, rtol=1e-3)

    def normalize(mean, std):
        return (images / 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)

    directory = hub.download_repository(spec.repository, spec.revision)
    if name == "dino":
        preprocessing = json.loads((directory / "preprocessor_config.json").read_text())
        inputs = normalize(preprocessing["image_mean"], preprocessing["image_std"])
        expected = AutoModel.from_pretrained(directory)(inputs).pooler_output
    else:
        network = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
        maps = network.forward_features(normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]))
        expected = network.forward_head(maps, pre_logits=True)
        torch.testing.assert_close(backbone.classifier(actual), network.forward_head(maps), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["resnet18", "convnext", "convnext_tiny", "vit"])
def test_stage_extractor_matches_its_spec_and_passes_gradients_to_images_only(name, device):
    backbone = get_critic_backbone(name)
    extractor = backbone.build_extractor(Hardware.resolve(device))
    images = torch.zeros(1, 3, 64, 64, device=device, requires_grad=True)
    maps = extractor(images, backbone.stages)
    assert [stage.shape[1:3] for stage in maps] == [(spec.channels, 64 // spec.stride) for spec in backbone.stages]
    maps[-1].square().sum().backward()
    assert images.grad.any()
    assert not any(weight.requires_grad for weight in extractor.parameters())
