"""Places a block's experts by their recorded load, and trains it for a few steps on the CPU.

torchrun --nproc-per-node 4 examples/expert_parallel.py
"""

from datetime import timedelta

import torch
import torch.distributed as dist

import moekit
from moekit.parallel import AllToAll, Placement, reduce_gradients, shard

EXPERTS, HIDDEN, TOKENS = 64, 128, 256


def record_load(block: moekit.MoE) -> torch.Tensor:
    with moekit.trace.record(block) as trace, torch.no_grad():
        block(torch.randn(4096, HIDDEN))
    return trace.counts()["experts"]


def main() -> None:
    dist.init_process_group("gloo", timeout=timedelta(minutes=2))
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # One seed, so that every rank starts with the same block. The router's bias makes a few experts hot.
    torch.manual_seed(0)
    block = moekit.MoE(EXPERTS, 2, HIDDEN, 64, router_bias=True)
    with torch.no_grad():
        block.router.bias.copy_(-0.7 * (1 + torch.randperm(EXPERTS)).log())

    load, later_load = record_load(block), record_load(block)
    placements = {
        "even": Placement.even(EXPERTS, ranks),
        "from load": Placement.from_load(load, ranks),
        "with replicas": Placement.from_load(load, ranks, replicas=2 * (ranks - 1)),
    }
    if rank == 0:
        print(f"The hottest expert takes {load.max() / load.sum():.0%} of the slots.")
        for name, placement in placements.items():
            print(f"{name}: imbalance {placement.imbalance(later_load):.2f}")

    shard(block, AllToAll(chunks=2), placement=placements["with replicas"])
    optimizer = torch.optim.AdamW(block.parameters())
    torch.manual_seed(1 + rank)
    x = torch.randn(TOKENS, HIDDEN)
    for step in range(3):
        loss = (block(x) - x).square().mean()
        (loss / ranks).backward()
        reduce_gradients(block)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: rank 0's loss is {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
