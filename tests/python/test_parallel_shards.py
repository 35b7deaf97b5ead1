"""Every rank's shard, made in one process."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import moekit
from moekit.parallel import Placement
from moekit.parallel._experts_shard import ExpertsShard
from moekit.parallel._layout import Layout
from parallel_support import assert_close, bytes_touched
from plain_torch import ERROR_LIMITS

pytestmark = pytest.mark.usefixtures("one_thread")

HIDDEN = 128
FORMATS = [None, "fp8", "fp8_tensor", "fp8_channel", "mxfp8", "mxfp4", "nvfp4", "int8", "int4"]


def make_block(device, format=None, experts=3, inter=384, dtype=torch.bfloat16, **options):
    block = moekit.MoE(experts, 2, HIDDEN, inter, bias=True, device=device, dtype=dtype)
    return block.quantize(format, zero_points=format == "int4", **options) if format else block


def shards_of(block, tp, ep):
    experts, _, _, inter = block.experts.sizes
    placement = Placement.even(experts, ep)
    return [ExpertsShard(block.experts, Layout(placement, inter, tp, rank)) for rank in range(tp * ep)]


@torch.no_grad()
def assert_sum_to_whole(shards, block, tokens=40):
    like = block.router.weight
    x = torch.randn(tokens, HIDDEN).to(like)
    ids, weights = moekit.route(torch.randn(tokens, len(like), device=like.device), 2)
    total = sum(shard.partial_sum(x, shard.layout.seats_of(ids), weights).float() for shard in shards)
    assert_close("the sum", total, block.experts(x, ids, weights).float(), ERROR_LIMITS[like.dtype])


@pytest.mark.parametrize(("tp", "ep"), [(2, 1), (4, 1), (8, 1), (1, 2), (1, 4), (1, 8), (2, 4), (4, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shards_of_257_experts_sum_to_the_whole(device, dtype, tp, ep):
    block = make_block(device, experts=257, inter=32 * tp + 8, dtype=dtype)
    shards = shards_of(block, tp, ep)
    assert_sum_to_whole(shards, block, tokens=300)
    held = sum(shard.w_down.untyped_storage().nbytes() for shard in shards)
    assert held == block.experts.w_down.nbytes


@pytest.mark.parametrize(("tp", "ep"), [(1, 2), (2, 2), (8, 1)])
@pytest.mark.parametrize("format", FORMATS[1:])
def test_quantised_shards_keep_their_values_when_a_block_is_cut(device, format, tp, ep):
    block = make_block(device, format)
    shards = shards_of(block, tp, ep)
    assert_sum_to_whole(shards, block)
    for name, dim in (("gate", 1), ("up", 1), ("down", 2)):
        parts = [getattr(shard.quantized, name).dequantize() for shard in shards]
        joined = torch.cat([torch.cat(parts[first : first + tp], dim) for first in range(0, tp * ep, tp)])
        assert torch.equal(joined, getattr(block.experts.quantized, name).dequantize())


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_gate_and_up_quantised_as_one_matrix_are_cut_apart(device, format):
    block = make_block(device, inter=192)
    block.set_experts(*(moekit.quantize(w, format) for w in (block.experts.w_gate_up, block.experts.w_down)))
    shards = shards_of(block, 2, 2)
    assert_sum_to_whole(shards, block)
    for shard in shards:
        shard.load_state_dict(block.experts.state_dict())
    assert_sum_to_whole(shards, block)


def test_input_transforms_follow_their_experts_and_columns(device):
    order = torch.stack([torch.randperm(HIDDEN) for _ in range(3)])
    first = moekit.InputTransform(order=order, device=device)
    second = moekit.InputTransform(pre_scale=torch.rand(384) + 0.5, device=device)
    block = make_block(device, "int4", gate_up_input=first, down_input=second)
    assert_sum_to_whole(shards_of(block, 2, 2), block)

    block = make_block(
        device, "int4", down_input=moekit.InputTransform(order=torch.randperm(384), device=device)
    )
    assert_sum_to_whole(shards_of(block, 1, 2), block)
    with pytest.raises(NotImplementedError, match="so tp must be 1"):
        shards_of(block, 2, 1)


def test_quantised_inputs_match_when_no_block_of_them_is_cut(device):
    block = make_block(device, "fp8", input_format="fp8_block")
    assert_sum_to_whole(shards_of(block, 3, 2), block)


@pytest.mark.parametrize("format", FORMATS)
def test_a_shard_made_on_meta_loads_its_part_of_a_whole_file(device, format, tmp_path):
    block = make_block(device, format)
    save_file(block.experts.state_dict(), tmp_path / "whole")
    shards = shards_of(make_block("meta", format), 2, 2)
    for shard in shards:
        shard.to_empty(device=device).load_state_dict(load_file(tmp_path / "whole"))
    assert_sum_to_whole(shards, block)


@pytest.mark.parametrize("format", [None, "fp8", "int4"])
def test_a_shard_leaves_the_rest_of_the_file_unread(format, tmp_path):
    whole = make_block("meta", format, experts=16, inter=16384)
    shard = shards_of(whole, 1, 8)[3].to_empty(device="cpu")
    noise = {name: torch.empty_like(t, device="cpu") for name, t in whole.experts.state_dict().items()}
    save_file(noise, path := tmp_path / "whole")
    state = load_file(path)
    shard.load_state_dict(state)
    # An eighth, and the pages around it that Linux maps unasked.
    assert path.stat().st_size / 10 < bytes_touched(path) < path.stat().st_size / 2


def test_a_shard_loads_its_own_state_and_no_other():
    block = make_block("cpu", "fp8")
    saved, shards = (
        [shard.state_dict() for shard in shards_of(block, 2, 1)],
        shards_of(make_block("cpu", "fp8"), 2, 1),
    )
    for shard, state in zip(shards, saved, strict=True):
        shard.load_state_dict(state)
    with pytest.raises(ValueError, match=r"holds inter \[0, 192\] .* state dict holds inter \[192, 384\]"):
        shards[0].load_state_dict(saved[1])
    with pytest.raises(ValueError, match=r"must be the whole layer's \[3, 768\], got \[4, 768\]"):
        shards[0].load_state_dict(make_block("cpu", "fp8", experts=4).experts.state_dict())
    assert_sum_to_whole(shards, block)


def test_shards_reset_from_one_seed_are_parts_of_one_layer():
    block = make_block("cpu")
    (whole,), shards = shards_of(block, 1, 1), shards_of(make_block("meta"), 2, 2)
    for shard in (whole, *shards):
        torch.manual_seed(1)
        shard.to_empty(device="cpu").reset_parameters()
    assert whole.w_down.float().std().item() == pytest.approx(block.experts.w_down.float().std().item(), 0.05)
    assert not torch.equal(whole.w_down[0], whole.w_down[2])
    block.experts.load_state_dict(dict(whole.named_parameters()))
    assert_sum_to_whole(shards, block)
