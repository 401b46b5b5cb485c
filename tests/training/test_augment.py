import pytest
import torch

from hdgan.runtime.hardware import Hardware
from hdgan.training.augment import DiscriminatorPreprocessor, random_cutout, random_translate
from hdgan.training.critic_groups import get_critic_groups
from tests.helpers import make_config


def test_random_translate_moves_each_image_by_its_own_sample(device):
    images = torch.rand(2, 3, 10, 10, device=device)
    translated = random_translate(images, torch.tensor([[0.5, 0.5], [0.0, 0.99]], device=device), max_fraction=0.2)
    assert torch.equal(translated[0], images[0])
    assert torch.equal(translated[1, :, 2:, :8], images[1, :, :8, 2:])
    assert not translated[1, :, :2].any()
    assert not translated[1, :, :, 8:].any()


def test_random_cutout_zeroes_a_square_around_each_center():
    expected = torch.ones(2, 3, 8, 8)
    expected[0, :, 2:6, 2:6] = expected[1, :, :2, 4:] = 0
    assert torch.equal(random_cutout(torch.ones(2, 3, 8, 8), torch.tensor([[0.5, 0.5], [0, 0.75]]), 0.5), expected)


@pytest.mark.parametrize(("top_scale", "first_size"), [(16, 16), (64, 64), (128, 64)])
def test_preprocessor_gives_high_res_critics_deeper_stages_at_twice_the_size(top_scale, first_size):
    run_config = make_config(f"model.scales=[{top_scale}]")
    groups = get_critic_groups(run_config)
    preprocessor = DiscriminatorPreprocessor(run_config.recipe, groups, Hardware.resolve("cpu", "fp32"))
    features = preprocessor({top_scale: torch.zeros(1, 3, top_scale, top_scale)}, torch.rand(1, 2), (), groups).features
    assert [stage.shape[1:3] for stage in features.values()] == [
        (channels, first_size // 2 ** (2 + index % 3)) for index, channels in enumerate([40, 80, 160, 80, 160, 320])
    ]
