"""Runs a vision tower's patch embedding as one matmul."""

from typing import Any

import torch
from torch import Tensor, nn

from ..backends import cpu
from ..introspection import is_patched
from .bound import Bound, bound_function


def _is_patch_embedding(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and module.kernel_size == module.stride != (1, 1)
        and module.padding in ("valid", (0, 0))
        and (module.dilation, module.groups) == ((1, 1), 1)
    )


def _embed_patches(conv: Any, images: Tensor) -> Tensor:
    height, width = conv.kernel_size
    fits = (
        images.ndim == 4
        and images.shape[1] == conv.in_channels
        and images.shape[2] >= height
        and images.shape[3] >= width
    )
    trains = torch.is_grad_enabled() and (images.requires_grad or any(each.requires_grad for each in conv.parameters()))
    if (
        trains
        or not fits
        or is_patched(nn.Conv2d.forward, nn.Conv2d.__module__)
        or not cpu.serves(images)
        or not cpu.serves(conv.weight)
    ):
        return nn.Conv2d.forward(conv, images)
    patches = images.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5).flatten(3)
    # The result is channels-last, so the tower's own flatten and transpose copy nothing.
    return cpu.dense_linear(conv.weight.flatten(1), conv.bias, patches).permute(0, 3, 1, 2)


def set_patch_matmuls(model: nn.Module, wanted: bool) -> None:
    for module in filter(_is_patch_embedding, model.modules()):
        if wanted and "forward" not in vars(module):
            module.forward = Bound(_embed_patches, module)
        elif not wanted and bound_function(module, "forward") is _embed_patches:
            del module.forward
