"""CUDA graphs. A step is thousands of small kernels, which a GPU runs faster than Python can launch them."""

import gc
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hdgan.models.registry import DISCRIMINATORS, GENERATORS
from hdgan.models.stage_extractor import CRITIC_BACKBONES
from hdgan.training.config import RunConfig
from hdgan.training.critic_groups import get_critic_groups
from hdgan.training.loss import LOSSES


def should_use_cuda_graphs(config: RunConfig, has_custom_callbacks: bool) -> bool:
    """Resolve `train.cuda_graphs=null` to whether only hdgan's own code runs in the step or can modify it.

    A replay runs no Python code, so it would silently ignore a plugin's state, or a callback's change to a network.
    """
    if config.train.cuda_graphs is not None:
        return config.train.cuda_graphs
    return (
        not has_custom_callbacks
        and GENERATORS.is_builtin(config.model.generator)
        and DISCRIMINATORS.is_builtin(config.model.discriminator)
        and all(map(LOSSES.is_builtin, config.recipe.extra_losses))
        and all(CRITIC_BACKBONES.is_builtin(group.backbone) for group in get_critic_groups(config))
    )


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    names: list[str]
    values: Tensor  # Overwritten by each replay.


class CudaGraphRunner:
    """Wraps `function(key, *tensors)`, which returns scalars by name and keeps its state in tensors that persist.

    The first call with a key runs eagerly, which creates optimizer state and lets cuDNN and the compiler finish.
    The second is captured. From then on the graph is replayed.
    """

    def __init__(self, function: Callable[..., dict[str, Tensor]]) -> None:
        gc.collect()  # Destroying an earlier run's graphs during a capture would invalidate that capture.
        self.function = function
        self.graphs: dict[Hashable, CapturedGraph] = {}
        self._seen_keys: set[Hashable] = set()
        self._static_inputs: Sequence[Tensor] = ()

    def __call__(self, key: Any, *inputs: Tensor) -> dict[str, Tensor]:
        if key not in self._seen_keys:
            self._seen_keys.add(key)
            self.graphs.clear()  # The eager step needs their memory, and most will not be used again.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*capturable=True")
                return self.function(key, *inputs)
        self._static_inputs = self._static_inputs or [tensor.clone() for tensor in inputs]
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        if key not in self.graphs:
            self.graphs[key] = self._capture_graph(key)
        graph, names, values = self.graphs[key]
        graph.replay()
        return dict(zip(names, values.clone(), strict=True))

    def _capture_graph(self, key: Any) -> CapturedGraph:
        # The graphs can share a memory pool, because no intermediate tensor is read after its own step.
        pool = next((captured.graph.pool() for captured in self.graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # SOAP's threads wait on events.
            outputs = self.function(key, *self._static_inputs)
            values = torch.stack(list(outputs.values()))
        return CapturedGraph(graph, list(outputs), values)
