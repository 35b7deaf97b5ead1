"""Gradients to compare with: autograd on `plain_experts`, in fp64, with adapters merged into the weights."""

import torch

from plain_torch import ERROR_LIMITS, exact, plain_experts

# The fp64 twin rounds nowhere, and a gradient passes through about twice as many roundings as y does.
GRADIENT_LIMITS = {dtype: 2 * limit for dtype, limit in ERROR_LIMITS.items()}


def leaves(tensors):
    """The float tensors of a dict, made to require gradients."""
    return {
        name: value.requires_grad_()
        for name, value in tensors.items()
        if torch.is_tensor(value) and value.is_floating_point()
    }


def gradients_of(y, wanted):
    """For a seeded random gradient of y, which every type holds exactly."""
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    return dict(zip(wanted, torch.autograd.grad(y, list(wanted.values()), upstream), strict=True))


def merged(weight, lora):
    return weight if lora is None else exact(weight) + lora.scale * exact(lora.b) @ exact(lora.a)


def plain_adapted(x, w_gate_up, w_down, *others, gate_up_lora=None, down_lora=None, **options):
    return plain_experts(x, merged(w_gate_up, gate_up_lora), merged(w_down, down_lora), *others, **options)


def relative_error(actual, expected):
    with torch.no_grad():
        return ((exact(actual) - exact(expected)).norm() / exact(expected).norm().clamp(min=1e-30)).item()


def assert_gradients_close(actual, expected, limit):
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in actual}
    assert all(error <= limit for error in errors.values()), errors


def trained_gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
