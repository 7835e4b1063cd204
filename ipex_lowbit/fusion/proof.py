"""Proves a description against the stock forward, on a stand-in for the layer and a few tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import transformers_internals as internals
from ..backends.step import Segment, Step
from ..backends.torch.attention import mask_between
from ..errors import Unsupported
from ..kv.sharing import borrowed_states
from ..models.registry import describe
from ..spec import Attention, Layer, Stack
from .signature import ENCODER_NAMES, IMAGE_NAMES, Signature
from .stand_in import (
    ProofRunner,
    Random,
    main_output,
    relative_error,
    rotary_shares,
    set_option,
    stand_in_for,
    uses_sdpa,
)

_TOKENS, _SOURCE_TOKENS = 6, 5
_TOLERANCE = 1e-3  # Against the largest output. Float32's own error is a hundred times smaller.


class _Probe:
    """The same inputs as the arguments of the stock forward, and as a step."""

    def __init__(self, layer: nn.Module, stack: Stack, random: Random) -> None:
        self.layer, self.signature, self.random = layer, Signature(layer), random
        self.x, self.segment = random(-1, 2, 1, _TOKENS, stack.layers[0].width), Segment(_TOKENS)
        self.step = Step([self.segment], self.x[0])
        self.offered: dict[str, Any] = dict.fromkeys(
            ("attention_mask", "position_embeddings", ENCODER_NAMES[1], IMAGE_NAMES[1], "full_text_row_masked_out_mask")
        )
        self.offered |= {"position_ids": torch.arange(_TOKENS)[None], "shared_kv_states": {}}
        self.offered["cu_seqlens"] = torch.tensor([0, _TOKENS])
        self.own = next((op for op in stack.attentions if not op.is_cross), None)
        if self.own:
            self._offer_keys(self.own)
        if cross := next((op for op in stack.attentions if op.is_cross), None):
            width: Any = cross.qkv[1].in_features
            self.offered[self.signature.source_names[0]] = source = random(-1, 1, 1, _SOURCE_TOKENS, width)
            self.step, self.segment.source_tokens = self.step._replace(source=source[0]), _SOURCE_TOKENS
        if columns := max((each.stop for each in stack.layer_input_columns.values()), default=0):
            self.offered["per_layer_input"] = inputs = random(-1, 2, 1, _TOKENS, columns)
            self.step = self.step._replace(layer_inputs=inputs[0])

    def _offer_keys(self, op: Attention) -> None:
        # With no mask, SDPA shows whether the layer itself is causal. Other code is causal only by its mask.
        if op.window or (op.causal and not uses_sdpa(self.layer)):
            seen = mask_between(op, range(_TOKENS), range(_TOKENS), None, self.x.device)
            if seen is not None:
                self.offered["attention_mask"] = torch.zeros(1, 1, *seen.shape).masked_fill(~seen, -torch.inf)
        if self.signature.takes_bias:
            self.offered["position_bias"] = bias = self.random(-1, 1, 1, op.heads, _TOKENS, _TOKENS)
            self.segment.mask = bias[0]
        if op.borrowed_heads:
            shared = self.offered["shared_kv_states"]
            shared[op.shared_as] = tuple(self.random(-1, 1, 2, 1, op.kv_heads, _TOKENS, op.head_dim))
            self.segment.states = tuple(borrowed_states(shared, op, self.x))

    def _offer_angles(self, op: Attention, share: float) -> None:
        angles = self.random(-3, 3, _TOKENS, max(1, int(op.head_dim * share) // 2))
        angles = angles if op.angles == "pair" else angles.repeat(1, 2)
        self.segment.rotaries = ((angles.cos(), angles.sin()),)
        tables = self.segment.rotaries[0]
        self.offered["position_embeddings"] = (
            tables if self.signature.is_ragged else tuple(each[None] for each in tables)
        )

    def stock_output(self) -> Any:
        errors, op = [], self.own if "position_embeddings" in self.signature else None
        for share in rotary_shares(self.layer) if op else [0]:
            if op:
                self._offer_angles(op, share)
            arguments = {name: value for name, value in self.offered.items() if name in self.signature}
            try:
                x = self.x[0] if self.signature.is_ragged else self.x
                return type(self.layer).forward(self.layer, x.clone(), **arguments)
            except Exception as error:  # The forward is foreign code, which may raise anything.
                errors.append(error)
        raise Unsupported(f"its stock forward fails on the probe of its description ({errors[0]!r:.200})")


def _prove_on(stand_in: nn.Module, description: Layer, random: Random) -> int:
    probe = _Probe(stand_in, stack := Stack([description]), random)
    expected, tuple_length = main_output(probe.stock_output())
    got = ProofRunner(stack)(probe.step)
    got = got if probe.signature.is_ragged else got[None]
    if not isinstance(expected, Tensor) or expected.shape != got.shape:
        raise Unsupported("its stock forward does not return a bare tensor of its input's shape")
    if (error := relative_error(got, expected)) > _TOLERANCE:
        raise Unsupported(f"its description differs from its stock forward by {error:.1e} on a probe")
    return tuple_length


def prove(layer: nn.Module) -> int:
    """Returns the length of the tuple that the layer returns, or 0. Raises `Unsupported` if the description fails."""
    random = Random()
    description = describe(stand_in := stand_in_for(layer, random))
    if any(each.op.softcap for each in description.attentions):  # Stock SDPA has no softcap.
        set_option(stand_in, internals.ATTENTION_SETTING, "eager")
    if Signature(layer).source_names is ENCODER_NAMES and any(each.op.is_cross for each in description.attentions):
        _prove_on(stand_in, description.without_cross_attention(), random)
    return _prove_on(stand_in, description, random)
