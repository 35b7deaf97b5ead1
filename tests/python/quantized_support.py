"""A one-layer Qwen2-MoE checkpoint whose matrices a test stores as it likes, and the layer's formula."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from run_support import ERROR_LIMITS, try_layer, worst_row_error

EXPERTS = 4
TOKENS = 19
BLOCK = "model.layers.0.mlp."
# With activations that the formula quantises alike: a value near a tie may round the other way.
QUANTIZED_INPUT_LIMIT = 2e-2


class Layer:
    """The default `inter` ends within a block of 64 or 128."""

    def __init__(self, hidden=256, inter=160, shared=128, dtype=torch.float32):
        self.dtype = dtype
        self.config = {
            "model_type": "qwen2_moe",
            "dtype": str(dtype).removeprefix("torch."),
            "num_hidden_layers": 1,
            "hidden_size": hidden,
            "hidden_act": "silu",
            "num_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": inter,
            "shared_expert_intermediate_size": shared,
        }
        mlps = {f"{BLOCK}experts.{expert}": inter for expert in range(EXPERTS)}
        mlps[f"{BLOCK}shared_expert"] = shared
        # By module: outputs and inputs.
        self.shapes = {
            f"{mlp}.{name}_proj": (hidden, width) if name == "down" else (width, hidden)
            for mlp, width in mlps.items()
            for name in ("gate", "up", "down")
        }
        self.x = torch.randn(TOKENS, hidden).to(dtype)
        self.tensors = {}
        # By module: the function that it computes, in fp32.
        self.linears = {}
        self.store_plain(f"{BLOCK}gate", torch.randn(EXPERTS, hidden) / hidden**0.5)
        self.store_plain(f"{BLOCK}shared_expert_gate", torch.randn(1, hidden) / hidden**0.5)
        for module, shape in self.shapes.items():
            self.store_plain(module, torch.randn(shape) / shape[1] ** 0.5)

    def weight(self, module):
        return self.tensors[f"{module}.weight"]

    def store(self, module, tensors, weight, quantize_input=lambda x: x):
        """`tensors` replace the module's, and stand for `weight`."""
        kept = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(f"{module}.")}
        self.tensors = kept | {f"{module}.{name}": tensor for name, tensor in tensors.items()}
        self.linears[module] = lambda x: quantize_input(x) @ weight.float().T

    def store_plain(self, module, weight):
        self.store(module, {"weight": weight.to(self.dtype)}, weight.to(self.dtype))

    def save(self, folder, quantization=None):
        settings = {} if quantization is None else {"quantization_config": quantization}
        (folder / "config.json").write_text(json.dumps(self.config | settings))
        save_tensors(folder, self.tensors)

    @torch.no_grad()
    def output(self):
        x = self.x.float()

        def mlp(name):
            gate, up, down = (self.linears[f"{BLOCK}{name}.{part}_proj"] for part in ("gate", "up", "down"))
            return down(torch.nn.functional.silu(gate(x)) * up(x))

        weights, ids = self.linears[f"{BLOCK}gate"](x).softmax(-1).topk(2)
        shares = torch.zeros(TOKENS, EXPERTS).scatter(1, ids, weights)
        y = self.linears[f"{BLOCK}shared_expert_gate"](x).sigmoid() * mlp("shared_expert")
        return y + sum(shares[:, expert, None] * mlp(f"experts.{expert}") for expert in range(EXPERTS))

    def check(self, folder, *options, device="cpu"):
        """Runs the saved checkpoint against the formula. Returns what the program printed."""
        printed, y = run(folder, 0, self.x, *options, device=device)
        assert y.dtype == self.dtype
        plain_inputs = all(formats[1] == "plain" for formats in formats_in(printed).values())
        limit = ERROR_LIMITS[self.dtype] if plain_inputs else QUANTIZED_INPUT_LIMIT
        assert worst_row_error(y, self.output()) < limit
        return printed

    def refusal(self, folder, *options):
        result = try_layer(folder, 0, {"hidden_states": self.x}, *options)
        assert result.returncode == 2, result.stdout + result.stderr
        return result.stderr


def save_tensors(folder, tensors):
    copies = {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors")


def run(folder, layer, x, *options, device="cpu"):
    """What the program printed, and its output."""
    result = try_layer(folder, layer, {"hidden_states": x}, *options, device=device)
    assert result.returncode == 0, result.stderr
    return result.stdout, load_file(folder / "y.safetensors")["hidden_states"].clone()


def formats_in(printed):
    """As {"experts": ("fp8", "fp8_block"), "shared": ("bf16", "plain")}."""
    lines = re.findall(r"^(\w+) +kernel .+, format (\w+), input format (\w+), activation ", printed, re.M)
    return {part: (weights, inputs) for part, weights, inputs in lines}
