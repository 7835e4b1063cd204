"""Reads E4M3 weights with a scale for each tensor, row or tile, as AutoFP8, FBGEMM and DeepSeek's recipe write them."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...formats.base import ceil_div
from .files import FLOATS, Entry, dtype_name
from .matrix import QuantizedMatrix
from .reader import Reader, checked_group_size, malformed, setting
from .refusals import variant_refusal

SCALE_DTYPES = (*FLOATS, torch.uint8, torch.float8_e8m0fnu)
_STACK_SCALE = re.compile(r"(.*\.(?:gate_up|up|down)_proj)_scale(_inv)?")


def checked_tile(name: str, tile: Any) -> tuple[int, int]:
    if not isinstance(tile, list | tuple) or len(tile) != 2 or not all(type(each) is int and each > 0 for each in tile):
        raise malformed(name, tile, "two sizes")
    return tile[0], checked_group_size(tile[1])


def is_byte_weight(module: Mapping[str, Tensor]) -> bool:
    return "weight" in module and module["weight"].ndim > 1 and module["weight"].element_size() == 1


def e4m3_matrix(
    entry: Entry, part: str, rows: int, cols: int, scales: Tensor, tile: tuple[int, int]
) -> QuantizedMatrix:
    if part in entry and "float8" in (name := dtype_name(entry.tensors[part].dtype)) and name != "float8_e4m3fn":
        raise variant_refusal(f"{name} weights, such as {entry.name}")
    codes = entry.take(part, [torch.float8_e4m3fn], (rows, cols)).view(torch.uint8)

    def checked_codes(some: slice) -> Tensor:
        if (codes[some] & 127).amax() == 127:
            raise entry.error(part, "holds NaN")
        return codes[some]

    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    return QuantizedMatrix(entry.name, rows, cols, "e4m3", 8, checked_codes, scales, tile[1], rows_per_scale=tile[0])


class Fp8Reader(Reader):
    """Despite its name, `weight_scale_inv` multiplies the weight, as `weight_scale` does."""

    label = "FP8"
    parts = ("weight", "weight_scale", "weight_scale_inv")
    marks = ("weight_scale", "weight_scale_inv")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if (layout := setting(settings, "fmt", str, "e4m3")) not in ("e4m3", "float8_e4m3fn"):
            raise variant_refusal(f"FP8 weights of the type {layout!r:.40}")
        tile = settings.get("weight_block_size")
        self.tile = None if tile is None else checked_tile("weight_block_size", tile)

    def is_quantized(self, module: Mapping[str, Tensor]) -> bool:
        return super().is_quantized(module) or is_byte_weight(module)

    def entries(self, tensors: Mapping[str, Tensor]) -> list[Entry]:
        stacks = [
            Entry(name, name, {part: tensors[name + part] for part in ("", key[len(name) :]) if name + part in tensors})
            for key in tensors
            if (found := _STACK_SCALE.fullmatch(key)) and (name := found[1])
        ]
        return super().entries(tensors) + stacks

    def outputs(self, entry: Entry) -> int:
        return len(entry.take("weight", [entry.tensors.get("weight", torch.empty(0)).dtype], (None, None)))

    def experts(self, entry: Entry, shape: torch.Size, transposed: bool) -> list[Entry]:
        stack = entry.take(
            "" if entry.name == entry.prefix else "weight", [torch.float8_e4m3fn], (shape[0], None, None)
        )
        for part, tensor in entry.tensors.items():
            if tensor.ndim and len(tensor) != len(stack):
                raise entry.error(part, f"has shape {tuple(tensor.shape)}, and the model has {len(stack)} experts")
        return [entry.expert(number, transposed != (stack.shape != shape)) for number in range(len(stack))]

    def read(self, entry: Entry, rows: int, cols: int) -> QuantizedMatrix:
        weight = "" if entry.name == entry.prefix else "weight"
        plain, inverse = f"{weight}_scale", f"{weight}_scale_inv"
        if plain in entry and inverse in entry:
            raise entry.error(plain, f"has a {inverse} beside it, and only one can be the scale")
        part = inverse if inverse in entry or (self.tile and plain not in entry) else plain
        scales = entry.take(part, SCALE_DTYPES)
        if self.tile:
            tile = self.tile
            entry.take(part, SCALE_DTYPES, (ceil_div(rows, tile[0]), ceil_div(cols, tile[1])))
        elif scales.numel() == 1 or scales.shape in ((rows,), (rows, 1)):
            tile, scales = (rows // scales.numel(), cols), scales.reshape(-1, 1)
        else:
            raise entry.error(part, f"has shape {tuple(scales.shape)}, and the config gives no weight_block_size")
        return e4m3_matrix(entry, weight, rows, cols, scales, tile)
