"""Reads the `<architecture>.*` keys that several families share, as the settings of a transformers config."""

from typing import Any

from ...errors import CheckpointError
from ..limits import MAX_EXPERTS, MAX_HEADS, MAX_LAYERS, MAX_POSITIONS, MAX_VOCABULARY
from .file import GgufFile
from .metadata import REQUIRED

MAX_WIDTH = 1 << 24
MAX_HEAD_SIZE = 1 << 14

Settings = dict[str, Any]


class Keys:
    """Gives a file's keys by their names after `<architecture>.`, and the sizes that every family has."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self._metadata, self._prefix = file, file.metadata, f"{file.architecture}."
        self.width = self.integer("embedding_length")
        self.context = self.integer("context_length", most=MAX_POSITIONS)
        self.heads = self.integer("attention.head_count", most=min(self.width, MAX_HEADS))
        self.blocks = self.integer("block_count", most=MAX_LAYERS)
        held = {name.split(".")[1] for name in file.tensors if name.startswith("blk.")}
        if self.blocks != len(held):
            raise self.refusal("block_count", f"is not the {len(held)} blocks that the file has tensors for")
        # The last blocks may draft further tokens, and the model's own logits do not depend on them.
        self.layers = self.blocks - self.integer("nextn_predict_layers", 0, least=0, most=self.blocks - 1)

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._metadata.values

    def refusal(self, name: str, cause: str) -> CheckpointError:
        return self._metadata.refusal(self._prefix + name, cause)

    def integer(self, name: str, default: Any = REQUIRED, *, least: int = 1, most: int = MAX_WIDTH) -> Any:
        return self._metadata.integer(self._prefix + name, default, least=least, most=most)

    def number(self, name: str, default: Any = REQUIRED, *, least: float = 0, most: float = 1e9) -> Any:
        return self._metadata.number(self._prefix + name, default, least=least, most=most)

    def flag(self, name: str, default: bool) -> bool:
        return self._metadata.flag(self._prefix + name, default)

    def text(self, name: str, default: str) -> str:
        return self._metadata.text(self._prefix + name, default)

    def is_array(self, name: str) -> bool:
        return self._metadata.is_array(self._prefix + name)

    def integers(self, name: str, length: int, *, least: int = 0, most: int = MAX_WIDTH) -> list[int]:
        values = self._metadata.array(self._prefix + name, integers=True, length=length)
        if not all(least <= value <= most for value in values):
            raise self.refusal(name, f"has a value that is not from {least} to {most:,}")
        return values

    def per_layer(self, name: str, default: Any = REQUIRED, *, least: int = 1, most: int = MAX_WIDTH) -> list[int]:
        """Reads a key that holds one integer for all layers, or an array with one for each."""
        if self.is_array(name):
            return self.integers(name, self.blocks, least=least, most=most)[: self.layers]
        return [self.integer(name, default, least=least, most=most)] * self.layers

    def same(self, name: str, values: list[int]) -> int:
        """Returns the one value that the key gives to some layers."""
        if len(set(values)) != 1:
            raise self.refusal(name, "does not give one value to the layers that need the same")
        return values[0]

    def uniform(self, name: str, default: Any = REQUIRED) -> int:
        return self.same(name, self.per_layer(name, default))

    def has_tensor(self, layer: int, name: str) -> bool:
        return f"blk.{layer}.{name}" in self.file.tensors

    def has_biases(self, part: str) -> bool:
        return any(f".{part}" in name and name.endswith(".bias") for name in self.file.tensors)


def vocabulary_size(keys: Keys) -> int:
    if (embedding := keys.file.tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"{keys.file.path} is missing the tensor token_embd.weight.")
    if (rows := embedding.shape[0]) > MAX_VOCABULARY:
        raise CheckpointError(
            f"{keys.file.path}: token_embd.weight has {rows:,} rows. The limit is {MAX_VOCABULARY:,}."
        )
    if keys.integer("vocab_size", rows, most=MAX_VOCABULARY) != rows:
        raise keys.refusal("vocab_size", f"is not the {rows} rows of token_embd.weight")
    return rows


def common_settings(keys: Keys) -> Settings:
    return {
        "num_hidden_layers": keys.layers,
        "vocab_size": vocabulary_size(keys),
        "hidden_size": keys.width,
        "num_attention_heads": keys.heads,
        "max_position_embeddings": keys.context,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", most=1),
        "tie_word_embeddings": "output.weight" not in keys.file.tensors,
    } | ({"attention_bias": True} if keys.has_biases("attn_") else {})


def kv_heads(keys: Keys, among: list[bool] | None = None) -> int:
    """Returns the number of key and value heads in the layers that `among` marks, or in all."""
    name = "attention.head_count_kv"
    counts = keys.per_layer(name, keys.heads, least=0, most=keys.heads)
    count = keys.same(name, [each for layer, each in enumerate(counts) if among is None or among[layer]])
    if not count or keys.heads % count:
        raise keys.refusal(name, f"does not divide the {keys.heads} heads")
    return count


def head_size(keys: Keys, suffix: str = "", *, partial_rope: bool = False) -> int:
    """Returns the size of a head. The keys of layers with a sliding window may have a `suffix`."""
    size = keys.integer(f"attention.key_length{suffix}", keys.width // keys.heads, most=MAX_HEAD_SIZE)
    if size % 2:
        raise CheckpointError(f"{keys.file.path}: head_count and key_length{suffix} give heads of odd size {size}.")
    for name in ["attention.value_length"] + ["rope.dimension_count"] * (not partial_rope):
        if keys.integer(name + suffix, size) != size:
            raise keys.refusal(name + suffix, f"is not the size of a key, {size}, as values and RoPE need it to be")
    return size


def window(keys: Keys, default: Any = 0) -> int | None:
    """Returns the length of the sliding window, or None if the file has none that is shorter than its context."""
    length = keys.integer("attention.sliding_window", default, least=0, most=MAX_POSITIONS)
    return length if 0 < length < keys.context else None


def sliding_layers(keys: Keys, period: Any = REQUIRED) -> list[bool]:
    """Marks the layers that have a sliding window. The file lists them, or the last of each `period` has none."""
    name = "attention.sliding_window_pattern"
    if keys.is_array(name):
        return [bool(each) for each in keys.per_layer(name, least=0, most=1)]
    period = keys.integer(name, period, least=0)
    return [not period or (layer + 1) % period > 0 for layer in range(keys.layers)]


def windows(keys: Keys, sliding: list[bool], default: Any = REQUIRED) -> Settings:
    """Returns the settings of a family in which only some layers have a sliding window."""
    return {
        "sliding_window": window(keys, default) or keys.context,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
    }


def expert_counts(keys: Keys) -> tuple[int, int]:
    """Returns how many experts a layer has, and how many of them each token uses."""
    count = keys.integer("expert_count", most=MAX_EXPERTS)
    if "expert_used_count" not in keys:
        raise keys.refusal("expert_count", "needs an expert_used_count")
    return count, keys.integer("expert_used_count", most=count)


def has_experts(keys: Keys) -> bool:
    return keys.integer("expert_count", 0, least=0, most=MAX_EXPERTS) > 0
