"""The one place where kernels are launched."""

from typing import Any

import torch


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Launches a kernel on its first argument's device. Triton itself would use the current device."""
    with getattr(torch, args[0].device.type).device(args[0].device):
        kernel[grid](*args, **constants)
