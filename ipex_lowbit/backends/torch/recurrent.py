"""The delta net and the short convolution in plain PyTorch, on one sequence's [tokens, ...] projections, in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec import GatedDeltaNet, Recurrent
from ...state import RecurrentState
from .ops import normalize

_CHUNK = 64


def mix(op: Recurrent, projected: Tensor, state: RecurrentState | None) -> Tensor:
    """Returns the input of the op's last projection."""
    state = state or RecurrentState(op, projected.device)
    if isinstance(op, GatedDeltaNet):
        return _delta_net(op, projected.float(), state).to(projected.dtype)
    b, c, x = projected.float().chunk(3, -1)
    return (c * _convolve(op, b * x, state)).to(projected.dtype)


def _convolve(op: Recurrent, x: Tensor, state: RecurrentState) -> Tensor:
    windows = torch.cat([state.snapshot()[0][1:], x]).unfold(0, op.taps, 1)
    for ahead, window in enumerate(windows[-state.keep :], 1):
        state.snapshot(ahead)[0].copy_(window.T)
    result = (windows * op.conv.weight[:, 0].float()).sum(-1)
    return result if op.conv.bias is None else result + op.conv.bias


def _delta_net(op: GatedDeltaNet, projected: Tensor, state: RecurrentState) -> Tensor:
    heads, groups = op.value_heads, op.key_heads if op.grouped else 1
    keys, values = op.key_heads * op.key_dim, heads * op.value_dim

    def split(x: Tensor, *sizes: int) -> list[Tensor]:
        return [each.flatten(1) for each in x.unflatten(1, (groups, -1)).split([each // groups for each in sizes], 2)]

    *qkv, z = split(projected[:, : -2 * heads], keys, keys, values, values)
    b, a = split(projected[:, -2 * heads :], heads, heads)
    q, k, v = F.silu(_convolve(op, torch.cat(qkv, 1), state)).split([keys, keys, values], 1)
    q, k = (_unit_heads(op, each) for each in (q, k))
    log_decay = -op.a_log.float().exp() * F.softplus(a + op.dt_bias)
    by_head = (q * op.key_dim**-0.5, k, v.unflatten(1, (heads, -1)), log_decay[..., None], b.sigmoid()[..., None])

    kept = min(state.keep, len(projected))
    together = len(projected) - kept + 1
    sizes = [min(_CHUNK, together - first) for first in range(0, together, _CHUNK)] + [1] * (kept - 1)
    matrices, outputs = state.snapshot()[1], []
    for number, chunk in enumerate(zip(*(each.transpose(0, 1).split(sizes, 1) for each in by_head), strict=True)):
        output, matrices = _delta_rule(matrices, *chunk)
        outputs.append(output)
        if (ahead := number + 1 - (len(sizes) - kept)) > 0:
            state.snapshot(ahead)[1].copy_(matrices)
    return normalize(op.norm, torch.cat(outputs, 1).transpose(0, 1)).flatten(1) * F.silu(z)


def _unit_heads(op: GatedDeltaNet, x: Tensor) -> Tensor:
    """Scales each key head to unit length, and repeats it for the value heads that share it."""
    x = x.unflatten(1, (op.key_heads, -1))
    x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return x.repeat_interleave(op.value_heads // op.key_heads, 1)


def _delta_rule(
    matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes [heads, tokens, ...] through the rule at once. Returns their outputs, and the matrices after the last.

    Token t adds k[t] * delta[t] to its decayed matrix, where delta[t] is beta[t] times the error of what that matrix
    recalls for k[t]. Each delta is linear in the earlier ones, so together they solve a triangular system.
    """
    so_far = log_decay.cumsum(1)
    between = (so_far - so_far.mT).clamp_max(0).exp().tril()
    deltas = beta * (v - so_far.exp() * (k @ matrices))
    if k.shape[1] > 1:
        deltas = torch.linalg.solve_triangular(beta * (k @ k.mT) * between, deltas, upper=False, unitriangular=True)
    outputs = so_far.exp() * (q @ matrices) + ((q @ k.mT) * between) @ deltas
    return outputs, matrices * so_far[:, -1:].exp() + (k * between[:, -1, :, None]).mT @ deltas
