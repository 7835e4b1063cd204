"""Runs linears and stacks of layers wherever their weights are. Back ends know no architecture."""

import torch as _torch
from torch import Tensor

from ..formats import Format
from ..formats.matrix import Operand
from ..spec import Stack
from . import cpu, verification, xpu
from .step import check_ids
from .torch import linear as reference
from .torch.runner import TorchRunner

__all__ = ["embedding", "linear", "name_for", "notes_for", "quantize", "runner"]


def name_for(device: _torch.device) -> str:
    if device.type == "cpu" and (core := cpu.core()):
        return f"cpu-{core.level_name}"
    return "xpu" if device.type == "xpu" else "torch"


def notes_for(device: _torch.device) -> list[str]:
    """Lists what keeps a device from its fastest paths."""
    notes = verification.failures(device)
    if device.type == "cpu" and not cpu.core():
        notes.append("the native core is missing or switched off")
    return notes + (xpu.notes(device) if xpu.serves(device) else [])


def _check_device(operand: Operand, x: Tensor) -> None:
    if x.device != operand.packed_matrix.data.device:
        raise RuntimeError(f"The input is on {x.device}, but the packed weight is on {operand.matrix.device}.")


def linear(operand: Operand, x: Tensor) -> Tensor:
    _check_device(operand, x)
    if cpu.serves(x):
        return cpu.linear(operand, x)
    return xpu.project((operand,), x) if xpu.serves(x.device) else reference.project((operand,), x)


def embedding(operand: Operand, ids: Tensor) -> Tensor:
    if ids.dtype not in (_torch.int64, _torch.int32):
        raise ValueError(f"Token ids must be int64 or int32, not {ids.dtype}.")
    _check_device(operand, ids)
    if ids.is_cpu and ids.numel():
        ids = ids.clone()  # Checked ids must not change before they are used.
        check_ids([int(ids)] if ids.numel() == 1 else list(map(int, ids.aminmax())), operand.num_embeddings)
    if cpu.serves(ids, operand.dtype):
        return cpu.embedding(operand, ids)
    return xpu.embedding(operand, ids) if xpu.serves(ids.device) else reference.embedding(operand, ids)


def quantize(format: Format, weights: Tensor, importance: Tensor | None = None) -> Tensor:
    """Packs a matrix on the CPU, whatever its device, so that a checkpoint does not depend on the device."""
    on_host = weights.cpu() if weights.dtype in cpu.DTYPES else weights.cpu().float()
    is_native = format.has_native_quantizer and cpu.serves(on_host)
    packed = cpu.quantize(format, on_host, importance) if is_native else format.quantize(on_host, importance)
    return packed.to(weights.device)


def runner(stack: Stack) -> TorchRunner:
    """The fastest way to run a stack where its weights are."""
    if stack.device.type == "cpu" and (core := cpu.core()):
        return cpu.NativeRunner(stack, core)
    return xpu.DeviceRunner(stack) if xpu.serves(stack.device) else TorchRunner(stack)
