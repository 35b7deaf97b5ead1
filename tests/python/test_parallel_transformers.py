"""Sharded transformers models, in four real processes, against the whole model as transformers runs it."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moekit
from architectures import tiny_architectures
from moekit import parallel
from moekit.parallel import AllGather, AllToAll, Placement
from parallel_support import assert_close, assert_gradients_match, bytes_touched
from rank_pool import RankPool
from test_quantized_checkpoints import SCHEMES, write_gpt_oss
from tiny_models import FP32_LOGIT_ERROR, count_layers, logits_of, moe_block, tiny_model, token_ids

pytestmark = pytest.mark.usefixtures("one_thread")

AUTO = transformers.AutoModelForCausalLM
SHUFFLED = Placement([[7, 0, 5, 2], [1, 6, 3, 4, 0]])


@pytest.fixture(scope="module")
def four():
    with RankPool(4) as pool:
        yield pool


def own_ids(rank):
    return token_ids(5 + 3 * rank, seed=rank)


def assert_same_logits(rank, model, whole):
    with torch.no_grad():
        ids = own_ids(rank).to(whole.device)
        got, expected = (each(input_ids=ids, use_cache=False).logits for each in (model, whole))
    assert_close("the logits", got, expected, FP32_LOGIT_ERROR)


def train_as_the_whole(rank, whole, exchange, options):
    model = copy.deepcopy(whole)
    assert parallel.shard(model, exchange, **options) == count_layers(whole)
    assert model.num_parameters() < whole.num_parameters()
    assert_same_logits(rank, model, whole)
    for each, ranks in ((model, [rank]), (whole, range(4))):
        for ids in map(own_ids, ranks):
            each(input_ids=ids, use_cache=False).logits.square().mean().backward()
    parallel.reduce_gradients(model)
    assert_gradients_match(model, whole, FP32_LOGIT_ERROR)
    return model


def match_family(rank, name, exchange, options):
    whole = tiny_model(name)
    gathered = parallel.gather_parameters(train_as_the_whole(rank, whole, exchange, options))
    for key, parameter in whole.named_parameters():
        # Some releases give LongCat's identity experts weights that nothing reads.
        used = slice(8 if key.endswith("experts.gate_up_proj") else None)
        assert torch.equal(gathered[key][used], parameter[used]), key


@pytest.mark.parametrize(
    ("name", "exchange", "options"),
    [
        ("deepseek_v3", AllToAll(), {}),
        ("mixtral", AllGather(), {"tp": 2, "placement": SHUFFLED}),
        ("gpt_oss", AllToAll(chunks=2), {"tp": 2}),
        ("nemotron_h_latent", AllToAll(), {"tp": 2}),
        ("llama4", AllGather(), {"tp": 2}),
        ("longcat_flash", AllToAll(), {"tp": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sharded_model_trains_as_the_whole(four, name, exchange, options):
    four.run(match_family, name, exchange, options)


def match_architecture(rank, package):
    [(whole, _)] = tiny_architectures(package)
    model = copy.deepcopy(whole)
    parallel.shard(model, AllToAll(), tp=2)
    assert model.num_parameters() < whole.num_parameters()
    assert_same_logits(rank, model, whole)


@pytest.mark.parametrize("package", ["aria", "jetmoe", "ergo"])
def test_other_layouts_and_a_norm_after_each_expert(four, package):
    pytest.importorskip(f"transformers.models.{package}")
    four.run(match_architecture, package)


def match_with_adapters(rank, name):
    whole = tiny_model(name, intermediate_size=96)
    moekit.patch(whole, "int4", group_size=32)
    moekit.add_lora(whole, rank=4, target_modules=["q_proj"])
    for key, parameter in whole.named_parameters():
        if key.endswith("lora_b"):
            torch.nn.init.normal_(parameter, std=0.1)
    train_as_the_whole(rank, whole, AllToAll(), {"tp": 2})


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_adapters_on_quantised_experts_are_cut_too(four, name):
    four.run(match_with_adapters, name)


def load_into_meta(rank):
    whole = tiny_model("gpt_oss")
    with torch.device("meta"):
        model = AUTO.from_config(copy.deepcopy(whole.config)).eval()
    parallel.shard(model, AllToAll(), tp=2)
    model.to_empty(device="cpu").init_weights()
    model.load_state_dict(whole.state_dict())
    model.load_state_dict(model.state_dict())
    assert_same_logits(rank, model, whole)


def test_a_model_sharded_on_meta_loads_the_whole_state(four):
    four.run(load_into_meta)


def load_in_part(rank, folder, options):
    whole = AUTO.from_pretrained(folder, experts_implementation="moekit", dtype=torch.float32)
    model = parallel.from_pretrained(AUTO, folder, AllToAll(), dtype=torch.float32, **options)
    parallel.shard(twin := copy.deepcopy(whole), AllToAll(), **options)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    model.load_state_dict(whole.state_dict())
    assert_same_logits(rank, model, whole)


CHECKPOINTS = {
    "one tensor for each expert": (lambda folder: tiny_model("mixtral").save_pretrained(folder), SHUFFLED),
    "several files": (
        lambda folder: tiny_model("deepseek_v3").save_pretrained(folder, max_shard_size="99KB"),
        None,
    ),
    "stacked and renamed": (lambda folder: tiny_model("granitemoe").save_pretrained(folder), SHUFFLED),
    "llama4": (lambda folder: tiny_model("llama4").save_pretrained(folder), None),
    "mxfp4": (write_gpt_oss, SHUFFLED),
    **{name: (SCHEMES[name].write, None) for name in ("blocks", "per tensor", "static", "fp4 experts")},
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_from_pretrained_gives_what_shard_does(four, name, tmp_path):
    write, placement = CHECKPOINTS[name]
    write(tmp_path)
    four.run(load_in_part, tmp_path, {"tp": 2, "placement": placement} if placement else {})


def share_read(_rank, folder):
    mapped = []
    # The file stays mapped, to be asked which of its pages were touched.
    with mock.patch("safetensors.torch.load_file", lambda path: mapped.append(load_file(path)) or mapped[-1]):
        parallel.from_pretrained(AUTO, folder, AllToAll())
    path = folder / "model.safetensors"
    return bytes_touched(path) / path.stat().st_size


@pytest.mark.parametrize("stacked", [False, True])
def test_a_rank_reads_only_its_own_experts(four, stacked, tmp_path):
    model = tiny_model("mixtral", num_hidden_layers=1, intermediate_size=16384)
    model.save_pretrained(tmp_path, save_original_format=not stacked)
    # A quarter, and the pages around it that Linux maps unasked.
    assert all(0.2 < share < 0.5 for share in four.run(share_read, tmp_path))


def refuse(rank, folder):
    model = tiny_model("mixtral")
    if rank == 2:
        moe_block(model, "mixtral").experts.act_fn = torch.nn.GELU()
    with pytest.raises(ValueError, match=r"disagree on model\.layers\.1\.mlp\.experts's activation"):
        parallel.shard(model, AllToAll())
    with pytest.raises(NotImplementedError, match="does not stack its experts"):
        parallel.shard(tiny_architectures("dbrx")[0][0], AllToAll())
    with pytest.raises(NotImplementedError, match="load it whole, and call shard"):
        parallel.from_pretrained(AUTO, folder / "jetmoe", AllToAll())
    with pytest.raises(ValueError, match="disagree on tp"):
        parallel.from_pretrained(AUTO, folder, AllToAll(), tp=1 + rank % 2)
    with pytest.raises(ValueError, match=r"has no model\.layers\.1\.mlp\.experts\.down_proj"):
        parallel.from_pretrained(AUTO, folder, AllToAll())

    parallel.shard(model := tiny_model("mixtral"), AllToAll())
    with pytest.raises(ValueError, match="sharded already"):
        parallel.shard(model, AllToAll())
    with pytest.raises(ValueError, match="add or load adapters before"):
        moekit.add_lora(model, rank=2)
    with pytest.raises(NotImplementedError, match="gather_parameters"):
        model.save_pretrained(folder)
    model.set_experts_implementation("eager")
    with pytest.raises(NotImplementedError, match="sharded, so eager cannot"):
        logits_of(model)


def test_what_cannot_work_is_refused(four, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path, save_original_format=False)
    tensors = load_file(path := tmp_path / "model.safetensors")
    kept = {name: t.clone() for name, t in tensors.items() if name != "model.layers.1.mlp.experts.down_proj"}
    save_file(kept, path, metadata={"format": "pt"})
    tiny_architectures("jetmoe")[0][0].save_pretrained(tmp_path / "jetmoe")
    four.run(refuse, tmp_path)


def generate(rank):
    whole = tiny_model("qwen3_moe")
    parallel.shard(model := copy.deepcopy(whole), AllToAll())
    options = {"max_new_tokens": 2 + rank, "do_sample": False}
    assert torch.equal(
        model.generate(own_ids(rank), synced_gpus=True, **options), whole.generate(own_ids(rank), **options)
    )


def test_ranks_may_stop_generating_at_different_times(four):
    four.run(generate)


def load_onto_the_gpu(rank, folder, tp):
    whole = AUTO.from_pretrained(folder, experts_implementation="moekit", dtype=torch.float32, device_map=0)
    model = parallel.from_pretrained(AUTO, folder, AllToAll(), tp=tp, dtype=torch.float32, device_map=0)
    assert_same_logits(rank, model, whole)


@pytest.mark.gpu
def test_two_processes_load_their_parts_onto_a_gpu(tmp_path):
    with RankPool(2, gpu=True) as two:
        for name in ("one tensor for each expert", "mxfp4"):
            CHECKPOINTS[name][0](tmp_path / name)
            for tp in (1, 2):
                two.run(load_onto_the_gpu, tmp_path / name, tp)
