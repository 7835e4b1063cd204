"""A whole language model, bound to the engine."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from .. import transformers_internals as internals
from ..engine import Engine, State
from ..errors import Unsupported
from ..kv.layer import KVLayer
from ..kv.recurrent import RecurrentView
from ..models.language_models import LanguageModel, describe_language_model
from ..nn.weight import PackedWeight
from ..spec import Norm, ShortConv, Stack
from ..spec.checks import check_adapters
from ..spec.projections import base_of
from ..state import RecurrentState, new_state
from ..torch_internals import GLOBAL_HOOKS, hooks_registered, is_jit_tracing
from .guards import ENGINE_SLOT, Guards, has_foreign_hook
from .layer import FusedForward, fused_forward
from .mask_hook import use_implicit_mask
from .model_proof import prove_language_model
from .plan import check_linear, mismatched_lengths
from .stock_code import KnownCode

_REPLACEMENTS = PackedWeight.replacements


def _rope_varies(rotary: nn.Module | None) -> bool:
    """Whether the angles of a position depend on how long the text is."""
    kinds = getattr(rotary, "rope_type", None)
    names = kinds.values() if isinstance(kinds, dict) else [kinds]
    return rotary is not None and not all(
        name in ("default", "linear", "yarn", "llama3", "proportional") for name in names
    )


def _outer_parts(description: LanguageModel, model: nn.Module) -> dict[str, nn.Module]:
    """The modules that a token passes through outside the layers. RoPE's is left out if it is called for each token."""
    path, decoder = description.decoder_name.split("."), description.decoder
    names = [".".join(path[:end]) for end in range(1, len(path) + 1)]
    parts = {name: model.get_submodule(name) for name in names}
    parts |= {f"{names[-1]}.{name}": part for name, part in decoder.named_children()} | dict(
        description.head.named_modules(prefix=description.head_name)
    )
    return {name: part for name, part in parts.items() if part is not description.rotary or not _rope_varies(part)}


def _fused(layer: nn.Module, number: int) -> FusedForward:
    forward = fused_forward(layer)
    if forward is None or "_old_forward" in vars(layer):
        raise Unsupported(f"its layer {number} is not fused, or is wrapped for a device_map")
    return forward


