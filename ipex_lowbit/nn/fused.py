"""The forward that takes a described layer's place. What it cannot serve goes to the stock forward."""

import inspect
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FallbackWarning, Unsupported
from ..kv.adopt import replace_empty_layer
from ..kv.codecs import CODECS, default_codec
from ..models import describe, is_described
from .casts import Conversion
from .plan import Plan
from .stretch import UNDISTURBED


class FusedForward:
    def __init__(self, layer: nn.Module, kv_cache: str | None, keep_float32: bool, warned: set[str]) -> None:
        self.layer, self.warned = layer, warned
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        self.codecs = {dtype: CODECS[kv_cache] if kv_cache else default_codec(dtype, keep_float32) for dtype in dtypes}
        self.fallbacks: Counter[str] = Counter()
        self.argument_names = list(inspect.signature(type(layer).forward).parameters)[1:]
        self._plan: Plan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plan": None}

    def plan(self) -> Plan:
        plan, run = self._plan, UNDISTURBED.get()
        if plan is not None and run is not None and plan.verified_in is run:
            return plan
        if plan is None or not plan.watch.unchanged():
            self._plan = None
            plan = self._plan = Plan(self.layer)
        plan.verified_in = run
        return plan

    def apply(self, convert: Conversion, recurse: bool = True) -> nn.Module:
        """The layer's `_apply`: a plan would keep the old tensors alive after a move."""
        self._plan = None
        return type(self.layer)._apply(self.layer, convert, recurse)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = kwargs if len(args) < 2 else {**dict(zip(self.argument_names, args, strict=False)), **kwargs}
        x, stretch = args[0] if args else kwargs.get(self.argument_names[0]), UNDISTURBED.get()
        if stretch and (y := stretch.repeat(self._plan, x, arguments)) is not None:
            return y
        try:
            plan = self.plan()
            if not isinstance(x, Tensor) or x.ndim != 3 or x.shape[2] != plan.width or not x.numel():
                raise Unsupported("the hidden states are empty or not [batch, tokens, width]")
            codec, watch = self.codecs.get(x.dtype), plan.watch
            if codec is None:
                raise Unsupported(f"the hidden states are {x.dtype}")
            if torch.is_grad_enabled() and any(
                isinstance(each, Tensor) and each.requires_grad for each in (x, *arguments.values(), *watch.tensors)
            ):
                raise Unsupported("gradients are required")
            cache = plan.cache_layer(x, arguments, codec)
            if reason := watch.hooked():
                raise Unsupported(reason)
            if watch.has_dropout and self.layer.training:
                raise Unsupported("dropout is on: call model.eval()")
            call = plan.call(x, arguments, cache)
            y = plan.runner(call)
            if stretch:
                stretch.remember(plan, call, arguments)
            return y
        except Unsupported as why:
            self._note_fallback(str(why))
        self._convert_cache(x, arguments)
        return type(self.layer).forward(self.layer, *args, **kwargs)

    def _convert_cache(self, x: Any, arguments: dict[str, Any]) -> None:
        """A layer that cannot be planned, such as one with an adapter, still gets the quantized cache asked for."""
        codec = self.codecs.get(getattr(x, "dtype", torch.int8))
        if codec and codec.quantized:
            for index in {getattr(part, "layer_idx", None) for part in self.layer.children()} - {None}:
                replace_empty_layer(arguments.get("cache"), index, codec)

    def _note_fallback(self, reason: str) -> None:
        self.fallbacks[reason] += 1
        if reason not in self.warned:
            self.warned.add(reason)
            message = f"{type(self.layer).__name__} runs its stock forward, which is slower, because {reason}."
            warnings.warn(message, FallbackWarning, stacklevel=4)


def _forward_slot(layer: nn.Module) -> str:
    """accelerate's hook wraps `forward`, and calls what it finds in `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"


def fused_forward(layer: nn.Module) -> FusedForward | None:
    forward = vars(layer).get(_forward_slot(layer))
    return forward if isinstance(forward, FusedForward) else None


def described_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, module) for name, module in model.named_modules() if is_described(module))


def fuse(model: nn.Module, kv_cache: str | None, keep_float32: bool) -> None:
    warned: set[str] = set()
    for _, layer in described_layers(model):
        slot, earlier = _forward_slot(layer), fused_forward(layer)
        current = vars(layer).get(slot)
        if not (current is None or earlier or getattr(current, "__func__", None) is type(layer).forward):
            continue  # Someone else's forward, which may compute something else.
        forward = FusedForward(layer, kv_cache, keep_float32, earlier.warned if earlier else warned)
        if earlier:
            forward.fallbacks = earlier.fallbacks
        vars(layer).update({slot: forward, "_apply": forward.apply})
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
