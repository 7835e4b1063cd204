"""The inputs on which a guess is made and tested, as a stock forward's arguments and as a step."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ... import transformers_internals as internals
from ...backends.step import Segment, Step
from ...errors import Unsupported
from ...kv.adopt import half_of
from ...spec import Layer, Stack
from ...state import new_state
from ...state.codecs import CODECS
from ..signature import ENCODER_NAMES, Signature
from ..stand_in import ProofRunner, Random, main_output, rotary_shares, uses_sdpa
from .trace import is_close

TOKENS, SOURCE_TOKENS = 23, 5
OFFERED = (
    "attention_mask",
    "position_embeddings",
    "position_ids",
    "cache_position",
    "cache",
    "past_key_values",
    "use_cache",
)
_OFF_BY_DEFAULT = ("output_attentions", "output_router_logits", "head_mask", "layer_head_mask", *ENCODER_NAMES)
_HEAD_SIZES = ("head_dim", "attention_head_size", "head_size")


def call(layer: nn.Module, x: Tensor, offered: dict[str, Any]) -> Any:
    """Runs the stock forward with those of the arguments that it takes."""
    signature = Signature(layer)
    if "past_key_values" in signature and "cache" not in signature:
        offered = {"past_key_values" if name == "cache" else name: value for name, value in offered.items()}
    given = {name: None for name in signature.positions[1:] if name in signature.required}
    given |= {name: value for name, value in offered.items() if name in signature or signature.takes_any}
    try:
        return type(layer).forward(layer, x.clone(), **given)
    except Unsupported:
        raise
    except Exception as error:  # The forward is foreign code, which may raise anything.
        raise Unsupported(f"its forward fails on a probe ({error!r:.200})") from None


@dataclass(frozen=True)
class Probe:
    """The cos and sin are unrelated numbers and the masks are biases, so that any other use of them shows."""

    x: Tensor
    angles: tuple[Tensor, Tensor]
    mask: Tensor | None
    source: Tensor | None
    source_mask: Tensor

    @classmethod
    def that_runs(cls, layer: nn.Module, width: int) -> "Probe":
        signature, random, errors = Signature(layer), Random(), []
        for name in list(signature.defaults)[1:]:
            if name not in (*OFFERED, *_OFF_BY_DEFAULT):
                raise Unsupported(f"it takes {name}, which a guess does not read")
        sizes = (vars(part).get(name) for part in layer.modules() for name in _HEAD_SIZES)
        head_dim = next((each for each in sizes if type(each) is int), 2)
        x, mask, source_mask = (
            random(-1, 2, 1, TOKENS, width),
            random(-2, 2, 1, 1, TOKENS, TOKENS),
            random(-2, 2, 1, 1, TOKENS, SOURCE_TOKENS),
        )
        for source in (random(-1, 1, 1, SOURCE_TOKENS, width), None)[ENCODER_NAMES[0] not in signature :]:
            for share in rotary_shares(layer):
                cos, sin = random(-1, 1, 2, 1, TOKENS, max(1, int(head_dim * share)))
                try:
                    (probe := cls(x, (cos, sin), mask, source, source_mask)).run(layer)
                    return probe
                except Unsupported as why:
                    errors.append(why)
        raise errors[0]

    def arguments(self, part: slice, cache: Any = None) -> dict[str, Any]:
        positions = torch.arange(self.x.shape[1], device=self.x.device)[part]
        offered = {
            "attention_mask": None if self.mask is None else self.mask[:, :, part, : part.stop],
            "position_embeddings": tuple(each[:, part] for each in self.angles),
            "position_ids": positions[None],
            "cache_position": positions,
            "cache": cache,
            "use_cache": cache is not None,
        }
        if self.source is not None:
            offered |= dict(zip(ENCODER_NAMES, (self.source, self.source_mask[:, :, part]), strict=True))
        return offered

    def run(self, layer: nn.Module, part: slice = slice(TOKENS), cache: Any = None, **more: Any) -> Any:
        return call(layer, self.x[:, part], self.arguments(part, cache) | more)

    def step(self, x: Tensor, part: slice = slice(0, TOKENS), has_source: bool = True) -> Step:
        """The step that goes with `arguments`, for [tokens, width] hidden states."""
        segment = Segment(len(x), rotaries=(self.angles,), rotary_row=part.start)
        segment.mask = None if self.mask is None else self.mask[0, :, part, : part.stop]
        segment.cross_mask = self.source_mask[0, :, part]
        source = self.source[0] if self.source is not None and has_source else None
        segment.source_tokens = 0 if source is None else len(source)
        return Step([segment], x, source=source)

    def _new_cache(self) -> Any:
        own = internals.DynamicCache()
        return own if self.source is None else internals.EncoderDecoderCache(own, internals.DynamicCache())

    def cache_place(self, layer: nn.Module) -> int | None:
        """The layer of a cache that the stock forward writes to, if any."""
        try:
            self.run(layer, cache=(cache := self._new_cache()))
        except Unsupported:  # An encoder may hand any argument on to attention that has no place in a cache.
            return None
        places = [place for place, each in enumerate(half_of(cache, False).layers) if each.get_seq_length()]
        if len(places) > 1:
            raise Unsupported("it writes to several layers of the cache")
        return places[0] if places else None

    def _agrees(self, layer: nn.Module, description: Layer, **more: Any) -> bool:
        got = ProofRunner(Stack([description]))(self.step(self.x[0]))
        return is_close(got[None], main_output(self.run(layer, **more))[0])

    def _agrees_with_cache(self, layer: nn.Module, description: Layer) -> bool:
        """The stock forward may take over a cache at any time, so what it holds must agree too."""
        stack, cache = Stack([description]), self._new_cache()
        ops: list[Any] = stack.attentions
        states = tuple(new_state(CODECS["fp32"], op.kv_heads, op.head_dim, self.x.device, None, None) for op in ops)
        for part in (slice(0, TOKENS - 4), slice(TOKENS - 4, TOKENS - 1), slice(TOKENS - 1, TOKENS)):
            step = self.step(self.x[0, part], part, has_source=not part.start)
            (segment,) = step.segments
            segment.states, counts = states, [segment.source_tokens if op.is_cross else segment.tokens for op in ops]
            for state, count in zip(states, counts, strict=True):
                state.reserve(count)
            if not is_close(ProofRunner(stack)(step)[None], main_output(self.run(layer, part, cache))[0]):
                return False
            for state, count in zip(states, counts, strict=True):
                state.length += count
        for op, state in zip(ops, states, strict=True):
            held, ours = half_of(cache, op.is_cross).layers[op.layer_idx], state.read(0, state.length)
            if not all(map(is_close, ours, (held.keys[0], held.values[0]))):
                return False
        return True

    def require_agreement(self, layer: nn.Module, description: Layer) -> None:
        if self.source is not None:
            replace(self, source=None).require_agreement(layer, description.without_cross_attention())
        is_cached = description.attentions[0].op.layer_idx is not None
        if not self._agrees(layer, description) or (is_cached and not self._agrees_with_cache(layer, description)):
            raise Unsupported("the nearest description differs from its forward on a probe")

    def runs_without_angles(self, layer: nn.Module, description: Layer) -> bool:
        try:
            return self._agrees(layer, description.with_attention(rope=None), position_embeddings=None)
        except Unsupported:
            return False

    def rule_without_mask(self, layer: nn.Module, description: Layer) -> tuple[bool, bool]:
        """Whether the layer is causal when it is given no mask, and whether it follows `is_causal` then."""
        bare = replace(self, mask=None)
        if uses_sdpa(layer):  # Stock SDPA has no softcap.
            description = description.with_attention(softcap=None)

        def is_causal(**more: Any) -> bool:
            for causal in (True, False):
                if bare._agrees(layer, description.with_masking(causal, None), **more):
                    return causal
            raise Unsupported("without a mask it is neither causal nor bidirectional")

        causal = is_causal()
        try:
            self.run(layer, is_causal=not causal)
        except Unsupported:
            return causal, False
        return causal, is_causal(is_causal=not causal) != causal
