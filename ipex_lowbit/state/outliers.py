"""Outlier channels are key channels so much larger than the rest that a shared scale would drown the rest.

Qwen2's key biases make such channels. A quantized cache keeps them in fp16 beside the rounded row.
"""

import torch
from torch import Tensor

_TIMES_TYPICAL = 8
MAX_OUTLIERS = 32


def outlier_channels(sizes: Tensor, rotary_dim: int) -> Tensor | None:
    """Picks int32 [heads, even count] channel numbers, if any, from the typical sizes of [heads, head_dim] channels."""
    sizes = sizes.detach().float().cpu().nan_to_num(0.0)
    # RoPE turns a channel into its partner, so both are as large as the larger.
    first, second = sizes[:, :rotary_dim].unflatten(1, (2, rotary_dim // 2)).unbind(1)
    sizes = torch.cat([torch.maximum(first, second)] * 2 + [sizes[:, rotary_dim:]], 1)
    is_outlier = sizes > _TIMES_TYPICAL * sizes.median(1, keepdim=True).values
    count = int(is_outlier.sum(1).max())
    count = min(count + count % 2, MAX_OUTLIERS, sizes.shape[1] // 2 * 2)
    return sizes.argsort(dim=1, descending=True, stable=True)[:, :count].int().contiguous() if count else None
