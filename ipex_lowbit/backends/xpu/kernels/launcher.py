"""The one place where kernels are launched."""

from typing import Any

import torch


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Triton launches on the current device, so that is set to the first argument's."""
    with getattr(torch, args[0].device.type).device(args[0].device):
        kernel[grid](*args, **constants)
