"""Matrices and stacks as the structures of csrc/api.h.

Another thread may replace a module's tensors at any time. So each tensor is read once, into an alias. Its shape, dtype
and address all come from that alias, and the `owners` of the outermost structure keep the alias's storage alive.
"""

from ctypes import pointer
from typing import Any

import torch
from torch import Tensor

from ...errors import Unsupported
from ...formats import BlockFormat, Format
from ...spec import MLP, Attention, Norm, Stack, Sublayer
from . import header
from .abi import address, alias, array

_MOST_W8A8_COLUMNS = 2**31 // 128**2  # A row's sum stays in int32.


def dense_matrix(weight: Tensor, bias: Tensor | None, shape: tuple[int, int]) -> header.Linear:
    made = header.Linear(format=header.DENSE, rows=shape[0], cols=shape[1], owners=[])
    made.weight, made.bias = array(weight, made.owners, shape), array(bias, made.owners, shape[:1])
    return made


def packed_matrix(
    format: Format,
    packed: Tensor,
    shape: tuple[int, int],
    bias: Tensor | None = None,
    w8a8_scales: tuple[Tensor, Tensor] | None = None,
) -> header.Linear:
    packed = alias(packed)
    if packed.shape != format.shape(*shape) or packed.element_size() != 1 or not packed.is_contiguous():
        raise Unsupported(f"a {packed.dtype} tensor of shape {tuple(packed.shape)} is no {format} matrix of {shape}")
    made = header.Linear(format=header.FORMAT_NUMBERS[format.name], rows=shape[0], cols=shape[1], owners=[packed])
    made.weight.data, made.bias = address(packed), array(bias, made.owners, shape[:1])
    if w8a8_scales is not None:
        per_channel, step = array(w8a8_scales[0], made.owners, shape[1:]), array(w8a8_scales[1], made.owners, (1,))
        if shape[1] > _MOST_W8A8_COLUMNS or {per_channel.dtype, step.dtype} != {header.DTYPES[torch.float32]}:
            raise Unsupported("a w8a8 linear is too wide, or its scales are not float32")
        made.input_scale, made.static_scale = per_channel.data, step.data
    return made


def linear(module: Any, shape: tuple[int, int] | None = None) -> header.Linear:
    """The matrix of a linear or an embedding, which must have `shape` if that is given."""
    shape, bias = shape or (module.out_features, module.in_features), getattr(module, "bias", None)
    if getattr(module, "format", None) is None:
        return dense_matrix(module.weight, bias, shape)
    format = module.format
    scales = (module.input_scale, module.static_scale) if format.name == "w8a8" else None
    return packed_matrix(format, module.packed(), shape, bias, scales)


def codebook(format: Format | None) -> int | None:
    """The address of the values of a format's integer codes, if it has such codes."""
    return format.codebook.data_ptr() if isinstance(format, BlockFormat) else None


class _StackBuilder:
    """The core itself checks that the matrices' shapes fit the other sizes."""

    def __init__(self, width: int) -> None:
        self.width, self.owners = width, list[Any]()

    def linear(self, module: Any, shape: tuple[int, int] | None = None) -> header.Linear:
        made = linear(module, shape)
        self.owners += made.owners
        return made

    def norm(self, norm: Norm | None, size: int) -> header.Norm:
        if norm is None:
            return header.Norm()
        weight, bias = (array(each, self.owners, (size,)) for each in (norm.weight, norm.bias))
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
            window=min(int(op.window or 0), 2**62),
            rotary=rotary_kind,
            scale=float(op.scale),
            softcap=float(op.softcap or 0),
            qkv_count=len(op.qkv),
            qkv=tuple(map(self.linear, op.qkv)),
            out=self.linear(op.out),
            q_norm=self.norm(op.q_norm, heads * head_dim if spans_heads else head_dim),
            k_norm=self.norm(op.k_norm, kv_heads * head_dim if spans_heads else head_dim),
            qk_norm_spans_heads=spans_heads,
        )

    def mlp(self, op: MLP) -> header.Mlp:
        return header.Mlp(
            gate_kind=header.GATE_NUMBERS["packed" if op.packed_gate else None if op.gate is None else "own"],
            activation=header.ACTIVATION_NUMBERS[op.activation_name],
            gate=header.Linear() if op.gate is None else self.linear(op.gate),
            up=self.linear(op.up),
            down=self.linear(op.down),
        )

    def sublayer(self, sublayer: Sublayer[Any], rotary_kind: int, ends_layer: bool) -> header.Sublayer:
        gated = sublayer.gate is not None
        made = header.Sublayer(
            pre_norm=self.norm(sublayer.pre_norm, self.width),
            post_norm=self.norm(sublayer.post_norm, self.width),
            sum_norm=self.norm(sublayer.sum_norm, self.width),
            scale=array(sublayer.gate if gated else sublayer.scale, self.owners, (1 if gated else self.width,)),
            scale_is_gate=gated,
            shares_input=bool(sublayer.shares_input),
            ends_layer=ends_layer,
        )
        if isinstance(sublayer.op, Attention):
            made.op, made.attention = header.OP_NUMBERS["attention"], pointer(self.attention(sublayer.op, rotary_kind))
        else:
            made.op, made.mlp = header.OP_NUMBERS["mlp"], pointer(self.mlp(sublayer.op))
        return made


def stack(stack: Stack) -> header.Stack:
    """ctypes itself keeps alive the structures that others point to."""
    builder = _StackBuilder(int(stack.layers[0].width))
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
        final_norm=builder.norm(stack.final_norm, builder.width),
        logit_softcap=stack.logit_softcap or 0,
        owners=builder.owners,
    )
    if stack.embedding is not None:
        made.embedding = pointer(builder.linear(stack.embedding, (stack.embedding.num_embeddings, builder.width)))
        made.codebook = codebook(getattr(stack.embedding, "format", None))
    if stack.head is not None:
        made.head = pointer(builder.linear(stack.head))
    return made
