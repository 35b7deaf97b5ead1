"""Each function of `rank` runs in several real processes at once."""

import contextlib
import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import moekit
from moekit import parallel
from moekit.parallel import AllGather, AllToAll, Placement
from parallel_support import HIDDEN, LIMITS, Case, assert_close, assert_gradients_match, match_one_process
from rank_pool import RankPool

LIMIT = LIMITS[torch.float32]
BOTH = [AllGather(), AllToAll(chunks=2)]
FIXED = [AllGather(capacity=12), AllToAll(capacity=12, chunks=2)]
EXCHANGES = [AllGather(), AllToAll(), *FIXED]
REPLICATED = Placement([[0, 4, 1], [2, 0], [8, 3, 0, 4], [5, 6, 7]])
REPLICATED_ON_TWO = Placement([[8, 0, 1, 2, 3], [3, 4, 5, 6, 7, 8]])
CASES = {
    "ep4": Case(),
    "tp4": Case(tp=4),
    "tp2_ep2": Case(tp=2),
    "257_experts": Case(experts=257, top_k=9, inter=32),
    "replicas": Case(placement=REPLICATED),
    "replicas_tp2": Case(tp=2, placement=REPLICATED_ON_TWO),
    "idle_ranks": Case(top_k=2, chosen=[0, 1]),
    "repeated_id": Case(chosen=[8, 8, 2]),
    "no_tokens_anywhere": Case(tp=2, tokens=(0, 0, 0, 0)),
    "latent_norm": Case(tp=2, settings={"latent": 32, "latent_norm_eps": 1e-5, "activation": "relu2"}),
    "identity_experts": Case(tp=2, settings={"identity_experts": 4, "routing": "longcat"}),
    "weight_on_input": Case(tp=2, settings={"weight_on_input": True, "bias": True, "routing": "llama4"}),
    "bf16": Case(tp=2, dtype=torch.bfloat16),
    "fp8": Case(tp=2, inter=384, format="fp8"),
    "lora_on_nvfp4": Case(tp=2, format="nvfp4", lora=True, placement=REPLICATED_ON_TWO),
}


@pytest.fixture(scope="module")
def four():
    with RankPool(4) as pool:
        yield pool


@pytest.mark.parametrize("exchange", BOTH, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_four_processes_match_one(four, name, exchange):
    four.run(match_one_process, CASES[name], exchange)


@pytest.fixture(scope="module")
def eight():
    with RankPool(8) as pool:
        yield pool


@pytest.mark.parametrize("exchange", BOTH, ids=str)
@pytest.mark.parametrize("tp", [1, 2, 4, 8])
def test_eight_processes_match_one_with_257_experts(eight, tp, exchange):
    case = Case(tp=tp, experts=257, top_k=8, inter=32 * tp, tokens=(7, 0, 12, 1, 3, 0, 5, 2))
    eight.run(match_one_process, case, exchange)


@pytest.mark.parametrize("exchange", [*FIXED, AllToAll()], ids=str)
@pytest.mark.parametrize("name", ["tp4", "replicas", "idle_ranks", "no_tokens_anywhere"])
def test_the_other_modes_of_each_exchange_match_too(four, name, exchange):
    four.run(match_one_process, CASES[name], exchange)


def train(rank, exchange, reentrant):
    case = Case(tp=2, placement=REPLICATED_ON_TWO)
    whole = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), case.block(), nn.LayerNorm(HIDDEN), case.block())
    model = case.sharded(whole, exchange)
    optimizers = [torch.optim.SGD(module.parameters(), 0.01) for module in (whole, model)]
    for _step in range(3):
        for _micro_batch in range(2):
            x, own = case.batch()
            whole(x).square().sum().backward()
            y = checkpoint(model[1:], model[0](x[own]), use_reentrant=reentrant)
            y.square_().sum().backward()
        with mock.patch.object(parallel._parameters, "_BUCKET_VALUES", 10000):
            parallel.reduce_gradients(model)
        assert_gradients_match(model, whole, 5 * LIMIT)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    gathered = parallel.gather_parameters(model)
    assert list(gathered) == [name for name, _ in whole.named_parameters()]
    for name, parameter in whole.named_parameters():
        assert_close(name, gathered[name], parameter, LIMIT)


@pytest.mark.parametrize(("exchange", "reentrant"), [(BOTH[0], True), (BOTH[1], False)], ids=str)
def test_training_with_accumulation_and_checkpoints_follows_one_process(four, exchange, reentrant):
    four.run(train, exchange, reentrant)


