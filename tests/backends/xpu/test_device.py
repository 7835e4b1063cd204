"""The XPU back end, on the simulated device or, with --device, on a real one."""

import copy
import subprocess

import foreign_files
import gguf
import pytest
import simulated_xpu
import tiny
import torch
from tiny import assert_fused, assert_same_state, error, greedy, on, result, snapshot
from torch import nn

from ipex_lowbit import AutoModelForCausalLM, FallbackWarning, explain, optimize_model
from ipex_lowbit.backends.torch import attention
from ipex_lowbit.backends.xpu.onednn import Int4Matrix
from ipex_lowbit.formats import FORMATS
from ipex_lowbit.formats.gguf import SAME_VALUES, from_gguf_rows


def name_of(device):
    return "xpu" if device.type == "xpu" else "torch"


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q8_0"])
def test_repacking_against_gguf(kind):
    stored = gguf.quantize(torch.randn(32, 96).numpy(), gguf.GGMLQuantizationType[kind])
    format, expected = SAME_VALUES[kind], torch.from_numpy(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]))
    panels = format.panels(from_gguf_rows(kind, torch.from_numpy(stored), 96), 96)
    matrix = Int4Matrix(format, panels, 96)
    codes = (matrix.data[..., None] >> torch.arange(0, 32, 4) & 15).view(-1, 3, 32)
    zeros = matrix.zeros - 8 * (kind == "Q4_1")  # Its minimums count from code 0.
    weights = ((codes - zeros.T[..., None]) * matrix.scales.T[..., None].float()).flatten(1)
    if kind == "Q8_0":
        weights = 16 * weights[::2] + weights[1::2]
    if kind == "Q4_1":
        weights += matrix.minimums.T.repeat_interleave(32, 1)
    assert torch.equal(weights, expected) and torch.equal(matrix.panels(slice(0, 32)), panels)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_architecture(family, dtype, device, without_triton):
    model, given = optimize_model(tiny.build(family)), tiny.inputs(family)
    expected = result(stock := tiny.oracle(model), given)
    # A delta net magnifies float16's rounding, in stock too.
    noise = error(result(stock.half(), given), expected) if family in tiny.RECURRENT else 0
    assert error(result(model.to(device, dtype), on(device, given, dtype)), expected) < max(0.01, 3 * noise)
    assert_fused(model, name_of(device))


@pytest.mark.parametrize("name", FORMATS)
def test_there_and_back_in_every_format(name, device, with_triton, tmp_path):
    model = optimize_model(tiny.build("llama", num_hidden_layers=1), name).half()
    before, given = snapshot(model), tiny.text(1, 1)
    expected = result(tiny.oracle(model), given)
    model.save_low_bit(tmp_path / "cpu")
    model.to(device)
    for _ in range(2):  # The second time the tied embedding is read from the head's layout.
        assert error(result(model, on(device, given)), expected) < (0.04 if name == "w8a8" else 0.005)
    own = model.model.layers[0].self_attn
    assert own.q_proj.matrix.merged is own.v_proj.matrix.merged is not None
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_fused(model, name_of(device))
    model.save_low_bit(tmp_path / "device")
    assert all(
        path.read_bytes() == (tmp_path / "device" / path.name).read_bytes() for path in (tmp_path / "cpu").iterdir()
    )
    result(model, on(device, given))
    assert_same_state(copy.deepcopy(model).cpu(), before)
    assert_same_state(model.to("cpu"), before)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("triton", ["with_triton", "without_triton"])
@pytest.mark.parametrize("name", ["sym_int4", "asym_int4"])
def test_bfloat16_keeps_the_exact_scales_off_the_device(name, triton, device, request):
    request.getfixturevalue(triton)
    linear, x = optimize_model(nn.Linear(96, 40), name).bfloat16(), torch.randn(9, 96).bfloat16()
    before, expected = snapshot(linear), x.float() @ linear.dequantized().T + linear.bias
    for tokens in (1, 9):
        assert error(linear.to(device)(x[:tokens].to(device)).cpu(), expected[:tokens]) < 8e-3
    assert device.type != "xpu" or linear.matrix.merged.matrix.scales.is_cpu
    assert error(linear.half()(x.half().to(device)).cpu(), expected) < 1e-3
    assert_same_state(linear.bfloat16().cpu(), before)


