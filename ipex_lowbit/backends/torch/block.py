"""A block in plain PyTorch. A device's back end overrides the steps for which it has something faster."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...spec import Block, Branch, Norm
from ...spec.probes import ACTIVATIONS
from ..call import LayerCall
from . import extension
from .attention import attend
from .linear import project
from .ops import normalize


class TorchBlock:
    def __init__(self, block: Block) -> None:
        self.block, self.spec = block, block.attention.op
        self.head_counts = [self.spec.heads, self.spec.kv_heads, self.spec.kv_heads]
        self.activation = ACTIVATIONS[block.mlp.op.activation_name]

    def project(self, linears: Sequence[nn.Module], x: Tensor) -> Tensor:
        return project(linears, x)

    def __call__(self, call: LayerCall) -> Tensor:
        block = self.block
        normed = extension.normalize(block.attention.pre_norm, call.x)
        attended = self.attention(call, *self.queries_keys_values(normed, call.source))
        x = self._add(call.x, block.attention, self.project((self.spec.out,), attended.flatten(2)))
        update = self._mlp(normed if block.parallel else extension.normalize(block.mlp.pre_norm, x))
        if call.cache is not None:
            call.cache.commit(call.new_keys)
        return self._add(x, block.mlp, update, call.mlp_row_scale).to(call.x.dtype)

    def _add(self, x: Tensor, branch: Branch, update: Tensor, row_scale: Tensor | None = None) -> Tensor:
        if branch.post_norm is not None:
            update = extension.normalize(branch.post_norm, update)
        if row_scale is not None:
            update = update * row_scale[:, 0]
        scale = branch.scale if branch.gate is None else branch.gate.tanh()
        return x + update if scale is None else torch.addcmul(x, update, scale).to(x.dtype)

    def _mlp(self, x: Tensor) -> Tensor:
        mlp = self.block.mlp.op
        inner = self.project(mlp.inputs, x)
        if mlp.gate is None and not mlp.packed_gate:
            return self.project((mlp.down,), self.activation(inner))
        gate, up = inner.chunk(2, -1)
        return self.project((mlp.down,), self.activation(gate) * up)

    def queries_keys_values(self, x: Tensor, source: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Each [batch, tokens, heads, head_dim], normed but not yet rotated. Cross attention may bring no keys."""
        spec = self.spec

        def heads(linears: Sequence[nn.Module], states: Tensor) -> Tensor:
            return self.project(linears, states).unflatten(-1, (-1, spec.head_dim))

        def normed(norm: Norm | None, states: Tensor) -> Tensor:
            if norm is None:
                return states
            return extension.normalize(norm, states.flatten(2) if spec.qk_norm_scope == "width" else states).view(
                states.shape
            )

        if spec.source == "self":
            q, k, v = heads(spec.qkv, x).split(self.head_counts, 2)
        elif source is None:
            return normed(spec.q_norm, heads(spec.qkv[:1], x)), None, None
        else:
            q, (k, v) = heads(spec.qkv[:1], x), heads(spec.qkv[1:], source.to(x.dtype)).chunk(2, 2)
        return normed(spec.q_norm, q), normed(spec.k_norm, k), v

    def attention(self, call: LayerCall, q: Tensor, k: Tensor | None, v: Tensor | None) -> Tensor:
        """RoPE, the write to the cache (not yet committed) and attention: [batch, tokens, heads, head_dim]."""
        if call.rotary is not None and k is not None:
            q, k = extension.rotate(q, k, *call.rotary)
        if k is not None and v is not None:
            k, v = k.transpose(1, 2), v.transpose(1, 2)
            if call.cache is not None:
                call.cache.reserve(call.new_keys)
                call.cache.write(k, v)
        return self.attend(call, q, k, v)

    def attend(self, call: LayerCall, q: Tensor, k: Tensor | None, v: Tensor | None) -> Tensor:
        if (cache := call.cache) is not None:
            k, v = cache.read(cache.end - cache.in_view, cache.end + call.new_keys)
        assert k is not None and v is not None
        return attend(self.spec, q.transpose(1, 2), k, v, call.mask, call.causal).transpose(1, 2)

    def typical_key_sizes(self) -> Tensor:
        """[kv_heads, head_dim] root mean squares of the keys of random inputs: a property of the weights alone."""
        generator = torch.Generator().manual_seed(0)
        reader: Any = self.spec.qkv[-1]
        x, source = (
            torch.randn(1, 32, width, generator=generator, dtype=torch.float32, device="cpu").to(reader.weight.device)
            for width in (self.block.width, reader.in_features)
        )
        keys = self.queries_keys_values(normalize(self.block.attention.pre_norm, x), source)[1]
        assert keys is not None
        return keys.square().mean((0, 1)).sqrt()