def reduce_in_both_types(rank):
    model = Case(placement=REPLICATED).sharded(Case().block(), AllToAll())
    sums = []
    for dtype in (torch.float32, torch.bfloat16):
        for parameter in (model.router.weight, model.experts.w_down):
            parameter.grad = torch.full_like(parameter, 1 + 2**-10)
        parallel.reduce_gradients(model, dtype)
        sums.append((model.router.weight.grad[0, 0].item(), model.experts.w_down.grad[:, 0, 0].tolist()))
    assert model.experts.w_gate_up.grad is None
    with pytest.raises(ValueError, match="must be fp32 or bf16"):
        parallel.reduce_gradients(model, torch.float16)
    return sums


def test_gradients_are_summed_over_their_copies_in_the_type_asked_for(four):
    one = 1 + 2**-10
    assert four.run(reduce_in_both_types)[0] == [(4 * one, [3 * one, 2 * one, one]), (4, [3, 2, one])]


def sum_outputs_in(rank, dtype):
    case = Case(dtype=torch.bfloat16)
    with mock.patch.object(parallel._ranks, "_reduce_scatter", wraps=parallel._ranks._reduce_scatter) as spy:
        match_one_process(rank, case, AllGather(reduce_dtype=dtype))
    return {call.args[0].dtype for call in spy.call_args_list if call.args[0].shape[1] == HIDDEN}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_all_gather_sums_in_the_type_asked_for(four, dtype):
    assert four.run(sum_outputs_in, dtype) == [{dtype}] * 4


def messages(rank, exchange):
    """The rows for each rank, and the bytes of a row, of each message; and where the experts ran."""
    model = Case().sharded(Case().block(), exchange)
    # Ranks 0, 1 and 3 hold experts 0 to 2, 3 and 4, and 7 and 8.
    ids = torch.tensor([[0, 1, 2], [0, 3, 4], [1, 4, 8], [2, 1, 0]])
    events = []
    swap, partial_sum = dist.all_to_all_single, model.experts.partial_sum

    def recording_swap(arriving, rows, received, sent, *arguments, **options):
        events.append((sent, rows[:1].nbytes) if rows.shape[1] != 6 else "slots")
        return swap(arriving, rows, received, sent, *arguments, **options)

    model.experts.partial_sum = lambda *a, **k: events.append("experts") or partial_sum(*a, **k)
    with mock.patch.object(dist, "all_to_all_single", recording_swap):
        model(torch.randn(4, HIDDEN), topk_ids=ids)
    return [event for event in events if event != "slots"]


def test_a_token_is_sent_once_to_each_of_its_ranks(four):
    assert four.run(messages, AllToAll())[0] == [([4, 2, 0, 1], 256), "experts", ([4, 4, 4, 4], 256)]
    assert four.run(messages, AllToAll(fp8=True))[0][0] == ([4, 2, 0, 1], 128 + 4)


def test_the_next_chunk_is_under_way_before_the_experts_run(four):
    first, second, back = ([2, 1, 0, 0], 256), ([2, 1, 0, 1], 256), ([2, 2, 2, 2], 256)
    assert four.run(messages, AllToAll(chunks=2))[0] == [first, second, "experts", back, "experts", back]


def send_in_fp8(rank, exchange, device="cpu"):
    case = Case(tp=min(2, dist.get_world_size()))
    whole = moekit.MoE(9, 3, 200, 64, device=device)
    model = case.sharded(whole, exchange)
    x = torch.randn(case.tokens[rank], 200, device=device) * torch.logspace(-2, 1, 200, device=device)
    x[:1] = 0
    scales = [block.abs().amax(1, keepdim=True).clamp(min=1e-20) / 448 for block in x.split(128, 1)]
    blocks = zip(x.split(128, 1), scales, strict=True)
    rounded = torch.cat([(block / s).to(torch.float8_e4m3fn).float() * s for block, s in blocks], 1)
    routing = moekit.route(torch.randn(len(x), 9, device=device), 3)
    y, expected = (
        model.experts(x.requires_grad_(), *routing),
        whole.experts(rounded.requires_grad_(), *routing),
    )
    assert_close("y", y, expected, LIMIT)
    assert len(x) < 2 or not torch.allclose(y, whole.experts(x, *routing), rtol=1e-3)
    (y.sum() + expected.sum()).backward()
    assert_close("the gradient of x", x.grad, rounded.grad, LIMIT)


@pytest.mark.parametrize("exchange", [AllToAll(fp8=True), AllToAll(fp8=True, chunks=3, capacity=12)], ids=str)
def test_fp8_dispatch_only_rounds_the_tokens(four, exchange):
    four.run(send_in_fp8, exchange)


def read_nothing_on_the_host(rank, exchange):
    model = Case().sharded(Case().block(), exchange)
    x = torch.randn(3 + rank, HIDDEN, requires_grad=True)
    reads = ("tolist", "item", "nonzero", "__bool__", "__int__", "__index__")
    with mock.patch.multiple(torch.Tensor, **dict.fromkeys(reads, mock.Mock(side_effect=AssertionError))):
        model(x).sum().backward()
    assert x.grad.any()


