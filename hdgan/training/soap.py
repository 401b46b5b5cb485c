"""SOAP (Vyas et al., 2024) for convolution weights: Adam's scaling in the eigenbasis of the gradient covariances."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hdgan.runtime.hardware import Hardware
from hdgan.training.recipe_config import RecipeConfig

EARLY_BASIS_STEPS = (4, 10, 20)  # The covariances change quickly at first, so these updates have no lag.
MIN_SOAP_CHANNELS = 16
BASIS_KEYS, COVARIANCE_KEYS = ("left_basis", "right_basis"), ("output_covariance", "input_covariance")


def is_soap_parameter(weight: Tensor) -> bool:
    return weight.ndim == 4 and min(weight.shape[:2]) >= MIN_SOAP_CHANNELS


@dataclass
class Bucket:
    """K weights of one shape and parameter group that began training together. Their state is stacked."""

    group_index: int
    weights: list[Tensor]
    gradient: Tensor  # K x out_channels x H x W x in_channels, the memory order of channels-last weights.
    state: dict[str, Tensor]
    age: int = 0  # Calls of `update_preconditioners`.
    next_bases: list[Future[Tensor]] | None = None


class SOAP(torch.optim.Optimizer):
    """Without momentum. One basis rotates the output channels and one the input channels; the taps are not rotated.

    Second moments are kept as they are when a basis changes. After a weight's first step, `step` reads nothing on the
    host, so it can be captured in a CUDA graph. Call `update_preconditioners` after each step, outside any graph.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf`, and does not synchronize.

    def __init__(self, groups: list[dict[str, Any]], recipe: RecipeConfig, hardware: Hardware) -> None:
        super().__init__(groups, {"lr": 0})
        self.recipe, self.hardware = recipe, hardware
        self.dtype = torch.bfloat16 if hardware.precision == "bf16" else torch.float32  # Of the rotations.
        self.buckets: list[Bucket] = []
        self._executor = ThreadPoolExecutor(4)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        new_buckets = self._add_buckets()
        found_inf = getattr(self, "found_inf", None)
        for bucket in self.buckets:
            if bucket.weights[0].grad is None:
                continue
            gradient, state = bucket.gradient, bucket.state
            gradients: list[Any] = [weight.grad for weight in bucket.weights]
            torch._foreach_copy_(gradient.unbind(), [tensor.permute(0, 2, 3, 1) for tensor in gradients])
            if found_inf is not None:  # An overflow in fp16 makes this step a no-op.
                gradient.div_(vars(self)["grad_scale"]).masked_fill_(found_inf > 0, 0)
            if any(bucket is new_bucket for new_bucket in new_buckets):
                self._update_covariances(bucket)
                self._start_eigendecomposition(bucket)
                self._apply_next_bases(bucket)

            state["step"].add_(1 if found_inf is None else found_inf == 0)
            moment_weight = state["step"].reciprocal().clamp_(1 - self.recipe.soap_beta, 1)
            if found_inf is not None:
                moment_weight.masked_fill_(found_inf > 0, 0)
            left, right = (state[name] for name in BASIS_KEYS)
            rotated = _rotate(gradient, left.mT, right).float()
            state["exp_avg_sq"].lerp_(rotated.square(), moment_weight)
            rotated.mul_(state["exp_avg_sq"].add(1e-24).rsqrt_())
            update = _rotate(rotated.to(self.dtype), left, right.mT).float()
            update.mul_(self.param_groups[bucket.group_index]["lr"])
            torch._foreach_sub_([weight.permute(0, 2, 3, 1) for weight in bucket.weights], update.unbind())

    @torch.no_grad()
    def update_preconditioners(self) -> None:
        """Update the covariances and bases that are due. The lag is fixed, so results do not depend on timing."""
        recipe = self.recipe
        for bucket in self.buckets:
            age = bucket.age = bucket.age + 1
            if age > 1 and (age < EARLY_BASIS_STEPS[-1] or age % recipe.soap_covariance_interval == 0):
                self._update_covariances(bucket)
            if age in EARLY_BASIS_STEPS or age % recipe.soap_basis_interval == 0:
                self._start_eigendecomposition(bucket)
        for bucket in self.buckets:
            if bucket.age in EARLY_BASIS_STEPS or bucket.age % recipe.soap_basis_interval == recipe.soap_basis_lag:
                self._apply_next_bases(bucket)

    def state_dict(self) -> dict[str, Any]:
        """Return the state by parameter index, with any bases that are not yet in use."""
        indices = {weight: index for index, (_, weight) in enumerate(self._list_weights())}
        entries = {}
        for bucket in self.buckets:
            stacked = {name: tensor for name, tensor in bucket.state.items() if name != "step"}
            if bucket.next_bases:
                stacked |= {f"next_{name}": f.result() for name, f in zip(BASIS_KEYS, bucket.next_bases, strict=True)}
            counters = {"step": int(bucket.state["step"]), "age": bucket.age}
            for position, weight in enumerate(bucket.weights):
                entries[indices[weight]] = counters | {name: tensor[position] for name, tensor in stacked.items()}
        return {"state": entries}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        weights, members = self._list_weights(), defaultdict(list)
        for index, entry in sorted(state_dict["state"].items()):
            group_index, weight = weights[index]
            members[group_index, weight.shape, entry["age"]].append((weight, entry))
        self.buckets = []
        for (group_index, _, age), pairs in members.items():
            bucket, entries = self._create_bucket(group_index, [weight for weight, _ in pairs]), [e for _, e in pairs]
            bucket.age = age
            for name, tensor in bucket.state.items():
                tensor.copy_(torch.tensor(entries[0][name]) if name == "step" else _stack_entries(entries, name))
            if f"next_{BASIS_KEYS[0]}" in entries[0]:
                bucket.next_bases = [
                    _make_finished_future(_stack_entries(entries, f"next_{name}")) for name in BASIS_KEYS
                ]

    def _list_weights(self) -> list[tuple[int, Tensor]]:
        return [(index, weight) for index, group in enumerate(self.param_groups) for weight in group["params"]]

    def _add_buckets(self) -> list[Bucket]:
        """Create and return buckets for the weights that have a gradient for the first time."""
        bucketed_weights, members = {weight for bucket in self.buckets for weight in bucket.weights}, defaultdict(list)
        for group_index, weight in self._list_weights():
            if weight.grad is not None and weight not in bucketed_weights:
                members[group_index, weight.shape].append(weight)
        return [self._create_bucket(group_index, weights) for (group_index, _), weights in members.items()]

    def _create_bucket(self, group_index: int, weights: list[Tensor]) -> Bucket:
        count, (out_channels, in_channels, height, width) = len(weights), weights[0].shape
        zeros, shape = weights[0].new_zeros, (count, out_channels, height, width, in_channels)
        state = {"step": zeros(()), "exp_avg_sq": zeros(shape)}
        for basis, covariance, size in zip(BASIS_KEYS, COVARIANCE_KEYS, (out_channels, in_channels), strict=True):
            state |= {basis: zeros(count, size, size, dtype=self.dtype), covariance: zeros(count, size, size)}
        self.buckets.append(Bucket(group_index, weights, zeros(shape, dtype=self.dtype), state))
        return self.buckets[-1]

    def _update_covariances(self, bucket: Bucket) -> None:
        matrices = bucket.gradient.flatten(2), bucket.gradient.flatten(1, 3).mT
        for name, rows in zip(COVARIANCE_KEYS, matrices, strict=True):
            bucket.state[name].mul_(self.recipe.soap_beta).add_(rows @ rows.mT)

    def _start_eigendecomposition(self, bucket: Bucket) -> None:
        """Compute the next bases on the CPU. With a CUDA device, worker threads do so while training continues."""
        covariances = [bucket.state[name] for name in COVARIANCE_KEYS]
        if self.hardware.device.type != "cuda":
            bucket.next_bases = [_make_finished_future(_compute_eigenvectors(matrix.cpu())) for matrix in covariances]
            return
        copies, copy_event = [matrix.to("cpu", non_blocking=True) for matrix in covariances], torch.cuda.Event()
        copy_event.record()

        def compute_when_copied(matrix: Tensor) -> Tensor:
            copy_event.synchronize()
            return _compute_eigenvectors(matrix)

        bucket.next_bases = [self._executor.submit(compute_when_copied, matrix) for matrix in copies]

    def _apply_next_bases(self, bucket: Bucket) -> None:
        if bucket.next_bases:
            for name, future in zip(BASIS_KEYS, bucket.next_bases, strict=True):
                bucket.state[name].copy_(self.hardware.move_tensor(future.result()))
        bucket.next_bases = None


def _rotate(tensor: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Multiply a K x O x H x W x I tensor by K x O x O matrices on the left, and K x I x I ones on the right."""
    return ((left @ tensor.flatten(2)).view(len(tensor), -1, tensor.shape[-1]) @ right).view_as(tensor)


def _compute_eigenvectors(covariances: Tensor) -> Tensor:
    """In float64. Non-finite values count as zeros, so that a diverged run ends with the loop's error message."""
    traces = covariances.diagonal(dim1=1, dim2=2).sum(1)
    scaled = (covariances / traces[:, None, None]).nan_to_num(0, 0, 0).double()
    scaled.diagonal(dim1=1, dim2=2).add_(1e-8)
    return torch.linalg.eigh(scaled)[1].float().contiguous()


def _stack_entries(entries: list[dict[str, Any]], name: str) -> Tensor:
    return torch.stack([entry[name] for entry in entries])


def _make_finished_future(result: Tensor) -> Future[Tensor]:
    future: Future[Tensor] = Future()
    future.set_result(result)
    return future
