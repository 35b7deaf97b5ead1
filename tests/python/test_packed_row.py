"""Packed rows: their tensors, and the models that take them."""

import copy
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import masking_utils

import moekit
from moekit import PackedRow
from moekit._transformers.packing import CHECKED
from tiny_models import FAMILIES, FP32_LOGIT_ERROR, VOCAB, tiny_model, token_ids

pytestmark = pytest.mark.usefixtures("one_thread")

LENGTHS = [7, 1, 12, 5]
ROOMS = [8, 4, 12, 8]
TOKENS = 35
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 8}
CHUNKS_BY_DOCUMENT = hasattr(masking_utils, "remap_positions_for_packed_sequence")
# Windows and chunks are shorter than a document.
CHANGES = {
    "nemotron_h": MAMBA | {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
    "gpt_oss": {"sliding_window": 4},
    "llama4": {"attention_chunk_size": 5 if CHUNKS_BY_DOCUMENT else TOKENS},
}
HYBRIDS = {"qwen3_next", "qwen3_5_moe", "kimi_linear", "nemotron_h"}
REFUSED = {"deepseek_v4", "deepseek_v4_hash", "minimax_m3"}


def offsets(lengths):
    return [0, *accumulate(lengths)]


def padded_row(device="cpu"):
    return PackedRow(offsets(LENGTHS), TOKENS, cu_seqlens_padded=offsets(ROOMS), device=device)


def trainable(name, device="cpu"):
    model = tiny_model(name, **CHANGES.get(name, {})).to(device)
    moekit.patch(model)
    # Phi's router is random in training.
    return model.train(name != "phimoe")


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: tensor.grad for name, tensor in model.named_parameters() if tensor.grad is not None}


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        # A gradient that cancels to nothing, such as a key bias's, keeps the rounding of its terms.
        assert (actual[name] - gradient).norm() <= FP32_LOGIT_ERROR * (gradient.norm() + largest / 100), name


def summed_loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:], reduction="sum")


@given(
    documents=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 3)), min_size=1, max_size=6),
    tail=st.integers(0, 4),
)
def test_the_tensors_describe_each_token(device, documents, tail):
    spans = [(length, length + padding) for length, padding in documents] + [(0, tail)]
    tokens = [(index, at, at < length) for index, (length, room) in enumerate(spans) for at in range(room)]
    if not tokens:
        return
    real, stored = (torch.tensor(offsets(part), device=device) for part in zip(*spans[:-1], strict=True))
    row = PackedRow(real.int(), len(tokens), cu_seqlens_padded=stored)
    tensors = (row.seq_idx, row.position_ids, row.mask)
    assert list(zip(*(tensor[0].tolist() for tensor in tensors), strict=True)) == tokens
    assert row.max_seqlen >= max(room for _, room in spans)
    labels = row.labels(torch.full((1, len(tokens)), 9, device=device))
    assert labels[0].tolist() == [9 if is_real and at > 0 else -100 for _, at, is_real in tokens]


def test_the_tail_is_one_more_document():
    row = PackedRow([0, 5, 7, 11], 16)
    assert row.seq_idx.tolist() == [[0] * 5 + [1] * 2 + [2] * 4 + [3] * 5]
    assert (row.seq_idx.dtype, row.offsets.dtype) == (torch.int32, torch.int32)
    assert (row.offsets.tolist(), row.max_seqlen, int(row.mask.sum())) == ([0, 5, 7, 11, 16], 5, 11)


def test_offsets_on_a_device_are_never_read():
    # Reading a meta tensor raises.
    cu_seqlens = torch.empty(4, dtype=torch.int32, device="meta")
    ids = torch.empty(1, 16, dtype=torch.int64, device="meta")
    row = PackedRow(cu_seqlens, 16, cu_seqlens_padded=cu_seqlens)
    assert row.inputs_for(tiny_model("qwen3_next"), ids)["seq_idx"].shape == (1, 16)


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_nothing_waits_for_the_gpu(source):
    model, ids = tiny_model("qwen3_next"), token_ids(16).cuda()
    cu_seqlens = torch.tensor([0, 5, 7, 11], dtype=torch.int32, device=source)
    torch.cuda.set_sync_debug_mode("error")
    try:
        inputs = PackedRow(cu_seqlens, 16, device="cuda").inputs_for(model, ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert inputs["seq_idx"].tolist() == [[0] * 5 + [1] * 2 + [2] * 4 + [3] * 5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cu_seqlens": [5, 7]}, "must start at 0, got 5"),
        ({"cu_seqlens": [0, 5, 2]}, "goes from 5 to 2"),
        ({"cu_seqlens": [0, 17]}, "ends at 17, past the row's 16 tokens"),
        ({"cu_seqlens": [0]}, r"\[documents \+ 1\]"),
        ({"cu_seqlens": [0.0, 5.0]}, "must be int32 or int64"),
        ({"tokens": 0}, "tokens must be from 1"),
        ({"cu_seqlens_padded": [0, 8]}, "must have the 3 entries"),
        ({"cu_seqlens_padded": [0, 4, 8]}, "document 0 has 5 tokens, but cu_seqlens_padded gives it 4"),
    ],
)
def test_bad_offsets_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        PackedRow(**{"cu_seqlens": [0, 5, 7], "tokens": 16} | arguments)


def test_ids_must_be_one_row():
    with pytest.raises(ValueError, match=r"input_ids must be \[1, 35\] on cpu, got \[5, 7\]"):
        padded_row().inputs_for(tiny_model("mixtral"), token_ids(TOKENS).view(5, 7))


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_models_that_would_mix_documents_are_refused(name):
    with pytest.raises(NotImplementedError, match="cannot keep documents apart"):
        padded_row().inputs_for(tiny_model(name), token_ids(TOKENS))


