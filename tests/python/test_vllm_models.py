"""Whole tiny models, loaded from disk by vLLM into its own classes, against transformers' logits."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import quantized_layouts as layouts
from plain_torch import assert_rows_close, plain_experts, row_errors
from test_quantized_checkpoints import rewrite, write_gpt_oss
from tiny_models import COMMON, FP32_LOGIT_ERROR, count_layers, logits_of, tiny_model, token_ids
from vllm_support import (
    DEVICE,
    EXPERTS,
    HIDDEN,
    engine,
    load,
    logged,
    make_layer,
    random_batch,
    routing,
    start,
    through,
)


def attend(self, query, key, value, *_, **__):
    """Stands in for vLLM's attention, whose wheel has no kernel for the CPU. It takes one whole sequence."""
    query, key, value = (t.unflatten(1, (-1, self.head_size)).transpose(0, 1) for t in (query, key, value))
    future = torch.ones(query.shape[1], query.shape[1], dtype=torch.bool, device=query.device).triu(1)
    scores = (query @ key.mT * self.impl.scale).masked_fill(future, -torch.inf)
    sinks = getattr(self.impl, "sinks", None)
    sinks = scores.new_full((len(scores),), -torch.inf) if sinks is None else sinks.to(scores.dtype)
    scores = torch.cat((scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)), -1)
    return (scores.softmax(-1)[..., :-1] @ value).transpose(0, 1).flatten(1)


@pytest.fixture
def served(monkeypatch, tmp_path):
    """Gives the logits of a folder's model, and what the plugin logged."""
    if DEVICE != "cpu":
        pytest.skip("on a GPU, test_vllm_engine.py runs whole models")
    start()
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.model_loader import get_model

    monkeypatch.setattr(Attention, "forward", attend)
    # vLLM would import each model's class in a new process, and keep what it learns under the home folder.
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))

    def logits(folder, dtype="float32"):
        config = EngineArgs(
            model=str(folder),
            dtype=dtype,
            skip_tokenizer_init=True,
            enforce_eager=True,
            compilation_config={"custom_ops": ["none"]},
        ).create_engine_config()
        ids = token_ids(24)[0].to(DEVICE)
        with set_current_vllm_config(config), torch.no_grad(), logged() as messages:
            model = get_model(vllm_config=config)
            with set_forward_context(None, config):
                hidden = model(ids, torch.arange(len(ids), device=DEVICE))
                return model.compute_logits(hidden)[None], [m for m in messages if m.startswith("moekit")]

    return logits


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "qwen2_moe", "mixtral", "olmoe", "glm4_moe", "granitemoe", "gpt_oss"]
)
def test_logits_match_transformers(family, served, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    logits, messages = served(tmp_path)
    assert row_errors(logits, logits_of(model)).max() < FP32_LOGIT_ERROR
    assert messages[-2].startswith(f"moekit runs the routed experts of {count_layers(model)} layers")
    assert messages[-1].startswith("moekit ran ")


def test_a_model_with_int4_experts_in_one_layer(served, tmp_path):
    model = tiny_model("olmoe", intermediate_size=64)
    model.save_pretrained(tmp_path)
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    experts = model.model.layers[1].mlp.experts
    gates, ups = experts.gate_up_proj.data.chunk(2, 1)
    for projection, weights in {
        "gate_proj": gates,
        "up_proj": ups,
        "down_proj": experts.down_proj.data,
    }.items():
        for expert, weight in enumerate(weights):
            prefix = f"model.layers.1.mlp.experts.{expert}.{projection}."
            tensors, exact = layouts.pack_quantized(
                stored.pop(prefix + "weight").shape, group=32, symmetric=False
            )
            stored |= {prefix + name: tensor.contiguous() for name, tensor in tensors.items()}
            weight.copy_(exact)
    numbers = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False}
    scheme = {"format": "pack-quantized", "config_groups": {"0": {"targets": ["Linear"], "weights": numbers}}}
    plain = ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$", r"re:model\.layers\.0\..*"]
    rewrite(
        tmp_path, stored, quantization_config={"quant_method": "compressed-tensors", "ignore": plain} | scheme
    )

    logits, messages = served(tmp_path)
    assert row_errors(logits, logits_of(model)).max() < FP32_LOGIT_ERROR
    assert ["int4 weights" in message for message in messages if " takes " in message] == [False, True]


def test_gpt_oss_in_mxfp4(served, tmp_path):
    model = write_gpt_oss(tmp_path)
    logits, messages = served(tmp_path, "bfloat16")
    exact = logits_of(model)
    # vLLM allows only bf16 here, in which a few tokens choose other experts: so does transformers.
    assert row_errors(logits, exact).median() < 2 * row_errors(logits_of(model.bfloat16()), exact).median()
    assert "(mxfp4 as " in messages[-1]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_unequal_shards_of_gpt_oss_sum_to_the_layer(ranks):
    inter = 7 * 32
    stored, weights, biases = {}, [], []
    for name, shape in {"w13": (2 * inter, HIDDEN), "w2": (HIDDEN, inter)}.items():
        tensors, exact = layouts.mxfp4((EXPERTS * shape[0], shape[1]), names=("weight", "weight_scale"))
        biases.append(torch.randn(EXPERTS, shape[0]).bfloat16())
        weights.append(exact.unflatten(0, (EXPERTS, -1)))
        stored |= {(name, part): tensor.unflatten(0, (EXPERTS, -1)) for part, tensor in tensors.items()}
        stored[name, "bias"] = biases[-1]

    def loaded(rank):
        from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

        options = {
            "activation": "swigluoai",
            "swiglu_limit": 1.5,
            "has_bias": True,
            "routed_experts_cls": GptOssRoutedExperts,
        }
        layer = make_layer(
            {"quant_method": "gpt_oss_mxfp4"}, rank=rank, ranks=ranks, intermediate_size=inter, **options
        )
        for (name, part), tensor in stored.items():
            parameter = getattr(layer.routed_experts, f"{name}_{part}")
            for expert in range(EXPERTS):
                parameter.weight_loader(
                    parameter, tensor[expert], f"{name}_{part}", f"gpt_oss_{name}", expert
                )
        return load(layer, {})

    def stacked(interleaved):
        return torch.cat((interleaved[:, ::2], interleaved[:, 1::2]), 1)

    x, logits = random_batch()
    with engine():
        y = through([loaded(rank) for rank in range(ranks)], x, logits)
    activation = "clamped_swiglu:alpha=1.702,beta=1,limit=1.5"
    exact = plain_experts(
        x,
        stacked(weights[0]),
        weights[1],
        *routing(logits),
        activation,
        b_gate_up=stacked(biases[0]),
        b_down=biases[1],
    )
    assert_rows_close(y, exact)


def test_a_model_without_experts_is_warned_of(served, tmp_path):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**COMMON, intermediate_size=32)).save_pretrained(
        tmp_path
    )
    _, (message,) = served(tmp_path)
    assert message.startswith("moekit runs nothing of")
