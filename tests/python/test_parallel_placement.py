import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moekit
from moekit.parallel import Placement
from moekit.parallel._layout import Layout

pytestmark = pytest.mark.usefixtures("one_thread")


def test_the_first_ranks_take_the_experts_that_are_left_over():
    placement = Placement.even(257, 4)
    assert [(ids[0], len(ids)) for ids in placement.held] == [(0, 65), (65, 64), (129, 64), (193, 64)]


def test_a_replica_splits_a_hot_expert():
    load = [90, 10, 10, 10]
    assert Placement.even(4, 2).imbalance(load) == pytest.approx(100 / 60)
    assert Placement.from_load(load, 2, replicas=1).copies == (2, 1, 1, 1)
    assert Placement.from_load(load, 2, replicas=1).imbalance(load) == pytest.approx(65 / 60)


def test_trades_mend_what_dealing_leaves():
    load = [8, 7, 6, 5, 4, 0]
    assert Placement.from_load(load, 2).imbalance(load) == 1


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=24), st.data())
def test_any_load_gets_a_placement_within_the_ranks_room(load, data):
    ranks = data.draw(st.integers(1, len(load)))
    replicas = data.draw(st.integers(0, len(load) * (ranks - 1)))
    placement = Placement.from_load(load, ranks, replicas)
    assert (placement.experts, len(placement.held)) == (len(load), ranks)
    assert sum(placement.copies) == len(load) + replicas
    assert max(map(len, placement.held)) == -(-(len(load) + replicas) // ranks)


@torch.no_grad()
def test_a_placement_from_one_skewed_trace_evens_out_the_next():
    block = moekit.MoE(64, 4, 32, 32, router_bias=True)
    block.router.bias.copy_(-0.5 * (1 + torch.randperm(64)).log())
    traces = []
    for _ in range(2):
        with moekit.trace.record(block) as trace:
            block(torch.randn(4096, 32))
        traces.append(trace)
    load = traces[0].counts()["experts"]
    assert load.tolist() == [(traces[0].ids()["experts"] == expert).sum() for expert in range(64)]

    def busiest_over_mean(placement):
        layout = Layout(placement, 32, 1, 0)
        slots = (layout.seats_of(traces[1].ids()["experts"]) // layout.seats).flatten().bincount()
        measured = slots.max() / slots.float().mean()
        assert measured == pytest.approx(placement.imbalance(traces[1].counts()["experts"]), rel=0.02)
        return measured

    assert busiest_over_mean(Placement.even(64, 8)) > 1.8
    assert 1.4 < busiest_over_mean(Placement.from_load(load, 8)) < 1.8
    assert busiest_over_mean(Placement.from_load(load, 8, replicas=8)) < 1.1


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Placement([[0], []]), "each rank must hold an expert"),
        (lambda: Placement([[0], [2]]), "no rank holds expert 1"),
        (lambda: Placement([[0], [1, 1]]), "rank 1 holds an expert twice"),
        (lambda: Placement([[0, 10**12]]), "outside 0 to 4095"),
        (lambda: Placement.even(2, 3), "got 3 ranks and 2 experts"),
        (lambda: Placement.from_load([1, float("nan")], 2), "finite and not negative"),
        (lambda: Placement.from_load([[1, 2]], 2), r"must be \[experts\]"),
        (lambda: Placement.from_load([1, 2], 2, replicas=3), "replicas must be from 0 to 2"),
        (lambda: Placement.even(4, 2).imbalance([1, 2]), r"load must be \[4\]"),
    ],
)
def test_bad_placements_are_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
