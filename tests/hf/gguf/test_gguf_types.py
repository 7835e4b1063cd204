"""K-quants, IQ4 and MXFP4 keep their values at about their size, wherever a family puts them."""

import gguf
import numpy as np
import pytest
import torch
from gguf_files import CONVERTED, changed, stored_tensors
from tiny import assert_fused, assert_same_state, error, result, snapshot

from ipex_lowbit import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    CheckpointError,
    dequantize,
    explain,
)
from ipex_lowbit.nn.slots import packed_weights

GIVEN = {"input_ids": torch.arange(4, 28)[None]}
BLOCKS = {kind.name: (np.array(data), kind) for data, kind in stored_tensors("k-quants").values()}
pytestmark = pytest.mark.filterwarnings("error:.*rounded again")


def opened(path, bound=2e-3):
    """Returns the packed model and the float one, after comparing the worst element of each of their tensors."""
    model = AutoModelForCausalLM.from_gguf(path)[0]
    floats = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    got = dequantize(model).state_dict()
    for key, expected in floats.state_dict().items():
        assert (got[key] - expected).abs().max() <= bound * expected.abs().max(), key
    return model, floats


def blocks(type_name, *shape):
    """Returns a tensor of this shape, made of blocks that llama-quantize wrote."""
    data, kind = BLOCKS[type_name]
    return np.resize(data, gguf.quant_shape_to_byte_shape(shape, kind)), kind


def assert_survives_a_save(model, folder):
    model.save_low_bit(folder / "saved")
    assert torch.equal(result(AutoModelForCausalLM.load_low_bit(folder / "saved"), GIVEN), result(model, GIVEN))
    assert_fused(model)


@pytest.mark.parametrize(
    ("name", "formats"),
    [("k-quants", "q2_k q3_k asym_int4 asym_int5 q6_k iq4_nl"), ("gpt-oss", "mxfp4 sym_int8")],
)
def test_values_and_size_are_kept(name, formats):
    model, _ = opened(CONVERTED / f"{name}.gguf")
    assert set(explain(model).formats.values()) == set(formats.split())
    matrices = {id(weight.matrix): weight.matrix.nbytes for _, weight in packed_weights(model)}
    stored = sum(data.nbytes for data, kind in stored_tensors(name).values() if kind.name != "F32")
    assert sum(matrices.values()) <= 1.15 * stored


def test_k_quants_run_fused_and_save(tmp_path):
    model, floats = opened(CONVERTED / "k-quants.gguf")
    data, kind = stored_tensors("k-quants")["blk.0.ffn_down_exps.weight"]
    assert np.array_equal(
        floats.model.layers[0].block_sparse_moe.experts.down_proj.detach(), gguf.dequantize(data, kind)
    )
    assert error(result(model, GIVEN), result(floats, GIVEN)) < 0.04
    assert_survives_a_save(model, tmp_path)


@pytest.mark.parametrize(("type_name", "ordered"), [("Q4_K", False), ("IQ4_XS", False), ("Q6_K", True), ("Q2_K", True)])
def test_value_heads_move_within_a_superblock(tmp_path, type_name, ordered):
    """A superblock holds two value heads of 128, which belong to different key heads."""
    tensors = {name: stored_tensors("qwen35")[f"blk.0.{name}.weight"] for name in ("attn_qkv_gate", "ssm_conv1d")}
    for (name, (data, kind)), rows in zip(tensors.items(), (32 + 2 * 768, 32 + 768), strict=True):
        tensors[name] = np.resize(data, (rows, data.shape[1])), kind
    tensors |= {"ssm_norm": np.ones(128, "f4"), "ssm_out": blocks(type_name, 32, 768)}
    tensors = {f"blk.0.{name}.weight": value for name, value in tensors.items()}
    model, floats = opened(changed(tmp_path, "qwen35", {"{}.ssm.inner_size": 768}, tensors))
    assert ("input_order" in model.model.layers[0].linear_attn.out_proj.scales) is ordered
    assert error(result(model, GIVEN), result(floats, GIVEN)) < 0.04
    assert_survives_a_save(model, tmp_path)


def test_a_matrix_of_two_types_keeps_its_values_in_fp16(tmp_path):
    path = changed(tmp_path, "qwen3next", tensors={"blk.0.attn_gate.weight": blocks("IQ4_NL", 64, 32)})
    assert opened(path)[0].model.layers[0].linear_attn.in_proj_qkvz.format_name == "fp16"


def test_experts_of_two_types_are_rounded_with_a_notice(tmp_path):
    path = changed(tmp_path, "k-quants", tensors={"blk.0.ffn_up_exps.weight": blocks("Q3_K", 2, 256, 256)})
    with pytest.warns(UserWarning, match="1 from Q4_K and Q3_K to sym_int8"):
        opened(path, bound=1.1 / 254)  # This is half a step, and the rounding of its scale.


def test_load_in_4bit_keeps_a_file_of_that_width(tmp_path):
    path = changed(tmp_path, "k-quants", tensors={"blk.0.ffn_down_exps.weight": blocks("Q4_K", 2, 256, 256)})
    kept = snapshot(AutoModelForCausalLM.from_gguf(path)[0])
    assert_same_state(AutoModelForCausalLM.from_gguf(path, load_in_4bit=True)[0], kept)
    assert_same_state(AutoModelForCausalLM.from_pretrained(path, load_in_4bit=True), kept)
    for options, format in (({"load_in_8bit": True}, "sym_int8"), ({"load_in_low_bit": "sym_int4"}, "sym_int4")):
        with pytest.warns(UserWarning, match=f"Q4_K to {format}"):
            AutoModelForCausalLM.from_gguf(path, **options)


def test_auto_for_other_classes():
    path = CONVERTED / "k-quants.gguf"
    base, whole = (each.from_pretrained(path, load_in_low_bit="auto") for each in (AutoModel, AutoModelForCausalLM))
    assert_same_state(base, snapshot(whole.model))
    assert torch.equal(result(base, GIVEN), result(whole.model, GIVEN))
    assert_fused(base)
    with pytest.raises(CheckpointError, match="Name a format for AutoModelForSequenceClassification"):
        AutoModelForSequenceClassification.from_pretrained(path, load_in_low_bit="auto")
