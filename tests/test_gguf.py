"""from_gguf, on files written here in llama.cpp's conventions."""

import os

import gguf
import numpy as np
import pytest
import tiny
import torch
from tiny import assert_fused, error, result

from ipex_lowbit import AutoModelForCausalLM, CheckpointError, dequantize, explain

KINDS = {"q_proj": "Q4_0", "k_proj": "Q5_1", "v_proj": "Q4_1", "o_proj": "Q5_0", "up_proj": "F16", "gate_proj": "BF16"}


def write(path, family="llama-biased", kinds=KINDS, drop=None):
    """Returns the stock model that holds the file's values."""
    model = tiny.build(
        family,
        hidden_size=256,
        intermediate_size=64,
        num_attention_heads=4,
        **({"mlp_bias": False, "attention_bias": False} if family == "llama-biased" else {}),
    )
    config, architecture = model.config, model.config.model_type
    writer, names = (
        gguf.GGUFWriter(path, architecture),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2),
    )
    head_dim, theta = model.model.layers[0].self_attn.head_dim, config.rope_parameters["rope_theta"]
    settings = {
        "block_count": 2,
        "context_length": 512,
        "embedding_length": 256,
        "feed_forward_length": 64,
        "head_count": 4,
        "head_count_kv": 2,
    }
    settings |= {
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": theta,
        "rope_dimension_count": head_dim,
        "vocab_size": 101,
    }
    settings |= {
        "key_length": head_dim,
        "value_length": head_dim,
        "tokenizer_model": "gpt2",
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    settings |= {
        "token_list": [*map(chr, range(33, 127)), "ab", *"Ġ¡¢£¤¥"],
        "token_types": [1] * 101,
        "token_merges": ["a b"],
    }
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    if config.rope_parameters["rope_type"] == "llama3":
        writer.add_tensor(
            "rope_freqs.weight",
            (theta ** -(torch.arange(0, head_dim, 2) / head_dim) / model.model.rotary_emb.inv_freq).numpy(),
        )
    for name, parameter in model.named_parameters():
        owner = name.split(".")[-2]
        kind = gguf.GGMLQuantizationType[kinds.get(owner, "Q8_0") if parameter.ndim == 2 else "F32"]
        stored = gguf.quantize(parameter.numpy(), kind).copy()
        parameter.copy_(torch.from_numpy(gguf.dequantize(stored, kind).astype(np.float32)))
        if architecture == "llama" and owner in ("q_proj", "k_proj"):
            stored = stored.reshape(-1, 2, head_dim // 2, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        if name != drop:
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored, raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return model


@pytest.mark.parametrize("family", ["llama", "llama-biased", "qwen2", "qwen3"])
@pytest.mark.filterwarnings("error:.*rounded again")
def test_loads_without_loss(tmp_path, family):
    stock = write(tmp_path / "model.gguf", family)
    model, tokenizer = AutoModelForCausalLM.from_gguf(tmp_path / "model.gguf")
    torch.testing.assert_close(dequantize(model).state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert set(explain(model).formats.values()) == {
        "sym_int4",
        "asym_int4",
        "sym_int5",
        "asym_int5",
        "sym_int8",
        "fp16",
        "bf16",
    }
    given = tiny.text(2, 7)  # Within qwen2's window, which the file does not record.
    assert (
        error(result(dequantize(model), given), result(stock, given)) < 2e-5
        and error(result(model, given), result(stock, given)) < 0.04
    )
    assert tokenizer.decode(tokenizer("abc", add_special_tokens=False).input_ids) == "abc"
    assert_fused(model)
    model.save_low_bit(tmp_path / "saved")
    assert torch.equal(result(AutoModelForCausalLM.load_low_bit(tmp_path / "saved"), given), result(model, given))


def test_other_types_are_converted_with_a_notice(tmp_path):
    stock = write(tmp_path / "model.gguf", kinds={"q_proj": "MXFP4"})
    with pytest.warns(UserWarning, match="2 from MXFP4 to asym_int5"):
        model, _ = AutoModelForCausalLM.from_gguf(tmp_path / "model.gguf")
    assert (
        error(model.model.layers[0].self_attn.q_proj.dequantized(), stock.model.layers[0].self_attn.q_proj.weight)
        < 0.04
    )


def test_bad_files_are_named(tmp_path):
    write(path := tmp_path / "model.gguf", drop="model.norm.weight")
    with pytest.raises(CheckpointError, match=r"missing the tensor model\.norm\.weight"):
        AutoModelForCausalLM.from_gguf(path)
    for size in (100_000, 100, 0):
        os.truncate(path, size)
        with pytest.raises(CheckpointError, match=r"model\.gguf is missing, truncated"):
            AutoModelForCausalLM.from_gguf(path)
