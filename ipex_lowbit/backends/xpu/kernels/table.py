"""Reads the records of a step's table, which ../table.py writes."""

import triton
import triton.language as tl

from .. import table

SEGMENT_FIELDS, STATE_FIELDS, RECURRENT_FIELDS = map(
    tl.constexpr, (table.SEGMENT_FIELDS, table.STATE_FIELDS, table.RECURRENT_FIELDS)
)


@triton.jit
def number(record: tl.tensor, field: tl.tensor) -> tl.tensor:
    """Reads a count as int32, since Arc only emulates arithmetic in 64 bits."""
    return tl.load(record + field).to(tl.int32)


@triton.jit
def pointer(record: tl.tensor, field: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(record + field).to(tl.pointer_type(DTYPE))
