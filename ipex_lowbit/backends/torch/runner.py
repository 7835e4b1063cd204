"""A stack in plain PyTorch. A device's back end overrides the methods for which it has something faster."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...formats.matrix import Operand
from ...spec import MLP, Attention, Experts, Norm, Recurrent, Stack, Sublayer
from ...spec.probes import ACTIVATIONS
from ...spec.projections import adapters_of, base_of, features
from ...state import KVState
from ..step import Segment, Step, check_ids
from . import extension
from .attention import attend
from .experts import run_experts
from .linear import embedding, joined, project
from .ops import normalize, per_channel, rotate_neighbours
from .recurrent import mix


def angles_of(op: Attention, segment: Segment, kind: int) -> tuple[Tensor, Tensor] | None:
    """The cos and sin of a segment's new tokens, as [1, tokens, rotary_dim], if the op has RoPE."""
    if not segment.rotaries or op.is_cross or op.rope is None:
        return None
    rows = slice(segment.rotary_row, segment.rotary_row + segment.tokens)
    cos, sin = (per_channel(op, each.flatten(0, -2)[None, rows]) for each in segment.rotaries[kind])
    return cos, sin


def position_rows(segments: Sequence[Segment]) -> Tensor:
    """The position embeddings of the new tokens, for a stack that `adds_positions`."""
    return joined([each.rotaries[0][0][each.rotary_row :][: each.tokens] for each in segments], 0)


def mask_of(op: Attention, segment: Segment) -> Tensor | None:
    mask = segment.cross_mask if op.is_cross else segment.mask
    return None if mask is None else mask[None]


def visible_tokens(segment: Segment, first: int, end: int) -> Tensor | None:
    """A bool for each of the sequence's tokens from `first` to `end`, if any of them is stored padding."""
    if segment.visible is None or len(segment.visible) <= first:
        return None
    return F.pad(segment.visible[first:end], (0, max(0, end - len(segment.visible))), value=True)


def visible_keys(op: Attention, segment: Segment, first: int, end: int) -> Tensor | None:
    return None if op.is_cross or segment.mask is not None else visible_tokens(segment, first, end)


def _recurrent_past(segment: Segment) -> int:
    return segment.recurrent_states[0].length if segment.recurrent_states else 0


def has_new_padding(segments: Sequence[Segment]) -> bool:
    """Whether a mask covers any of the tokens that a recurrent op is about to read."""
    return any(each.visible is not None and len(each.visible) > _recurrent_past(each) for each in segments)


