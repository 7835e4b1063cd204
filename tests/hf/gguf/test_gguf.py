"""from_gguf, on files written here in llama.cpp's conventions."""

import os
import shutil

import gguf
import numpy as np
import pytest
import tiny
import torch
import transformers
from gguf_files import small_model, write_gguf
from tiny import assert_fused, error, result

from ipex_lowbit import AutoModel, AutoModelForCausalLM, CheckpointError, dequantize, explain, optimize_model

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
    stock = write(tmp_path / "model.gguf", kinds={"q_proj": "TQ2_0"})
    with pytest.warns(UserWarning, match="2 from TQ2_0 to asym_int5"):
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


def assert_computes(model, stock, fused=True):
    """The weights are the same fp16 values, so only the order of sums differs."""
    given = tiny.text(1, 40)
    torch.testing.assert_close(result(model, given), result(stock, given), rtol=0, atol=2e-4)
    if fused:
        assert_fused(model)


def opened(path, **options):
    return AutoModelForCausalLM.from_gguf(path, kv_cache="fp32", **options)[0]


LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}


@pytest.mark.parametrize(
    ("rope", "keys"),
    [
        ({"rope_theta": 50.0}, {"rope.freq_base": 50.0}),
        (LINEAR, {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}),
        (LINEAR, {"rope.scaling.factor": 4.0}),
        (LINEAR, {"rope.scale_linear": 4.0}),
        ({}, {"rope.scaling.type": "none", "rope.scaling.factor": 4.0, "expert_count": 0, "attention.causal": True}),
        (YARN, YARN_KEYS),
        (
            YARN | {"attention_factor": 1.5, "beta_fast": 4.0, "beta_slow": 2.0, "truncate": False},
            YARN_KEYS
            | {"rope.scaling.yarn_attn_factor": 1.5, "rope.scaling.yarn_truncate": False}
            | {"rope.scaling.yarn_beta_fast": 4.0, "rope.scaling.yarn_beta_slow": 2.0},
        ),
    ],
)
def test_rope_settings_are_applied(tmp_path, rope, keys):
    stock = small_model(rope_parameters={"rope_type": "default", "rope_theta": 1e4} | rope)
    path = write_gguf(tmp_path, stock, {f"llama.{key}": value for key, value in keys.items()})
    assert_computes(opened(path), stock)
    assert_computes(AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name), stock, fused=False)


def test_a_window_comes_from_its_key_and_not_from_the_name(tmp_path):
    stock = small_model("mistral", sliding_window=5)
    assert_computes(opened(write_gguf(tmp_path, stock, {"llama.attention.sliding_window": 5})), stock)
    model = opened(write_gguf(tmp_path, small_model(), {"general.name": "mistral"}))
    assert getattr(model.config, "sliding_window", None) is None


def test_biases(tmp_path):
    stock = small_model(attention_bias=True, mlp_bias=True)
    assert_computes(opened(write_gguf(tmp_path, stock)), stock)
    with pytest.raises(CheckpointError, match=r"missing the tensor model\.layers\.1\.self_attn\.o_proj\.bias"):
        opened(write_gguf(tmp_path, stock, tensors={"blk.1.attn_output.bias": None}))
    for layer in stock.model.layers:
        layer.self_attn.o_proj.bias.zero_()
    absent = {f"blk.{index}.attn_output.bias": None for index in range(2)}
    assert_computes(opened(write_gguf(tmp_path, stock, tensors=absent)), stock)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.rope.scaling.type", "longrope"),
        ("llama.rope.scaling.attn_factor", 1.2),
        ("llama.rope.scaling.yarn_log_multiplier", 0.1),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.dimension_sections", [2, 3, 3, 0]),
        ("llama.attention.value_length", 8),
        ("llama.attention.causal", False),
        ("llama.attention.scale", 0.5),
        ("llama.expert_count", 8),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.something_new", 1),
        ("general.type", "adapter"),
        ("tokenizer.ggml.model", "rwkv"),
        ("tokenizer.ggml.pre", "unheard-of"),
        ("tokenizer.ggml.remove_extra_whitespaces", True),
    ],
)
def test_what_is_not_applied_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(CheckpointError, match=key):
        opened(write_gguf(tmp_path, small_model(), {key: value}))


@pytest.mark.parametrize("per_shard", [6, 20])
def test_any_shard_opens_the_whole(tmp_path, per_shard):
    write_gguf(tmp_path, stock := small_model(), per_shard=per_shard)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) > 1
    assert_computes(opened(shards[0]), stock)
    assert_computes(opened(shards[-1]), stock)
    assert_computes(AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=shards[0].name), stock, fused=False)


def test_shards_that_do_not_belong(tmp_path):
    first = write_gguf(tmp_path, small_model(), per_shard=8)
    _, second, last = sorted(tmp_path.iterdir())
    with pytest.raises(CheckpointError, match=r"shard 1 of 3.*-00001-of-00003\.gguf"):
        opened(shutil.copy(first, tmp_path / "renamed.gguf"))
    other = write_gguf(tmp_path / "other", small_model(tie_word_embeddings=True), per_shard=8)
    for impostor in (second, other.with_name(last.name)):
        shutil.copy(impostor, last)
        with pytest.raises(CheckpointError, match=f"{last.name} is not shard 3"):
            opened(first)
    last.unlink()
    with pytest.raises(CheckpointError, match=f"{last.name} is missing"):
        opened(first)


def test_gguf_file_with_and_without_options(tmp_path):
    path = write_gguf(tmp_path, stock := small_model())
    (tmp_path / "config.json").write_text("[]")
    floats = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, use_cache=False)
    torch.testing.assert_close(floats.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert floats.config.use_cache is False
    assert_computes(optimize_model(floats, "fp16", kv_cache="fp32"), stock)
    options = {"gguf_file": path.name, "load_in_low_bit": "fp16", "kv_cache": "fp32"}
    assert_computes(AutoModelForCausalLM.from_pretrained(tmp_path, **options), stock)
    assert_computes(AutoModel.from_pretrained(tmp_path, **options), stock.model)
    assert_computes(AutoModelForCausalLM.from_pretrained(path, kv_cache="fp32"), stock)
    with pytest.warns(UserWarning, match="F16 to nf4"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, load_in_low_bit="nf4")
    expected = optimize_model(stock, "nf4")
    torch.testing.assert_close(dequantize(model).state_dict(), dequantize(expected).state_dict(), rtol=0, atol=0)


def test_arguments_are_applied_or_refused_by_name(tmp_path):
    path = write_gguf(tmp_path, stock := small_model())
    usual = {"device_map": "cpu", "torch_dtype": "auto", "trust_remote_code": True, "low_cpu_mem_usage": True}
    assert_computes(opened(path, **usual), stock)
    given = transformers.GenerationConfig(max_new_tokens=3)
    model = opened(path, dtype="bfloat16", attn_implementation="eager", use_cache=False, generation_config=given)
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert (model.config.use_cache, model.generation_config.max_new_tokens) == (False, 3)
    refused = {"dtype": "int8", "device_map": {"model": "cpu"}, "max_memory": {"cpu": 1}, "calibration": [], "typo": 1}
    for name, value in refused.items():
        with pytest.raises(ValueError, match=name):
            opened(path, **{name: value})


def test_a_device_map_places_the_model(tmp_path, device):
    model = AutoModelForCausalLM.from_gguf(write_gguf(tmp_path, small_model()), device_map=str(device))[0]
    assert (model.device.type, model.dtype) == (device.type, torch.bfloat16)
