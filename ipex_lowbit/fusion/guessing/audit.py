"""Lists the torch functions that a stock forward calls outside its known parts, on texts of millions of tokens.

The tensors are on the meta device, so that costs nothing. A window, a clamp or a rule that reads positions needs a
function that is not on the lists here, or cuts a dimension of tokens, or uses a factor that changes with the length.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import transformers_internals as internals
from ...errors import Unsupported
from ...spec import MLP, Layer
from ...spec.projections import features
from ...torch_internals import tree_leaves
from ..signature import ENCODER_NAMES
from ..stand_in import bare_copy
from .leaves import Leaves
from .probe import Probe, call

_LONG, _PAST = 2**21 + 17, 2**22 + 15
_CUTS = {"getitem", "chunk", "split", "unbind", "narrow", "select"}
_LAYOUT = {
    *("get", "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("transpose", "permute", "contiguous", "clone", "cat", "concat", "stack", "repeat", "repeat_interleave"),
    *("to", "type", "type_as", "float", "dropout"),
}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "neg", "matmul", "bmm", "einsum"}
_ACTIVATIONS = {"silu", "gelu", "relu"}
_SDPA = "scaled_dot_product_attention"


@dataclass
class Findings:
    heads: list[int] = field(default_factory=list)  # For each attention in turn.
    softcaps: dict[int, float] = field(default_factory=dict)  # By the attention's number.
    nonlinear: Counter[str] = field(default_factory=Counter)
    factors: list[Any] = field(default_factory=list)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "a function").strip("_")
    return name[1:] if name[:1] in "ir" and name[1:] in _ARITHMETIC else name


class _Auditor(TorchFunctionMode):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tokens, self.findings, self.objections = tokens, Findings(), list[str]()
        self.in_known_part = self.is_routing = False
        self.last_name, self.top_k_calls = "", 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, inputs = _name_of(func), tree_leaves((args, kwargs))
        result = func(*args, **kwargs or {})
        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if self.in_known_part or not (outputs or name == "setitem"):
            return result
        numbers = [each for each in inputs if type(each) in (int, float)]
        if self.is_routing:
            self._judge_routing(name, numbers)
        else:
            self._judge(name, inputs[0], outputs, numbers)
        self.last_name = name
        return result

    def refuse(self, what: str) -> None:
        self.objections.append(f"it {what}, which a short probe cannot check")  # The forward may catch the error.
        raise Unsupported(self.objections[0])

    def _judge_routing(self, name: str, numbers: list[float]) -> None:
        self.top_k_calls += name == "topk"
        if name == "tanh" or (name.startswith(("clamp", "clip")) and any(abs(each) > 1e-3 for each in numbers)):
            self.refuse(f"calls {name} in its router")

    def _judge(self, name: str, first: Tensor, outputs: list[Tensor], numbers: list[float]) -> None:
        findings = self.findings
        if name not in _CUTS | _LAYOUT | _ARITHMETIC | _ACTIVATIONS | {"softmax", "tanh", "sigmoid", _SDPA}:
            self.refuse(f"calls {name}")
        if not all(each.is_floating_point() for each in outputs):
            self.refuse("computes with positions or a mask of its own")
        if name in _CUTS and any(_long_sizes(each) != _long_sizes(first) for each in outputs):
            self.refuse("cuts its tokens or keys short")
        if name in _ARITHMETIC or name == _SDPA:
            findings.factors += [float(each) for each in numbers]
        if name == "mul" and self.last_name == "tanh" and numbers:
            findings.softcaps[len(findings.heads)] = numbers[0]
        if name == "tanh" and self.tokens == _LONG and len(_long_sizes(first)) != 2:
            self.refuse("caps something other than attention's scores")
        if name in ("softmax", _SDPA):
            findings.heads.append(first.shape[:-2].numel())
        elif name in (*_ACTIVATIONS, "tanh", "sigmoid"):
            findings.nonlinear["activation" if name in _ACTIVATIONS else name] += 1

    def known_part(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.in_known_part = True
        try:
            return compute(*args, **kwargs)
        finally:
            self.in_known_part = False


def _long_sizes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size >= _LONG]


class _LongCache(internals.DynamicCache):
    """Holds `_PAST` tokens in every layer."""

    auditor: _Auditor

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        def extend(states: Tensor) -> Tensor:
            return states.new_empty(*states.shape[:2], _PAST + states.shape[2], states.shape[3])

        return tuple(self.auditor.known_part(extend, each) for each in (keys, values))

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return _PAST


def _meta_twin(module: nn.Module, leaves: Leaves, auditor: _Auditor) -> nn.Module:
    """A copy on the meta device, in which the known parts only make tensors of the right shapes."""
    twin = bare_copy(module)

    def stub(x: Tensor, *others: Any, **named: Any) -> Tensor:
        if module in leaves.experts:
            auditor.is_routing = False
        elif auditor.is_routing:
            auditor.refuse("runs other parts while it routes")
        auditor.findings.nonlinear["activation"] += module in leaves.activations
        width = features(module)[0] if module in leaves.linears else x.shape[-1]
        return auditor.known_part(x.new_empty, *x.shape[:-1], width)

    if module in (*leaves.linears, *leaves.norms, *leaves.activations, *leaves.experts):
        vars(twin)["forward"] = stub
    for table in (twin._parameters, twin._buffers):
        table.update({name: each.to("meta") for name, each in table.items() if each is not None})
    twin._modules.update({name: _meta_twin(part, leaves, auditor) for name, part in module._modules.items() if part})
    if module in leaves.routers.values():
        vars(twin)["forward"] = partial(_start_routing, auditor, twin)
    return twin


def _start_routing(auditor: _Auditor, router: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    auditor.is_routing = True
    if isinstance(router, nn.Linear):
        return x.new_empty(*x.shape[:-1], router.out_features)
    return type(router).forward(router, x, *args, **kwargs)


def _limits_groups(leaves: Leaves) -> bool:
    configs = [each.config for each in leaves.experts]
    return not all(getattr(each, "topk_group", 0) == getattr(each, "n_group", None) for each in configs)


def _run(leaves: Leaves, probe: Probe, tokens: int, has_past: bool, has_mask: bool) -> Findings:
    auditor, empty = _Auditor(tokens), partial(torch.empty, device="meta")
    cache, past = (_LongCache(), _PAST) if has_past else (None, 0)
    if cache is not None:
        cache.auditor = auditor
    offered = {
        "attention_mask": empty(1, 1, tokens, past + tokens) if has_mask else None,
        "position_embeddings": tuple(empty(1, tokens, each.shape[-1]) for each in probe.angles),
        "position_ids": empty(1, tokens, dtype=torch.long),
        "cache_position": empty(tokens, dtype=torch.long),
        "cache": cache,
        "use_cache": has_past,
    }
    if probe.source is not None:
        offered[ENCODER_NAMES[0]] = empty(1, _LONG, probe.source.shape[-1])
    twin, x = _meta_twin(leaves.layer, leaves, auditor), empty(1, tokens, leaves.width)
    with auditor:
        call(twin, x, offered)
    if auditor.objections:
        raise Unsupported(auditor.objections[0])
    if auditor.top_k_calls > len(leaves.experts) and _limits_groups(leaves):
        raise Unsupported("its router chooses among groups of experts")
    return auditor.findings


def audit(eager: Leaves, live: nn.Module, probe: Probe, is_cached: bool) -> Findings:
    """Takes a stand-in with eager attention, and one with the layer's own kind. Returns what the first computes."""
    short, *others = (_run(eager, probe, *each, True) for each in ((7, False), (_LONG, is_cached), (1, is_cached)))
    if any(each != short for each in others):
        raise Unsupported("its arithmetic depends on the length of the text")
    if _run(Leaves(live), probe, _LONG, False, False).nonlinear - short.nonlinear:
        raise Unsupported("its arithmetic depends on its mask or its kind of attention")
    return short


def require_accounted_for(findings: Findings, description: Layer) -> None:
    """A function such as relu can make a clamp, so each call of one must be the description's."""
    mlps = [op for op in description.ops if isinstance(op, MLP)]
    described = Counter(
        activation=len(mlps),
        tanh=sum(bool(each.op.softcap) for each in description.attentions),
        sigmoid=sum(each.op.gated for each in description.attentions) + sum(op.output_gate is not None for op in mlps),
    )
    if surplus := findings.nonlinear - described:
        raise Unsupported(f"it has one {next(iter(surplus))} more than the nearest description")
