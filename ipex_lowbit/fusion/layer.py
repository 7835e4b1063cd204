"""The forward that takes a described layer's place. What it cannot serve goes to the stock forward."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import FallbackWarning, Unsupported
from ..kv.adopt import half_of, replace_empty_layer
from ..nn.bound import bound_function
from ..nn.casts import Conversion
from ..state.codecs import CODECS, default_codec
from ..torch_internals import GLOBAL_HOOKS, tree_leaves
from .guards import Guards
from .masks import cache_indices, implicit_mask_of
from .plan import Plan
from .signature import Signature, cache_in
from .stock_code import KnownCode
from .verdicts import Verdicts


@dataclass
class SharedByLayers:
    """What the fused layers of one model work out once for all of them."""

    known_code: KnownCode = field(default_factory=KnownCode)
    verdicts: Verdicts = field(default_factory=Verdicts)
    warned: set[str] = field(default_factory=set)


class NoPlan(NamedTuple):
    """Why a layer cannot run fused, for as long as the guards see no change."""

    guards: Guards
    reason: str


class FusedForward:
    """One layer's fused forward. A `Bound` on the layer calls it, with the layer as the first argument."""

    plan_class = Plan

    def __init__(self, kv_cache: str | None, keep_float32: bool, shared: SharedByLayers) -> None:
        self.shared = shared
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        self.codecs = {dtype: CODECS[kv_cache] if kv_cache else default_codec(dtype, keep_float32) for dtype in dtypes}
        self.fallbacks: Counter[str] = Counter()
        self._plan: Plan | NoPlan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plan": None}

    def plan(self, layer: nn.Module) -> Plan:
        plan = self._plan
        if plan is None or not plan.guards.unchanged(layer):
            self._plan = plan = None  # The old plan holds the old tensors.
            if any(GLOBAL_HOOKS):  # The proof would run them.
                raise Unsupported("a global module hook is registered")
            # The guards come first, so that they see what another thread changes during the planning.
            guards = Guards(layer, self.shared.known_code)
            try:
                plan = self.plan_class(layer, guards, self.shared.verdicts)
            except Unsupported as why:
                plan = NoPlan(guards, str(why))
            self._plan = plan
        if isinstance(plan, NoPlan):
            raise Unsupported(plan.reason)
        return plan

    def apply(self, layer: nn.Module, convert: Conversion, recurse: bool = True) -> nn.Module:
        """Serves as the layer's `_apply`, and drops the plan, which would keep the old tensors alive after a move."""
        self._plan = None
        return type(layer)._apply(layer, convert, recurse)

    def __call__(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return self._run(layer, args, kwargs)
        if torch.compiler.is_exporting():
            return type(layer).forward(layer, *args, **kwargs)
        return torch.compiler.disable(self._run)(layer, args, kwargs)

    def _run(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._run_fused(layer, args, kwargs)
        except Unsupported as why:
            self._note_fallback(layer, str(why))
        signature = Signature(layer)
        arguments = signature.by_name(args, kwargs)
        x: Any = args[0] if args else kwargs.get("hidden_states")
        self._convert_cache(layer, x, arguments.get("cache"))
        if implicit := implicit_mask_of(arguments.get("attention_mask")):
            mask = implicit.build(layer, x, cache_in(arguments))
            args, kwargs = signature.replaced(args, kwargs, "attention_mask", mask)
        return type(layer).forward(layer, *args, **kwargs)

    def _run_fused(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plan = self.plan(layer)
        guards, (x, arguments) = plan.guards, plan.signature.bind(args, kwargs)
        if torch.is_grad_enabled() and any(
            isinstance(each, Tensor) and each.requires_grad for each in tree_leaves((x, arguments, guards.tensors))
        ):
            raise Unsupported("gradients are required")
        reason = guards.hooked() or plan.unread_argument(arguments)
        if plan.has_dropout and guards.drops_out(layer):
            reason = "dropout is on: call model.eval()"
        elif plan.guess and layer.training:
            reason = "its description was guessed in evaluation mode: call model.eval()"
        if plan.signature.is_ragged:
            x, arguments = _as_one_row(x, arguments)
        if not isinstance(x, Tensor) or x.ndim != 3 or x.shape[2] != plan.width or not x.numel():
            raise Unsupported("the hidden states are empty or not [batch, tokens, width]")
        if (codec := self.codecs.get(x.dtype)) is None:
            raise Unsupported(f"the hidden states are {x.dtype}")
        views = plan.views_for_call(x, arguments, codec)  # Should the stock forward run, it writes the same format.
        if reason:
            raise Unsupported(reason)
        y = plan.run(layer, x, arguments, views)
        y = y[0] if plan.signature.is_ragged else y
        return (y, *[None] * (plan.tuple_length - 1)) if plan.tuple_length else y

    def _convert_cache(self, layer: nn.Module, x: Any, cache: Any) -> None:
        """A layer that takes its stock forward, such as one with a hook, still gets the cache format asked for."""
        codec = self.codecs.get(getattr(x, "dtype", torch.int8))
        if codec and codec.quantized:
            for index in cache_indices(layer):
                replace_empty_layer(half_of(cache, False), index, codec)

    def _note_fallback(self, layer: nn.Module, reason: str) -> None:
        self.fallbacks[reason] += 1
        if reason not in self.shared.warned:
            self.shared.warned.add(reason)
            message = f"{type(layer).__name__} runs its stock forward, which is slower, because {reason}."
            warnings.warn(message, FallbackWarning, stacklevel=5)


def _as_one_row(x: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Gives the hidden states and the angles of a ragged call a batch of one."""
    rotary = arguments.get("position_embeddings")
    if type(rotary) in (tuple, list) and all(isinstance(each, Tensor) for each in rotary or ()):
        arguments = arguments | {"position_embeddings": tuple(each[None] for each in rotary or ())}
    return x[None] if isinstance(x, Tensor) else x, arguments


def forward_slot(layer: nn.Module) -> str:
    """accelerate's hook wraps `forward`, and calls what it finds in `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"


def fused_forward(layer: nn.Module) -> FusedForward | None:
    forward = bound_function(layer, forward_slot(layer))
    return forward if isinstance(forward, FusedForward) else None
