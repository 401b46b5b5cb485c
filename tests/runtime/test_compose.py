import random

import pytest

from hdgan.runtime.compose import CONFIG_DIRECTORY, quote_override_value
from tests.helpers import make_config


def test_quote_override_value_round_trips_special_characters():
    fragments = [*"\\'\",()[]{}=$:# é", "${", "${oc.env:HOME}", "null", "1"]
    rng = random.Random(0)
    for _ in range(25):
        text = "".join(rng.choices(fragments, k=8))
        assert make_config(f"data.path={quote_override_value(text)}").data.path == text


@pytest.mark.parametrize(
    "path", sorted(CONFIG_DIRECTORY.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}"
)
def test_preset_config_round_trips(path):
    config = make_config(f"{path.parent.name}={path.stem}", "init.model=earlier")
    assert type(config).parse(config.to_dict(), "stored") == config


@pytest.mark.parametrize(
    ("name", "expected"),
    [("birds", (500, 100, 4, 10, True)), ("flowers", (600, 100, 4, 10, True)), ("coco", (200, 50, 2, 8, False))],
)
def test_paper_experiments_have_the_published_settings(name, expected):
    config = make_config(f"experiment=paper_{name}")
    recipe, train = config.recipe, config.train
    assert (
        train.max_epochs,
        recipe.halve_every_epochs,
        recipe.kl_weight,
        train.batch_size,
        config.data.margin,
    ) == expected
    assert (recipe.learning_rate, recipe.betas, recipe.feature_critics) == (2e-4, (0.5, 0.999), False)
    assert config.model == make_config("model=paper", "recipe=paper").model
