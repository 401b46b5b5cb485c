import timm
import torch
import torch.nn.functional as F

from hdgan.models.backbones import BACKBONES
from hdgan.runtime import hub
from hdgan.text.image_features import extract_image_features


def test_resnet_features_are_the_standardized_channel_means_of_all_stages(make_dataset, cpu):
    split, spec = make_dataset().train, BACKBONES["resnet18"]
    directory = hub.download_repository(spec.repository, spec.revision, ("config.json", "model.safetensors"))
    network = timm.create_model(f"local-dir:{directory}", pretrained=True).eval().requires_grad_(False)
    pixels = F.interpolate(torch.tensor(split.images).permute(0, 3, 1, 2) / 255, 96, mode="bilinear", antialias=True)
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    x, channel_means = network.maxpool(network.act1(network.bn1(network.conv1((pixels - mean) / std)))), []
    for layer in (network.layer1, network.layer2, network.layer3, network.layer4):
        channel_means.append((x := layer(x)).mean((2, 3)))
    std, mean = torch.std_mean(features := torch.cat(channel_means, dim=1), dim=0, correction=0)
    expected = (features - mean) / (std + 0.1 * std.mean()) / 960**0.5
    torch.testing.assert_close(extract_image_features("resnet18", split, cpu), expected, atol=1e-4, rtol=1e-3)
