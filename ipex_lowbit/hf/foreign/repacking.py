"""Chooses the format that holds another tool's values, and moves the codes into it without rounding them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.cpu.memory import empty_weight
from ...errors import CheckpointError
from ...formats import BLOCK, FORMATS, PANEL, BlockFormat, Codes
from ...formats.base import ceil_div
from ...formats.matrix import PackedMatrix
from ..mapped import MappedFiles
from .matrix import QuantizedMatrix
from .placement import Source
from .refusals import variant_refusal

# The first of these that holds the values is used.
_INTEGER_FORMATS = ("sym_int4", "asym_int4", "sym_int5", "asym_int5", "sym_int8")
_WEIGHTS_AT_ONCE = 1 << 19  # The unpacked codes then stay in a core's cache.
_E4M3_UNIT = 256  # Our fp8_e4m3 has the values of E4M3 divided by this.
# Rounding to fp16 may move a scale by this share of itself, or of its matrix's mean if that is larger.
_SCALE_TOLERANCE = 2e-3


def _block_format(name: str) -> BlockFormat:
    format = FORMATS[name]
    assert isinstance(format, BlockFormat)
    return format


def _matrices(sources: list[Source]) -> list[QuantizedMatrix]:
    return [matrix for source in sources for matrix in source.matrices]


def choose_format(sources: list[Source], is_plain_linear: bool, wanted: str | None) -> BlockFormat:
    """Returns the smallest format that holds the values, or `wanted` if that holds them and is as wide."""
    first, *_ = matrices = _matrices(sources)
    if any(each.kind != first.kind for each in matrices):
        raise variant_refusal(f"integers and floats in one matrix or stack, that of {first.name}")
    if first.kind != "int":
        return _block_format("fp8_e4m3" if first.kind == "e4m3" else "mxfp4")
    lowest, highest, bits = 0, 0, max(each.bits for each in matrices)
    for matrix in matrices:
        zeros = matrix.zeros() if matrix.zeros else torch.tensor(1 << matrix.bits - 1)
        lowest, highest = min(lowest, -int(zeros.max())), max(highest, (1 << matrix.bits) - 1 - int(zeros.min()))

    def holds(format: BlockFormat) -> bool:
        half = 1 << format.code_bits - 1
        return bits <= format.code_bits if format.has_minimum else -half <= lowest and highest < half

    if not (formats := list(filter(holds, map(_block_format, _INTEGER_FORMATS)))):
        raise variant_refusal(f"asymmetric weights of {bits} bits, such as {first.name}")
    by_row = all(each.scales.shape[1] == 1 and each.input_step == first.input_step for each in matrices)
    if bits == 8 and by_row and is_plain_linear and first.input_step is not None and wanted != "sym_int8":
        return _block_format("w8a8")
    return next(
        (each for each in formats if each.name == wanted and each.code_bits == formats[0].code_bits), formats[0]
    )


def shared_input_order(sources: list[Source], is_plain_linear: bool) -> Tensor | None:
    matrices = _matrices(sources)
    if (first := next((each for each in matrices if each.input_order is not None), None)) is None:
        return None
    if not is_plain_linear:
        raise variant_refusal(f"a g_idx that is not sorted (desc_act) in an expert or an embedding, {first.name}")
    orders = [each.input_order for each in matrices]
    if any(order is None or not torch.equal(order, orders[0]) for order in orders):  # type: ignore[arg-type]
        raise variant_refusal(f"a different g_idx in each of the linears that the model joins, such as {first.name}")
    return first.input_order


def finite_scales(matrix: QuantizedMatrix) -> Tensor:
    """Returns the scales as float32 [rows, groups]."""
    if not (scales := matrix.float_scales()).isfinite().all():
        raise CheckpointError(f"The scales of the checkpoint's {matrix.name} hold NaN or infinite values.")
    return scales


class _Repacker:
    """Repacks one parameter's matrices. Their scales are judged together, since an unused expert's may all be tiny."""

    def __init__(self, format: BlockFormat) -> None:
        self.format = format
        self.largest_mean = 0.0
        self.worst_error, self.worst_name = 0.0, ""

    def _as_fp16(self, matrix: QuantizedMatrix, exact: Tensor) -> Tensor:
        if not (rounded := exact.half()).isfinite().all():
            raise CheckpointError(f"The scales of the checkpoint's {matrix.name} are too large for fp16 to hold.")
        return rounded

    def _scales(self, matrix: QuantizedMatrix) -> Codes:
        """Returns, for each group, what to add to the codes, then the scale and any minimum."""
        format, scales = self.format, finite_scales(matrix)
        shift = torch.zeros(1, 1, dtype=torch.uint8).expand(scales.shape)
        if format.name in ("mxfp4", "w8a8"):
            return Codes(shift, scales)
        exact = scales * _E4M3_UNIT if matrix.kind == "e4m3" else scales
        rounded = self._as_fp16(matrix, exact)
        errors, sizes = (rounded - exact).abs_(), exact.abs()
        self.largest_mean = max(self.largest_mean, float(sizes.mean()))
        if (error := float((errors * (errors > _SCALE_TOLERANCE * sizes)).max())) > self.worst_error:
            self.worst_error, self.worst_name = error, matrix.name
        if matrix.kind != "int":
            return Codes(shift, rounded)
        if format.has_minimum:
            return Codes(shift, rounded, self._as_fp16(matrix, -rounded.float() * matrix.zero_points()))
        return Codes((1 << format.code_bits - 1) - matrix.zero_points(), rounded)

    def _blocks(self, matrix: QuantizedMatrix, groups: Codes, rows: slice) -> Codes:
        codes = matrix.codes(rows)
        if matrix.input_order is not None:
            codes = codes.index_select(1, matrix.input_order)
        group_of_block = torch.arange(0, matrix.cols, BLOCK) // matrix.group_size
        shift, scales, minimums = (None if each is None else each[rows][:, group_of_block] for each in groups)
        assert shift is not None and scales is not None
        padding = -matrix.cols % BLOCK
        codes = (F.pad(codes, (0, padding)) if padding else codes).unflatten(1, (-1, BLOCK))
        if shift.any():
            codes = codes + shift[..., None]
        if padding and matrix.kind == "int" and minimums is None:
            codes[:, -1, -padding:] = 1 << self.format.code_bits - 1
        return Codes(codes, scales[:, :1] if self.format.name == "w8a8" else scales, minimums)

    def write(self, source: Source, panels: Tensor) -> None:
        """Fills `panels` some rows at a time, so that the unpacked codes of a large matrix are never held whole."""
        groups, cols = list(map(self._scales, source.matrices)), source.matrices[0].cols
        rows, step = source.outputs, PANEL * ceil_div(_WEIGHTS_AT_ONCE, PANEL * cols)
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            picked = torch.arange(start, stop) if source.rows is None else source.rows[start:stop]
            low, high, parts = int(picked.min()), int(picked.max()) + 1, []
            picked = picked - low
            for matrix, own in zip(source.matrices, groups, strict=True):
                if low < matrix.rows and high > 0:
                    parts.append(self._blocks(matrix, own, slice(max(low, 0), min(high, matrix.rows))))
                low, high = low - matrix.rows, high - matrix.rows
            fields = [torch.cat(each) for each in zip(*parts, strict=True) if each[0] is not None]
            if source.rows is not None:
                fields = [each[picked] for each in fields]
            if padding := -len(picked) % PANEL:
                fields = [self._padded(each, padding, index) for index, each in enumerate(fields)]
            panels[start // PANEL : ceil_div(stop, PANEL)] = self.format.pack(Codes(*fields))

    def _padded(self, field: Tensor, rows: int, index: int) -> Tensor:
        """Adds rows that read as zeros. MXFP4 has no scale of zero, and its code 0 is zero."""
        value = int(self.format.name == "mxfp4" and index == 1)
        return torch.cat([field, field.new_full((rows, *field.shape[1:]), value)])

    def check_scales(self) -> None:
        if self.worst_error > _SCALE_TOLERANCE * self.largest_mean:
            raise CheckpointError(
                f"The scales of the checkpoint's {self.worst_name} are too small for fp16 to hold closely."
            )


def repack(
    format: BlockFormat, sources: list[Source], rows: int, order: Tensor | None, files: MappedFiles
) -> PackedMatrix:
    """Packs a matrix of `rows`, or a stack that has that many with its padding, and releases the file's pages."""
    first, repacker = sources[0].matrices[0], _Repacker(format)
    data = empty_weight(format.shape(rows, first.cols))
    panels = format.panels(data, first.cols)
    data.view(-1)[panels.numel() :] = 0
    for source, own in zip(sources, panels.chunk(len(sources)), strict=True):
        repacker.write(source, own)
        source.release(files)
    repacker.check_scales()
    extras = {} if order is None else {"input_order": order}
    if format.name == "w8a8":
        extras["input_scale"] = torch.ones(first.cols, dtype=torch.float32)
        extras["static_scale"] = torch.tensor([first.input_step], dtype=torch.float32)
    return PackedMatrix(format, first.cols, data, extras)


def dequantize(sources: list[Source], files: MappedFiles) -> Tensor:
    """Returns the values as float32 [sources, outputs, inputs], for a parameter that is to stay float."""
    parts = []
    for source in sources:
        for matrix in source.matrices:
            finite_scales(matrix)
        values = torch.cat([matrix.dequantized() for matrix in source.matrices])
        parts.append(values if source.rows is None else values[source.rows])
        source.release(files)
    return torch.stack(parts)
