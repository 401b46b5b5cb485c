import io

import numpy as np
import pytest
import torch

from hdgan.runtime.hardware import Hardware
from hdgan.training.recipe_config import RecipeConfig
from hdgan.training.soap import SOAP


def make_soap(weights, device="cpu", precision="fp32"):
    return SOAP([{"params": weights, "lr": 0.1}], RecipeConfig(soap_basis_lag=3), Hardware.resolve(device, precision))


def make_weights(count, device="cpu"):
    zeros = torch.zeros(5, 4, 3, 3, device=device).contiguous(memory_format=torch.channels_last)
    return [torch.nn.Parameter(zeros.clone()) for _ in range(count)]


def apply_gradients(soap, gradients):
    for weight, gradient in zip(soap.param_groups[0]["params"], gradients, strict=True):
        weight.grad = torch.as_tensor(gradient).to(weight)
    soap.step()
    soap.update_preconditioners()


def compute_reference_weight(gradients):
    """SOAP for one weight in float64, with a basis lag of 3."""
    weight, moment, covariances, pending_bases = 0, 0, [0, 0], {}
    for step, gradient in enumerate(gradients, 1):
        if step < 20 or step % 4 == 0:
            products = np.einsum("aihw,bihw->ab", gradient, gradient), np.einsum("oahw,obhw->ab", gradient, gradient)
            covariances = [
                0.95 * covariance + product for covariance, product in zip(covariances, products, strict=True)
            ]
        if first_use := {1: 1, 4: 5, 10: 11, 20: 21, 40: 44}.get(step):
            pending_bases[first_use] = [np.linalg.eigh(covariance)[1] for covariance in covariances]
        if step in pending_bases:
            left, right = pending_bases[step]
        rotated = np.einsum("oa,oihw,ib->abhw", left, gradient, right)
        moment += max(0.05, 1 / step) * (rotated**2 - moment)
        weight -= 0.1 * np.einsum("oa,abhw,ib->oihw", left, rotated / np.sqrt(moment), right)
    return weight


def sample_gradients(step_count, weight_count):
    return (
        np.random.default_rng(0).standard_normal((step_count, weight_count, 5, 4, 3, 3))
        * np.arange(1, 6)[:, None, None, None]
    )


def test_soap_batches_match_a_reference_for_each_weight(device):
    weights, gradients = make_weights(2, device), sample_gradients(46, 2)
    soap = make_soap(weights, device)
    for step_gradients in gradients:
        apply_gradients(soap, step_gradients)
    assert len(soap.buckets) == 1
    for index, weight in enumerate(weights):
        np.testing.assert_allclose(weight.detach().cpu(), compute_reference_weight(gradients[:, index]), atol=1e-3)


def test_soap_first_update_equalizes_the_singular_values():
    """With one gradient, the eigenbases are its singular vectors, so each singular value becomes the learning rate."""
    gradient = np.random.default_rng(0).standard_normal((6, 6))
    weight = torch.nn.Parameter(torch.zeros(6, 6, 1, 1))
    apply_gradients(make_soap([weight]), [gradient[..., None, None]])
    left, _, right = np.linalg.svd(gradient)
    np.testing.assert_allclose(np.diag(left.T @ weight.detach().numpy()[..., 0, 0] @ right.T), -0.1, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_soap_state_round_trips_with_a_pending_basis(precision, device):
    weights, gradients = make_weights(2, device), sample_gradients(46, 2)
    soap, file = make_soap(weights, device, precision), io.BytesIO()
    for step_gradients in gradients[:41]:
        apply_gradients(soap, step_gradients)
    torch.save(soap.state_dict(), file)
    copies = [torch.nn.Parameter(weight.detach().clone()) for weight in weights]
    restored = make_soap(copies, device, precision)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu"))
    for step_gradients in gradients[41:]:
        apply_gradients(soap, step_gradients)
        apply_gradients(restored, step_gradients)
    torch.testing.assert_close(copies, weights, rtol=0, atol=0)


def test_soap_unscales_gradients_and_skips_an_overflow(device):
    (scaled,), (unscaled,), gradients = make_weights(1, device), make_weights(1, device), sample_gradients(3, 1)
    scaled_soap, unscaled_soap = make_soap([scaled], device), make_soap([unscaled], device)
    scaler = torch.GradScaler(device)
    for step, (gradient,) in enumerate(gradients):
        scaled.grad = scaler.scale(torch.as_tensor(gradient).to(scaled) * (torch.inf if step == 1 else 1))
        scaler.step(scaled_soap)
        scaler.update()
        if step != 1:
            unscaled.grad = torch.as_tensor(gradient).to(unscaled)
            unscaled_soap.step()
    torch.testing.assert_close(scaled, unscaled)


def test_soap_accepts_zero_and_nan_gradients():
    zero_weight, nan_weight = make_weights(2)
    apply_gradients(
        make_soap([zero_weight, nan_weight]), [torch.zeros_like(zero_weight), torch.full_like(nan_weight, torch.nan)]
    )
    assert (zero_weight == 0).all()
    assert nan_weight.isnan().all()
