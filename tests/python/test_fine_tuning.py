"""Whole models: gradients and loss curves against transformers' own experts, and FSDP."""

import copy

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import moekit
from plain_training import assert_gradients_close, trained_gradients
from tiny_models import FP32_LOGIT_ERROR, VOCAB, tiny_model, token_ids

pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("ignore::UserWarning:peft")]

STEPS = 200


def loss_of(model, ids):
    ids = ids.to(model.device)
    return model(input_ids=ids, labels=ids, use_cache=False).loss


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "nemotron_h", "llama4", "longcat_flash", "step3p7"])
def test_every_parameter_has_the_built_in_gradient(name, device, layers_run):
    theirs = tiny_model(name).to(device)
    ours = copy.deepcopy(theirs)
    moekit.patch(ours)
    for model in (theirs, ours):
        loss_of(model, token_ids(24)).backward()
    assert layers_run
    assert_gradients_close(trained_gradients(ours), trained_gradients(theirs), 10 * FP32_LOGIT_ERROR)


def small_model(device):
    return tiny_model(
        "qwen3_moe", num_hidden_layers=1, decoder_sparse_step=1, num_experts=4, num_experts_per_tok=2
    ).to(device)


def loss_curve(model):
    """Learns to count in steps of 7. Each point is the mean of 20 steps."""
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 3e-3)
    starts = torch.randint(VOCAB, (STEPS, 4, 1), generator=torch.Generator().manual_seed(2))
    losses = []
    for start in starts:
        loss = loss_of(model, (start + 7 * torch.arange(12)) % VOCAB)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).view(-1, 20).mean(1).cpu()


def assert_same_curve(ours, theirs):
    assert theirs[-1] < theirs[0] / 2
    # Last bits differ, and may now and then change a token's experts.
    torch.testing.assert_close(ours, theirs, rtol=0.005, atol=0)


def test_full_fine_tuning_follows_the_built_in_curve(device):
    ours = small_model(device)
    assert moekit.patch(ours) == 1
    assert_same_curve(loss_curve(ours), loss_curve(small_model(device)))


def test_lora_follows_the_curve_of_peft(device, tmp_path):
    peft = pytest.importorskip("peft", minversion="0.19.1")
    ours = small_model(device)
    moekit.add_lora(ours, 16, 32, moe_rank_scaling=True)
    moekit.save_lora(ours, tmp_path)
    theirs = peft.PeftModel.from_pretrained(small_model(device), tmp_path, is_trainable=True)
    assert_same_curve(loss_curve(ours), loss_curve(theirs))


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4", "int4"])
def test_adapters_learn_over_quantised_experts(format, device):
    moe = moekit.MoE(4, 2, 128, 128, device=device, dtype=torch.bfloat16).quantize(format)
    moekit.add_lora(moe, 8, dtype=torch.float32)
    x, target = torch.randn(2, 16, 128).to(device, torch.bfloat16)
    optimizer = torch.optim.Adam([weight for weight in moe.parameters() if weight.requires_grad], 1e-2)
    losses = []
    for _ in range(25):
        losses.append((moe(x) - target).float().square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4


@pytest.fixture
def mesh(device):
    """Of this process alone. FSDP still frees the whole weights after each pass, and gathers them again."""
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.init_device_mesh(device, (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("adapted", [False, True])
def test_fsdp_gives_the_same_gradients(adapted, device, mesh, tmp_path):
    sharded = torch.nn.Sequential(*(moekit.MoE(4, 2, 64, 32, bias=True, device=device) for _ in range(2)))
    if adapted:
        moekit.add_lora(sharded, 4)
    whole = copy.deepcopy(sharded).bfloat16()
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    x = torch.randn(20, 64).to(device, torch.bfloat16)
    for model in (sharded, whole):
        model(x).square().sum().backward()
    gathered = {name: gradient.full_tensor() for name, gradient in trained_gradients(sharded).items()}
    assert_gradients_close(gathered, trained_gradients(whole), 0)
    if adapted:
        moekit.save_lora(sharded, tmp_path)
        assert moekit.load_lora(whole, tmp_path) == 2