@pytest.mark.parametrize("exchange", FIXED, ids=str)
def test_a_fixed_capacity_reads_no_tensor_on_the_host(four, exchange):
    four.run(read_nothing_on_the_host, exchange)


def overflow(rank):
    whole = Case().block()
    model = Case().sharded(whole, AllToAll(capacity=2))
    x, ids = torch.randn(5, HIDDEN), torch.tensor([[0, 1, 2], [0, 3, 4], [1, 5, 6], [7, 8, 3], [5, 6, 7]])
    y, fits = model(x, topk_ids=ids), [0, 1, 3, 4]
    assert y[2].isnan().all()
    assert_close("y", y[fits], whole(x, topk_ids=ids)[fits], LIMIT)
    with pytest.raises(ValueError, match="has 5 tokens, and the capacity is 4"):
        Case().sharded(whole, AllGather(capacity=4))(x)


def test_a_token_past_the_capacity_is_never_dropped_quietly(four):
    four.run(overflow)


def bad_row_and_padding(rank, exchange):
    whole = Case().block()
    model = Case(tp=2).sharded(whole, exchange)
    x, mask = torch.randn(2, 3, HIDDEN), torch.tensor([[1, 1, 0], [1, 1, 1]])
    x[0, 2] = x[1, rank % 3] = torch.nan
    y, expected = model(x, token_mask=mask), whole(x, token_mask=mask)
    assert y.isnan().any(2).sum() == 1
    assert_close("y", y.nan_to_num(), expected.nan_to_num(), LIMIT)


@pytest.mark.parametrize("exchange", EXCHANGES, ids=str)
def test_padding_and_a_bad_row_stay_in_their_rows(four, exchange):
    four.run(bad_row_and_padding, exchange)


def use_two_groups(rank):
    group = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
    torch.manual_seed(rank % 2)
    model = nn.Sequential(Case().block(), Case().block())
    x = torch.randn(4, 5, HIDDEN)[rank]
    expected = model(x)
    placement = {"0.experts": REPLICATED_ON_TWO, "1.experts": Placement.even(9, 2)}
    assert parallel.shard(model, AllToAll(), placement=placement, group=group) == 2
    with moekit.trace.record(model) as trace:
        assert_close("y", model(x), expected, LIMIT)
    assert {name: (len(c), c.sum()) for name, c in trace.counts().items()} == dict.fromkeys(
        placement, (9, 15)
    )
    return [len(block.experts.w_down) for block in model]


def test_groups_and_layers_have_their_own_shards(four):
    assert four.run(use_two_groups) == [[5, 5], [5, 5], [6, 4], [6, 4]]


def disagree(rank):
    def refused(cause, block, exchange=BOTH[0], **options):
        with pytest.raises(ValueError, match=f"shard: the ranks disagree on {cause}.* and rank 2 has"):
            parallel.shard(block, exchange, **options)

    odd = rank == 2
    refused("top_k", Case(top_k=3 - odd).block())
    refused("experts.w_gate_up", Case(inter=160 + odd).block())
    refused("router.weight", Case(dtype=torch.bfloat16 if odd else torch.float32).block())
    refused("experts", Case(settings={"activation": "geglu" if odd else "swiglu"}).block())
    refused("experts.quantized", Case(format="mxfp4" if odd else "nvfp4").block())
    refused("tp", Case().block(), tp=3 if odd else 2)
    refused("the exchange", Case().block(), AllToAll(chunks=1 + odd))
    refused("the placement", Case().block(), placement=REPLICATED if odd else None)
    refused("top_k", nn.Linear(1, 1) if odd else Case().block())

    for exchange in BOTH:
        model = Case().sharded(nn.Sequential(Case().block(), Case().block()), exchange)
        x = torch.randn(3, HIDDEN)
        with pytest.raises(ValueError, match="disagree on the layer to run"):
            model[odd](x)
        with pytest.raises(ValueError, match="disagree on whether x needs a gradient"):
            model(x.clone().requires_grad_(odd))
        with pytest.raises(ValueError, match="disagree on dtype"):
            parallel.reduce_gradients(model, torch.bfloat16 if odd else torch.float32)
        assert model(x).isfinite().all()


def test_ranks_that_disagree_all_get_the_error(four):
    four.run(disagree)


