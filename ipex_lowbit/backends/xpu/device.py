"""Checks for the GPU and for Triton."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from .. import verification

_TRITON_NEEDS = "It needs a C++ compiler, and Level Zero's headers: install libze-dev, or set ZE_PATH to its SDK."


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


def why_no_int8_matmul(device: torch.device) -> str | None:
    return "`_int_mm` on xpu needs torch 2.9" if device.type == "xpu" and torch.__version__ < "2.9" else None


def notes(device: torch.device) -> list[str]:
    """Lists what this installation lacks for the device's fastest paths, apart from failed self-tests."""
    found = []
    if missing := why_no_triton():
        found.append(f"plain torch serves in place of the Triton kernels: {missing}")
    lacks_triton = missing or verification.verdicts.get(("Triton", device))
    if lacks_triton and device.type == "xpu" and torch.__version__ < "2.12":
        found.append("each RMS norm takes several launches: without Triton, a fused one needs torch 2.12")
    if missing := why_no_int8_matmul(device):
        found.append(f"w8a8 multiplies a prompt in floats: {missing}")
    return found


@functools.cache
def why_no_triton() -> str | None:
    try:
        importlib.import_module("triton")
    except Exception as error:  # A broken installation counts as a missing one.
        return f"Triton cannot be imported ({error})"
    return None


def triton_works(device: torch.device) -> bool:
    """Triton builds its launchers with the machine's own compiler, so importing it proves little."""

    def compare() -> list[tuple[Tensor, Tensor]]:
        return [(kernels().count_to(32, device), torch.arange(32, device="cpu"))]

    advice = _TRITON_NEEDS if device.type == "xpu" else ""
    return not why_no_triton() and verification.verified("Triton", device, compare, advice)


def kernels() -> Any:
    """Returns the module of Triton kernels, which is imported at first use."""
    return importlib.import_module(f"{__package__}.kernels")
