"""Reads the compressed-tensors layouts, as llm-compressor writes them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...formats import BLOCK
from ...formats.base import ceil_div
from .files import FLOATS, Entry
from .fp8 import SCALE_DTYPES, checked_tile, e4m3_matrix, is_byte_weight
from .matrix import QuantizedMatrix, unpack_bits, words_for
from .mxfp4 import e2m1_matrix
from .reader import Reader, checked_bits, checked_group_size, input_order, malformed, setting
from .refusals import variant_refusal

_LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized"),
    *("mxfp8-quantized", "mixed-precision"),
)


@dataclass(frozen=True)
class _Scheme:
    """Holds what one of the config's groups says about its modules."""

    is_float: bool
    bits: int
    tile: tuple[int, int]  # These many outputs and inputs share a scale, where -1 stands for all.
    is_symmetric: bool
    needs_order: bool
    has_int8_inputs: bool
    has_input_step: bool

    def tile_in(self, rows: int, cols: int) -> tuple[int, int]:
        return (rows if self.tile[0] == -1 else self.tile[0]), (cols if self.tile[1] == -1 else self.tile[1])

    def scale_shape(self, rows: int, cols: int) -> tuple[int, int]:
        height, width = self.tile_in(rows, cols)
        return ceil_div(rows, height), ceil_div(cols, width)


def _tile(weights: Mapping[str, Any]) -> tuple[int, int]:
    size = setting(weights, "group_size", int)
    strategy = setting(weights, "strategy", str, "tensor" if size is None else "group")
    if strategy == "group":
        return 1, checked_group_size(size or 0)
    if strategy == "block":
        return checked_tile("block_structure", weights.get("block_structure"))
    if strategy not in ("tensor", "channel"):
        raise variant_refusal(f"weights with the strategy {strategy!r:.40}")
    return (1 if strategy == "channel" else -1), -1


def _scheme(group: Mapping[str, Any]) -> _Scheme:
    weights, inputs = setting(group, "weights", dict), setting(group, "input_activations", dict, {})
    if (kind := setting(weights, "type", str, "int")) not in ("int", "float"):
        raise variant_refusal(f"weights of the type {kind!r:.40}")
    readable = (4, 8) if kind == "float" else range(2, 9)
    has_int8_inputs = bool(inputs) and inputs.get("type", "int") == "int" and inputs.get("num_bits", 8) == 8
    return _Scheme(
        is_float=kind == "float",
        bits=checked_bits(kind, setting(weights, "num_bits", int, 8), readable),
        tile=_tile(weights),
        is_symmetric=setting(weights, "symmetric", bool, True),
        needs_order=weights.get("actorder") in (True, "group", "dynamic"),
        has_int8_inputs=has_int8_inputs,
        has_input_step=has_int8_inputs and not inputs.get("dynamic") and inputs.get("symmetric", True),
    )


def _check_layout(layout: str | None) -> None:
    if layout not in (None, *_LAYOUTS):
        raise variant_refusal(f"compressed-tensors weights in the {layout!r:.40} format")


