"""Each family, on files that llama.cpp's converter wrote, against the logits of the model that it was given."""

import warnings

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf_files import CONVERTED, changed, stored_tensors
from safetensors.torch import load_file
from tiny import assert_fused, greedy, norm_error, result

from ipex_lowbit import AutoModel, AutoModelForCausalLM, CheckpointError, dequantize
from ipex_lowbit.formats import base
from ipex_lowbit.hf.gguf import sources
from ipex_lowbit.hf.gguf.families import ARCHITECTURES
from ipex_lowbit.hf.gguf.file import open_gguf
from ipex_lowbit.hf.gguf.model import GgufModel

LOGITS = load_file(CONVERTED / "logits.safetensors")
GIVEN = {"input_ids": LOGITS.pop("input_ids")}
Q8_0 = gguf.GGMLQuantizationType.Q8_0
pytestmark = pytest.mark.filterwarnings("error:.*rounded again")


def assert_original(model, name):
    """The weights are the original's, so only the order of sums differs."""
    torch.testing.assert_close(result(model, GIVEN)[0], LOGITS[name], rtol=0, atol=2e-4)


def opened(path, **options):
    return AutoModelForCausalLM.from_gguf(path, **options)[0]


def config_of(path):
    return GgufModel(open_gguf(str(path))).config


def test_every_architecture_has_a_file():
    assert {open_gguf(str(CONVERTED / f"{name}.gguf")).architecture for name in LOGITS} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", LOGITS)
def test_a_packed_model_keeps_the_values_and_survives_a_save(tmp_path, name):
    model, tokenizer = AutoModelForCausalLM.from_gguf(CONVERTED / f"{name}.gguf")
    assert_original(dequantize(model), name)
    for each in (model.save_low_bit, tokenizer.save_pretrained):
        each(tmp_path)
    again = AutoModelForCausalLM.load_low_bit(tmp_path)
    assert torch.equal(result(again, GIVEN), result(model, GIVEN))
    assert torch.equal(greedy(again, GIVEN, 3), greedy(model, GIVEN, 3))
    assert_fused(model)
    assert_fused(again)
    for each in (tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path)):
        ids = each("the dog", add_special_tokens=False).input_ids
        assert len(ids) == 2 and each.decode(ids).strip() == "the dog"


@pytest.mark.parametrize("name", LOGITS)
def test_the_fused_model_and_the_float_one_give_the_original_logits(name):
    with pytest.warns(UserWarning, match="Q8_0 to fp16"):
        model = opened(CONVERTED / f"{name}.gguf", load_in_low_bit="fp16", kv_cache="fp32")
    assert_original(model, name)
    assert_fused(model)
    assert_original(AutoModelForCausalLM.from_pretrained(CONVERTED, gguf_file=f"{name}.gguf"), name)