def test_chunks_that_would_cross_documents_are_refused(monkeypatch):
    monkeypatch.delattr(masking_utils, "remap_positions_for_packed_sequence", raising=False)
    with pytest.raises(NotImplementedError, match="at most 5 tokens, got 35"):
        padded_row().inputs_for(tiny_model("llama4", attention_chunk_size=5), token_ids(TOKENS))


def test_a_family_that_is_not_tested_here_gets_a_warning():
    assert {family.model_type for name, family in FAMILIES.items() if name not in REFUSED} == CHECKED
    model = tiny_model("mixtral")
    model.config.model_type = "other"
    with pytest.warns(UserWarning, match="has not checked that other keeps documents apart"):
        padded_row().inputs_for(model, token_ids(TOKENS))


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in REFUSED])
def test_a_row_trains_as_its_documents_alone(name, device):
    model, ids, row = trainable(name, device), token_ids(TOKENS).to(device), padded_row(device)
    inputs = row.inputs_for(model, ids)
    loss = summed_loss(model(**inputs).logits, inputs["labels"])
    packed = gradients(model, loss)
    assert ("seq_idx" in inputs) == ("seq_idx" in vars(row)) == (name in HYBRIDS)

    documents = [ids[:, at : at + length] for at, length in zip(offsets(ROOMS), LENGTHS, strict=False)]
    alone = sum(summed_loss(model(input_ids=part, use_cache=False).logits, part) for part in documents)
    assert loss.item() == pytest.approx(alone.item(), rel=FP32_LOGIT_ERROR)
    assert_same_gradients(packed, gradients(model, alone))


def test_recurrent_kernels_get_the_whole_row_and_its_boundaries(monkeypatch):
    model, row, calls = trainable("qwen3_next"), padded_row(), []

    def kernel(hidden_states, **options):
        calls.append((hidden_states.shape[1], options["seq_idx"], options["cu_seq_lens_q"]))
        return hidden_states

    model.model.layers[0].linear_attn.forward = kernel
    monkeypatch.setattr(moekit._transformers.packing, "_kernels_keep_documents_apart", lambda *_: True)
    model(**row.inputs_for(model, token_ids(TOKENS)))
    assert calls == [(TOKENS, row.seq_idx, row.offsets)]


@pytest.fixture
def live_tokens(monkeypatch):
    """For each call of the experts, which tokens reach one."""
    calls = []
    fused_experts = moekit._transformers.weights.fused_experts

    def recording(x, first, down, ids, *arguments, **options):
        calls.append((ids >= 0).any(-1).tolist())
        return fused_experts(x, first, down, ids, *arguments, **options)

    monkeypatch.setattr(moekit._transformers.weights, "fused_experts", recording)
    return calls


@pytest.mark.parametrize("name", ["mixtral", "llama4", "nemotron_h", "step3p7"])
def test_padding_reaches_no_expert(name, live_tokens):
    model, ids, row = trainable(name), token_ids(TOKENS), padded_row()
    model(**row.inputs_for(model, ids))
    layers = len(live_tokens)
    model(input_ids=ids, use_cache=False)
    assert layers > 0
    assert live_tokens == row.mask.tolist() * layers + [[True] * TOKENS] * layers


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_moe", "gpt_oss"])
def test_padding_reaches_no_loss_statistic(name):
    model, ids, row = trainable(name), token_ids(TOKENS), padded_row()
    padded = model(**row.inputs_for(model, ids), output_router_logits=True)
    tight = PackedRow(offsets(LENGTHS), sum(LENGTHS))
    expected = model(**tight.inputs_for(model, ids[row.mask][None]), output_router_logits=True)
    assert padded.aux_loss.item() == pytest.approx(expected.aux_loss.item(), rel=1e-5)
    assert_same_gradients(gradients(model, padded.loss), gradients(model, expected.loss))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_sees_its_own_row(reentrant):
    model, ids = trainable("nemotron_h"), token_ids(TOKENS)
    rows = [padded_row(), PackedRow([0, 20, 22], TOKENS)]

    def loss_of(model):
        packed = sum(model(**row.inputs_for(model, ids)).loss for row in rows)
        return packed + model(input_ids=ids, labels=ids, use_cache=False).loss

    expected = gradients(model, loss_of(model))
    twin = copy.deepcopy(model)
    twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(gradients(twin, loss_of(twin)), expected)


def test_given_labels_keep_their_own_gaps():
    ids = token_ids(6)
    labels = torch.tensor([[1, -100, 3, 4, 5, VOCAB - 1]])
    inputs = PackedRow([0, 3, 5], 6).inputs_for(tiny_model("mixtral"), ids, labels)
    assert inputs["labels"].tolist() == [[-100, -100, 3, -100, 5, -100]]


def test_a_block_takes_the_rows_mask(device):
    block = moekit.MoE(8, 2, 32, 16, shared_inter=16, device=device)
    row, x = padded_row(device), torch.randn(1, TOKENS, 32, device=device)

    def loss_of(x, mask):
        y, router = block(x, token_mask=mask, return_routing=True)
        balance = moekit.load_balancing_loss(router.logits, router.topk_ids, mask)
        return y.square().sum() + balance + moekit.router_z_loss(router.logits, mask)

    packed, real = (
        loss_of(x.masked_fill(~row.mask[..., None], torch.nan), row.mask),
        loss_of(x[row.mask], None),
    )
    assert packed.item() == pytest.approx(real.item(), rel=1e-5)
    assert_same_gradients(gradients(block, packed), gradients(block, real))