class CompressedTensorsReader(Reader):
    """Signed codes are the int8 or E4M3 `weight`, or are offset and packed along the inputs into `weight_packed`."""

    label = "compressed-tensors"
    marks = ("weight_packed", "weight_scale")
    parts = (*marks, "weight", "weight_shape", "weight_zero_point", "weight_g_idx", "input_scale")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if settings.get("transform_config"):
            raise variant_refusal("transforms of its inputs or weights (a transform_config)")
        # Weights that were pruned and are stored with their zeros need nothing more.
        if (sparsity := setting(settings, "sparsity_config", dict, {}).get("format", "dense")) != "dense":
            raise variant_refusal(f"sparsity in the {sparsity!r:.40} format")
        _check_layout(setting(settings, "format", str))
        named = setting(settings, "config_groups", dict, {})
        groups = [group for name in named if (group := setting(named, name, dict, {})).get("weights")]
        if not groups:
            raise malformed("config_groups", named, "at least one group with weights")
        for group in groups:
            _check_layout(setting(group, "format", str))
        self.schemes = sorted(map(_scheme, groups), key=lambda scheme: -scheme.bits)

    def is_quantized(self, module: Mapping[str, Tensor]) -> bool:
        return super().is_quantized(module) or is_byte_weight(module)

    def _codes(self, entry: Entry) -> tuple[str, Tensor]:
        if "weight" in entry and "weight_packed" in entry:
            raise entry.error("weight", "has a weight_packed beside it")
        if "weight" not in entry:
            return "weight_packed", entry.take("weight_packed", (torch.int32, torch.uint8), (None, None))
        dtype = entry.tensors["weight"].dtype
        allowed = [dtype] if dtype.is_floating_point and dtype.itemsize == 1 else [torch.int8, torch.float8_e4m3fn]
        return "weight", entry.take("weight", allowed, (None, None))

    def outputs(self, entry: Entry) -> int:
        return len(self._codes(entry)[1])

    def _scheme_of(self, entry: Entry, rows: int, cols: int) -> _Scheme:
        """Finds the config's scheme that the tensors fit, so that the config's patterns of names need not be run."""
        (part, codes), scales = self._codes(entry), entry.take("weight_scale", SCALE_DTYPES)

        def holds_codes(scheme: _Scheme) -> bool:
            if scheme.is_float:
                dtype_fits = codes.dtype == torch.uint8 if scheme.bits == 4 else codes.is_floating_point()
            else:
                dtype_fits = codes.dtype in (torch.int8, torch.int32)
            width = cols if part == "weight" else words_for(cols, scheme.bits, 8 * codes.element_size())
            return dtype_fits and codes.shape == (rows, width)

        def has_scales(scheme: _Scheme) -> bool:
            shape = scheme.scale_shape(rows, cols)
            return scales.shape == shape or (shape[1] == 1 and scales.ndim < 2 and scales.numel() == shape[0])

        if not (schemes := list(filter(holds_codes, self.schemes))):
            found = f"{codes.dtype} of shape {tuple(codes.shape)}"
            raise entry.error(part, f"is {found}, which no type and num_bits in the config make of {(rows, cols)}")
        if not (fitting := list(filter(has_scales, schemes))):
            needed = schemes[0].scale_shape(rows, cols)
            raise entry.error(
                "weight_scale",
                f"has shape {tuple(scales.shape)}, but the config's strategy and group_size need {needed}",
            )
        return min(
            fitting,
            key=lambda scheme: (
                scheme.is_symmetric == ("weight_zero_point" in entry),
                scheme.needs_order != ("weight_g_idx" in entry),
                scheme.has_input_step != ("input_scale" in entry),
                scheme.has_int8_inputs != (part == "weight"),
            ),
        )

    def read(self, entry: Entry, rows: int, cols: int) -> QuantizedMatrix:
        if "weight_shape" in entry:
            claimed = entry.take("weight_shape", (torch.int64, torch.int32), (2,)).tolist()
            if claimed != [rows, cols]:
                raise entry.error("weight_shape", f"is {claimed}, but the model needs {[rows, cols]}")
        scheme, (part, codes) = self._scheme_of(entry, rows, cols), self._codes(entry)
        tile, scales = scheme.tile_in(rows, cols), entry.tensors["weight_scale"].reshape(scheme.scale_shape(rows, cols))
        # Some releases store a g_idx of -1 throughout for weights that are in order.
        has_order = scheme.needs_order or ("weight_g_idx" in entry and (entry.tensors["weight_g_idx"] != -1).any())
        order = input_order(entry, "weight_g_idx", cols, tile[1]) if has_order else None
        if scheme.is_float:
            if not scheme.is_symmetric or order is not None:
                raise variant_refusal("float weights with zero points or a g_idx")
            if scheme.bits == 8:
                return e4m3_matrix(entry, part, rows, cols, scales, tile)
            return e2m1_matrix(
                entry, codes, entry.take("weight_scale", [torch.uint8], (rows, ceil_div(cols, BLOCK))), cols
            )
        entry.take("weight_scale", FLOATS)

        def unpack(some: slice) -> Tensor:
            if part == "weight_packed":
                return unpack_bits(codes[some], scheme.bits, cols)
            return _offset(entry, part, codes[some], scheme.bits)

        return QuantizedMatrix(
            entry.name,
            rows,
            cols,
            "int",
            scheme.bits,
            codes=unpack,
            scales=scales,
            group_size=tile[1],
            zeros=_zeros(entry, scheme, rows, cols),
            rows_per_scale=tile[0],
            input_order=order,
            input_step=_input_step(entry, scheme),
        )


def _offset(entry: Entry, part: str, signed: Tensor, bits: int) -> Tensor:
    """Turns signed integers into codes that start at 0."""
    codes = signed.view(torch.uint8) + (1 << bits - 1)
    if bits < 8 and codes.max() >> bits:
        raise entry.error(part, f"holds values beyond the config's {bits} bits")
    return codes


def _zeros(entry: Entry, scheme: _Scheme, rows: int, cols: int) -> Callable[[], Tensor] | None:
    part, shape = "weight_zero_point", scheme.scale_shape(rows, cols)
    if scheme.is_symmetric and part not in entry:
        return None
    stored = entry.take(part, (torch.int32, torch.int8))
    if stored.dtype == torch.int32:
        entry.take(part, [torch.int32], (words_for(shape[0], scheme.bits), shape[1]))
    elif shape[1] > 1 or stored.numel() != shape[0]:
        entry.take(part, [torch.int8], shape)

    def zeros() -> Tensor:
        if stored.dtype == torch.int32:
            found = unpack_bits(stored.T, scheme.bits, shape[0]).T
        else:
            found = _offset(entry, part, stored.reshape(shape), scheme.bits)
        if scheme.is_symmetric and (found != 1 << scheme.bits - 1).any():
            raise entry.error(part, "is not zero, which contradicts the config's symmetric weights")
        return found[torch.arange(rows) // scheme.tile_in(rows, cols)[0]]

    return zeros


def _input_step(entry: Entry, scheme: _Scheme) -> float | None:
    """Inputs that the tool rounds around a zero point get a step for each token, since w8a8 has no zero points."""
    if not scheme.has_input_step:
        return 0.0 if scheme.has_int8_inputs else None
    steps = entry.take("input_scale", FLOATS)
    if steps.numel() != 1:
        raise entry.error("input_scale", f"has shape {tuple(steps.shape)}, and should be one number")
    if not 0 < (step := float(steps)) < math.inf:
        raise entry.error("input_scale", f"is {step}, and should be a positive number")
    return step