class ModelPlan:
    """Good while it `is_current` and `obstacle` finds none. Building one raises `Unsupported` with the reason."""

    def __init__(self, model: nn.Module, known_code: KnownCode) -> None:
        if any(GLOBAL_HOOKS):
            raise Unsupported("a global module hook is registered")
        self.description = description = describe_language_model(model)
        forwards = [_fused(layer, number) for number, (layer, _) in enumerate(description.layers)]
        outer, name = _outer_parts(description, model), description.decoder_name
        inner = dict(description.decoder.layers.named_modules(prefix=f"{name}.layers"))
        self.guards = Guards(model, known_code, outer | inner)
        self.plans = [forward.plan(layer) for forward, (layer, _) in zip(forwards, description.layers, strict=True)]
        self._hooks_seen: int | None = None  # How many hooks had been registered when the model last had none.
        # The engine makes angles in advance, so an edit of RoPE's frequencies in place needs a new plan.
        frequencies = (
            description.rotary.buffers()
            if description.rotary is not None and description.rotary in outer.values()
            else ()
        )
        self._frequencies = [(each, each.clone()) for each in frequencies]
        if reason := self.guards.replaced_code(outer) or self.obstacle(model):
            raise Unsupported(reason)
        self.dtype, self.device = description.embedding.weight.dtype, description.embedding.weight.device
        self._check_parts()
        self.codecs = [forward.codecs[self.dtype] for forward in forwards]

        types = description.rotary_types or [None] * len(self.plans)  # type: ignore[list-item]
        kinds = list(dict.fromkeys(types))
        like, positions = torch.empty(0, dtype=self.dtype, device=self.device), description.positions
        angles = (
            partial(_position_rows, positions)
            if description.rotary is None
            else _Angles(description.rotary, kinds, like)
        )
        stack = Stack(
            [
                plan.description.with_masking(True, window)
                for plan, (_, window) in zip(self.plans, description.layers, strict=True)
            ],
            [kinds.index(each) for each in types],
            description.embedding,
            description.embedding_scale,
            self.dtype,
            Norm.of(description.norm),
            description.head,
            description.logit_softcap,
            description.logit_divisor,
            positions is not None,
            description.layer_inputs,
        )
        x, tables = prove_language_model(model, description, stack, angles)
        self.rotary_dims = [
            plan.rotary_dim(tuple(each[None] for each in tables[kind]), x)
            for plan, kind in zip(self.plans, stack.rotary_kinds, strict=True)
        ]
        writers = max(number for number, plan in enumerate(self.plans) if plan.recurrents or plan.has_keys) + 1
        front = backends.runner(replace(stack, layers=stack.layers[:writers])) if writers < len(self.plans) else None
        self.engine = Engine(
            backends.runner(stack),
            angles,
            _rope_varies(description.rotary),
            self.guards.memory_in_place,
            front,
            None if positions is None else positions.num_embeddings,
            description.read_as,
        )
        # With these biases, padding leaves a trace in a convolution's memory.
        self.may_skip_padding = not any(
            isinstance(op, ShortConv) and base_of(op.inputs[0]).bias is not None for op in stack.recurrents
        )

    def _check_parts(self) -> None:
        embedding = self.description.embedding
        check_linear(self.description.head)
        check_adapters(self.description.head)
        if self.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise Unsupported(f"its hidden states are {self.dtype}")
        if any(each.device != self.device for each in self.guards.tensors if each.ndim):
            raise Unsupported("it lies on more than one device")
        weight = embedding.weight
        is_packed = type(weight) is PackedWeight
        is_odd = is_packed and (weight.transposed or weight.matrix.scales or not hasattr(embedding, "matrix"))
        if is_odd or embedding.max_norm is not None or "weight" not in embedding._parameters:
            raise Unsupported("its embedding is no plain table")
        if not any(plan.has_keys for plan in self.plans):
            raise Unsupported("it has no attention layers")
        lent = set[str | None]()
        for number, (plan, (_, window)) in enumerate(zip(self.plans, self.description.layers, strict=True)):
            if plan.guess:
                raise Unsupported(f"the description of its layer {number} was guessed")
            mixers: list[Any] = [*plan.recurrents, *(op for op in plan.own if op.causal)]
            borrows = plan.sharing is not None and not plan.has_keys and plan.sharing.shared_as in lent
            if (
                len(mixers) != 1
                or len(plan.cross) > (self.description.positions is not None)
                or not (borrows or mixers[0].layer_idx == number)
            ):
                raise Unsupported(f"its layer {number} does not have one causal attention at that place in the cache")
            if plan.own and not plan.window_is_in_mask and plan.own[0].window != window:
                raise Unsupported(f"its layer {number} has another window than its mask")
            lent.update(op.shared_as for op in plan.own)

    def obstacle(self, model: nn.Module) -> str | None:
        """Names what the engine would skip in the next step, given that the plan is current."""
        if "forward" in vars(model):
            return "its forward is replaced"
        if has_foreign_hook(model):
            return "it has a hook"
        if self.guards.drops_out(model):
            return "dropout is on: call model.eval()"
        if not internals.has_stock_masks(self.description.decoder.config):
            return "its masks are not transformers' own"
        if is_jit_tracing() or torch.compiler.is_compiling():
            return "it is being traced"
        if (hooks := hooks_registered()) != self._hooks_seen:
            if reason := self.guards.hooked(use_implicit_mask):
                return reason
            self._hooks_seen = hooks
        return None

    def is_current(self, model: nn.Module) -> bool:
        return self.guards.unchanged(model) and all(torch.equal(*pair) for pair in self._frequencies)

    def cache_views(self, cache: Any, batch: int) -> list[KVLayer]:
        """Takes over each layer of the cache that holds keys."""
        views = [
            view
            for plan, codec, rotary_dim in zip(self.plans, self.codecs, self.rotary_dims, strict=True)
            for view in plan.cache_views(cache, batch, self.dtype, self.device, codec, rotary_dim)
        ]
        for view in (each for each in views if not each.holds_image):
            if view.cumulative_length != views[0].cumulative_length:
                raise mismatched_lengths(views[0].cumulative_length, view.cumulative_length)
            if view.unstored != views[0].unstored:
                raise Unsupported("only some layers of the cache have stored its padding")
        return views

    def recurrent_views(self, cache: Any, keys: KVLayer) -> list[RecurrentView]:
        """Borrows the states of the cache's other layers, which have seen the same tokens as `keys`."""
        lengths = [state.length for state in keys.states]
        views = [RecurrentView(cache, op, self.device, lengths) for op in self.engine.stack.recurrents]
        for view in views:
            if view.columns != keys.cumulative_length:
                raise mismatched_lengths(keys.cumulative_length, view.columns)
        return views

    def new_states(self) -> list[State]:
        stack = self.engine.stack
        states: list[State] = [RecurrentState(op, self.device) for op in stack.recurrents]
        parts = [each for each in zip(self.plans, self.codecs, self.rotary_dims, strict=True) if each[0].has_keys]
        for (plan, codec, rotary_dim), op in zip(parts, stack.attentions, strict=True):
            outliers = plan.outliers(plan.attentions[0], rotary_dim) if codec.quantized else None
            outliers = None if outliers is None else outliers.to(self.device)
            states.append(new_state(codec, op.kv_heads, op.head_dim, self.device, outliers, op.window))
        return states


