"""A stack as the structures of csrc/api.h. Its `owners` keep every tensor alive, as those of a matrix do."""

from ctypes import pointer
from typing import Any

from torch import Tensor

from ...spec import MLP, Attention, ClampedSwiGLU, Experts, GatedDeltaNet, Norm, Recurrent, ShortConv, Stack, Sublayer
from . import header, structs
from .abi import array


class _StackBuilder:
    """The core itself checks that the matrices' shapes fit the other sizes."""

    def __init__(self, stack: Stack) -> None:
        self.stack, self.width, self.owners = stack, int(stack.layers[0].width), list[Any]()

    def keep(self, made: header.Linear) -> header.Linear:
        self.owners += made.owners
        return made

    def linear(self, module: Any) -> header.Linear:
        return self.keep(structs.projection(module))

    def vector(self, tensor: Tensor | None, size: int) -> header.Array:
        return array(tensor, self.owners, (size,))

    def norm(self, norm: Norm | None, size: int) -> header.Norm:
        if norm is None:
            return header.Norm()
        weight, bias = self.vector(norm.weight, size), self.vector(norm.bias, size)
        return header.Norm(
            kind=header.NORM_NUMBERS[norm.kind], weight=weight, bias=bias, eps=norm.eps, offset=norm.offset
        )

    def attention(self, op: Attention, rotary_kind: int) -> header.Attention:
        heads, kv_heads, head_dim = map(int, (op.heads, op.kv_heads, op.head_dim))
        spans_heads = op.qk_norm_scope == "width"
        return header.Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            causal=bool(op.causal),
            cross=op.is_cross,
            state=self.stack.state_numbers[op],
            borrows=bool(op.borrowed_heads),
            window=min(int(op.window or 0), 2**31 - 1),
            rotary=rotary_kind,
            rope=header.ROPE_NUMBERS[op.rope],
            angles=header.ANGLES_NUMBERS[op.angles],
            scale=float(op.scale),
            softcap=float(op.softcap or 0),
            qkv_count=len(op.qkv),
            qkv=tuple(map(self.linear, op.qkv)),
            out=self.linear(op.out),
            q_norm=self.norm(op.q_norm, heads * head_dim if spans_heads else head_dim),
            k_norm=self.norm(op.k_norm, kv_heads * head_dim if spans_heads else head_dim),
            v_norm=self.norm(op.v_norm, head_dim),
            qk_norm_spans_heads=spans_heads,
            q_norm_width=op.split_norms.q_width if op.split_norms else 0,
            k_norm_width=op.split_norms.k_width if op.split_norms else 0,
            gated=bool(op.gated),
            sinks=self.vector(op.sinks, heads),
        )

    def mlp(self, op: MLP) -> header.Mlp:
        made = header.Mlp(
            gate_kind=header.GATE_NUMBERS["packed" if op.packed_gate else None if op.gate is None else "own"],
            activation=header.ACTIVATION_NUMBERS[op.activation_name],
            gate=header.Linear() if op.gate is None else self.linear(op.gate),
            up=self.linear(op.up),
            down=self.linear(op.down),
        )
        if op.output_gate is not None:
            made.output_gate = pointer(self.linear(op.output_gate))
        if op.takes_layer_input:
            made.takes_layer_input, made.layer_input_column = True, self.stack.layer_input_columns[op].start
        return made

    def experts(self, op: Experts) -> header.Experts:
        router, count = op.router, len(op.down)
        first = header.Mlp(
            gate_kind=header.GATE_NUMBERS[op.gate],
            activation=header.ACTIVATION_NUMBERS[op.activation_name],
            up=self.keep(
                structs.first_expert(op.up, op.up_bias, count, op.shape_of(op.up), op.transposed, shares_input=True)
            ),
            down=self.keep(
                structs.first_expert(
                    op.down, op.down_bias, count, op.shape_of(op.down), op.transposed, shares_input=False
                )
            ),
        )
        if isinstance(op.activation, ClampedSwiGLU):
            first.limit, first.sharpness = op.activation
        return header.Experts(
            count=count,
            top_k=router.top_k,
            first=first,
            router=self.linear(router.linear),
            router_norm=self.norm(router.norm, self.width),
            logit_scale=router.logit_scale,
            scoring=header.SCORING_NUMBERS[router.scoring],
            choice_bias=self.vector(router.choice_bias, count),
            renormalizes=bool(router.renormalizes),
            weight_scale=router.weight_scale,
            expert_scales=self.vector(router.expert_scales, count),
        )

    def convolution(self, op: Recurrent, channels: int) -> header.Convolution:
        taps = op.taps
        weight = array(op.conv.weight, self.owners, (channels, 1, taps))
        return header.Convolution(taps=taps, weight=weight, bias=self.vector(op.conv.bias, channels))

    def delta_net(self, op: GatedDeltaNet) -> header.DeltaNet:
        heads = op.value_heads
        return header.DeltaNet(
            key_heads=op.key_heads,
            value_heads=heads,
            key_dim=op.key_dim,
            value_dim=op.value_dim,
            grouped=bool(op.grouped),
            state=self.stack.recurrents.index(op),
            input_count=len(op.inputs),
            inputs=tuple(map(self.linear, op.inputs)),
            out=self.linear(op.out),
            conv=self.convolution(op, 2 * op.key_heads * op.key_dim + heads * op.value_dim),
            a_log=self.vector(op.a_log, heads),
            dt_bias=self.vector(op.dt_bias, heads),
            norm=self.norm(op.norm, op.value_dim),
        )

    def short_conv(self, op: ShortConv) -> header.ShortConv:
        return header.ShortConv(
            state=self.stack.recurrents.index(op),
            input=self.linear(op.inputs[0]),
            out=self.linear(op.out),
            conv=self.convolution(op, self.width),
        )

    def op(self, op: Any, rotary_kind: int) -> tuple[str, Any]:
        """The op's field in a sublayer, and its structure."""
        if isinstance(op, Attention):
            return "attention", self.attention(op, rotary_kind)
        if isinstance(op, MLP):
            return "mlp", self.mlp(op)
        if isinstance(op, Experts):
            return "experts", self.experts(op)
        return ("short_conv", self.short_conv(op)) if isinstance(op, ShortConv) else ("delta_net", self.delta_net(op))

    def sublayer(self, sublayer: Sublayer[Any], rotary_kind: int, ends_layer: bool) -> header.Sublayer:
        gated, (field, op) = sublayer.gate is not None, self.op(sublayer.op, rotary_kind)
        return header.Sublayer(
            op=header.OP_NUMBERS[field],
            **{field: pointer(op)},
            pre_norm=self.norm(sublayer.pre_norm, self.width),
            post_norm=self.norm(sublayer.post_norm, self.width),
            sum_norm=self.norm(sublayer.sum_norm, self.width),
            scale=self.vector(sublayer.gate, 1) if gated else self.vector(sublayer.scale, self.width),
            sum_scale=self.vector(sublayer.sum_scale, 1),
            multiplier=sublayer.multiplier,
            scale_is_gate=gated,
            shares_input=bool(sublayer.shares_input),
            joins_next=bool(sublayer.joins_next),
            joint_norm=self.norm(sublayer.joint_norm, self.width),
            ends_layer=ends_layer,
            is_shard=sublayer.summed_over is not None,
        )


def stack_struct(stack: Stack) -> header.Stack:
    """ctypes itself keeps alive the structures that others point to."""
    builder = _StackBuilder(stack)
    sublayers = [
        builder.sublayer(sublayer, stack.rotary_kind(number), place == len(layer.sublayers))
        for number, layer in enumerate(stack.layers)
        for place, sublayer in enumerate(layer.sublayers, 1)
    ]
    made = header.Stack(
        width=builder.width,
        sublayer_count=len(sublayers),
        sublayers=(header.Sublayer * len(sublayers))(*sublayers),
        embedding_scale=stack.embedding_scale,
        adds_positions=stack.adds_positions,
        final_norm=builder.norm(stack.final_norm, builder.width),
        logit_divisor=stack.logit_divisor,
        logit_softcap=stack.logit_softcap or 0,
        owners=builder.owners,
    )
    if stack.embedding is not None:
        table = structs.linear(stack.embedding, (stack.embedding.num_embeddings, builder.width))
        made.embedding = pointer(builder.keep(table))
        made.codebook = structs.codebook(getattr(stack.embedding, "format", None))
    if stack.head is not None:
        made.head = pointer(builder.linear(stack.head))
    return made
