"""A damaged or absurd GGUF header or JSON file loads and runs, or gives a CheckpointError that names the cause."""

import codecs
import json
import os
import shutil
import struct

import numpy as np
import pytest
import tiny
import torch
import transformers
from gguf_files import KEYS, TOKENS, small_model, write_gguf
from hypothesis import given, settings
from hypothesis import strategies as st

from ipex_lowbit import AutoModel, AutoModelForCausalLM, CheckpointError, optimize_model
from ipex_lowbit.hf.config_file import read_config

NAN, INF = float("nan"), float("inf")
ODD_VALUES = [0, -1, 1, 3, 1000, 10**6, 2**31, 2**62, 0.5, 1e30, NAN, INF, True, "", "text", [1, 2], ["a"], [[1]], None]
EXAMPLES = 60


@pytest.fixture(scope="module")
def stock():
    return small_model()


@pytest.fixture(scope="module")
def header(tmp_path_factory, stock):
    """A file's bytes."""
    return write_gguf(tmp_path_factory.mktemp("gguf"), stock).read_bytes()


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    small_model().save_pretrained(folder / "float")
    optimize_model(small_model()).save_pretrained(folder / "low-bit")
    return folder


@pytest.fixture(params=["float", "low-bit"])
def folder(request, originals, tmp_path):
    return shutil.copytree(originals / request.param, tmp_path / "model")


def change(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)


def runs_or_is_refused(loader):
    try:
        model = loader()
    except CheckpointError as refusal:
        assert "model.gguf" in str(refusal) or "config" in str(refusal) or "tensor" in str(refusal)
        return
    ids = torch.tensor([[5, 6, 7]])
    assert model(ids, return_dict=True).logits.isfinite().all()
    assert model.generate(ids, max_new_tokens=2).shape[1] > 3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.block_count", 10**9),
        ("llama.block_count", 1000),
        ("llama.block_count", "2"),
        ("llama.context_length", 2**40),
        ("llama.embedding_length", [32, 32]),
        ("llama.vocab_size", 10**7),
        ("llama.attention.head_count", 0),
        ("llama.attention.head_count_kv", 3),
        ("llama.attention.layer_norm_rms_epsilon", NAN),
        ("llama.attention.layer_norm_rms_epsilon", None),
        ("llama.rope.freq_base", 0.0),
        ("llama.rope.scaling.factor", -1.0),
        ("general.alignment", 3),
        ("general.tags", [[1], [2]]),
        ("tokenizer.chat_template", 5),
        ("tokenizer.ggml.tokens", [1, 2]),
        ("tokenizer.ggml.tokens", [*TOKENS, "more"]),
        ("tokenizer.ggml.tokens", ["a", *TOKENS[1:]]),
        ("tokenizer.ggml.token_type", [1, 1]),
        ("tokenizer.ggml.merges", ["x y"]),
        ("tokenizer.ggml.eos_token_id", 101),
        ("tokenizer.ggml.add_bos_token", "no"),
    ],
)
def test_an_absurd_gguf_key_is_named(tmp_path, stock, key, value):
    with pytest.raises(CheckpointError, match=key):
        AutoModelForCausalLM.from_gguf(write_gguf(tmp_path, stock, {key: value}))


UP = (
    b"blk.1.ffn_up.weight"  # Its name is followed by a rank of 4 bytes, two sizes of 8, a type of 4 and an offset of 8.
)


