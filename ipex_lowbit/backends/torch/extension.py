"""Norms and RoPE from intel-extension-for-pytorch, where it is installed and fits torch; otherwise from plain torch."""

import functools
import importlib
import warnings
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from ...errors import FallbackWarning
from ...spec import Norm
from ..verification import sample, verified
from . import ops

DISTRIBUTION = "intel-extension-for-pytorch"


@functools.cache
def installed_version() -> str | None:
    try:
        return metadata.version(DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def functional() -> Any:
    """Returns the extension's `llm.functional`, or None.

    The versions are compared first, because importing it with a different version of torch ends the process.
    """
    version = installed_version()
    if version is None or version.split(".")[:2] != torch.__version__.split(".")[:2]:
        return None
    try:
        return importlib.import_module("intel_extension_for_pytorch").llm.functional
    except (Exception, SystemExit) as error:
        warnings.warn(
            f"{DISTRIBUTION} {version} failed to import ({error!r}) and is not used.", FallbackWarning, stacklevel=2
        )
        return None


def _serves(device: torch.device) -> bool:
    """Returns whether the extension can run on the device. Its CPU build has no ops for a GPU."""
    return functional() is not None and (
        device.type == "cpu" or (device.type == "xpu" and "xpu" in str(installed_version()))
    )


def _normalize(norm: Norm, x: Tensor) -> Tensor:
    if norm.kind == "rms":
        return functional().rms_norm(x.contiguous(), norm.weight, norm.eps)
    return functional().fast_layer_norm(x.contiguous(), x.shape[-1:], norm.weight, norm.bias, norm.eps)


def normalize(norm: Norm, x: Tensor) -> Tensor:
    def compare() -> list[tuple[Tensor, Tensor]]:
        trial = Norm(norm.kind, sample(80).to(x), None if norm.bias is None else sample(1, 80)[0].to(x), 0.5)
        states = (sample(2, 3, 80) + 1).to(x)
        return [(_normalize(trial, states), ops.normalize(trial, states))]

    usual = (
        norm.weight is not None
        and norm.weight.dtype == x.dtype
        and not norm.offset
        and (norm.bias is None) == (norm.kind == "rms")
    )
    if (
        _serves(x.device)
        and usual
        and x.ndim == 3
        and verified(f"The extension's {norm.kind} norm in {x.dtype}", x.device, compare)
    ):
        return _normalize(norm, x)
    return ops.normalize(norm, x)


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Runs the extension's RoPE, which works in place on [tokens, heads, head_dim] with a row of angles per token."""
    tables = [each.expand(len(q), -1, -1).flatten(0, 1).float().contiguous() for each in (sin, cos)]
    flat = [each.flatten(0, 1).clone(memory_format=torch.contiguous_format) for each in (q, k)]
    rotated_q, rotated_k = functional().rotary_embedding(*flat, *tables, cos.shape[-1], True)
    return rotated_q.reshape(q.shape), rotated_k.reshape(k.shape)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    dim, rotary_dim = q.shape[-1], cos.shape[-1]

    def compare() -> list[tuple[Tensor, Tensor]]:
        heads, angles = (
            [sample(2, 3, count, dim).to(q) for count in (4, 2)],
            sample(2, 3, rotary_dim // 2).repeat(1, 1, 2),
        )
        trial = angles.cos().to(q), angles.sin().to(q)
        return list(zip(_rotate(heads[0], heads[1], *trial), [ops.rotate(each, *trial) for each in heads], strict=True))

    if _serves(q.device) and verified(
        f"The extension's RoPE on {rotary_dim} of {dim} channels in {q.dtype}", q.device, compare
    ):
        return _rotate(q, k, cos, sin)
    return ops.rotate(q, cos, sin), ops.rotate(k, cos, sin)
