"""The step must be capturable in a CUDA graph. All but the last test check that without a GPU."""

import sys
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hdgan.runtime.distributed import DistributedContext
from hdgan.runtime.hardware import Hardware
from hdgan.training.soap import SOAP
from hdgan.training.trainer import Trainer
from tests.helpers import (
    NESTED_OVERRIDES,
    TEXT_DIM,
    TINY_OVERRIDES,
    get_settings,
    make_batch,
    make_config,
    make_trainer,
    read_metrics_rows,
    read_weight_bytes,
)

CAPTURE_RECIPES = {
    "paper": ["model.scales=[16,32]", "model.padding=reflect", "recipe.decay_share=1", "recipe.min_lr_factor=0"],
    "nested": [*NESTED_OVERRIDES, "recipe.nested_every=1", "recipe.decay_share=1", "+recipe.extra_backbones.32=vit"],
}
HOST_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OperatorTrace(TorchDispatchMode):
    """Records operators, and replays them as a CUDA graph would: with the same Python values and persistent tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.namespace == "aten":
            self.calls.append((operator, (args, kwargs or {}), result))
        return result

    @torch.no_grad()
    def replay(self, recorded_inputs, inputs):
        tensors = dict(zip(map(id, recorded_inputs), inputs, strict=True))
        for operator, arguments, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensors.get(id(tensor), tensor), arguments)
            tensors.update(zip(map(id, tree_leaves(recorded)), tree_leaves(operator(*args, **kwargs)), strict=True))


@pytest.fixture
def make_fake_gpu_trainer(monkeypatch):
    """The meta device simulates a GPU. Autograd rejects fake CUDA tensors on a machine without one."""
    monkeypatch.setattr(SOAP, "_start_eigendecomposition", lambda soap, bucket: None)
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda weight: None)
    monkeypatch.setattr(torch, "_fused_adam_", lambda weights, *_, lr, **options: torch._foreach_mul_(weights, lr))
    hardware = Hardware(torch.device("meta"), "fp32")
    return lambda *overrides: Trainer(
        make_config(*overrides, "train.max_steps=100"), TEXT_DIM, hardware, DistributedContext()
    )


def get_step_arguments(trainer, step, size=32, activation_steps=(0,)):
    settings = get_settings(trainer, step, activation_steps=activation_steps if trainer.config.critic_scales else ())
    return settings.plan, *trainer.upload_inputs(make_batch(slice(4), size, seed=step), settings)


def trace_second_step(trainer, **options):
    trainer.update_networks(*get_step_arguments(trainer, 0, **options))
    plan, *inputs = get_step_arguments(trainer, 4, **options)
    with OperatorTrace() as trace:
        trainer.update_networks(plan, *inputs)
    return trace, inputs


@pytest.mark.parametrize(("recipe", "precision"), [("paper", "fp32"), ("nested", "bf16"), ("nested", "fp16")])
def test_step_reads_no_tensor_on_the_host(recipe, precision):
    trace, _ = trace_second_step(make_trainer(*CAPTURE_RECIPES[recipe], precision=precision))
    assert [operator for operator, *_ in trace.calls if HOST_READ_TAGS & set(operator.tags)] == []


@pytest.mark.parametrize(
    ("preset", "max_operator_count"), [(["model=paper"], 1500), (["model=large", "recipe=fast"], 4200)]
)
def test_step_stays_within_its_operator_limit(preset, max_operator_count, make_fake_gpu_trainer):
    trainer = make_fake_gpu_trainer("recipe=paper", *preset, "model.code_dim=8", "model.noise_dim=8")
    trace, _ = trace_second_step(trainer, size=256, activation_steps=(0, 0))
    assert sum(not operator.is_view for operator, *_ in trace.calls) <= max_operator_count


@pytest.mark.parametrize("recipe", CAPTURE_RECIPES)
def test_replayed_trace_equals_the_eager_step(recipe):
    replayed, eager = make_trainer(*CAPTURE_RECIPES[recipe]), make_trainer(*CAPTURE_RECIPES[recipe])
    trace, recorded_inputs = trace_second_step(replayed)
    trace_second_step(eager)
    plan, *inputs = get_step_arguments(eager, 30)
    assert (inputs[0] != recorded_inputs[0]).sum() >= 2  # The scheduled values have changed.
    trace.replay(recorded_inputs, inputs)
    eager.update_networks(plan, *inputs)
    for name in ("generator", "discriminator", "ema"):
        torch.testing.assert_close(
            replayed.state_dict().get(name, {}), eager.state_dict().get(name, {}), rtol=0, atol=0
        )


@pytest.mark.parametrize("recipe", CAPTURE_RECIPES)
def test_step_keeps_every_tensor_on_the_device(recipe, make_fake_gpu_trainer):
    trace, _ = trace_second_step(make_fake_gpu_trainer(*TINY_OVERRIDES, *CAPTURE_RECIPES[recipe]))
    tensors = [leaf for _, *values in trace.calls for leaf in tree_leaves(values) if torch.is_tensor(leaf)]
    assert {tensor.device.type for tensor in tensors} == {"meta"}


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    "overrides",
    [
        ["model.padding=reflect"],
        ["train.accumulate=2", "train.recompute=true"],
        [*NESTED_OVERRIDES, "recipe.warm_start_steps=8"],
        [*NESTED_OVERRIDES, "train.precision=fp16"],
    ],
)
def test_cuda_graphs_change_no_bit(train_model, tmp_path, overrides, device):
    overrides = [*overrides, f"train.device={device}", "train.deterministic=true", "train.max_steps=70"]
    eager, replayed = (
        train_model(tmp_path / str(is_enabled), *overrides, f"train.cuda_graphs={is_enabled}")
        for is_enabled in (False, True)
    )
    assert read_metrics_rows(replayed) == read_metrics_rows(eager)
    assert read_weight_bytes(replayed) == read_weight_bytes(eager)