@pytest.mark.parametrize(
    ("after", "skip", "new", "message"),
    [
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 0, struct.pack("<I", 9), "version 9"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "tensors, and the limit"),
        (b"GGUF", 12, struct.pack("<Q", 2**60), "keys, and the limit"),
        (b"GGUF", 20, struct.pack("<Q", 2**60), "bytes of text"),
        (b"general.architecture", 0, struct.pack("<I", 99), "unknown type 99"),
        (b"general.architecture", 4, struct.pack("<Q", 2**63), "architecture' runs past the end"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**40), "tokens' claims"),
        (b"ggml.tokens", 16, struct.pack("<Q", 2**64 - 1), "tokens' runs past the end"),
        (b"ggml.tokens", 24, b"\xff", "tokens.*not all UTF-8"),
        (b"ggml.bos_token_id", -12, b"e", "eos_token_id' appears twice"),
        (UP, -15, b"0", "ffn_up.weight' appears twice"),
        (UP, 0, struct.pack("<I", 2**30), "dimensions"),
        (UP, 4, struct.pack("<Q", 2**62), "ffn_up.weight' lies past the end"),
        (UP, 4, struct.pack("<QQ", 64, 32), "up_proj.weight has shape"),
        (UP, 20, struct.pack("<I", 999), "type 999"),
        (UP, 20, struct.pack("<I", 8), "after a gap"),
        (UP, 24, struct.pack("<Q", 0), "overlaps"),
    ],
)
def test_damaged_gguf_structure_is_named(tmp_path, header, after, skip, new, message):
    at = header.index(after) + len(after) + skip
    (path := tmp_path / "model.gguf").write_bytes(header[:at] + new + header[at + len(new) :])
    with pytest.raises(CheckpointError, match=message):
        AutoModelForCausalLM.from_gguf(path)
    with pytest.raises(CheckpointError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rope_freqs.weight", np.zeros(8, np.float32)),
        ("rope_freqs.weight", np.ones(3, np.float32)),
        ("output_norm.weight", np.full(32, NAN, np.float32)),
        ("blk.0.ffn_up.weight", np.ones((64, 32), np.int32)),
        ("blk.0.surplus.weight", np.ones(32, np.float32)),
    ],
)
def test_a_wrong_gguf_tensor_is_named(tmp_path, stock, name, value):
    with pytest.raises(CheckpointError, match=name):
        AutoModelForCausalLM.from_gguf(write_gguf(tmp_path, stock, tensors={name: value}))


MORE_KEYS = ["rope.scaling.factor", "rope.scaling.type", "attention.key_length", "attention.sliding_window"]


@pytest.mark.filterwarnings("ignore:.*rounded again")
@settings(max_examples=2 * EXAMPLES)
@given(data=st.data())
def test_any_change_to_a_gguf_header(tmp_path, stock, header, data):
    if data.draw(st.booleans()):
        keys = st.sampled_from([*KEYS, *(f"llama.{key}" for key in MORE_KEYS), "tokenizer.ggml.eot_token_id"])
        path = write_gguf(tmp_path, stock, {data.draw(keys): data.draw(st.sampled_from(ODD_VALUES))})
    else:
        at = data.draw(st.sampled_from(range(header.rindex(b"output.weight") + 45)))
        new = data.draw(st.binary(min_size=1, max_size=2))
        (path := tmp_path / "model.gguf").write_bytes(header[:at] + new + header[at + len(new) :])
    runs_or_is_refused(lambda: AutoModelForCausalLM.from_gguf(path)[0])


@pytest.mark.filterwarnings("ignore::ipex_lowbit.FallbackWarning")  # Some changes ask for a model that is not fused.
@settings(max_examples=EXAMPLES)
@given(data=st.data())
def test_any_change_to_a_config(folder, data):
    clean = (folder / "config.json").read_bytes()
    if data.draw(st.integers(0, 3)):
        config = json.loads(clean)
        part = data.draw(st.sampled_from([config, config, *(each for each in config.values() if type(each) is dict)]))
        part[data.draw(st.sampled_from(sorted(part)))] = data.draw(st.sampled_from([*ODD_VALUES, {}]))
        changed = json.dumps(config).encode()
    else:
        at = data.draw(st.sampled_from(range(len(clean))))
        changed = clean[:at] + data.draw(st.binary(max_size=2)) + clean[at + 1 :]
    try:
        (folder / "config.json").write_bytes(changed)
        runs_or_is_refused(lambda: AutoModelForCausalLM.from_pretrained(folder, kv_cache="fp32"))
    finally:
        (folder / "config.json").write_bytes(clean)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_damaged_json_is_named(folder, name):
    clean = (folder / name).read_bytes()
    for content, message in (
        (b"[]", "not a JSON object"),
        (b"", "Expecting value"),
        (clean[:-9], "line"),
        (b"[" * 100_000, "nested"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, "nested"),
        (b'{"a": [' + b"[]," * 600_000 + b"1]}", "values"),
        (codecs.BOM_UTF8 + clean, "byte order mark"),
        (clean.decode().encode("utf-16"), "UTF-16"),
    ):
        (folder / name).write_bytes(content)
        with pytest.raises(CheckpointError, match=rf"[/\\]{name}.*{message}"):
            load(folder)
    os.truncate(folder / name, 20 << 20)
    with pytest.raises(CheckpointError, match="too large"):
        load(folder)


