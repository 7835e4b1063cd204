"""The private names of torch that the package relies on."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

__all__ = ["tree_leaves", "tree_map_only"]

# The tables of hooks that run for every module.
GLOBAL_HOOKS: list[Any] = [
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_forward_pre_hooks,
]


def is_jit_tracing() -> bool:
    return bool(torch._C._get_tracing_state())


def hooks_registered() -> int:
    """A count that grows whenever any hook is registered, on any module or tensor."""
    return RemovableHandle.next_id
