"""A stack in plain PyTorch. A device's back end overrides the methods for which it has something faster."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...formats.matrix import Operand
from ...spec import MLP, Attention, Norm, Stack, Sublayer
from ...spec.probes import ACTIVATIONS
from ...state import KVState
from ..step import Segment, Step, check_ids
from . import extension
from .attention import attend
from .linear import embedding, joined, project
from .ops import normalize


def angles_of(segment: Segment, kind: int) -> tuple[Tensor, Tensor] | None:
    """The cos and sin of a segment's new tokens, as [1, tokens, rotary_dim]."""
    if not segment.rotaries:
        return None
    (cos, sin), rows = segment.rotaries[kind], slice(segment.rotary_row, segment.rotary_row + segment.tokens)
    return cos.flatten(0, -2)[None, rows], sin.flatten(0, -2)[None, rows]


def mask_of(op: Attention, segment: Segment) -> Tensor | None:
    mask = segment.cross_mask if op.is_cross else segment.mask
    return None if mask is None else mask[None]


def visible_keys(op: Attention, segment: Segment, first: int, end: int) -> Tensor | None:
    """A bool for each of the sequence's tokens from `first` to `end`, if any of them is stored padding."""
    if op.is_cross or segment.mask is not None or segment.visible is None or len(segment.visible) <= first:
        return None
    return F.pad(segment.visible[first:end], (0, max(0, end - len(segment.visible))), value=True)


class DecodeStep:
    """A step that gives each of the same segments one token, and can run again after the caller has counted it.

    It lasts until a segment needs other buffers or other angles.
    """

    logits: Tensor  # Those of the last run. The next run may overwrite them.

    def __init__(self, runner: "TorchRunner", segments: Sequence[Segment]) -> None:
        self.runner, self.segments = runner, segments

    def __call__(self, ids: list[int]) -> list[int] | None:
        """Returns the token with the largest logit in each row, if the back end has found them on its way."""
        self.logits = self.runner(Step(self.segments, ids=ids, logit_tokens=range(len(ids))))
        return None