def _position_rows(table: Any, positions: list[int]) -> tuple[tuple[Tensor, Tensor], ...]:
    rows = table.weight.detach()[positions]
    return ((rows, rows),)


@dataclass
class _Angles:
    """Asks the model's own RoPE module for the cos and sin of some positions, in each kind that its layers use."""

    rotary: nn.Module
    kinds: list[Any]
    like: Tensor

    def __call__(self, positions: list[int]) -> tuple[tuple[Tensor, Tensor], ...]:
        given = torch.tensor([positions], device=self.like.device)
        pairs = [self.rotary(self.like, given, *([] if kind is None else [kind])) for kind in self.kinds]
        return tuple((cos[0], sin[0]) for cos, sin in pairs)


class EngineSlot:
    """Where a model keeps its plan, and what `explain` says of its last `generate`. A copy has no plan yet."""

    def __init__(self) -> None:
        self.plan: ModelPlan | None = None
        self.known_code = KnownCode()
        self.loop: str | None = None
        self.reason: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return EngineSlot, ()


def engine_slot(model: nn.Module) -> EngineSlot:
    return vars(model).setdefault(ENGINE_SLOT, EngineSlot())


def model_plan(model: nn.Module) -> ModelPlan:
    """The plan for the model as it is now, or `Unsupported` with the reason."""
    slot = engine_slot(model)
    plan = slot.plan
    if plan is None or not plan.is_current(model):
        slot.plan = plan = None  # The old plan holds the old tensors.
        slot.plan = plan = ModelPlan(model, slot.known_code)
    elif reason := plan.obstacle(model):
        raise Unsupported(reason)
    return plan


class CurrentPlan:
    """Follows a model's plan through the steps of one generation.

    A look at every module for every token would cost a small model several percent. So unless code of the caller's runs
    between the steps, only the changes that another thread is likely to make are looked for: a new hook, and weights
    that were loaded or moved. The engine itself notices float weights that have moved.
    """

    def __init__(self, model: nn.Module, runs_foreign_code: bool) -> None:
        self.model, self.runs_foreign_code = model, runs_foreign_code
        self.forget()
        self()

    def forget(self) -> None:
        """Has the next call look at every module."""
        self._counts: tuple[int, int] | None = None

    def __call__(self) -> ModelPlan:
        counts = hooks_registered(), _REPLACEMENTS[0]
        if counts != self._counts or self.runs_foreign_code:
            self.plan, self._counts = model_plan(self.model), counts
        return self.plan