def refuse_bad_arguments(rank):
    model = nn.Sequential(Case().block(), Case(inter=64).block())
    for options, cause in [
        ({"tp": 3}, "tp must divide the group's 4 ranks, got 3"),
        ({"tp": 4}, "1.experts: inter is cut at multiples of 32, so 64 allows a tp of 2, got 4"),
        ({"placement": REPLICATED_ON_TWO}, "must put 9 experts on 4 ranks, got 9 on 2"),
        ({"placement": {"0.experts": REPLICATED}}, "placement must have the keys"),
        ({"placement": [[0]]}, "must be a Placement, got a list"),
        ({"exchange": "all_to_all"}, "must be an AllGather or an AllToAll"),
    ]:
        with pytest.raises(ValueError, match=cause):
            parallel.shard(model, **{"exchange": AllGather()} | options)
    with pytest.raises(ValueError, match="has no sharded experts"):
        parallel.reduce_gradients(model)
    with pytest.raises(ValueError, match="got 4 ranks and 3 experts"):
        parallel.shard(Case(experts=3).block(), AllGather())
    with pytest.raises(NotImplementedError, match="batch-invariant"):
        parallel.shard(Case(settings={"batch_invariant": True}).block(), AllGather())
    parallel.shard(model, AllGather())
    with pytest.raises(ValueError, match="sharded already"):
        parallel.shard(model, AllGather())
    with pytest.raises(ValueError, match="is sharded; add or load adapters before"):
        moekit.add_lora(model, rank=2)


def test_bad_arguments_are_refused_and_change_nothing(four):
    four.run(refuse_bad_arguments)
    with pytest.raises(ValueError, match="init_process_group first"):
        parallel.shard(Case().block(), AllGather())
    for make in (lambda: AllToAll(chunks=0), lambda: AllToAll(capacity=1.5), lambda: AllGather(capacity=0)):
        with pytest.raises(ValueError, match="must be an integer from 1 to"):
            make()
    with pytest.raises(ValueError, match="must be fp32 or bf16"):
        AllGather(reduce_dtype=torch.int8)


def lose_the_last_rank(rank, exchange, how):
    group = dist.new_group()
    model = Case().block()
    parallel.shard(model, exchange, group=group)
    y = model(torch.randn(5, HIDDEN))
    dist.barrier()
    # The last rank goes only once the others have left the barrier. Its answers may be lost with it.
    if rank == 2:
        for other in (0, 1):
            dist.recv(torch.empty(1), other)
        os.kill(os.getpid(), how)
    with contextlib.suppress(RuntimeError):
        dist.send(torch.empty(1), 2)
    # Only now, so that a busy machine cannot time the start out.
    group.set_timeout(timedelta(seconds=2))
    began = time.monotonic()
    with pytest.raises(RuntimeError):
        y.sum().backward()
    return time.monotonic() - began


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "stalls"])
@pytest.mark.parametrize("exchange", BOTH, ids=str)
def test_a_lost_rank_is_an_error_on_the_others(exchange, how):
    with RankPool(3) as pool:
        assert max(pool.run(lose_the_last_rank, exchange, how, answering=2)) < 60


@pytest.fixture(scope="module", params=[(2, "gloo"), (1, "nccl")], ids=["two_on_gloo", "one_on_nccl"])
def on_one_gpu(request):
    with RankPool(*request.param, gpu=True) as pool:
        yield pool


@pytest.mark.gpu
@pytest.mark.parametrize("exchange", EXCHANGES, ids=str)
def test_processes_on_a_gpu_match_one(on_one_gpu, exchange):
    size = on_one_gpu.size
    for case in (
        Case(tokens=(7, 0)),
        Case(tokens=(12, 5), tp=size, dtype=torch.bfloat16),
        Case(tokens=(12, 5), dtype=torch.bfloat16, placement=REPLICATED_ON_TWO if size == 2 else None),
        Case(tokens=(12, 5), tp=size, dtype=torch.bfloat16, inter=256, format="mxfp4", lora=True),
    ):
        on_one_gpu.run(match_one_process, case, exchange, "cuda")


@pytest.mark.gpu
def test_fp8_dispatch_on_a_gpu(on_one_gpu):
    on_one_gpu.run(send_in_fp8, AllToAll(fp8=True, chunks=2), "cuda")


def never_wait_for_the_gpu(rank, exchange):
    case = Case(dtype=torch.bfloat16)
    model = case.sharded(case.block("cuda"), exchange)
    x = case.batch("cuda")[0].requires_grad_()
    expected = model(x)
    torch.cuda.set_sync_debug_mode("error")
    y = model(x)
    y.sum().backward()
    torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("exchange", [*FIXED, AllToAll(capacity=12, fp8=True)], ids=str)
def test_a_fixed_capacity_never_waits_for_the_gpu(on_one_gpu, exchange):
    if on_one_gpu.backend == "gloo":
        pytest.skip("Gloo copies through the host")
    on_one_gpu.run(never_wait_for_the_gpu, exchange)
