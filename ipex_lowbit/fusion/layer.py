"""The forward that takes a described layer's place. What it cannot serve goes to the stock forward."""

import contextlib
import inspect
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from ..backends.cpu.repeat import Passed
from ..errors import FallbackWarning, Unsupported
from ..kv.adopt import replace_empty_layer
from ..models import describe, is_described
from ..nn.bound import Bound, bound_function
from ..nn.casts import Conversion
from ..nn.weight import PackedWeight
from ..state.codecs import CODECS, default_codec
from .guards import Guards
from .plan import Plan
from .stock_code import KnownCode
from .stretch import STRETCH

_REPLACEMENTS = PackedWeight.replacements


class NoPlan(NamedTuple):
    """Why a layer cannot run fused, for as long as the watch sees no change."""

    watch: Guards
    reason: str


class FusedForward:
    """Called with the layer first, through a `Bound`."""

    def __init__(self, kv_cache: str | None, keep_float32: bool, warned: set[str], known_code: KnownCode) -> None:
        self.warned, self.known_code = warned, known_code
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        self.codecs = {dtype: CODECS[kv_cache] if kv_cache else default_codec(dtype, keep_float32) for dtype in dtypes}
        self.fallbacks: Counter[str] = Counter()
        self._plan: Plan | NoPlan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plan": None}

    def plan(self, layer: nn.Module) -> Plan:
        plan = self._plan
        if plan is None or not plan.watch.unchanged(layer):
            self._plan = plan = None  # It holds the old tensors.
            # Made first, so that it sees what another thread changes during the planning.
            watch = Guards(layer, self.known_code)
            try:
                plan = Plan(layer, watch)
            except Unsupported as why:
                plan = NoPlan(watch, str(why))
            self._plan = plan
        if isinstance(plan, NoPlan):
            raise Unsupported(plan.reason)
        return plan

    def apply(self, layer: nn.Module, convert: Conversion, recurse: bool = True) -> nn.Module:
        """The layer's `_apply`: a plan would keep the old tensors alive after a move."""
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
        names = list(inspect.signature(type(layer).forward).parameters)[1:]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        self._convert_cache(layer, args[0] if args else kwargs.get("hidden_states"), arguments.get("cache"))
        return type(layer).forward(layer, *args, **kwargs)

    def _run_fused(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        replacements, plan, stretch = _REPLACEMENTS[0], self.plan(layer), STRETCH.get()
        watch, (x, arguments) = plan.watch, plan.arguments(args, kwargs)
        if torch.is_grad_enabled() and any(
            isinstance(each, Tensor) and each.requires_grad for each in tree_leaves((x, arguments, watch.tensors))
        ):
            raise Unsupported("gradients are required")
        reason = watch.hooked() or plan.unread_argument(arguments)
        if plan.has_dropout and watch.drops_out(layer):
            reason = "dropout is on: call model.eval()"
        if stretch and not reason and (last := stretch.last.get(self)) and last[0] is plan:
            stretch.last[self] = plan, replacements, last[2]
            if (y := last[2](x, arguments, Passed())) is not None:  # Other code may have had the last layer's tensors.
                return y
        if not isinstance(x, Tensor) or x.ndim != 3 or x.shape[2] != plan.width or not x.numel():
            raise Unsupported("the hidden states are empty or not [batch, tokens, width]")
        if (codec := self.codecs.get(x.dtype)) is None:
            raise Unsupported(f"the hidden states are {x.dtype}")
        cache = plan.cache_layer(x, arguments, codec)  # The stock forward then writes the same format.
        if reason:
            raise Unsupported(reason)
        call = plan.call(x, arguments, cache)
        y = plan.runner(call)
        if stretch:
            stretch.remember(self, plan, replacements, call, arguments)
        return y

    def _convert_cache(self, layer: nn.Module, x: Any, cache: Any) -> None:
        """A layer that takes its stock forward, such as one with an adapter, still gets the cache format asked for."""
        codec = self.codecs.get(getattr(x, "dtype", torch.int8))
        if codec and codec.quantized:
            for index in {getattr(part, "layer_idx", None) for part in layer.children()} - {None}:
                replace_empty_layer(cache, index, codec)

    def _note_fallback(self, layer: nn.Module, reason: str) -> None:
        self.fallbacks[reason] += 1
        if reason not in self.warned:
            self.warned.add(reason)
            message = f"{type(layer).__name__} runs its stock forward, which is slower, because {reason}."
            warnings.warn(message, FallbackWarning, stacklevel=5)


class _LayerForward(Bound):
    """A fused layer's `forward`. It repeats the last token's call itself, if the layer needs no check for that."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (stretch := STRETCH.get()) and (last := stretch.last.get(self.function)):
            unchanged = last[1] == _REPLACEMENTS[0] and stretch.hooks_made == RemovableHandle.next_id
            if unchanged and len(args) == 1 and (y := last[2](args[0], kwargs, stretch.passed)) is not None:
                return y
        return self.function(self.module, *args, **kwargs)


def _forward_slot(layer: nn.Module) -> str:
    """accelerate's hook wraps `forward`, and calls what it finds in `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"


def fused_forward(layer: nn.Module) -> FusedForward | None:
    forward = bound_function(layer, _forward_slot(layer))
    return forward if isinstance(forward, FusedForward) else None


def described_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, module) for name, module in model.named_modules() if is_described(module))


def has_fused_decoder(model: nn.Module) -> bool:
    """Whether any layer would write to a KV cache, once fused."""
    for _, layer in described_layers(model):
        with contextlib.suppress(Unsupported):
            if describe(layer).attention.op.layer_idx is not None:
                return True
    return False


def fuse(model: nn.Module, kv_cache: str | None, keep_float32: bool) -> None:
    warned: set[str] = set()
    known_code = KnownCode()
    for _, layer in described_layers(model):
        slot, earlier = _forward_slot(layer), fused_forward(layer)
        current = vars(layer).get(slot)
        if not (current is None or earlier or getattr(current, "__func__", None) is type(layer).forward):
            continue  # Someone else's forward, which may compute something else.
        forward = FusedForward(kv_cache, keep_float32, earlier.warned if earlier else warned, known_code)
        if earlier:
            forward.fallbacks = earlier.fallbacks
        vars(layer).update({slot: _LayerForward(forward, layer), "_apply": Bound(forward.apply, layer)})
        try:
            attention = describe(layer).attention.op
        except Unsupported:
            continue
        # mllama's vision and cross attention lack `is_causal`, which stock SDPA then takes as true.
        for part in layer.children() if not attention.causal else ():
            if attention.out in part.children() and not hasattr(part, "is_causal"):
                vars(part)["is_causal"] = False


def unfuse(model: nn.Module) -> None:
    for _, layer in described_layers(model):
        if fused_forward(layer):
            del vars(layer)["_apply"], vars(layer)[slot := _forward_slot(layer)]
            if slot == "_old_forward":
                vars(layer)[slot] = type(layer).forward.__get__(layer)
