"""`moekit.flops` against the models that transformers builds, which share no formula with it."""

import copy

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import moekit
from flops_support import CONFIGS, config_of
from tiny_models import COMMON, DENSE, FAMILIES, QWEN_HYBRID, tiny_config, token_ids

pytestmark = pytest.mark.usefixtures("one_thread")

UNCOUNTED = {"deepseek_v4", "deepseek_v4_hash", "kimi_linear", "minimax_m3", "gemma4", "longcat_flash"}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 8}
DENSE_MODELS = {"llama": {}, "mistral": {}, "qwen2": {}, "qwen3": {}, "qwen3_5_text": QWEN_HYBRID}
SMALL = [(name, {}) for name in [*FAMILIES, *DENSE_MODELS] if name not in UNCOUNTED] + [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 24}),
    ("mistral", {"sliding_window": 7, "num_key_value_heads": 2}),
    ("mixtral", {"sliding_window": 7, "num_key_value_heads": 1}),
    ("phimoe", {"attention_bias": True, "lm_head_bias": True}),
    ("olmoe", {"num_key_value_heads": 2}),
    ("qwen2", WINDOW),
    ("qwen2_moe", WINDOW),
    ("qwen3", WINDOW | {"attention_bias": True}),
    ("qwen3_moe", WINDOW),
    ("deepseek_v3", {"attention_bias": True}),
    ("deepseek_v32", {"index_topk": 6}),
    ("glm4_moe", {"attention_bias": True, "use_qk_norm": True}),
    ("glm_moe_dsa", {"indexer_types": ["full", "shared"]}),
    ("gpt_oss", {"sliding_window": 4}),
    ("llama4", {"attention_chunk_size": 7, "no_rope_layer_interval": 2}),
    ("nemotron_h", MAMBA | {"layers_block_type": ["linear_attention", "mlp", "moe"], "use_bias": True}),
    (
        "step3p7",
        {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 3}
        | {"num_sliding_attention_heads": 8},
    ),
]
small_models = pytest.mark.parametrize(
    ("name", "changes"), SMALL, ids=["-".join([name, *list(changes)[:1]]) for name, changes in SMALL]
)


def small_config(name, changes):
    if name in DENSE_MODELS:
        return transformers.AutoConfig.for_model(name, **COMMON | DENSE | DENSE_MODELS[name] | changes)
    return tiny_config(name, **changes)


def build(config, **options):
    nested = config.get_text_config() is not config
    auto = transformers.AutoModelForImageTextToText if nested else transformers.AutoModelForCausalLM
    return auto.from_config(config, **options)


def text_parameters(config):
    with torch.device("meta"):
        model = build(config)
    parts = torch.nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    # ERNIE holds as a parameter the balancing bias that the others hold as a buffer.
    return sum(tensor.numel() for name, tensor in parts.named_parameters() if "e_score" not in name)


def from_published(fields):
    fields = copy.deepcopy(fields)
    if fields["model_type"] == "step3p5":
        return transformers.AutoConfig.for_model("step3p7", text_config=fields)
    return transformers.AutoConfig.for_model(**fields)


OTHER_SIZES = {
    "Kimi K2": config_of("deepseek-v3", n_routed_experts=384, n_group=1, topk_group=1, num_hidden_layers=5),
    "no query rank": config_of("deepseek-v3", q_lora_rank=None, n_shared_experts=3, num_hidden_layers=5),
    "GLM-4.5-Air": config_of("glm-4.7", hidden_size=4096, use_qk_norm=False, num_hidden_layers=5),
    "shared indexers": config_of("glm-5", index_topk_freq=4, index_skip_topk_offset=3, num_hidden_layers=9),
    "Maverick": config_of("llama-4-scout", num_local_experts=128, interleave_moe_layer_step=2),
    "Llama 3.2": config_of("llama-3.1-8b", hidden_size=2048, head_dim=64, tie_word_embeddings=True),
    "Nemotron Nano": config_of("nemotron-3-super-120b-a12b", moe_latent_size=None, mamba_num_heads=64),
    "dense layers": config_of("qwen3-30b-a3b", mlp_only_layers=[1, 5], decoder_sparse_step=2),
    "dense Qwen3-VL": config_of("qwen3-vl-235b-a22b", model_type="qwen3_vl_text", num_hidden_layers=5)
    | {"model_type": "qwen3_vl"},
    "Qwen3.5-4B": config_of("qwen3.5-27b", hidden_size=2560) | {"tie_word_embeddings": True},
}