def test_line_ends_change_nothing(folder):
    expected = load(folder)
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    model = load(folder)
    assert torch.equal(tiny.result(model, tiny.text()), tiny.result(expected, tiny.text()))
    assert model.generation_config.eos_token_id == 2


def test_a_config_that_only_we_read_may_have_a_byte_order_mark(tmp_path):
    (tmp_path / "config.json").write_text('{"quantization_config": {"low_bit": "nf4"}}', encoding="utf-8-sig")
    assert read_config(tmp_path) == {"quantization_config": {"low_bit": "nf4"}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**6}, "num_hidden_layers"),
        ({"num_hidden_layers": 1000}, "more layers"),
        ({"num_hidden_layers": 3}, r"missing the tensor.*layers\.2"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers"),
        ({"text_config": {"inner": {"n_layer": 10**6}}}, "text_config.inner.n_layer"),
        ({"num_labels": 10**9}, "num_labels"),
        ({"vocab_size": 10**12}, "vocab_size"),
        ({"vocab_size": 10**7}, "has shape"),
        ({"intermediate_size": 65}, "has shape"),
        ({"hidden_size": 2**70}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"rms_norm_eps": NAN}, "rms_norm_eps"),
        ({"rms_norm_eps": {"__float__": "NaN"}}, "rms_norm_eps"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"sliding_window": -3}, "sliding_window"),
        ({"hidden_act": "unheard-of"}, "hidden_act"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"quantization_config": "awq"}, "quantization_config"),
    ],
)
def test_an_absurd_config_value_is_named(folder, changes, message):
    change(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        load(folder)


def test_position_tables_are_bounded(tmp_path):
    config = transformers.GPTJConfig(vocab_size=101, n_embd=32, n_head=2, n_layer=1, rotary_dim=8)
    transformers.GPTJModel(config).save_pretrained(tmp_path)
    change(tmp_path / "config.json", n_positions=10**9)
    with pytest.raises(CheckpointError, match=r"GB of tables.*n_positions"):
        AutoModel.from_pretrained(tmp_path, load_in_4bit=True)


def test_a_damaged_index_is_named(tmp_path, stock):
    stock.save_pretrained(tmp_path, max_shard_size=30_000)
    clean = (index := tmp_path / "model.safetensors.index.json").read_text()
    for content, message in (
        ("\ufeff" + clean, "byte order mark"),
        ('{"weight_map": [1]}', "weight_map"),
        (clean.replace('"model-0', '"../model-0'), "outside the folder"),
        (clean.replace('"model-0', '"absent-0'), "absent-0.* is missing"),
        (clean.replace('"metadata"', '"other"'), "no metadata"),
    ):
        index.write_text(content, encoding="utf-8")
        with pytest.raises(CheckpointError, match=message):
            load(tmp_path)


def test_the_largest_models_and_odd_labels_are_within_the_limits(tmp_path):
    for config in (
        transformers.LlamaConfig(num_hidden_layers=126, max_position_embeddings=10 << 20),
        transformers.DeepseekV3Config(),
        transformers.Gemma3Config(),
        transformers.Mamba2Config(),
        transformers.ViTConfig(id2label={**dict.fromkeys(range(21_000), "cat"), 21_000: "layers"}),
    ):
        content = json.loads(config.to_json_string(use_diff=False)) | {"label2id": {"layers": 21_000}}
        (tmp_path / "config.json").write_text(json.dumps(content))
        assert read_config(tmp_path) == content