def padding_as_zeros(x: Tensor, segments: Sequence[Segment]) -> Tensor:
    """The [1, tokens, width] input of a recurrent op."""
    if not has_new_padding(segments):
        return x
    parts = list(x.split([each.tokens for each in segments], 1))
    for number, segment in enumerate(segments):
        past = _recurrent_past(segment)
        if (visible := visible_tokens(segment, past, past + segment.tokens)) is not None:
            parts[number] = parts[number].masked_fill(~visible[:, None], 0)
    return joined(parts, 1)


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

    # Whether the latest decode step ran as a graph, and if not why. It is None where there are no graphs to speak of.
    graph_outcome: tuple[bool, str | None] | None = None

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.activations = {op: op.activation_name for op in stack.ops if isinstance(op, MLP | Experts)}

    def project(self, linears: Sequence[nn.Module], x: Tensor) -> Tensor:
        return project(linears, x)

    def look_up(self, table: Operand, ids: Tensor) -> Tensor:
        return embedding(table, ids)

    def normalize(self, norm: Norm, x: Tensor) -> Tensor:
        return extension.normalize(norm, x)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return extension.rotate(q, k, cos, sin)

    def sum_over_ranks(self, sublayer: Sublayer[Any], output: Tensor) -> Tensor:
        """Takes the output of a sublayer's op, and adds those of the other ranks' shards if it is one."""
        if sublayer.summed_over is None:
            return output
        sublayer.summed_over.sum(total := output.float().contiguous())
        return total.to(output.dtype)

    def normalize_across_ranks(self, op: Attention, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Applies the `split_norms` to this rank's [..., heads, head_dim] of Q and K, with one collective for both."""
        assert op.split_norms is not None and op.q_norm is not None and op.k_norm is not None
        ranks, q_width, k_width = op.split_norms
        ranks.sum(squares := torch.stack([each.float().square().sum((-2, -1)) for each in (q, k)], -1))
        return (
            _rms_normalized(op.q_norm, q, squares[..., :1] / q_width),
            _rms_normalized(op.k_norm, k, squares[..., 1:] / k_width),
        )

    def _adapted(self, projections: Sequence[nn.Module], x: Tensor) -> Tensor:
        """`project`, with what the projections' adapters add."""
        y, end = self.project([base_of(each) for each in projections], x), 0
        for projection in projections:
            start, end = end, end + features(projection)[0]
            for a, b, scale in adapters_of(projection):
                y[..., start:end] += b.forward(a.forward(x.to(a.weight.dtype))) * scale
        return y

    def _normalized(self, norm: Norm | None, x: Tensor) -> Tensor:
        return x if norm is None else self.normalize(norm, x)

    def decode_step(self, segments: Sequence[Segment]) -> DecodeStep:
        return DecodeStep(self, segments)

    def __call__(self, step: Step) -> Tensor:
        """Returns hidden states in the shape of `step.x`, or with a head float32 [logit tokens, vocabulary] logits."""
        stack, step = self.stack, self.with_layer_inputs(step)
        given = self._embed(step.ids) if step.x is None else step.x
        if stack.adds_positions:
            given = given + position_rows(step.segments)
        x, dtype = given.flatten(0, -2)[None], given.dtype
        for number, layer in enumerate(stack.layers):
            op_input, joining = x, None
            for sublayer in layer.sublayers:
                op_input = op_input if sublayer.shares_input else x
                update = self.sum_over_ranks(sublayer, self._run_op(sublayer, op_input, step, number))
                update = self._normalized(sublayer.post_norm, update)
                update = self._normalized(sublayer.joint_norm, update if joining is None else update + joining)
                joining = update if sublayer.joins_next else None
                x = x if sublayer.joins_next else self._add(x, sublayer, update, step)
            x = x.to(dtype)
        return x.reshape(given.shape) if stack.head is None else self._logits(x, step.logit_tokens)

    def with_layer_inputs(self, step: Step) -> Step:
        if self.stack.layer_inputs is None:
            return step
        check_ids(step.ids, self.stack.embedding.num_embeddings)
        return step._replace(layer_inputs=self.stack.layer_inputs(step.ids))

    def _run_op(self, sublayer: Sublayer[Any], x: Tensor, step: Step, layer_number: int) -> Tensor:
        op, normed = sublayer.op, self._normalized(sublayer.pre_norm, x)
        if isinstance(op, Attention):
            return self._attention(op, normed, step, self.stack.rotary_kind(layer_number))
        if isinstance(op, Recurrent):
            return self._recurrent(op, normed, step)
        if isinstance(op, MLP):
            return self._mlp(op, normed, step)
        router = op.router
        logits = self._adapted((router.linear,), normed if router.norm is None else self.normalize(router.norm, x))
        return run_experts(op, self.activations[op], normed[0], logits[0])[None]

    def _embed(self, ids: Sequence[int]) -> Tensor:
        weight = self.stack.embedding.weight
        check_ids(ids, len(weight))
        return self._embed_checked(torch.tensor(ids, device=weight.device))

    def _embed_checked(self, ids: Tensor) -> Tensor:
        weight = self.stack.embedding.weight
        if hasattr(weight, "matrix"):
            rows = self.look_up(Operand(weight.matrix, dtype=self.stack.dtype), ids)
        else:
            rows = F.embedding(ids, weight)
        return rows if self.stack.embedding_scale == 1 else rows * self.stack.embedding_scale

    def _logits(self, x: Tensor, tokens: Sequence[int]) -> Tensor:
        if not tokens:
            return x.new_empty(0, self.stack.head.out_features, dtype=torch.float32)
        if list(tokens) != list(range(x.shape[1])):
            x = x.index_select(1, torch.tensor(tokens, device=x.device))
        stack, cap = self.stack, self.stack.logit_softcap
        logits = self._adapted((stack.head,), self._normalized(stack.final_norm, x))[0]
        logits = logits if stack.logit_divisor == 1 else logits / stack.logit_divisor
        return ((logits / cap).tanh() * cap if cap else logits).float()

    def _add(self, x: Tensor, sublayer: Sublayer[Any], update: Tensor, step: Step) -> Tensor:
        if step.mlp_row_scale is not None and isinstance(sublayer.op, MLP | Experts):
            update = update * step.mlp_row_scale[:, None]
        scale, factor = sublayer.scale if sublayer.gate is None else sublayer.gate.tanh(), sublayer.multiplier
        total = torch.add(x, update, alpha=factor) if scale is None else torch.addcmul(x, update, scale, value=factor)
        total = self._normalized(sublayer.sum_norm, total.to(x.dtype))
        return total if sublayer.sum_scale is None else (total * sublayer.sum_scale).to(x.dtype)

    def _mlp(self, op: MLP, x: Tensor, step: Step) -> Tensor:
        inner, activation = self._adapted(op.inputs, x), ACTIVATIONS[self.activations[op]]
        if op.gate is None and not op.packed_gate:
            inner = activation(inner)
        else:
            gate, up = inner.chunk(2, -1)
            inner = activation(gate) * up
        if op.takes_layer_input:
            assert step.layer_inputs is not None
            inner = inner * step.layer_inputs[:, self.stack.layer_input_columns[op]].to(inner.dtype)
        output = self._adapted((op.down,), inner)
        return output if op.output_gate is None else output * self._adapted((op.output_gate,), x).sigmoid()

    def _recurrent(self, op: Recurrent, x: Tensor, step: Step) -> Tensor:
        index, lengths = self.stack.recurrents.index(op), [each.tokens for each in step.segments]
        states = [each.recurrent_states[index] if each.recurrent_states else None for each in step.segments]
        projected = self._adapted(op.inputs, padding_as_zeros(x, step.segments))[0].split(lengths)
        mixed = [mix(op, each, state) for each, state in zip(projected, states, strict=True)]
        return self._adapted((op.out,), joined(mixed, 0)[None])

    def _queries_keys_values(self, op: Attention, x: Tensor, source: Tensor | None) -> list[Tensor]:
        """They are normed but not yet rotated, and the queries' gates follow them. There may be keys of no tokens."""

        def heads(linears: Sequence[nn.Module], states: Tensor) -> Tensor:
            return self._adapted(linears, states).unflatten(-1, (-1, op.head_dim))

        def normed(norm: Norm | None, states: Tensor) -> Tensor:
            if norm is None or op.qk_norm_scope == "head":
                return self._normalized(norm, states)
            return self._normalized(norm, states.flatten(2)).view(states.shape)

        own, q_heads = heads(op.qkv[:1] if op.is_cross else op.qkv, x), op.heads * (1 + op.gated)
        q, *gates = own[:, :, :q_heads].unflatten(2, (op.heads, -1)).unbind(3)
        if op.borrowed_heads or (op.is_cross and source is None):
            return [normed(op.q_norm, q), q[:, :0], q[:, :0], *gates]
        kv = heads(op.qkv[1:], source[None].to(x.dtype)) if op.is_cross and source is not None else own[:, :, q_heads:]
        k, v = kv[:, :, : op.kv_heads], kv[:, :, -op.kv_heads :]
        q, k = self.normalize_across_ranks(op, q, k) if op.split_norms else (normed(op.q_norm, q), normed(op.k_norm, k))
        return [q, k, self._normalized(op.v_norm, v), *gates]

    def _attention(self, op: Attention, x: Tensor, step: Step, rotary_kind: int) -> Tensor:
        (q, k, v, *gates), index = self._queries_keys_values(op, x, step.source), self.stack.state_numbers[op]
        segments, lengths = step.segments, [each.tokens for each in step.segments]
        if not op.is_cross and len(set(lengths)) == 1 and all(map(_is_bare, segments)):
            batch = (each.reshape(len(segments), -1, *each.shape[2:]).transpose(1, 2) for each in (q, k, v))
            attended = attend(op, *batch).transpose(1, 2).reshape(q.shape)
        else:
            new_keys = [each.source_tokens for each in segments] if op.is_cross else lengths
            new_keys = [0] * len(segments) if op.borrowed_heads else new_keys
            parts = zip(segments, q.split(lengths, 1), k.split(new_keys, 1), v.split(new_keys, 1), strict=True)
            attended = joined(
                [
                    self.attend(op, each, each.states[index] if each.states else None, rotary_kind, *heads)
                    for each, *heads in parts
                ],
                1,
            )
        return self._adapted((op.out,), (attended * gates[0].sigmoid() if gates else attended).flatten(2))

    def attend(
        self, op: Attention, segment: Segment, state: KVState | None, rotary_kind: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """RoPE, the write to the state and attention, for one sequence."""
        if angles := angles_of(op, segment, rotary_kind):
            keys = q[:, :, :1] if op.borrowed_heads else k  # Borrowed keys are turned already.
            if op.rope == "halves":
                q, keys = self.rotate(q, keys, *angles)
            else:
                q, keys = rotate_neighbours(q, *angles), rotate_neighbours(keys, *angles)
            k = k if op.borrowed_heads else keys
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        if state is None:
            visible = visible_keys(op, segment, 0, k.shape[2])
            return attend(op, q.transpose(1, 2), k, v, mask_of(op, segment), visible).transpose(1, 2)
        if k.shape[2]:
            state.write(k[0], v[0])
        return self.attend_to_state(op, segment, state, q, segment.tokens if op.borrowed_heads else k.shape[2])

    def attend_to_state(self, op: Attention, segment: Segment, state: KVState, q: Tensor, new_keys: int) -> Tensor:
        first, end = state.length - state.in_view, state.length + new_keys
        k, v = (each[None].to(q.dtype) for each in state.read(first, end))
        visible = visible_keys(op, segment, first, end)
        return attend(op, q.transpose(1, 2), k, v, mask_of(op, segment), visible).transpose(1, 2)

    def typical_key_sizes(self, sublayer: Sublayer[Attention]) -> Tensor:
        """[kv_heads, head_dim] root mean squares of the keys of random inputs: a property of the weights alone."""
        generator = torch.Generator().manual_seed(0)
        linears: tuple[Any, Any] = (base_of(sublayer.op.qkv[0]), base_of(sublayer.op.qkv[-1]))
        x, source = (
            torch.randn(1, 32, each.in_features, generator=generator, dtype=torch.float32, device="cpu").to(
                each.weight.device
            )
            for each in linears
        )
        normed = x if sublayer.pre_norm is None else normalize(sublayer.pre_norm, x)
        alone = replace(sublayer.op, split_norms=None)  # The other ranks may not be asking now.
        return self._queries_keys_values(alone, normed, source[0])[1].square().mean((0, 1)).sqrt()


def _rms_normalized(norm: Norm, heads: Tensor, mean_squares: Tensor) -> Tensor:
    x = heads.flatten(-2).float() * (mean_squares + norm.eps).rsqrt()
    x = x if norm.weight is None else x * (norm.weight.float() + norm.offset)
    return (x if norm.bias is None else x + norm.bias).to(heads.dtype).view(heads.shape)


def _is_bare(segment: Segment) -> bool:
    """Equally long segments of this kind, such as images, can attend as one batch."""
    return not segment.states and not segment.rotaries and segment.mask is None and segment.visible is None
