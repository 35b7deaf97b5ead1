"""The layer in plain PyTorch, in fp64 on the CPU, and random inputs for it."""

from typing import NamedTuple

import torch
from torch.nn.functional import gelu, relu, silu

# The row error that rounding the activation and the output to each type stays under.
ERROR_LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}

GATED = {
    "swiglu": lambda g, u: silu(g) * u,
    "clamped_swiglu:limit=1": lambda g, u: silu(g.clamp(max=1)) * u.clamp(-1, 1),
    "clamped_swiglu:alpha=1.702,beta=1,limit=1.5": lambda g, u: (
        g.clamp(max=1.5) * (1.702 * g.clamp(max=1.5)).sigmoid() * (u.clamp(-1.5, 1.5) + 1)
    ),
    "step_swiglu:limit=1": lambda g, u: silu(g).clamp(max=1) * u.clamp(-1, 1),
    "geglu": lambda g, u: gelu(g) * u,
    "geglu_tanh": lambda g, u: gelu(g, approximate="tanh") * u,
    "situ:gate_cap=2,up_cap=3": lambda g, u: 2 * (g / 2).tanh() * g.sigmoid() * 3 * (u / 3).tanh(),
}
PLAIN = {
    "relu2": lambda u: relu(u) ** 2,
    "relu": relu,
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda u: gelu(u, approximate="tanh"),
    "identity": lambda u: u,
}


class Layer(NamedTuple):
    """The positional arguments of `fused_experts`."""

    x: torch.Tensor
    w_gate_up: torch.Tensor
    w_down: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor


def random_layer(
    device="cpu", dtype=torch.float32, tokens=9, experts=6, top_k=2, hidden=64, inter=32, gated=True
):
    return Layer(
        torch.randn(tokens, hidden).to(device, dtype),
        (torch.randn(experts, (1 + gated) * inter, hidden) / hidden**0.5).to(device, dtype),
        (torch.randn(experts, hidden, inter) / inter**0.5).to(device, dtype),
        torch.randint(experts, (tokens, top_k)).to(device),
        (torch.rand(tokens, top_k) + 0.25).to(device),
    )


def exact(tensor):
    return tensor.to("cpu", torch.float64)


def plain_experts(
    x,
    w_gate_up,
    w_down,
    topk_ids,
    topk_weights,
    activation="swiglu",
    *,
    b_gate_up=None,
    b_down=None,
    first_expert=0,
    identity_ids=None,
    weight_on_input=False,
    addend=None,
):
    x, w_gate_up, w_down, topk_weights = map(exact, (x, w_gate_up, w_down, topk_weights))
    y = torch.zeros_like(x) if addend is None else exact(addend).clone()
    topk_ids = topk_ids.cpu()
    for expert_id in topk_ids.unique().tolist():
        tokens, slots = torch.where(topk_ids == expert_id)
        weight = topk_weights[tokens, slots, None]
        expert = expert_id - first_expert
        if expert_id in (identity_ids or ()):
            y.index_add_(0, tokens, weight * x[tokens])
        elif 0 <= expert < len(w_down):
            sums = (weight * x[tokens] if weight_on_input else x[tokens]) @ w_gate_up[expert].T
            sums += 0 if b_gate_up is None else exact(b_gate_up[expert])
            inner = GATED[activation](*sums.chunk(2, 1)) if activation in GATED else PLAIN[activation](sums)
            rows = inner @ w_down[expert].T + (0 if b_down is None else exact(b_down[expert]))
            y.index_add_(0, tokens, rows if weight_on_input else weight * rows)
    return y


def row_errors(y, expected):
    expected = exact(expected.detach())
    return (exact(y.detach()) - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)


def assert_rows_close(y, expected):
    assert y.shape == expected.shape
    errors = row_errors(y, expected)
    assert (errors <= ERROR_LIMITS[y.dtype]).all(), f"the worst row's error is {errors.max():.3g}"
