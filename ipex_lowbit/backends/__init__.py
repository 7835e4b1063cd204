"""Runs linears and blocks wherever their weights are. Back ends know no architecture."""

from typing import TYPE_CHECKING, Any

import torch as _torch
from torch import Tensor

from ..formats import Format
from ..models import Block
from . import cpu, trust, xpu
from .torch import linear as reference
from .torch.block import TorchBlock

if TYPE_CHECKING:
    from ..nn.embedding import LowBitEmbedding
    from ..nn.linear import LowBitLinear

__all__ = ["block_runner", "embedding", "linear", "name_for", "notes_for", "quantize"]


def name_for(device: _torch.device) -> str:
    if device.type == "cpu" and (core := cpu.core()):
        return f"cpu-{core.level_name}"
    return "xpu" if device.type == "xpu" else "torch"


def notes_for(device: _torch.device) -> list[str]:
    """What keeps a device from its fastest paths."""
    notes = trust.failures(device)
    if device.type == "cpu" and not cpu.core():
        notes.append("the native core is missing or switched off")
    if xpu.serves(device) and (missing := xpu.why_no_triton()):
        notes.append(f"plain torch serves in place of the Triton kernels: {missing}")
    return notes


def _check_device(module: Any, x: Tensor) -> None:
    if x.device != module.weight.device:
        raise RuntimeError(f"The input is on {x.device}, but {module} is on {module.weight.device}.")


def linear(module: "LowBitLinear", x: Tensor) -> Tensor:
    _check_device(module, x)
    if cpu.serves(x):
        return cpu.linear(module, x)
    return xpu.project((module,), x) if xpu.serves(x.device) else reference.project((module,), x)


def embedding(module: "LowBitEmbedding", ids: Tensor) -> Tensor:
    _check_device(module, ids)
    if ids.is_cpu and ids.numel():
        ids = ids.clone()  # Checked ids must not change before they are used.
        low, high = (ids.item(),) * 2 if ids.numel() == 1 else map(int, ids.aminmax())
        if low < 0 or high >= module.num_embeddings:
            raise IndexError(
                f"Token id {low if low < 0 else high} is outside the vocabulary of {module.num_embeddings}."
            )
    if cpu.serves(ids, module.dtype):
        return cpu.embedding(module, ids)
    return xpu.embedding(module, ids) if xpu.serves(ids.device) else reference.embedding(module, ids)


def quantize(format: Format, weights: Tensor, importance: Tensor | None = None) -> Tensor:
    """Packs a matrix on the CPU, whatever its device, so that a checkpoint does not depend on the device."""
    on_host = weights.cpu() if weights.dtype in cpu.DTYPES else weights.cpu().float()
    packed = cpu.quantize(format, on_host, importance) if cpu.serves(on_host) else format.quantize(on_host, importance)
    return packed.to(weights.device)


def block_runner(block: Block) -> TorchBlock:
    weight: Any = block.attention.op.out.weight
    if weight.is_cpu and cpu.core():
        return cpu.NativeBlock(block)
    return xpu.DeviceBlock(block) if xpu.serves(weight.device) else TorchBlock(block)