@pytest.mark.parametrize("name", ["gemma4", "qwen35moe"])
def test_a_model_without_its_head(name):
    whole = AutoModelForCausalLM.from_pretrained(CONVERTED, gguf_file=f"{name}.gguf")
    body = AutoModel.from_pretrained(CONVERTED, gguf_file=f"{name}.gguf")
    torch.testing.assert_close(body.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss"])
def test_one_source_loads_twice(name):
    source = GgufModel(open_gguf(str(CONVERTED / f"{name}.gguf")))
    for _ in range(2):
        assert_original(
            dequantize(source.load_packed(transformers.AutoModelForCausalLM, {}, torch.float32, None)), name
        )


@pytest.mark.parametrize("low_bit", [None, "nf4"])
def test_no_stack_or_embedding_is_decoded_whole(monkeypatch, low_bit):
    warnings.simplefilter("ignore")
    path, options = CONVERTED / "mixtral.gguf", {"load_in_low_bit": low_bit} if low_bit else {}
    expected, shapes, decode = dequantize(opened(path, **options)).state_dict(), {}, sources.decode
    monkeypatch.setattr(base, "_WEIGHTS_AT_ONCE", 32 * 32)
    monkeypatch.setattr(sources, "decode", lambda tensor: shapes.update({tensor.name: tensor.shape}) or decode(tensor))
    torch.testing.assert_close(dequantize(opened(path, **options)).state_dict(), expected, rtol=0, atol=0)
    assert shapes.get("blk.0.ffn_up_exps.weight") == (low_bit and (32, 32))
    assert shapes.get("token_embd.weight", (16, 32)) == (16, 32)


def test_experts_whose_rows_do_not_fill_panels(tmp_path):
    """Each expert has 40 rows of gate and up, and so 8 of padding."""
    tensors = {}
    for name, (data, kind) in stored_tensors("granitemoe").items():
        if "_exps" in name:
            tensors[name] = data[..., :20].copy() if "down" in name else (data[:, :20].copy(), kind)
    path = changed(tmp_path, "granitemoe", {"{}.feed_forward_length": 20}, tensors)
    floats = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
    torch.testing.assert_close(dequantize(opened(path)).state_dict(), floats.state_dict(), rtol=0, atol=0)


def test_the_older_layout_of_qwen3_next(tmp_path):
    """It has the delta net's input as transformers does, an interval of layers, and the shared gate as a vector."""
    stock = AutoModelForCausalLM.from_pretrained(CONVERTED, gguf_file="qwen3next.gguf").model.layers
    tensors = {"blk.0.attn_qkv.weight": None, "blk.0.attn_gate.weight": None}
    tensors["blk.0.ssm_in.weight"] = stock[0].linear_attn.in_proj_qkvz.weight.detach().half().numpy()
    tensors["blk.1.ffn_gate_inp_shexp.weight"] = stock[1].mlp.shared_expert_gate.weight.detach()[0].numpy()
    keys = {"{}.attention.recurrent_layers": None, "{}.full_attention_interval": 2}
    assert_original(dequantize(opened(changed(tmp_path, "qwen3next", keys, tensors))), "qwen3next")


@pytest.mark.parametrize(("said", "truncates"), [(None, False), (True, True)])
def test_the_published_gpt_oss_does_not_round_its_yarn_range(tmp_path, said, truncates):
    keys = {"freq_base": 150e3, "scaling.factor": 32.0, "scaling.original_context_length": 4096}
    keys = {f"{{}}.rope.{key}": value for key, value in (keys | {"scaling.yarn_truncate": said}).items()}
    config = config_of(changed(tmp_path, "gpt-oss", keys | {"{}.context_length": 131072}))
    assert config.rope_parameters.get("truncate", True) is truncates


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4"])
def test_a_family_with_windows_needs_their_length(tmp_path, name):
    with pytest.raises(CheckpointError, match=r"lacks the key .*sliding_window\."):
        config_of(changed(tmp_path, name, {"{}.attention.sliding_window": None}))


def test_a_pattern_of_windows_is_applied(tmp_path):
    config = config_of(changed(tmp_path, "gemma3", {"{}.attention.sliding_window_pattern": 3}))
    assert [kind == "full_attention" for kind in config.layer_types] == [False, False, True] * 2


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granite", "rope.scaling.finetuned", False),
        ("granite", "logit_scale", 0.0),
        ("granite", "attention.head_count_kv", [2, 1]),
        ("granite", "deepstack_mapping", [-1, 1]),
        ("granitemoe", "expert_shared_feed_forward_length", 32),
        ("mixtral", "expert_count", 2**22),
        ("mixtral", "expert_used_count", 4),
        ("mixtral", "expert_gating_func", 2),
        ("mixtral", "expert_weights_scale", 2.5),
        ("qwen3moe", "expert_group_count", 3),
        ("qwen3moe", "attention.sliding_window", 7),
        ("qwen3vl", "rope.dimension_sections", [1, 1, 1, 1]),
        ("gpt-oss", "rope.freq_base_swa", 50.0),
        ("gpt-oss", "swiglu_clamp_exp", 1.0),
        ("lfm2", "attention.head_count_kv", [0, 0]),
        ("lfm2", "attention.head_count_kv", [0, 2, 2]),
        ("lfm2", "attention.sliding_window", 7),
        ("lfm2", "attention.causal", False),
        ("qwen35", "ssm.time_step_rank", 3),
        ("qwen35", "ssm.inner_size", 2**30),
        ("qwen35", "rope.dimension_count", 7),
        ("qwen35", "nextn_predict_layers", 3),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma4", "attention.sliding_window_pattern", [True, False, False, True]),
        ("gemma4", "attention.shared_kv_layers", 4),
        ("gemma4", "feed_forward_length", [32, 64, 64, 64]),
        ("gemma4", "rope.dimension_count_swa", 4),
    ],
)
def test_what_is_not_applied_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(CheckpointError, match=rf"\.{key} is "):
        opened(changed(tmp_path, name, {f"{{}}.{key}": value}))


@pytest.mark.parametrize(
    ("name", "tensor", "value", "message"),
    [
        ("mixtral", "blk.1.ffn_up_exps.weight", None, "missing.*blk.1.ffn_up_exps"),
        ("mixtral", "blk.1.ffn_up_exps.weight", np.ones((2, 32, 32), "f4"), r"gate_up_proj has shape \(2, 32, 32\)"),
        ("mixtral", "blk.1.ffn_up_exps.scale", np.ones(3, "f4"), "no place for.*ffn_up_exps.scale"),
        ("mixtral", "blk.1.ffn_up_exps.weight", (np.full((3, 32, 34), 255, "u1"), Q8_0), "blk.1.ffn_.*NaN"),
        ("gpt-oss", "blk.0.attn_sinks.weight", None, "missing.*attn_sinks"),
        ("qwen35", "blk.0.ssm_a", np.ones(6, "f4"), "ssm_a holds values that no model has"),
        ("qwen35", "blk.0.attn_qkv_gate.weight", np.ones((400, 32), "f4"), "attn_qkv_gate.weight has shape"),
        ("qwen35", "rope_freqs.weight", np.ones(4, "f4"), "no place for.*rope_freqs"),
        ("gemma4", "rope_freqs.weight", np.arange(1, 9, dtype="f4"), "rope_freqs.weight does more"),
        ("phi3", "rope_factors_long.weight", None, "missing.*rope_factors_long"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, tensor, value, message):
    with pytest.raises(CheckpointError, match=message):
        opened(changed(tmp_path, name, tensors={tensor: value}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "bert"}, "holds a bert model"),
        ({"general.architecture": "whisper"}, "holds a whisper model"),
        ({"general.architecture": "clip", "general.type": "mmproj"}, "mmproj.*tower"),
    ],
)
def test_encoders_and_towers_are_refused(tmp_path, keys, message):
    with pytest.raises(CheckpointError, match=message):
        opened(changed(tmp_path, "qwen3vl", keys))


@pytest.mark.parametrize("name", ["granitemoe", "qwen35"])
def test_a_rotated_format(name):
    """Each expert is rounded with its own scale, and reordered columns with theirs."""
    with pytest.warns(UserWarning, match="Q8_0 to rot4"):
        model = opened(CONVERTED / f"{name}.gguf", load_in_low_bit="rot4")
    original, rounded = (dequantize(each).state_dict() for each in (opened(CONVERTED / f"{name}.gguf"), model))
    assert max(norm_error(rounded[key], original[key]) for key in original) < 0.15
    result(model, GIVEN)
    assert_fused(model)
