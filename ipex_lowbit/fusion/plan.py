"""A layer's description, proved and bound to a back end."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from ..backends.step import Step
from ..backends.torch.runner import TorchRunner
from ..errors import Unsupported, WeightsMoved
from ..kv.adopt import adopt, half_of
from ..kv.layer import KVLayer
from ..kv.recurrent import RecurrentView
from ..kv.sharing import borrowed_states
from ..nn.linear import LowBitLinear
from ..nn.weight import PackedWeight
from ..spec import Attention, Experts, Layer, Stack, Sublayer
from ..spec.projections import adapters_of, base_of
from ..state.codecs import Codec, default_codec
from ..state.outliers import outlier_channels
from .call import LayerCall
from .guards import Guards
from .masks import implicit_mask_of, with_even_blind_rows
from .signature import ENCODER_NAMES, Signature, cache_in
from .verdicts import Verdicts

# The arguments that a fused layer reads, and those that the described layers pass on and never use.
_READ_OR_IDLE = {
    *("attention_mask", "position_embeddings", "cache", "past_key_values", "is_causal"),
    *("cross_attention_states", "cross_attention_mask", "full_text_row_masked_out_mask"),
    *("position_ids", "use_cache", "cache_position"),
}


def check_linear(projection: Any) -> None:
    adapters = (matrix for each in adapters_of(projection) for matrix in each[:2])
    for linear in (base_of(projection), *adapters):
        if type(linear) not in (nn.Linear, LowBitLinear):
            raise Unsupported(f"a projection is a {type(linear).__name__}")
        if "weight" not in linear._parameters:
            raise Unsupported("a projection's weight is computed on the fly")
        weight = linear.weight
        if type(weight) is PackedWeight and (weight.transposed or type(linear) is not LowBitLinear):
            raise Unsupported("a projection's weight was replaced: call optimize_model again")
        if weight.shape != (linear.out_features, linear.in_features):
            raise Unsupported("a projection's weight does not have its shape")


def _check_stacks(op: Experts) -> None:
    if any(isinstance(each, PackedWeight) and each.transposed != op.transposed for each in (op.up, op.down)):
        raise Unsupported("its experts' weight was replaced: call optimize_model again")


class Plan:
    """Good for as long as its `guards` see no change. Building one raises `Unsupported` with the reason."""

    def __init__(self, layer: nn.Module, guards: Guards, verdicts: Verdicts) -> None:
        whole, (self.tuple_length, self.guess) = verdicts.require(layer, guards)
        self.description = description = self._own_part(layer, whole)
        self.guards, self.signature = guards, Signature(layer)
        for linear in description.linears:
            check_linear(linear)
        for op in description.ops:
            if isinstance(op, Experts):
                _check_stacks(op)
        self.width, self.runner = description.width, backends.runner(stack := Stack([description]))
        self.has_dropout = guards.root_drops or bool(guards.dropping_parts)

        self.attentions, self.recurrents = description.attentions, description.recurrents
        self.own, self.cross = ([each.op for each in self.attentions if each.op.is_cross == x] for x in (False, True))
        if len({op.heads for op in self.own}) > 1 or len({(op.heads, op.qkv[1].in_features) for op in self.cross}) > 1:
            raise Unsupported("its attentions differ in their number of heads or in their source")
        self.sharing = next((op for op in self.own if op.shared_as is not None), None)
        if (self.sharing and len(self.attentions) > 1) or (self.recurrents and self.attentions):
            raise Unsupported("it has attention beside another op that shares keys or is recurrent")
        self.layer_input_width = max((each.stop for each in stack.layer_input_columns.values()), default=0)
        self._cached = [(each, each.op.kv_heads) for each in self.attentions if not each.op.borrowed_heads]
        self.has_keys = bool(self._cached)
        self._runners = {(op.causal, op.window, True): self.runner for op in self.own[:1]}
        self._outliers: dict[tuple[Attention, int], Tensor | None] = {}
        self.window_is_in_mask, signature = self.signature.is_stock, self.signature
        read = self.guess.arguments if self.guess else self._arguments_read()
        self.unread = (
            (guards.code.argument_names | {*signature.defaults, "attention_mask"}) - read - set(signature.positions[:1])
        )
        self.takes_rotary = any(op.rope for op in self.own) and ("position_embeddings" in signature or bool(self.guess))

    def _own_part(self, layer: nn.Module, description: Layer) -> Layer:
        """Returns what this process runs of the layer."""
        return description

    def _arguments_read(self) -> set[str]:
        signature = self.signature
        further = {
            ENCODER_NAMES: self.cross,
            ("position_bias",): signature.takes_bias,
            ("per_layer_input",): self.layer_input_width,
            ("shared_kv_states",): self.sharing or signature.is_stock,
            ("cu_seqlens", "max_seqlen"): signature.is_ragged,
        }
        return _READ_OR_IDLE.union(*(names for names, is_read in further.items() if is_read))

    def unread_argument(self, arguments: dict[str, Any]) -> str | None:
        """The reason to fall back, if an argument means something to the stock code alone."""
        for name in self.unread.intersection(arguments):
            value, default = arguments[name], self.signature.defaults.get(name)
            if value is not default and not all(each is None or each is False for each in (value, default)):
                return f"it is given {name}, which the fused layer does not read"
        return None

    def outliers(self, sublayer: Sublayer[Attention], rotary_dim: int) -> Tensor | None:
        key = sublayer.op, 0 if sublayer.op.is_cross else rotary_dim
        if key not in self._outliers:
            self._outliers[key] = outlier_channels(self.runner.typical_key_sizes(sublayer), key[1])
        return self._outliers[key]

    def cache_views(
        self,
        cache: Any,
        batch: int,
        dtype: torch.dtype,
        device: torch.device,
        codec: Codec,
        rotary_dim: int,
        crosses: bool = True,
    ) -> list[KVLayer]:
        """Takes over the cache's layer for each attention sublayer that has keys of its own."""
        views: list[KVLayer] = []
        for sublayer, heads in self._cached:
            op = sublayer.op
            if op.is_cross and not crosses:
                continue
            if op.layer_idx is None:
                raise Unsupported("it is given a cache, and its description has no layer_idx")
            if (
                op.is_cross
                and half_of(cache, True) is cache
                and any(each.layer_idx == op.layer_idx for each in self.own)
            ):
                raise Unsupported("its two attentions are given one cache")
            find_outliers = functools.partial(self.outliers, sublayer, rotary_dim)
            geometry = (batch, heads, op.head_dim, device)
            views.append(
                view := adopt(half_of(cache, op.is_cross), op.layer_idx, geometry, dtype, codec, find_outliers)
            )
            view.holds_image, view.lazy_keys = op.is_cross, op.keys_are_polled
        return views

    def _crosses(self, arguments: dict[str, Any]) -> bool:
        is_optional = self.signature.source_names is ENCODER_NAMES
        return bool(self.cross) and not (is_optional and arguments.get(ENCODER_NAMES[0]) is None)

    def views_for_call(self, x: Tensor, arguments: dict[str, Any], codec: Codec) -> list[KVLayer]:
        """Checks the call's angles, and takes over the layers of its cache, if it has one."""
        rotary_dim = self.rotary_dim(arguments.get("position_embeddings"), x)
        if (cache := cache_in(arguments)) is None:
            return []
        views = self.cache_views(cache, x.shape[0], x.dtype, x.device, codec, rotary_dim, self._crosses(arguments))
        first = next(iter(half_of(cache, False).layers), None) if views and not self.guess else None
        # The first layer has taken this call's tokens already.
        if type(first) is KVLayer and not first.holds_image and not any(view is first for view in views):
            for view in views:
                if not view.holds_image and first.cumulative_length not in (0, view.cumulative_length + x.shape[1]):
                    raise mismatched_lengths(first.cumulative_length - x.shape[1], view.cumulative_length)
        return views

    def rotary_dim(self, rotary: Any, x: Tensor) -> int:
        if not self.takes_rotary or (rotary is None and self.guess and self.guess.rope_is_optional):
            return 0
        if type(rotary) not in (tuple, list) or len(rotary) != 2:
            raise Unsupported("position_embeddings is not a (cos, sin) pair")
        shape = rotary[0].shape
        fits = len(shape) == 3 and shape[0] in (1, x.shape[0]) and shape[1] == x.shape[1] and shape == rotary[1].shape
        dim = 2 * shape[-1] if self.own[0].angles == "pair" else shape[-1]
        if not fits or dim % 2 or not 0 < dim <= min(op.head_dim for op in self.own):
            raise Unsupported("position_embeddings has an unusual shape")
        if self.guess and shape[2] != self.guess.angles:
            raise Unsupported("position_embeddings has another size than on the probe")
        return dim

    def run(self, layer: nn.Module, x: Tensor, arguments: dict[str, Any], views: list[KVLayer]) -> Tensor:
        sharing, cache, crosses = self.sharing, cache_in(arguments), self._crosses(arguments)
        if lends := sharing is not None and not sharing.borrowed_heads:
            views = views or [self._view_to_lend(x)]
            if not hasattr(arguments.get("shared_kv_states"), "__setitem__"):
                raise Unsupported("it is given no shared_kv_states")
        call, runner = LayerCall(x, views, implicit_mask_of(arguments.get("attention_mask"))), self.runner
        if sharing is not None and not lends:
            call.borrowed = borrowed_states(arguments.get("shared_kv_states"), sharing, x)
        if self.own:
            runner = self._mask_self_attention(call, layer, arguments, crosses or not self.cross)
        elif self.cross and not crosses:
            raise Unsupported("there are no keys to attend to")
        else:
            call.make_segments(None)
        if self.recurrents:
            call.hide_from_recurrence(arguments.get("attention_mask"))
            for op in self.recurrents if cache is not None else ():
                call.recurrent_views.append(RecurrentView(cache, op, x.device, [0] * call.batch, call.tokens))
        updated = getattr(cache, "is_updated", {}) if crosses else {}
        if crosses:
            is_cached = bool(updated.get(self.cross[0].layer_idx))
            call.set_cross_inputs(arguments, self.signature.source_names, self.cross[0], is_cached)
        if self.layer_input_width:
            call.set_layer_inputs(arguments.get("per_layer_input"), self.layer_input_width)
        result = self._run_step(runner, call.step(), x, arguments)
        if not self.guards.memory_in_place():
            raise WeightsMoved
        if sharing is not None and lends:
            arguments["shared_kv_states"][sharing.shared_as] = views[0].in_view_with(call.tokens)
        if crosses:
            updated[self.cross[0].layer_idx] = True
        return call.finish(result)

    def _run_step(self, runner: TorchRunner, step: Step | None, x: Tensor, arguments: dict[str, Any]) -> Tensor | None:
        return None if step is None else runner(step)

    def _view_to_lend(self, x: Tensor) -> KVLayer:
        view, op = KVLayer(default_codec(x.dtype, True)), self.own[0]
        view.prepare((len(x), op.kv_heads, op.head_dim, x.device), x.dtype, lambda: None)
        return view

    def _mask_self_attention(
        self, call: LayerCall, layer: nn.Module, arguments: dict[str, Any], is_whole: bool
    ) -> TorchRunner:
        """Makes the call's segments, and returns the runner whose rules go with their mask."""
        op, mask, implicit = self.own[0], arguments.get("attention_mask"), call.implicit
        rotary, bias = arguments.get("position_embeddings") if self.takes_rotary else None, None
        if self.signature.takes_bias:
            bias = arguments.get("position_bias")
        keeps_rule = arguments.get("is_causal") is None or (self.guess and not self.guess.follows_is_causal)
        causal = op.causal if keeps_rule else bool(arguments["is_causal"])
        if self.signature.is_ragged:
            call.make_ragged_segments(rotary, arguments.get("cu_seqlens"))
            return self.runner
        if implicit is not None:
            if causal == implicit.causal and not self.cross and not self.sharing and not self.layer_input_width:
                call.share_segments(rotary, bias, op)
                return self._runner_for(causal, implicit.windows[layer], True)
            mask = implicit.build(layer, call.x, cache_in(arguments))
        call.make_segments(rotary)
        keys = call.set_mask(with_even_blind_rows(mask) if self.guess else mask, bias, op)
        if mask is None and self.window_is_in_mask and op.window and keys > op.window:
            raise Unsupported("it has more keys than its window, and no mask")
        return self._runner_for(causal, op.window, is_whole)

    def _runner_for(self, causal: bool, window: int | None, is_whole: bool) -> TorchRunner:
        if (key := (causal, window, is_whole)) not in self._runners:
            description = self.description if is_whole else self.description.without_cross_attention()
            self._runners[key] = backends.runner(Stack([description.with_masking(causal, window)]))
        return self._runners[key]


def mismatched_lengths(one: int, other: int) -> ValueError:
    return ValueError(
        f"The cache's layers hold {one} and {other} tokens: it belongs to another model, or a call with it was "
        "interrupted."
    )
