"""Writes small GGUF files with the gguf package, with any key or tensor changed."""

from pathlib import Path

import gguf
import tiny
import torch
import transformers

# llama.cpp's converter wrote these files from tiny random models, whose weights Q8_0, MXFP4 and F16 hold exactly.
# logits.safetensors has each original model's float32 logits for its `input_ids`.
# llama-quantize wrote k-quants.gguf from one more, with a different type for nearly every matrix.
CONVERTED = Path(__file__).parent / "fixtures" / "gguf"
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
# In a byte-level vocabulary, Ġ spells a space.
TOKENS = ["<pad>", "<s>", "</s>", "Ġ", "ab", "12", "cd", *map(chr, range(33, 127))]
KEYS = {
    "llama.block_count": 2,
    "llama.context_length": 512,
    "llama.embedding_length": 32,
    "llama.feed_forward_length": 64,
    "llama.attention.head_count": 2,
    "llama.attention.head_count_kv": 1,
    "llama.attention.layer_norm_rms_epsilon": 1e-6,
    "llama.rope.freq_base": 1e4,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3] * 3 + [1] * 98,
    "tokenizer.ggml.merges": ["a b", "1 2"],
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
}


def small_model(model_type="llama", **changes):
    """Its weights are fp16 values, so a file holds them exactly."""
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(model_type, **tiny.TEXT | SIZES | changes)
    model = tiny.stir(transformers.AutoModelForCausalLM.from_config(config))
    for parameter in model.parameters():
        parameter.copy_(parameter.half())
    return model


def _add_keys(writer, keys):
    for key, value in keys.items():
        if type(value) is int and abs(value) >= 2**31:
            writer.add_int64(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _finish(writer):
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


def write_gguf(folder, model, keys=None, tensors=None, per_shard=0):
    """Returns the path of the first file. A key or a tensor that is given as None is left out."""
    folder.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama", split_max_tensors=per_shard)
    _add_keys(writer, KEYS | (keys or {}))
    names, stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for key, value in model.named_parameters():
        if key.split(".")[-2] in ("q_proj", "k_proj"):  # llama.cpp rotates neighbours, and transformers halves.
            first, second = torch.arange(len(value)).view(-1, 16).chunk(2, 1)
            value = value[torch.stack([first, second], -1).flatten()]
        stored[names.get_name(key, (".weight", ".bias"))] = (value.half() if value.ndim == 2 else value).numpy()
    for name, value in (stored | (tensors or {})).items():
        if value is not None:
            writer.add_tensor(name, value)
    _finish(writer)
    return writer.format_shard_names(folder / "model.gguf")[0]


def stored_tensors(name):
    """Returns the data and the type of each tensor in one of the converter's files."""
    return {each.name: (each.data, each.tensor_type) for each in gguf.GGUFReader(CONVERTED / f"{name}.gguf").tensors}


def changed(folder, name, keys=None, tensors=None):
    """Copies one of the converter's files. `{}` in a key stands for the architecture, and None leaves a thing out.

    A tensor is an array of floats, or its bytes and their type.
    """
    fields = gguf.GGUFReader(CONVERTED / f"{name}.gguf").fields
    values = {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
    values |= {key.format(values["general.architecture"]): value for key, value in (keys or {}).items()}
    writer = gguf.GGUFWriter(path := folder / f"{name}.gguf", values.pop("general.architecture"))
    _add_keys(writer, values)
    for key, value in (stored_tensors(name) | (tensors or {})).items():
        if value is not None:
            data, kind = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(key, data, raw_dtype=kind)
    _finish(writer)
    return path
