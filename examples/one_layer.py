"""Routes a batch and runs its experts, on the GPU if there is one."""

import torch

import moekit

EXPERTS, TOP_K, HIDDEN, INTER, TOKENS = 32, 4, 1024, 512, 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_matrix(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)


x = torch.randn(TOKENS, HIDDEN, device=DEVICE, dtype=torch.bfloat16)
w_router = random_matrix(EXPERTS, HIDDEN)
w_gate_up = random_matrix(EXPERTS, 2 * INTER, HIDDEN)
w_down = random_matrix(EXPERTS, HIDDEN, INTER)

ids, weights = moekit.route(x @ w_router.T, top_k=TOP_K)
y = moekit.fused_experts(x, w_gate_up, w_down, ids, weights, activation="swiglu")
print(f"y is {list(y.shape)}, from {moekit.last_kernel()}")

explanation = moekit.explain(x, w_gate_up, w_down, ids, weights)
print(explanation.layer)
for tactic, refusal in explanation.tactics.items():
    print(f"  {tactic}: {refusal or 'can run'}")

q_gate_up, q_down = moekit.quantize((w_gate_up, w_down), "nvfp4")
y4 = moekit.fused_experts(x, q_gate_up, q_down, ids, weights)
print(f"{moekit.last_kernel()} differs by {(y4 - y).norm() / y.norm():.0%}")
