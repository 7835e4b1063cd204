"""The one place where kernels are launched, and the checks of what they are given."""

import functools
import importlib
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ....errors import Unsupported
from ....spec import Norm

_NORM_KINDS = (None, "rms", "layer")


@functools.cache
def _warp_size_option() -> str | None:
    """Intel's Triton has had two names for it."""
    try:
        fields = importlib.import_module("triton.backends.intel.compiler").XPUOptions.__dataclass_fields__
    except (ImportError, AttributeError):
        return None
    return next((name for name in ("warp_size", "threads_per_warp") if name in fields), None)


def warp_options(threads: int, device: torch.device) -> dict[str, int]:
    """An Arc's warp has 4 KB of registers whatever its size. So 16 threads each get 64, where 32 would spill."""
    if device.type == "xpu" and (option := _warp_size_option()):
        return {"num_warps": threads // 16, option: 16}
    return {"num_warps": threads // 32}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, threads: int = 128, **named: Any) -> None:
    """Launches a kernel on its first argument's device. Triton itself would use the current device."""
    device = args[0].device
    with getattr(torch, device.type).device(device):
        kernel[grid](*args, **named, **warp_options(threads, device))


def vector(tensor: Tensor | None, size: int, like: Tensor) -> Tensor | None:
    """Returns a parameter as a kernel reads it. A kernel cannot see how much memory lies behind a pointer."""
    if tensor is None:
        return None
    if tensor.numel() != size or tensor.device != like.device:
        raise Unsupported(f"a parameter that should be {size} numbers on {like.device} has changed")
    return tensor.contiguous()


def rows(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns a matrix whose rows are dense, and the step between them. A slice of columns is not copied."""
    tensor = tensor if tensor.stride(1) == 1 else tensor.contiguous()
    return tensor, tensor.stride(0)


def padded(x: Tensor, multiple: int) -> Tensor:
    """Returns a dense matrix with zeros up to a multiple of columns, so that a kernel's loop needs no masks."""
    return F.pad(x, (0, -x.shape[1] % multiple)) if x.shape[1] % multiple else x.contiguous()


def norm_arguments(name: str, norm: Norm | None, size: int, like: Tensor) -> dict[str, Any]:
    """The five arguments by which a kernel takes the norm that it calls `name`."""
    return {
        f"{name}_weight": vector(norm.weight if norm else None, size, like),
        f"{name}_shift": vector(norm.bias if norm else None, size, like),
        f"{name.upper()}_NORM": _NORM_KINDS.index(norm and norm.kind),
        f"{name.upper()}_EPS": float(norm.eps if norm else 0),
        f"{name.upper()}_OFFSET": float(norm.offset if norm else 0),
    }


@triton.jit
def _count(out: tl.tensor, COUNT: tl.constexpr) -> None:
    tl.store(out + tl.arange(0, COUNT), tl.arange(0, COUNT))


def count_to(count: int, device: torch.device) -> Tensor:
    """The smallest kernel, which shows whether Triton can build and launch any."""
    out = torch.empty(count, dtype=torch.int32, device=device)
    launch(_count, (1,), out, COUNT=count)
    return out
