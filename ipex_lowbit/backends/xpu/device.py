"""Checks for the GPU and for Triton."""

import functools
import importlib
from typing import Any

import torch


def serves(device: torch.device) -> bool:
    return device.type in ("xpu", "cuda")


def require_device(device: Any) -> None:
    """Raises a helpful error if `device` names an Intel GPU and none is available. Any other argument passes."""
    if (
        isinstance(device, str | torch.device)
        and str(device).partition(":")[0] == "xpu"
        and not torch.xpu.is_available()
    ):
        cause = "finds no Intel GPU" if "xpu" in torch.__version__ else "is not an XPU build"
        raise ValueError(
            f"'xpu' is not available: torch {torch.__version__} {cause}. Install Intel's GPU driver, "
            "and torch's XPU build (see pytorch.org/get-started); then run `ipex-lowbit doctor`."
        )


@functools.cache
def why_no_triton() -> str | None:
    try:
        importlib.import_module("triton")
    except Exception as error:  # A broken installation counts as a missing one.
        return f"Triton cannot be imported ({error})"
    return None


def kernels() -> Any:
    """Returns the module of Triton kernels, which is imported at first use."""
    return importlib.import_module(f"{__package__}.kernels")
