"""A layer's description, proved and bound to a back end."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from ..backends.torch.runner import TorchRunner
from ..errors import Unsupported, WeightsMoved
from ..kv.adopt import adopt
from ..kv.layer import KVLayer
from ..models import describe
from ..nn.linear import LowBitLinear
from ..nn.weight import PackedWeight
from ..spec import Attention, Stack, Sublayer
from ..state.codecs import Codec
from ..state.outliers import outlier_channels
from .call import LayerCall
from .guards import Guards
from .masks import implicit_mask_of
from .proof import Proofs

# The arguments that a fused layer reads, and those that the described layers pass on and never use.
_READ_OR_IDLE = {
    *("attention_mask", "position_embeddings", "cache", "past_key_values", "is_causal"),
    *("cross_attention_states", "cross_attention_mask", "full_text_row_masked_out_mask"),
    *("position_ids", "use_cache", "cache_position"),
}


def check_linear(linear: Any) -> None:
    if type(linear) not in (nn.Linear, LowBitLinear):
        raise Unsupported(f"a projection is a {type(linear).__name__}")
    if "weight" not in linear._parameters:
        raise Unsupported("a projection's weight is computed on the fly")
    weight = linear.weight
    if type(weight) is PackedWeight and (weight.transposed or type(linear) is not LowBitLinear):
        raise Unsupported("a projection's weight was replaced: call optimize_model again")
    if weight.shape != (linear.out_features, linear.in_features):
        raise Unsupported("a projection's weight does not have its shape")


def cache_in(arguments: dict[str, Any]) -> Any:
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


class Plan:
    """Good for as long as its `guards` see no change. Building one raises `Unsupported` with the reason."""

    def __init__(self, layer: nn.Module, guards: Guards, proofs: Proofs) -> None:
        self.description = description = describe(layer)
        for linear in (linear for linears in description.roles.values() for linear in linears):
            check_linear(linear)
        if reason := guards.replaced_code():
            raise Unsupported(reason)
        proofs.require(layer, guards)
        self.guards, self.width, self.runner = guards, description.width, backends.runner(Stack([description]))
        self.has_dropout = guards.root_drops or bool(guards.dropping_parts)

        self.attentions = description.attentions
        self.own, self.cross = ([each.op for each in self.attentions if each.op.is_cross == x] for x in (False, True))
        if len({op.heads for op in self.own}) > 1 or len({(op.heads, op.qkv[1].in_features) for op in self.cross}) > 1:
            raise Unsupported("its attentions differ in their number of heads or in their source")
        self._sizes = [(each.op.kv_heads, each.op.head_dim) for each in self.attentions]
        self._runners = {(op.causal, op.window): self.runner for op in self.own[:1]}
        self._outliers: dict[tuple[Attention, int], Tensor | None] = {}
        self.window_is_in_mask = type(layer).__module__.startswith("transformers.")

        _, *parameters = inspect.signature(type(layer).forward).parameters.values()
        named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
        self.positions = [name for name, each in named.items() if each.kind is not each.KEYWORD_ONLY]
        self.accepted = None if any(each.kind is each.VAR_KEYWORD for each in parameters) else set(named)
        self.defaults = {name: each.default for name, each in named.items()}
        self.unread = (guards.code.argument_names | set(named)) - _READ_OR_IDLE - set(self.positions[:1])
        self.takes_rotary = "position_embeddings" in named and bool(self.own)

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
                return f"it is given {name}, which the fused layer does not read"
        return None

    def outliers(self, sublayer: Sublayer[Attention], rotary_dim: int) -> Tensor | None:
        key = sublayer.op, 0 if sublayer.op.is_cross else rotary_dim
        if key not in self._outliers:
            self._outliers[key] = outlier_channels(self.runner.typical_key_sizes(sublayer), key[1])
        return self._outliers[key]

    def cache_views(
        self, cache: Any, batch: int, dtype: torch.dtype, device: torch.device, codec: Codec, rotary_dim: int
    ) -> list[KVLayer]:
        """Takes over the cache's layer for each attention sublayer."""
        views = []
        for sublayer, (heads, head_dim) in zip(self.attentions, self._sizes, strict=True):
            op = sublayer.op
            if op.layer_idx is None:
                raise Unsupported("it is given a cache, and its description has no layer_idx")
            find_outliers = functools.partial(self.outliers, sublayer, rotary_dim)
            views.append(
                view := adopt(cache, op.layer_idx, (batch, heads, head_dim, device), dtype, codec, find_outliers)
            )
            view.holds_image, view.lazy_keys = op.is_cross, op.keys_are_polled
        return views

    def views_for_call(self, x: Tensor, arguments: dict[str, Any], codec: Codec) -> list[KVLayer]:
        """Checks the call's angles, and takes over the layers of its cache, if it has one."""
        rotary_dim = self.rotary_dim(arguments.get("position_embeddings"), x)
        if (cache := cache_in(arguments)) is None:
            return []
        views = self.cache_views(cache, x.shape[0], x.dtype, x.device, codec, rotary_dim)
        first = cache.layers[0] if views else None
        # The first layer has taken this call's tokens already.
        if type(first) is KVLayer and not first.holds_image and not any(view is first for view in views):
            for view in views:
                if not view.holds_image and first.cumulative_length not in (0, view.cumulative_length + x.shape[1]):
                    raise mismatched_lengths(first.cumulative_length - x.shape[1], view.cumulative_length)
        return views

    def rotary_dim(self, rotary: Any, x: Tensor) -> int:
        if not self.takes_rotary:
            return 0
        if type(rotary) not in (tuple, list) or len(rotary) != 2:
            raise Unsupported("position_embeddings is not a (cos, sin) pair")
        shape = rotary[0].shape
        fits = len(shape) == 3 and shape[0] in (1, x.shape[0]) and shape[1] == x.shape[1] and shape == rotary[1].shape
        if not fits or shape[2] % 2 or not 0 < shape[2] <= min(op.head_dim for op in self.own):
            raise Unsupported("position_embeddings has an unusual shape")
        return shape[2]

    def run(self, layer: nn.Module, x: Tensor, arguments: dict[str, Any], views: list[KVLayer]) -> Tensor:
        call, runner = LayerCall(x, views, implicit_mask_of(arguments.get("attention_mask"))), self.runner
        rotary = arguments["position_embeddings"] if self.takes_rotary else None
        if self.own:
            runner = self._mask_self_attention(call, layer, arguments, rotary)
        else:
            call.make_segments(None)
        if self.cross:
            call.set_cross_inputs(arguments, self.cross[0])
        step = call.step()
        result = None if step is None else runner(step)
        if not self.guards.memory_in_place():
            raise WeightsMoved
        return call.finish(result)

    def _mask_self_attention(
        self, call: LayerCall, layer: nn.Module, arguments: dict[str, Any], rotary: Any
    ) -> TorchRunner:
        """Makes the call's segments, and returns the runner whose rules go with their mask."""
        op, mask, implicit = self.own[0], arguments.get("attention_mask"), call.implicit
        causal = op.causal if arguments.get("is_causal") is None else bool(arguments["is_causal"])
        if implicit is not None:
            if causal and not self.cross:
                call.share_segments(rotary)
                return self._runner_for(True, implicit.windows[layer])
            mask = implicit.build(layer, call.x, cache_in(arguments))
        call.make_segments(rotary)
        keys = call.set_mask(mask, op)
        if mask is None and self.window_is_in_mask and op.window and keys > op.window:
            raise Unsupported("it has more keys than its window, and no mask")
        return self._runner_for(causal, op.window)

    def _runner_for(self, causal: bool, window: int | None) -> TorchRunner:
        if (causal, window) not in self._runners:
            self._runners[causal, window] = backends.runner(Stack([self.description.with_masking(causal, window)]))
        return self._runners[causal, window]


def mismatched_lengths(one: int, other: int) -> ValueError:
    return ValueError(
        f"The cache's layers hold {one} and {other} tokens: it belongs to another model, or a call with it was "
        "interrupted."
    )
