import numpy as np
import pytest

import hdgan
from tests.helpers import COLORS, to_array


@pytest.mark.slow
def test_default_recipe_learns_colors_from_captions(patch_dataset, run_cli, tmp_path, device):
    """Without the warm start, only the adversarial losses can teach the colors. Gray images have an error of 80."""
    overrides = ["text=word", "text.features=pixels", "text.steps=100", "evaluate.metrics=[]", f"train.device={device}"]
    overrides += ["model.scales=[16,32]", "model.width=128", "model.critic_width=32", "recipe.warm_start_steps=0"]
    run_cli("train", "--data", patch_dataset, "--out", tmp_path, *overrides, "train.max_steps=400")
    model = hdgan.load(tmp_path, device)
    errors = [abs(to_array(model.generate(f"a {name} patch", n=8)) - rgb).mean() for name, rgb in COLORS.items()]
    assert np.mean(errors) < 25
