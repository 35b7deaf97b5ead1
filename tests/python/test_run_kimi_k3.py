"""Kimi K3 is not in transformers, so its layer is checked against its formula."""

import json

import pytest
import torch
from safetensors.torch import save_file

from run_support import ERROR_LIMITS, run_layer, worst_row_error

EXPERTS, TOP_K, HIDDEN, LATENT, INTER = 12, 3, 64, 32, 48
GATE_CAP, UP_CAP, SCALE, EPSILON = 4.0, 5.0, 1.5, 0.1
CONFIG = {
    "model_type": "kimi_linear",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "hidden_size": HIDDEN,
    "routed_expert_hidden_size": LATENT,
    "moe_intermediate_size": INTER,
    "num_experts": EXPERTS,
    "num_experts_per_token": TOP_K,
    "num_shared_experts": 2,
    "num_expert_group": 1,
    "topk_group": 1,
    "moe_renormalize": True,
    "routed_scaling_factor": SCALE,
    "hidden_act": "situ",
    "activation_situ_beta": GATE_CAP,
    "activation_situ_linear_beta": UP_CAP,
    "rms_norm_eps": EPSILON,
}


def random_weights(generator, dtype):
    def matrix(rows, columns, gain=1.0):
        return (torch.randn(rows, columns, generator=generator) * gain / columns**0.5).to(dtype)

    weights = {
        "gate.weight": matrix(EXPERTS, HIDDEN),
        "gate.e_score_correction_bias": torch.randn(EXPERTS, generator=generator) / 10,
        "routed_expert_down_proj.weight": matrix(LATENT, HIDDEN),
        "routed_expert_norm.weight": (torch.rand(LATENT, generator=generator) + 0.5).to(dtype),
        "routed_expert_up_proj.weight": matrix(HIDDEN, LATENT),
        "shared_experts.gate_proj.weight": matrix(2 * INTER, HIDDEN, 3),
        "shared_experts.up_proj.weight": matrix(2 * INTER, HIDDEN, 3),
        "shared_experts.down_proj.weight": matrix(HIDDEN, 2 * INTER, 0.25),
    }
    for expert in range(EXPERTS):
        weights[f"experts.{expert}.w1.weight"] = matrix(INTER, LATENT, 3)
        weights[f"experts.{expert}.w3.weight"] = matrix(INTER, LATENT, 3)
        weights[f"experts.{expert}.w2.weight"] = matrix(LATENT, INTER, 0.25)
    return weights


def formula(weights, x, normalized):
    def linear(name, v):
        return v @ weights[f"{name}.weight"].double().T

    def mlp(prefix, names, v):
        g, u = linear(f"{prefix}.{names[0]}", v), linear(f"{prefix}.{names[1]}", v)
        inner = GATE_CAP * (g / GATE_CAP).tanh() * g.sigmoid() * UP_CAP * (u / UP_CAP).tanh()
        return linear(f"{prefix}.{names[2]}", inner)

    scores = linear("gate", x).sigmoid()
    ids = (scores + weights["gate.e_score_correction_bias"]).topk(TOP_K).indices
    chosen = torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids))
    shares = SCALE * chosen / chosen.sum(1, keepdim=True)
    latent = linear("routed_expert_down_proj", x)
    routed = sum(shares[:, [e]] * mlp(f"experts.{e}", ["w1", "w3", "w2"], latent) for e in range(EXPERTS))
    if normalized:
        routed *= (
            weights["routed_expert_norm.weight"] / (routed.square().mean(1, keepdim=True) + EPSILON).sqrt()
        )
    return linear("routed_expert_up_proj", routed) + mlp(
        "shared_experts", ["gate_proj", "up_proj", "down_proj"], x
    )


@pytest.mark.parametrize(
    ("dtype", "normalized"), [(torch.float32, True), (torch.float32, False), (torch.bfloat16, True)], ids=str
)
def test_matches_the_formula(dtype, normalized, device, tmp_path):
    generator = torch.Generator().manual_seed(0)
    weights = random_weights(generator, dtype)
    block = "language_model.model.layers.1.block_sparse_moe"
    save_file({f"{block}.{name}": tensor for name, tensor in weights.items()}, tmp_path / "model.safetensors")
    config = {"model_type": "kimi_k3", "text_config": CONFIG | {"latent_moe_use_norm": normalized}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    x = torch.randn(37, HIDDEN, generator=generator).to(dtype)

    output = run_layer(tmp_path, 1, {"hidden_states": x}, device=device)

    assert worst_row_error(output, formula(weights, x.double(), normalized)) < ERROR_LIMITS[dtype]
