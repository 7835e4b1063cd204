"""A layer's description, bound to a back end, and the checks on each call of it."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from ..backends.call import LayerCall
from ..errors import Unsupported
from ..kv.adopt import adopt
from ..kv.layer import KVLayer
from ..models import describe
from ..nn.linear import LowBitLinear
from ..nn.weight import PackedWeight
from ..state.codecs import Codec
from ..state.outliers import outlier_channels
from .guards import Guards

# The arguments that a fused block reads, and those that the described layers pass on and never use.
_READ_OR_IDLE = {
    *("attention_mask", "position_embeddings", "cache", "past_key_values", "is_causal"),
    *("cross_attention_states", "cross_attention_mask", "full_text_row_masked_out_mask"),
    *("position_ids", "use_cache", "cache_position"),
}


def _check_linear(linear: Any) -> None:
    if type(linear) not in (nn.Linear, LowBitLinear):
        raise Unsupported(f"a projection is a {type(linear).__name__}")
    if "weight" not in linear._parameters:
        raise Unsupported("a projection's weight is computed on the fly")
    weight = linear.weight
    if type(weight) is PackedWeight and (weight.transposed or type(linear) is not LowBitLinear):
        raise Unsupported("a projection's weight was replaced: call optimize_model again")
    if weight.shape != (linear.out_features, linear.in_features):
        raise Unsupported("a projection's weight does not have its shape")


class Plan:
    """Good for as long as its `watch` sees no change. Building one raises `Unsupported` with the reason."""

    def __init__(self, layer: nn.Module, watch: Guards) -> None:
        self.block = block = describe(layer)
        for linear in (linear for linears in block.roles.values() for linear in linears):
            _check_linear(linear)
        if reason := watch.replaced_forward():
            raise Unsupported(reason)
        self.watch, self.runner = watch, backends.block_runner(block, watch.floats)
        self.has_dropout = watch.layer_drops or bool(watch.dropping_parts)

        attention = block.attention.op
        self.width, self.heads, self.kv_heads, self.head_dim = (
            block.width,
            attention.heads,
            attention.kv_heads,
            attention.head_dim,
        )
        self.cross, self.causal, self.index = attention.source == "cross", attention.causal, attention.layer_idx
        self.keys_are_polled = attention.keys_are_polled
        # transformers' layers get their window from the mask alone.
        self.window = attention.window if type(layer).__module__.startswith("transformers.") else None
        _, *parameters = inspect.signature(type(layer).forward).parameters.values()
        named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
        self.positions = [name for name, each in named.items() if each.kind is not each.KEYWORD_ONLY]
        self.accepted = None if any(each.kind is each.VAR_KEYWORD for each in parameters) else set(named)
        self.defaults = {name: each.default for name, each in named.items()}
        self.unread = (watch.code.argument_names | set(named)) - _READ_OR_IDLE - set(self.positions[:1])
        self.takes_rotary = "position_embeddings" in named and not self.cross
        self._wide: dict[int, Tensor | None] = {}

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The hidden states, and the arguments by name."""
        if len(args) == 1:
            x, arguments = args[0], kwargs
        else:
            arguments = dict(zip(self.positions, args, strict=False)) | kwargs
            if len(arguments) != len(args) + len(kwargs) or not self.positions:
                raise Unsupported("its arguments do not fit its forward")
            x = arguments.get(self.positions[0])
        if self.accepted is not None and not self.accepted.issuperset(arguments):
            raise Unsupported("its arguments do not fit its forward")
        return x, arguments

    def unread_argument(self, arguments: dict[str, Any]) -> str | None:
        """The reason to fall back, if an argument means something to the stock code alone."""
        for name in self.unread.intersection(arguments):
            value, default = arguments[name], self.defaults.get(name)
            if value is not default and not (default is None and value is False):
                return f"it is given {name}, which the fused block does not read"
        return None

    def _wide_channels(self, rotary_dim: int) -> Tensor | None:
        if rotary_dim not in self._wide:
            self._wide[rotary_dim] = outlier_channels(self.runner.typical_key_sizes(), rotary_dim)
        return self._wide[rotary_dim]

    def cache_layer(self, x: Tensor, arguments: dict[str, Any], codec: Codec) -> KVLayer | None:
        cache = arguments.get("cache")
        if cache is None:
            cache = arguments.get("past_key_values")
        if cache is None:
            return None
        if self.index is None:
            raise Unsupported("it is given a cache, and its description has no layer_idx")
        rotary = arguments.get("position_embeddings") if self.takes_rotary else None
        batch, tokens, _ = x.shape
        geometry = (batch, self.kv_heads, self.head_dim, x.device)
        layer = adopt(
            cache, self.index, geometry, x.dtype, codec, lambda: self._wide_channels(self._rotary_dim(rotary, x))
        )
        layer.holds_image, layer.lazy_keys = self.cross, self.keys_are_polled
        first = cache.layers[0]
        follows_first = self.index and not self.cross and type(first) is KVLayer and not first.holds_image
        if follows_first and first.cumulative_length not in (0, layer.cumulative_length + tokens):
            raise ValueError(
                f"The cache's layers hold {first.cumulative_length - tokens} and {layer.cumulative_length} tokens: "
                "it belongs to another model, or a call with it was interrupted."
            )
        return layer

    def _rotary_dim(self, rotary: Any, x: Tensor) -> int:
        if not self.takes_rotary:
            return 0
        if type(rotary) not in (tuple, list) or len(rotary) != 2:
            raise Unsupported("position_embeddings is not a (cos, sin) pair")
        shape = rotary[0].shape
        fits = len(shape) == 3 and shape[0] in (1, x.shape[0]) and shape[1] == x.shape[1] and shape == rotary[1].shape
        if not fits or shape[2] % 2 or not 0 < shape[2] <= self.head_dim:
            raise Unsupported("position_embeddings has an unusual shape")
        return shape[2]

    def call(self, x: Tensor, arguments: dict[str, Any], cache: KVLayer | None) -> LayerCall:
        """The stock forward's arguments, with every shape checked."""
        batch, tokens, _ = x.shape
        rotary = source = row_scale = None
        new_keys = tokens
        if self.cross:
            mask, source, row_scale = self._cross_inputs(x, arguments, cache)
            new_keys = 0 if source is None else source.shape[1]
        else:
            mask = arguments.get("attention_mask")
            if self._rotary_dim(arguments.get("position_embeddings"), x):
                rotary = arguments["position_embeddings"]
        keys = new_keys if cache is None else new_keys + cache.in_view
        if mask is not None:
            if (
                not isinstance(mask, Tensor)
                or mask.ndim != 4
                or not (mask.dtype == torch.bool or mask.is_floating_point())
            ):
                raise Unsupported("the attention mask is not a 4-D tensor of bools or floats")
            shape = mask.shape
            if (
                shape[0] not in (1, batch)
                or shape[1] not in (1, self.heads)
                or shape[2] not in (1, tokens)
                or shape[3] != keys
            ):
                raise Unsupported("the attention mask does not match the queries and keys")
        if not keys:
            raise Unsupported("there are no keys to attend to")
        if mask is None and self.window and keys > self.window:
            raise Unsupported("it has more keys than its window, and no mask")
        causal = arguments.get("is_causal")
        return LayerCall(
            x,
            rotary,
            mask,
            self.causal if causal is None or self.cross else bool(causal),
            cache,
            new_keys,
            source,
            row_scale,
        )

    def _cross_inputs(self, x: Tensor, arguments: dict[str, Any], cache: KVLayer | None) -> tuple[Any, Any, Any]:
        mask, source = arguments.get("cross_attention_mask"), arguments.get("cross_attention_states")
        row_scale = arguments.get("full_text_row_masked_out_mask")
        if source is not None:
            width = self.block.attention.op.qkv[1].in_features
            if source.shape[-1] != width or not source.numel() or source.numel() // width % len(x):
                raise Unsupported("cross_attention_states does not match the batch")
            source = source.reshape(len(x), -1, width)
            if cache is not None and cache.in_view and mask is not None and mask.shape[-1] == source.shape[1]:
                cache.forget_tokens()  # A later turn brings the earlier images again.
        if row_scale is not None and row_scale.shape != (len(x), 1, x.shape[1], 1):
            raise Unsupported("full_text_row_masked_out_mask does not match the text")
        return mask, source, row_scale
