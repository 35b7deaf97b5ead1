"""Compares a sharded model, on each rank, with the whole model run on all the ranks' tokens."""

import copy
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import moekit
from moekit import parallel
from moekit.parallel._dispatch import dispatch_of

HIDDEN = 64
# Ranks round their terms before these are summed.
LIMITS = {torch.float32: 2e-5, torch.bfloat16: 3e-2}
EVERYTHING = {"bias": True, "shared_inter": 32, "shared_gated": True, "scale": 2.5, "router_bias": True}


@dataclass
class Case:
    tp: int = 1
    experts: int = 9
    top_k: int = 3
    inter: int = 160
    settings: dict = field(default_factory=lambda: EVERYTHING)
    tokens: tuple = (7, 0, 12, 1)
    placement: object = None
    dtype: torch.dtype = torch.float32
    format: str | None = None
    lora: bool = False
    chosen: list | None = None
    """The experts that every token is made to take."""

    def block(self, device="cpu"):
        block = moekit.MoE(
            self.experts, self.top_k, HIDDEN, self.inter, **self.settings, device=device, dtype=self.dtype
        )
        if self.format:
            block.quantize(self.format)
        if self.lora:
            moekit.add_lora(block, rank=4)
            for factors in (block.experts.gate_up_lora, block.experts.down_lora):
                nn.init.normal_(factors.lora_b, std=0.1)
        return block

    def batch(self, device="cpu"):
        """All the ranks' tokens, and this rank's place among them."""
        tokens, rank = self.tokens[: dist.get_world_size()], dist.get_rank()
        x = torch.randn(sum(tokens), HIDDEN).to(device, self.dtype)
        return x, slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))

    def sharded(self, whole, exchange):
        model = copy.deepcopy(whole)
        assert parallel.shard(model, exchange, tp=self.tp, placement=self.placement) >= 1
        return model


def assert_close(name, got, expected, limit):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
    error, size = (got.float() - expected.float()).norm(), expected.float().norm()
    assert error <= limit * size, f"{name} is off by {error / size:.3g}"


def bytes_touched(path):
    """Of a file that this process has mapped."""
    maps = Path("/proc/self/smaps").read_text()
    return 1024 * sum(map(int, re.findall(rf"{re.escape(str(path))}$.*?^Rss: *(\d+)", maps, re.M | re.S)))


def assert_gradients_match(model, whole, limit):
    """On every rank, so every copy of a parameter is checked."""
    for name, parameter in model.named_parameters():
        expected = whole.get_parameter(name).grad
        if expected is None:
            assert parameter.grad is None, name
            continue
        block, is_expert, leaf = name.partition("experts.")
        dispatch = is_expert and dispatch_of(dict(model.named_modules()).get(block + "experts", model))
        if dispatch and leaf in dispatch.part.cuts:
            expected = dispatch.part.cuts[leaf].take(expected, dispatch.part.layout.held)
        assert_close(name, parameter.grad, expected, limit)


def match_one_process(_rank, case, exchange, device="cpu"):
    whole = case.block(device)
    model = case.sharded(whole, exchange)
    x, own = case.batch(device)
    upstream = torch.randn_like(x)
    ids = case.chosen and torch.tensor(case.chosen, device=device).expand(len(x), -1)
    own_x, own_ids = x[own].clone().requires_grad_(), case.chosen and ids[own]
    limit = LIMITS[case.dtype]

    expected = whole(x.requires_grad_(), topk_ids=ids)
    expected.backward(upstream)
    with torch.no_grad():
        assert_close("y in inference", model(own_x, topk_ids=own_ids), expected[own], limit)
    y = model(own_x, topk_ids=own_ids)
    y.backward(upstream[own])
    assert all(p.grad is not None for p in model.experts.parameters() if p.dim() == 3 and p.requires_grad)
    parallel.reduce_gradients(model)

    assert_close("y", y, expected[own], limit)
    assert_close("the gradient of x", own_x.grad, x.grad[own], limit)
    assert_gradients_match(model, whole, limit)
