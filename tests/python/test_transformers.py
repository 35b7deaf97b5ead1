import copy
import subprocess
import sys

import pytest
import torch
import transformers

import moekit
from architectures import EXPERTS, tiny_architectures
from plain_torch import row_errors
from tiny_models import (
    FAMILIES,
    FP32_LOGIT_ERROR,
    HIDDEN,
    INTER,
    count_layers,
    logits_of,
    moe_block,
    tiny_model,
)

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_the_same_logits(name, device, layers_run):
    # Rounded first, so that the fp32 run is the exact answer for the bf16 ones too.
    narrow = tiny_model(name, torch.bfloat16).to(device)
    wide = copy.deepcopy(narrow).float()
    expected = logits_of(wide)
    own_error = row_errors(logits_of(narrow), expected).median()
    layers = count_layers(wide)
    assert layers > 0
    assert not layers_run

    assert moekit.patch(wide) == layers
    assert row_errors(logits_of(wide), expected).max() < FP32_LOGIT_ERROR
    assert moekit.patch(narrow) == layers
    # Rounding can change a token's experts, so this holds the median token to the model's own error.
    assert row_errors(logits_of(narrow), expected).median() < 2 * own_error
    assert [layer[-4:] for layer in layers_run] == ["fp32"] * layers + ["bf16"] * layers
    assert moekit.patch(wide) == 0


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "nemotron_h"])
def test_from_pretrained_takes_the_name(name, tmp_path, layers_run):
    original = tiny_model(name)
    original.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moekit")
    assert row_errors(logits_of(model), logits_of(original)).max() < FP32_LOGIT_ERROR
    assert len(layers_run) == count_layers(model)


@pytest.mark.parametrize("name", ["gpt_oss", "llama4", "step3p7", "longcat_flash"])
@pytest.mark.parametrize("activation_is_known", [True, False])
def test_a_layer_compiles_whole(name, activation_is_known, layers_run):
    if not activation_is_known and torch.__version__ < "2.16":
        pytest.skip("this PyTorch may not pass a module to a function while it compiles")
    model = tiny_model(name)
    x = torch.randn(1, 5, 64)

    def first_output(block):
        y = block(x)
        return y[0] if isinstance(y, tuple) else y

    with torch.no_grad():
        expected = first_output(moe_block(model, name))
        moekit.patch(model)
        block = moe_block(model, name)
        if not activation_is_known:
            del block.experts._moekit_activation
        torch.compiler.reset()
        y = first_output(torch.compile(block, fullgraph=True, backend="eager"))
    assert row_errors(y, expected).max() < FP32_LOGIT_ERROR
    assert len(layers_run) == 1


def test_a_changed_limit_is_noticed(layers_run):
    model = tiny_model("gpt_oss")
    moekit.patch(model)
    block = moe_block(model, "gpt_oss")
    torch.compiler.reset()
    for run in (block, torch.compile(block, fullgraph=True, backend="eager")):
        for limit in (2.5, 3.5):
            block.experts.limit = limit
            if torch.__version__ < "2.16":
                moekit.patch(model)
            run(torch.randn(1, 5, 64))
            assert f"clamped_swiglu:alpha=1.702,beta=1,limit={limit}," in layers_run[-1]


class Situ(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = 4.0, 25.0

    def forward(self, gate, up):
        return (
            self.first * (gate / self.first).tanh() * gate.sigmoid() * self.second * (up / self.second).tanh()
        )


def test_situ_is_recognised(layers_run):
    model = tiny_model("mixtral")
    experts = moe_block(model, "mixtral").experts
    experts.act_fn = Situ()
    experts._apply_gate = lambda gate_up: experts.act_fn(*gate_up.chunk(2, -1))
    moekit.patch(model)
    logits_of(model)
    assert "situ:gate_cap=4,up_cap=25," in layers_run[-1]


@pytest.mark.parametrize(("theirs", "ours"), [("gelu", "geglu"), ("gelu_pytorch_tanh", "geglu_tanh")])
def test_the_two_gelus_are_told_apart(theirs, ours, layers_run):
    model = tiny_model("mixtral", hidden_act=theirs)
    moekit.patch(model)
    logits_of(model)
    assert f", {ours}," in layers_run[-1]


def test_an_undeclared_clamp_is_refused_and_nothing_changes(layers_run):
    model = tiny_model("mixtral")
    experts = moe_block(model, "mixtral").experts
    apply_gate = experts._apply_gate
    experts._apply_gate = lambda gate_up: apply_gate(gate_up.clamp(max=100))
    with pytest.raises(
        NotImplementedError, match=r"MixtralExperts: its activation .* other values than each of"
    ):
        moekit.patch(model)
    logits_of(model)
    assert not layers_run


def test_patch_refuses_experts_that_it_does_not_know():
    model = torch.nn.ModuleDict({"experts": torch.nn.ModuleList([torch.nn.Linear(4, 4)])})
    with pytest.raises(NotImplementedError, match=r"layout of model\.experts, a ModuleList"):
        moekit.patch(model)


@pytest.mark.parametrize("package", ["dbrx", "jetmoe", "aria"])
def test_families_with_other_layouts_train_and_quantise(package, layers_run):
    [(plain, inputs)] = tiny_architectures(package)
    model = copy.deepcopy(plain)
    layers = moekit.patch(model)
    for each in (plain, model):
        each(**inputs).logits.square().mean().backward()
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= FP32_LOGIT_ERROR * theirs.grad.norm(), name

    before = sum(map(torch.numel, model.parameters()))
    assert moekit.patch(model, "fp8", input_format="fp8_static", calibrate=lambda: model(**inputs)) == layers
    assert sum(map(torch.numel, model.parameters())) == before - layers * EXPERTS * 3 * HIDDEN * INTER
    # After one layer, whose routing is still the same. Each of five roundings to E4M3 adds about 3%.
    ours, theirs = (each(**inputs, output_hidden_states=True).hidden_states[1] for each in (model, plain))
    assert 0 < row_errors(ours, theirs).median() < 0.1
    assert "fp8 weights" in layers_run[-1]


def test_quantised_experts_without_scales_are_refused():
    experts = moe_block(tiny_model("mixtral"), "mixtral").experts
    experts.down_proj.data = experts.down_proj.data.to(torch.float8_e4m3fn)
    with pytest.raises(NotImplementedError, match="not stacked fp32, fp16 or bf16"):
        moekit.patch(experts)


def test_a_copy_of_a_patched_model_uses_its_own_weights():
    model = tiny_model("llama4")
    moekit.patch(model)
    expected = logits_of(model)
    twin = copy.deepcopy(model)
    moe_block(model, "llama4").experts.down_proj.data.zero_()
    assert torch.equal(logits_of(twin), expected)


@pytest.mark.parametrize(
    "imports",
    [
        "import sys, moekit; assert 'transformers' not in sys.modules",
        "import transformers.integrations.finegrained_fp8, moekit",
    ],
    ids=["moekit first", "transformers first"],
)
def test_either_import_order_registers(imports):
    check = (
        "from transformers.integrations import moe, finegrained_fp8 as fp8\n"
        "assert 'moekit' in moe.ALL_EXPERTS_FUNCTIONS and 'moekit' in fp8.ALL_FP8_EXPERTS_FUNCTIONS"
    )
    subprocess.run([sys.executable, "-c", f"{imports}\n{check}"], check=True)
