"""Opens a GGUF file: the tensors through the gguf package, the config and the tokenizer through transformers."""

import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from torch import Tensor, nn

from ..backends.cpu.memory import empty_weight
from ..config import LowBitConfig
from ..conversion import check_kv_cache, finish, pack
from ..errors import CheckpointError
from ..formats import FORMATS
from ..formats.gguf import SAME_VALUES, from_gguf_rows
from ..nn.convert import install
from ..selection import Target, check_patterns, matches, select
from .checkpoint import low_memory_init
from .internals import tqdm
from .quantizer import register_with
from .stored import refuse_misfits

# Those whose tensors llama.cpp stores as they are, but for llama's Q and K. Mistral goes by "llama" too.
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
_HALVES = {"F16": "fp16", "BF16": "bf16"}


def _open(path: Path) -> tuple[gguf.GGUFReader, str]:
    try:
        reader = gguf.GGUFReader(path)
        architecture = str(reader.fields["general.architecture"].contents())
    except (OSError, ValueError, KeyError, IndexError, OverflowError) as error:
        raise CheckpointError(f"{path} is missing, truncated or not a GGUF file: {error}") from error
    if architecture not in _ARCHITECTURES:
        raise CheckpointError(f"{path} holds a {architecture} model. from_gguf reads {', '.join(_ARCHITECTURES)}.")
    return reader, architecture


def _complete_config(reader: gguf.GGUFReader, architecture: str, config: Any, factors: Any) -> None:
    """transformers leaves out a file's RoPE scaling, and at times its head size."""
    if head_dim := reader.fields.get(f"{architecture}.attention.key_length"):
        config.head_dim = head_dim.contents()
    kind = reader.fields.get(f"{architecture}.rope.scaling.type")
    if kind and kind.contents() != "none" and config.rope_parameters["rope_type"] == "default":
        raise CheckpointError(f"The file asks for {kind.contents()} RoPE scaling, which from_gguf does not read.")
    if factors is not None:  # Llama 3's scaling, as one divisor for each frequency: which is what longrope takes.
        divisors, length = factors.data.tolist(), config.max_position_embeddings
        config.rope_parameters |= {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors}
        config.rope_parameters |= {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": length}


def _rows(tensor: gguf.ReaderTensor, heads: int | None) -> np.ndarray:
    """llama.cpp interleaves the two halves of each Q and K head."""
    data = np.array(tensor.data)
    return data if heads is None else data.reshape(heads, -1, 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)


def _floats(tensor: gguf.ReaderTensor, rows: np.ndarray) -> Tensor:
    try:
        return torch.from_numpy(np.array(gguf.dequantize(rows, tensor.tensor_type), dtype=np.float32))
    except NotImplementedError as error:
        raise CheckpointError(
            f"The gguf package cannot decode {tensor.name}, of type {tensor.tensor_type.name}."
        ) from error


def _nearest_format(tensor: gguf.ReaderTensor) -> str:
    """A format with more bits than the tensor has, so that the second rounding adds little."""
    bits = 8 * tensor.n_bytes / tensor.n_elements
    return _HALVES.get(tensor.tensor_type.name, "asym_int5" if bits < 5 else "sym_int8" if bits < 16 else "fp16")


def _packed(
    target: Target, tensor: gguf.ReaderTensor, rows: np.ndarray, forced: bool, converted: Counter[str]
) -> Tensor:
    kind = tensor.tensor_type.name
    if not forced:
        target.format = SAME_VALUES.get(kind) or FORMATS[_nearest_format(tensor)]
    if target.format is SAME_VALUES.get(kind):
        packed = from_gguf_rows(SAME_VALUES[kind], torch.from_numpy(rows), int(tensor.shape[0]))
        return empty_weight(tuple(packed.shape)).copy_(packed)
    if _HALVES.get(kind) != target.format.name:
        converted[f"{kind} to {target.format.name}"] += 1
    return pack(target, _floats(tensor, rows))


def load_gguf(
    path: str | os.PathLike[str], options: dict[str, Any], dtype: torch.dtype = torch.float32
) -> tuple[Any, Any]:
    """With `low_bit` among the options every matrix gets that format; otherwise each keeps the file's."""
    path, config = Path(path), LowBitConfig(**options)
    reader, architecture = _open(path)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    model_config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    _complete_config(reader, architecture, model_config, tensors.pop("rope_freqs.weight", None))
    with low_memory_init():
        model = transformers.AutoModelForCausalLM.from_config(model_config, dtype=dtype)
    model.tie_weights()
    check_patterns(model, config)
    check_kv_cache(model, config)

    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], model_config.num_hidden_layers)
    sources = {
        key: tensors.pop(str(names.get_name(key, (".weight", ".bias"))), None) for key, _ in model.named_parameters()
    }
    shapes = {key: tuple(map(int, tensor.shape[::-1])) for key, tensor in sources.items() if tensor}
    misshapen = [
        (key, shape, needed) for key, shape in shapes.items() if shape != (needed := model.get_parameter(key).shape)
    ]
    refuse_misfits(sources.keys() - shapes.keys(), misshapen)
    if tensors:
        raise CheckpointError(
            f"{path} holds tensors that {type(model).__name__} has no place for, such as {next(iter(tensors))}."
        )

    targets = {f"{target.name}.weight": target for target in select(model, config).targets}
    permuted = (
        {"q_proj": model_config.num_attention_heads, "k_proj": model_config.num_key_value_heads}
        if architecture == "llama"
        else {}
    )
    converted = Counter[str]()
    for key, tensor in tqdm(list(sources.items()), desc="Loading weights"):
        owner, _, attribute = key.rpartition(".")
        rows = _rows(tensor, permuted.get(owner.rpartition(".")[2]))
        if target := targets.get(key):
            forced = "low_bit" in options or any(
                matches(pattern, name) for pattern in config.overrides for name in target.modules
            )
            packed = _packed(target, tensor, rows, forced, converted)
            install(target.distinct, target.format, packed, dtype)
        else:
            setattr(model.get_submodule(owner), attribute, nn.Parameter(_floats(tensor, rows).to(dtype)))
    model.tie_weights()
    if converted:
        counts = ", ".join(f"{count} from {how}" for how, count in converted.items())
        warnings.warn(f"{path.name}: tensors were rounded again: {counts}.", stacklevel=3)
    if "low_bit" not in options and targets:
        config.low_bit = Counter(target.format.name for target in targets.values()).most_common(1)[0][0]
    register_with(model, config)
    finish(model.eval(), config)
    return model, transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