def test_inputs_of_one_sign_lose_nothing_to_minimums_in_bfloat16(device, without_triton):
    """They follow a ReLU or a GELU, and oneDNN's two terms must not cancel on them."""
    linear, x = optimize_model(nn.Linear(3072, 32, False), "asym_int4"), torch.randn(9, 3072).relu().bfloat16()
    expected = x.float() @ linear.dequantized().T
    assert error(linear.to(device, torch.bfloat16)(x.to(device)).cpu(), expected) < 8e-3


def test_bfloat16_and_large_float32_activations(device):
    linear, x = optimize_model(nn.Linear(100, 40), "sym_int4"), torch.randn(3, 100) * 1e6
    expected = x @ linear.dequantized().T
    for dtype in (torch.float32, torch.bfloat16):
        assert error(linear.to(device, dtype)(x.to(device, dtype)).cpu(), expected) < 2e-3 + torch.finfo(dtype).eps


def test_a_merged_linear_still_runs_alone(device, without_triton):
    model, given = optimize_model(tiny.build("llama-biased"), "asym_int4"), tiny.text(1, 5)
    expected = result(tiny.oracle(model), given)
    result(model.to(device), on(device, given))
    model.model.layers[0].mlp.register_forward_hook(lambda *args: None)
    with pytest.warns(FallbackWarning):
        assert error(result(model, on(device, given)), expected) < 0.005


@pytest.mark.parametrize("low_bit", ["sym_int4", None])
def test_cpu_embedding(low_bit, device, without_triton, tmp_path):
    model, given = optimize_model(tiny.build("gemma3"), low_bit, cpu_embedding=True), tiny.text(1, 5)
    before, expected = snapshot(model), greedy(tiny.oracle(model), given, 2)
    model.save_low_bit(tmp_path / "cpu")
    model.to(device)
    assert (
        model.model.embed_tokens.weight.device.type == "cpu" and model.lm_head.weight.device == model.device == device
    )
    assert torch.equal(greedy(model, on(device, given), 2).cpu(), expected)
    model.save_low_bit(tmp_path / "device")
    assert (tmp_path / "cpu/model.safetensors").read_bytes() == (tmp_path / "device/model.safetensors").read_bytes()
    assert_same_state(model.to("cpu"), before)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("saved_low_bit", [False, True])
def test_device_map(split, saved_low_bit, device, without_triton, tmp_path):
    model = tiny.build("llama-biased")
    (optimize_model(model) if saved_low_bit else model).save_pretrained(tmp_path)
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.layers.0": "cpu"}
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], str(device))
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, load_in_4bit=True, device_map=places if split else device.type, dtype=torch.float32
    )
    assert [layer.mlp.up_proj.weight.device.type for layer in loaded.model.layers] == [
        "cpu" if split else device.type,
        device.type,
    ]
    given, stock = tiny.text(2, 9), tiny.oracle(optimize_model(model))
    assert error(result(loaded, on(loaded.device, given)), result(stock, given)) < 0.03
    assert greedy(loaded, on(loaded.device, given), 3, num_beams=2).shape == (2, 12)
    assert explain(loaded).fused_blocks == 2 and explain(loaded).fallback_calls == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_gpu_takes_the_checkpoints_dtype(dtype, device, without_triton, tmp_path):
    model, given = tiny.build("gemma3"), tiny.text(1, 3)
    model.model.layers[0].post_feedforward_layernorm.weight.fill_(6e4 if dtype != torch.float16 else 1)
    model.to(dtype).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, device_map=device.type)
    assert loaded.dtype == dtype and result(loaded, on(device, given)).isfinite().all()
    assert dtype == torch.float16 or not result(loaded.half(), on(device, given)).isfinite().all()
    assert AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True).dtype == torch.float32


@pytest.mark.parametrize("source", ["float", "packed", "gptq"])
def test_no_allocation_holds_the_whole_model(source, simulator, tmp_path, monkeypatch):
    model = tiny.build("llama", num_hidden_layers=24).half()
    if source == "gptq":
        foreign_files.write(tmp_path, model, foreign_files.Gptq())
    else:
        (optimize_model(model) if source == "packed" else model).save_pretrained(tmp_path)
    monkeypatch.setattr(simulated_xpu, "LARGEST_ALLOCATION", 200_000)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, device_map="xpu")
    assert loaded.device.type == "xpu" and explain(loaded).weight_bytes > 2 * simulated_xpu.LARGEST_ALLOCATION