@pytest.mark.parametrize("name", [*CONFIGS, *OTHER_SIZES])
def test_parameters_of_real_models(name):
    fields = OTHER_SIZES.get(name) or config_of(name)
    config = from_published(fields)
    counts = moekit.flops(fields)
    assert counts["total_params"] == text_parameters(config)
    # transformers saves a config in other words than it was published in.
    saved = moekit.flops(config)
    assert (saved["total_params"], saved["train_flops"]) == (counts["total_params"], counts["train_flops"])


@small_models
def test_parameters_of_small_models(name, changes):
    config = small_config(name, changes)
    assert moekit.flops(config)["total_params"] == text_parameters(config)


def flops_within(counter, *endings):
    counts = counter.get_flop_counts()
    return sum(sum(counts[module].values()) for module in counts if module.endswith(endings))


@small_models
def test_forward_flops_against_pytorchs_counter(name, changes):
    length = 24
    config = small_config(name, changes)
    model = build(config, attn_implementation="eager", experts_implementation="eager").eval()
    model.requires_grad_(False)
    scores = []
    for path, module in model.get_decoder().named_modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_hook(lambda _m, _a, output, path=path: scores.append((path, output[1])))
    with FlopCounterMode(display=False) as counter:
        model(input_ids=token_ids(length), use_cache=False)
    counts = moekit.flops(config, length)
    blocks = {block["kind"]: block for block in counts["blocks"]}
    seen = counter.get_total_flops() - flops_within(counter, "rotary_emb")
    expected = counts["forward_flops"]

    def products_without_weights(ending):
        modules = [module for module in counter.get_flop_counts() if module.endswith(ending)]
        return sum(counter.get_flop_counts()[module].get(torch.ops.aten.bmm, 0) for module in modules)

    # Eager attention computes the whole square. Only the pairs that get a probability count.
    for path, probabilities in scores:
        square = products_without_weights(path) - products_without_weights(f"{path}.indexer")
        seen -= square - square * int(probabilities.count_nonzero()) // probabilities.numel()
    # The indexer computes the square too, and adds up its heads with one more product.
    size = getattr(config, "index_head_dim", 0)
    square = products_without_weights("indexer")
    seen -= square - square * size // (size + 1) * (length + 1) // (2 * length)
    # The recurrent layers run in chunks, and pad their convolutions: their projections alone compare.
    for kind in blocks.keys() & {"gated_deltanet", "mamba2"}:
        path, mixer = next(item for item in model.named_modules() if hasattr(item[1], "conv1d"))
        linear = [f"{path}.{child}" for child, _ in mixer.named_children() if "proj" in child]
        seen -= flops_within(counter, path) - flops_within(counter, *linear)
        seen += 2 * length * mixer.conv1d.weight.numel()
        expected -= blocks[kind]["sequence_flops"] // 3
    # transformers runs all of Llama 4's experts on every token.
    if name == "llama4":
        idle = 1 - config.num_experts_per_tok / config.num_local_experts
        seen -= int(idle * flops_within(counter, ".experts"))
    assert seen == expected


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_training_flops_against_pytorchs_counter(lora_rank):
    length = 16
    config = small_config("llama", {"num_key_value_heads": 2})
    model = build(config, attn_implementation="eager")
    if lora_rank:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules="all-linear"))
    inputs = torch.randn(1, length, config.hidden_size, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=inputs, use_cache=False).logits.sum().backward()
    counts = moekit.flops(config, length, lora_rank=lora_rank)
    square = counts["sequence_flops"] * 2 * length // (length + 1)
    seen = counter.get_total_flops() - flops_within(counter, "rotary_emb")
    assert seen == counts["train_flops"] - counts["sequence_flops"] + square
    assert counts["trainable_params"] == sum(p.numel() for p in model.parameters() if p.requires_grad)
