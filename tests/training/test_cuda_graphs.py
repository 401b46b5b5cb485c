"""When a run uses CUDA graphs. `test_capture.py` checks that the step can be captured."""

import pytest

import hdgan
from hdgan.models.registry import DISCRIMINATORS, GENERATORS
from hdgan.models.stage_extractor import CRITIC_BACKBONES
from hdgan.training.cuda_graphs import should_use_cuda_graphs
from hdgan.training.loss import LOSSES
from hdgan.training.trainer import Trainer
from tests.helpers import TINY_OVERRIDES, make_config, make_trainer


@pytest.mark.parametrize("overrides", [[], ["model=large"], ["experiment=paper_birds"], ["recipe.backbone=vit"]])
def test_builtin_components_use_graphs_by_default(overrides):
    assert should_use_cuda_graphs(make_config(*overrides), has_custom_callbacks=False)
    assert not should_use_cuda_graphs(make_config(*overrides, "train.cuda_graphs=false"), has_custom_callbacks=False)


@pytest.mark.parametrize(
    ("registry", "override"),
    [
        (GENERATORS, "model.generator=custom"),
        (DISCRIMINATORS, "model.discriminator=custom"),
        (LOSSES, "+recipe.extra_losses.custom=1"),
        (CRITIC_BACKBONES, "recipe.backbone=custom"),
        (CRITIC_BACKBONES, "+recipe.extra_backbones.64=custom"),
    ],
)
def test_plugin_in_the_step_uses_graphs_only_on_request(registry, override, monkeypatch):
    monkeypatch.setitem(registry._components, "custom", next(iter(registry.values())))
    monkeypatch.setitem(registry._module_names, "custom", "hdgan_extras")
    assert not should_use_cuda_graphs(make_config(override), has_custom_callbacks=False)
    assert should_use_cuda_graphs(make_config(override, "train.cuda_graphs=true"), has_custom_callbacks=False)


@pytest.mark.parametrize("has_custom_callback", [False, True])
def test_custom_callback_disables_the_default_graphs(has_custom_callback, patch_dataset, tmp_path, monkeypatch):
    class CustomCallback(hdgan.Callback):
        pass

    decisions = []

    def build_trainer(config, text_dim, hardware, distributed, has_custom_callbacks):
        decisions.append(should_use_cuda_graphs(config, has_custom_callbacks))
        return Trainer(config, text_dim, hardware, distributed, has_custom_callbacks)

    monkeypatch.setattr("hdgan.training.train.Trainer", build_trainer)
    callbacks = [CustomCallback()] if has_custom_callback else []
    hdgan.train(patch_dataset, tmp_path, overrides=[*TINY_OVERRIDES, "train.max_steps=1"], callbacks=callbacks)
    assert decisions == [not has_custom_callback]


def test_trainer_has_a_graph_runner_only_on_cuda(device):
    assert (make_trainer(device=device).graph_runner is not None) == (device == "cuda")