class TorchRunner:
    """Hidden states are [1, tokens, width] throughout, and heads [1, tokens, heads, head_dim]."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        ops = [each.op for layer in stack.layers for each in layer.sublayers]
        self.activations = {op: ACTIVATIONS[op.activation_name] for op in ops if isinstance(op, MLP)}

    def project(self, linears: Sequence[nn.Module], x: Tensor) -> Tensor:
        return project(linears, x)

    def look_up(self, table: Operand, ids: Tensor) -> Tensor:
        return embedding(table, ids)

    def normalize(self, norm: Norm, x: Tensor) -> Tensor:
        return extension.normalize(norm, x)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return extension.rotate(q, k, cos, sin)

    def _normalized(self, norm: Norm | None, x: Tensor) -> Tensor:
        return x if norm is None else self.normalize(norm, x)

    def decode_step(self, segments: Sequence[Segment]) -> DecodeStep:
        return DecodeStep(self, segments)

    def __call__(self, step: Step) -> Tensor:
        """Returns hidden states in the shape of `step.x`, or with a head float32 [logit tokens, vocabulary] logits."""
        stack, attentions = self.stack, 0
        given = self._embed(step.ids) if step.x is None else step.x
        x, dtype = given.flatten(0, -2)[None], given.dtype
        for number, layer in enumerate(stack.layers):
            op_input = x
            for sublayer in layer.sublayers:
                op_input = op_input if sublayer.shares_input else x
                normed = self._normalized(sublayer.pre_norm, op_input)
                if isinstance(sublayer.op, Attention):
                    update = self._attention(sublayer.op, normed, step, attentions, stack.rotary_kind(number))
                    x, attentions = self._add(x, sublayer, update), attentions + 1
                else:
                    x = self._add(x, sublayer, self._mlp(sublayer.op, normed), step.mlp_row_scale)
            x = x.to(dtype)
        return x.reshape(given.shape) if stack.head is None else self._logits(x, step.logit_tokens)

    def _embed(self, ids: Sequence[int]) -> Tensor:
        weight = self.stack.embedding.weight
        check_ids(ids, len(weight))
        on_device = torch.tensor(ids, device=weight.device)
        if hasattr(weight, "matrix"):
            rows = self.look_up(Operand(weight.matrix, dtype=self.stack.dtype), on_device)
        else:
            rows = F.embedding(on_device, weight)
        return rows if self.stack.embedding_scale == 1 else rows * self.stack.embedding_scale

    def _logits(self, x: Tensor, tokens: Sequence[int]) -> Tensor:
        if not tokens:
            return x.new_empty(0, self.stack.head.out_features, dtype=torch.float32)
        if list(tokens) != list(range(x.shape[1])):
            x = x.index_select(1, torch.tensor(tokens, device=x.device))
        logits, cap = (
            self.project((self.stack.head,), self._normalized(self.stack.final_norm, x))[0],
            self.stack.logit_softcap,
        )
        return ((logits / cap).tanh() * cap if cap else logits).float()

    def _add(self, x: Tensor, sublayer: Sublayer[Any], update: Tensor, row_scale: Tensor | None = None) -> Tensor:
        update = self._normalized(sublayer.post_norm, update)
        if row_scale is not None:
            update = update * row_scale[:, None]
        scale = sublayer.scale if sublayer.gate is None else sublayer.gate.tanh()
        total = x + update if scale is None else torch.addcmul(x, update, scale)
        return self._normalized(sublayer.sum_norm, total.to(x.dtype))

    def _mlp(self, op: MLP, x: Tensor) -> Tensor:
        inner, activation = self.project(op.inputs, x), self.activations[op]
        if op.gate is None and not op.packed_gate:
            return self.project((op.down,), activation(inner))
        gate, up = inner.chunk(2, -1)
        return self.project((op.down,), activation(gate) * up)

    def _queries_keys_values(self, op: Attention, x: Tensor, source: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """They are normed but not yet rotated. Cross attention with no new source gives keys of no tokens."""

        def heads(linears: Sequence[nn.Module], states: Tensor) -> Tensor:
            return self.project(linears, states).unflatten(-1, (-1, op.head_dim))

        def normed(norm: Norm | None, states: Tensor) -> Tensor:
            if norm is None or op.qk_norm_scope == "head":
                return self._normalized(norm, states)
            return self._normalized(norm, states.flatten(2)).view(states.shape)

        if not op.is_cross:
            q, k, v = heads(op.qkv, x).split([op.heads, op.kv_heads, op.kv_heads], 2)
        elif source is None:
            q = normed(op.q_norm, heads(op.qkv[:1], x))
            return q, q[:, :0], q[:, :0]
        else:
            q, (k, v) = heads(op.qkv[:1], x), heads(op.qkv[1:], source[None].to(x.dtype)).chunk(2, 2)
        return normed(op.q_norm, q), normed(op.k_norm, k), v

    def _attention(self, op: Attention, x: Tensor, step: Step, index: int, rotary_kind: int) -> Tensor:
        """`index` counts the stack's attention sublayers."""
        q, k, v = self._queries_keys_values(op, x, step.source)
        segments, lengths = step.segments, [each.tokens for each in step.segments]
        if not op.is_cross and len(set(lengths)) == 1 and all(map(_is_bare, segments)):
            batch = (each.reshape(len(segments), -1, *each.shape[2:]).transpose(1, 2) for each in (q, k, v))
            attended = attend(op, *batch).transpose(1, 2).reshape(q.shape)
        else:
            new_keys = [each.source_tokens for each in segments] if op.is_cross else lengths
            parts = zip(segments, q.split(lengths, 1), k.split(new_keys, 1), v.split(new_keys, 1), strict=True)
            attended = joined(
                [
                    self.attend(op, each, each.states[index] if each.states else None, rotary_kind, *heads)
                    for each, *heads in parts
                ],
                1,
            )
        return self.project((op.out,), attended.flatten(2))

    def attend(
        self, op: Attention, segment: Segment, state: KVState | None, rotary_kind: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """RoPE, the write to the state and attention, for one sequence."""
        if not op.is_cross and (angles := angles_of(segment, rotary_kind)):
            q, k = self.rotate(q, k, *angles)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        if state is None:
            visible = visible_keys(op, segment, 0, k.shape[2])
            return attend(op, q.transpose(1, 2), k, v, mask_of(op, segment), visible).transpose(1, 2)
        if k.shape[2]:
            state.write(k[0], v[0])
        return self.attend_to_state(op, segment, state, q, k.shape[2])

    def attend_to_state(self, op: Attention, segment: Segment, state: KVState, q: Tensor, new_keys: int) -> Tensor:
        first, end = state.length - state.in_view, state.length + new_keys
        k, v = (each[None].to(q.dtype) for each in state.read(first, end))
        visible = visible_keys(op, segment, first, end)
        return attend(op, q.transpose(1, 2), k, v, mask_of(op, segment), visible).transpose(1, 2)

    def typical_key_sizes(self, sublayer: Sublayer[Attention]) -> Tensor:
        """[kv_heads, head_dim] root mean squares of the keys of random inputs: a property of the weights alone."""
        generator = torch.Generator().manual_seed(0)
        linears: tuple[Any, Any] = (sublayer.op.qkv[0], sublayer.op.qkv[-1])
        x, source = (
            torch.randn(1, 32, each.in_features, generator=generator, dtype=torch.float32, device="cpu").to(
                each.weight.device
            )
            for each in linears
        )
        normed = x if sublayer.pre_norm is None else normalize(sublayer.pre_norm, x)
        return self._queries_keys_values(sublayer.op, normed, source[0])[1].square().mean((0, 1)).sqrt()


def _is_bare(segment: Segment) -> bool:
    """Equally long segments of this kind, such as images, can attend as one batch."""
    return not segment.states and not segment.rotaries and segment.mask is None and segment.visible is None