@pytest.mark.parametrize(
    "fault", [lambda x, w, *rest, op=simulated_xpu.int4_matmul: op(x, w ^ 1, *rest), None], ids=["wrong", "raises"]
)
def test_a_faulty_op_is_caught(fault, simulator, without_triton, untested_paths, monkeypatch):
    monkeypatch.setattr(simulated_xpu, "int4_matmul", fault)
    linear, x = optimize_model(nn.Linear(100, 40, False)), torch.randn(3, 100)
    with pytest.warns(FallbackWarning, match="oneDNN.*self-test"):
        assert error(linear.to("xpu")(x.to("xpu")).cpu(), x @ linear.dequantized().cpu().T) < 1e-5
    assert "failed its self-test" in str(explain(linear)) and "plain torch serves" in str(explain(linear))


def test_a_compilers_complaint_reaches_the_user(simulator, with_triton, untested_paths, monkeypatch):
    def fail(*args):
        complaint = (
            f"In file included from a.h:3\n/{'long/' * 90}main.cpp:9: fatal error: level_zero/ze_api.h: No such file\n"
        )
        raise subprocess.CalledProcessError(1, ["g++", "-I/some/where " * 40], stderr=complaint.encode())

    monkeypatch.setattr(simulated_xpu, "interpret", fail)
    model, given = optimize_model(tiny.build("llama")), tiny.text(1, 3)
    expected = result(tiny.oracle(model), given)
    with pytest.warns(FallbackWarning, match="Triton failed.*ze_api.h: No such file.*Level Zero's headers") as caught:
        assert error(result(model.to("xpu"), on("xpu", given)), expected) < 0.005
    assert len(caught) == 1 and "ze_api.h" in str(explain(model))


def test_a_wrong_sdpa_is_caught(simulator, without_triton, untested_paths, monkeypatch):
    def ignores_its_mask(op, q, k, v, mask, causal=False, right=attention._sdpa):
        return right(op, q, k, v, mask if q.is_cpu else None, causal)

    model, given = optimize_model(tiny.build("mistral")), tiny.text()
    expected = result(tiny.oracle(model), given)
    monkeypatch.setattr(attention, "_sdpa", ignores_its_mask)
    with pytest.warns(FallbackWarning, match="SDPA.*self-test"):
        assert error(result(model.to("xpu"), on("xpu", given)), expected) < 0.005


@pytest.mark.parametrize("mask_heads", [1, 6])
def test_masks_that_break_sdpa(mask_heads, device, without_triton):
    """The simulator refuses a mask of rank 4 on heads of 64, and one for each head beside grouped queries."""
    model, ids = optimize_model(tiny.build("llama", head_dim=64)), tiny.text(1, 140)["input_ids"]
    given = {"input_ids": ids, "attention_mask": torch.randn(1, mask_heads, 140, 140)}
    expected = tiny.oracle(model)(**given).logits
    assert error(model.to(device)(**on(device, given)).logits.cpu(), expected) < 0.005
    assert_fused(model, name_of(device))


def test_an_old_torch_is_named(simulator, without_triton, untested_paths, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.8.0+xpu"))
    linear, x = optimize_model(nn.Linear(100, 40), "w8a8"), torch.randn(20, 100)
    expected = linear(x)
    assert error(linear.to("xpu")(x.to("xpu")).cpu(), expected) < 1e-3 and not simulator["_int_mm"]
    assert all(f"needs torch {version}" in str(explain(linear)) for version in ("2.9", "2.12"))


@pytest.mark.skipif(torch.xpu.is_available(), reason="there is an Intel GPU")
def test_asking_for_a_missing_xpu():
    model = optimize_model(tiny.build("llama"))
    expected = result(model, tiny.text())
    for ask in (
        lambda: model.to("xpu"),
        model.xpu,
        lambda: AutoModelForCausalLM.from_pretrained("any", device_map="xpu"),
    ):
        with pytest.raises(ValueError, match=r"Install.*XPU build"):
            ask()
    assert torch.equal(result(model, tiny.text()), expected)
