"""Each built-in study varies the config keys that its description names, and no others."""

from functools import cache

import pytest

from hdgan.runtime.compose import flatten_dict
from hdgan.studies.jobs import create_jobs
from hdgan.studies.study import list_builtin_studies, read_study
from tests.helpers import make_config, make_trainer

RECIPE_STUDIES = ("recipe", "nested_critics")
# By study: each variant's differences from the reference variant.
EXPECTED_CHANGES = {
    "conditioning": {
        "kl_1": {"recipe.kl_weight": 1},
        "kl_0": {"recipe.kl_weight": 0},
        "no_augmentation": {"model.augment_conditioning": False},
    },
    "local_loss": {"without": {"recipe.local_weight": 0}},
    "res_blocks": {"k_0": {"model.res_blocks": 0}, "k_2": {"model.res_blocks": 2}},
    "scales": {
        "top_only": {"model.scales": [64]},
        "top_and_lowest": {"model.scales": [16, 64]},
        "top_and_middle": {"model.scales": [32, 64]},
    },
    "shared_discriminator": {"shared": {"model.shared_discriminator": True}},
}
# These have no effect in a short run of the studies' models: they need 100 epochs, a wider generator, or --grow.
UNSTUDIED_RECIPE_KEYS = {"recipe.halve_every_epochs", "recipe.full_rate_width", "recipe.grow_residual"}


def diff_configs(reference, config):
    old_values, new_values = flatten_dict(reference.to_dict()), flatten_dict(config.to_dict())
    del old_values["recipe.name"], new_values["recipe.name"]
    return {key: new_values.get(key) for key in old_values | new_values if old_values.get(key) != new_values.get(key)}


@pytest.fixture(scope="module")
def get_variant_changes(tmp_path_factory):
    @cache
    def get_changes(name):
        study = read_study(name).model_copy(update={"seeds": 1})
        reference, *jobs = create_jobs(study, ["data.path=dataset"], tmp_path_factory.mktemp(name))
        return {job.variant: diff_configs(reference.config, job.config) for job in jobs}

    return get_changes


def test_every_builtin_study_is_tested():
    assert set(list_builtin_studies()) == {*EXPECTED_CHANGES, *RECIPE_STUDIES, "text_encoder"}


@pytest.mark.parametrize("name", EXPECTED_CHANGES)
def test_paper_study_varies_the_expected_keys(get_variant_changes, name):
    assert get_variant_changes(name) == EXPECTED_CHANGES[name]


def test_text_encoder_study_varies_only_the_encoder(get_variant_changes):
    changes = get_variant_changes("text_encoder")
    assert [values["text.encoder"] for values in changes.values()] == ["word", "char_cnn_rnn"]
    assert {key.partition(".")[0] for values in changes.values() for key in values} == {"text"}


def test_recipe_studies_reset_each_component_of_the_fast_recipe_once(get_variant_changes):
    paper_values = diff_configs(make_config("recipe=fast"), make_config("recipe=paper"))
    variant_changes = [changes for name in RECIPE_STUDIES for changes in get_variant_changes(name).values()]
    assert all(variant_changes)
    assert sorted(item for changes in variant_changes for item in changes.items()) == sorted(
        (key, value) for key, value in paper_values.items() if key not in UNSTUDIED_RECIPE_KEYS
    )


def test_shared_discriminator_ties_only_the_top_layers():
    small, large = make_trainer("model.shared_discriminator=true").discriminator.nested.values()
    assert small.pair_head is large.pair_head
    assert small.layers[-1] is large.layers[-1]
    assert small.from_rgb is not large.from_rgb
