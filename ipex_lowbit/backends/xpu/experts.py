"""A mixture of experts whose choices never reach the host: the matmuls find each token's experts on the device."""

from typing import Any

import torch
from torch import Tensor

from ...spec import ClampedSwiGLU, Experts
from ...spec.projections import base_of
from ..verification import verified
from .activation import activate
from .device import kernels
from .layouts import GEMV_TOKENS
from .operands import Outputs
from .self_test.experts import compare_routing
from .self_test.matrices import compare_stack
from .self_test.samples import Samples, path_name


def is_packed(op: Experts) -> bool:
    return hasattr(op.up, "matrix") and hasattr(op.down, "matrix")


def kernels_work(op: Experts, dtype: torch.dtype, device: torch.device) -> bool:
    def multiplies(stack: Any) -> bool:
        format = stack.matrix.format
        path = path_name(f"The Triton matmul for {format.name} experts", dtype)
        return verified(path, device, lambda: compare_stack(format, dtype, device))

    router = op.router
    path = path_name(
        "Triton routing", dtype, experts=f"{router.top_k} of {len(op.down)}", scoring=router.scoring,
        renormalized=router.renormalizes, bias=base_of(router.linear).bias, choice_bias=router.choice_bias,
        expert_scales=router.expert_scales, output_bias=op.down_bias,
    )  # fmt: skip
    return all(map(multiplies, (op.up, op.down))) and verified(
        path, device, lambda: compare_routing(op, Samples(device, dtype))
    )


def _rotation(stack: Any) -> Tensor | None:
    """The scales of a rotated stack's inputs, which have a row for each expert unless all share them."""
    scales = stack.matrix.scales.get("input_scale")
    return None if scales is None else scales.squeeze(0) if scales.ndim == 2 else scales


def run_experts(op: Experts, activation: str, x: Tensor, logits: Outputs) -> Tensor:
    """Takes [tokens, width]."""
    chosen, weights = kernels().route(op.router, logits)
    experts, count = chosen.flatten(), len(op.down)
    multiply = kernels().gemv if len(x) <= GEMV_TOKENS else kernels().gemm

    def project(stack: Any, biases: Tensor | None, inputs: Tensor) -> Outputs:
        matrix = stack.matrix
        y = multiply(matrix.format, matrix.format.panels(matrix.packed(), matrix.cols), inputs, experts, count)
        return Outputs(y[:, : op.shape_of(stack)[0]], biases)

    if (rotation := _rotation(op.up)) is not None:
        x = activate(None, Outputs(x), None, rotation, experts if rotation.ndim == 2 else None).values
    first, second = (inner := project(op.up, op.up_bias, x)), None
    if op.gate == "packed":
        first, second = inner.split([inner.values.shape[1] // 2] * 2)
    elif op.gate == "interleaved":
        first, second = inner.columns(slice(0, None, 2)), inner.columns(slice(1, None, 2))
    function = op.activation if isinstance(op.activation, ClampedSwiGLU) else activation
    activated = activate(function, first, second, _rotation(op.down), experts).values
    return kernels().combine(project(op.down, op.down_bias, activated), chosen, weights)
