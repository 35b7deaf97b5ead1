import gc

import pytest
import torch

import moekit
from plain_torch import assert_rows_close, plain_experts, random_layer

pytestmark = pytest.mark.gpu

# About 25 ms, for which a stream is held back while the host runs ahead.
DELAY_CYCLES = 50_000_000


def gpu_layer(tokens, inter=128):
    return random_layer("cuda", torch.bfloat16, tokens, experts=16, top_k=4, hidden=256, inter=inter)


def capture(function, stream=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return graph, result


def run_on_two_streams_at_once(first, second):
    torch.cuda.synchronize()
    streams = (torch.cuda.Stream(), torch.cuda.Stream())
    torch.cuda._sleep(DELAY_CYCLES)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for _ in range(30):
        for stream, work in zip(streams, (first, second), strict=True):
            with torch.cuda.stream(stream):
                work()
    torch.cuda.synchronize()


def test_work_follows_the_current_stream():
    x, w_gate_up, w_down, _, _ = gpu_layer(33)
    logits = torch.randn(33, 16).cuda()
    late_x, late_logits = torch.zeros_like(x), torch.zeros_like(logits)

    def run():
        ids, weights = moekit.route(late_logits, 4)
        return moekit.fused_experts(late_x, w_gate_up, w_down, ids, weights), *moekit.sort_by_expert(ids, 16)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run()  # A first call may wait for the device, which would hide a wrong stream.
        torch.cuda._sleep(DELAY_CYCLES)
        late_x.copy_(x)
        late_logits.copy_(logits)
        results = run()
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, run()))
    assert_rows_close(results[0], plain_experts(x, w_gate_up, w_down, *moekit.route(logits, 4)))


@pytest.mark.parametrize("tokens", [4, 600])
def test_two_streams_run_one_spec_at_once(tokens):
    layers = (gpu_layer(tokens), gpu_layer(tokens))
    results = ([], [])
    run_on_two_streams_at_once(
        lambda: results[0].append(moekit.fused_experts(*layers[0])),
        lambda: results[1].append(moekit.fused_experts(*layers[1])),
    )
    for layer, outputs in zip(layers, results, strict=True):
        assert_rows_close(outputs[0], plain_experts(*layer))
        assert all(torch.equal(y, outputs[0]) for y in outputs)


@pytest.mark.parametrize("tokens", [4, 600])
def test_replay_with_other_routings_and_weights(tokens):
    # No other test has this size, so the plan is first made during capture, on a new stream.
    layer = gpu_layer(tokens, inter=192)
    graph, y = capture(lambda: moekit.fused_experts(*layer), torch.cuda.Stream())
    for lowest, end in [(0, 16), (3, 4), (-1, 0), (-1, 18)]:
        layer.topk_ids.random_(lowest, end)
        layer.w_down.data.copy_(layer.w_down.roll(1, 0))
        graph.replay()
        assert_rows_close(y, plain_experts(*layer))


@pytest.mark.parametrize("tokens", [4, 600])
def test_two_graphs_from_one_stream_replay_at_once(tokens):
    layers = (gpu_layer(tokens), gpu_layer(tokens))
    stream = torch.cuda.Stream()
    expected = [moekit.fused_experts(*layer) for layer in layers]
    mismatches = torch.zeros(2, 1, dtype=torch.int64, device="cuda")

    def count_mismatches(index):
        mismatches[index].add_((moekit.fused_experts(*layers[index]) != expected[index]).sum())

    count_mismatches(0)
    first, _ = capture(lambda: count_mismatches(0), stream)
    second, _ = capture(lambda: count_mismatches(1), stream)
    run_on_two_streams_at_once(first.replay, second.replay)
    assert not mismatches.any()


def test_a_graph_outlives_later_workspaces():
    layer = gpu_layer(4)
    stream = torch.cuda.Stream()
    graph, y = capture(lambda: moekit.fused_experts(*layer), stream)
    with torch.cuda.stream(stream):
        moekit.fused_experts(*gpu_layer(4096))
        canaries = [torch.full((2**power,), 7, dtype=torch.uint8, device="cuda") for power in range(9, 26)]
        graph.replay()
    torch.cuda.synchronize()
    assert_rows_close(y, plain_experts(*layer))
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.parametrize("tokens", [0, 4, 600])
def test_pytorchs_allocator_lends_the_workspace_and_gets_it_back(tokens):
    layer = gpu_layer(tokens)
    workspace_bytes = moekit.explain(*layer).workspace_bytes
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    output_bytes = moekit.fused_experts(*layer).nbytes
    assert torch.cuda.max_memory_allocated() - before >= output_bytes + workspace_bytes
    assert torch.cuda.memory_allocated() == before


def test_a_refused_call_returns_its_workspace():
    x, *others = gpu_layer(600)
    misaligned = torch.nn.functional.pad(x, (1, 0))[:, 1:]
    gc.collect()
    before = torch.cuda.memory_allocated()
    with pytest.raises(NotImplementedError, match="aligned to 16 bytes"):
        moekit.fused_experts(misaligned, *others, tactic="sm80")
    assert torch.cuda.memory_allocated() == before


@torch.no_grad()
def test_a_whole_block_replays():
    moe = moekit.MoE(
        16, 4, 256, 128, shared_inter=256, shared_gated=True, device="cuda", dtype=torch.bfloat16
    )
    x = torch.randn(8, 256, device="cuda", dtype=torch.bfloat16)
    moe(x)  # cuBLAS cannot start during capture.
    graph, y = capture(lambda: moe(x))
    x.normal_()
    graph.replay()
    assert_rows_close(y, moe(x))
