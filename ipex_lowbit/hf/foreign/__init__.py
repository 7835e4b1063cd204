"""Reads checkpoints that other tools have quantized, keeping their values.

`methods` picks the reader for a checkpoint. A reader (`gptq`, `awq`, `compressed_tensors`, `fp8`, `mxfp4`) turns stored
tensors into a `QuantizedMatrix`, `placement` finds its place in the model, and `repacking` writes it in one of our
formats. `hf/foreign_load.py` and `hf/foreign_quantizer.py` run all that inside transformers' `from_pretrained`.
"""

from .refusals import (
    foreign_quantization,
    foreign_refusal,
    refuse_integer_matrix,
    refuse_packed_tensors,
    transformers_reads,
)

__all__ = [
    "foreign_quantization",
    "foreign_refusal",
    "refuse_integer_matrix",
    "refuse_packed_tensors",
    "transformers_reads",
]
