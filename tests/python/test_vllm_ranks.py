"""Two processes, which vLLM's own layer joins over Gloo."""

import itertools

import pytest
import torch

from plain_torch import assert_rows_close
from vllm_support import (
    DEVICE,
    EXPERTS,
    HIDDEN,
    INTER,
    TOP_K,
    expected,
    load,
    plain_matrix,
    random_batch,
    random_checkpoint,
    start,
)


def all_gatherv(self, tensors, dim, sizes):
    gathered = [None] * self.world_size
    torch.distributed.all_gather_object(gathered, tensors, self.device_group)
    return [torch.cat(parts, dim) for parts in zip(*gathered, strict=True)]


def reduce_scatterv(self, tensor, dim, sizes):
    torch.distributed.all_reduce(tensor, group=self.device_group)
    return tensor.split(sizes, dim)[self.rank_in_group]


def serve(rank, folder):
    start(rank, 2, folder)
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import destroy_model_parallel, initialize_model_parallel
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    # vLLM has these two only for GPUs.
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
    torch.manual_seed(0)
    tensors, weights = random_checkpoint(plain_matrix)
    batches = [random_batch(5), random_batch(9)]
    for by_data, by_expert in itertools.product((False, True), repeat=2):
        config = VllmConfig()
        config.parallel_config.enable_expert_parallel = by_expert
        if by_data:
            config.parallel_config.data_parallel_size, config.parallel_config.data_parallel_rank = 2, rank
        x, logits = batches[rank * by_data]
        counts = {"num_tokens": len(x), "num_tokens_across_dp": torch.tensor([5, 9])} if by_data else {}
        with set_current_vllm_config(config), torch.no_grad():
            destroy_model_parallel()
            initialize_model_parallel(1 if by_data else 2)
            layer = FusedMoEFactory(EXPERTS, TOP_K, HIDDEN, INTER, params_dtype=x.dtype, prefix="mlp.experts")
            load(layer, tensors)
            assert layer.routed_experts.w2_weight.numel() == weights[1].numel() // 2
            with set_forward_context(None, config, **counts):
                assert_rows_close(layer(x, logits), expected(x, weights, logits))


@pytest.mark.skipif(DEVICE != "cpu", reason="vLLM would give each rank a GPU of its own")
def test_tensor_data_and_expert_parallel_ranks_give_the_whole_layer(tmp_path):
    torch.multiprocessing.spawn(serve, (str(tmp_path),), nprocs=2)
