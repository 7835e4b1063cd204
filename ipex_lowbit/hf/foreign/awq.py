"""Reads AWQ's GEMM layout, as AutoAWQ and auto-round write it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .files import FLOATS, Entry
from .gptq import module_settings, refuse_other_types
from .matrix import QuantizedMatrix, unpack_bits, words_for
from .reader import Reader, checked_bits, checked_group_size, matching_group_size, setting
from .refusals import variant_refusal

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


def _unpack_outputs(words: Tensor, outputs: slice) -> Tensor:
    """Returns some outputs of a tensor whose second dimension packs them, as [outputs, len(words)]."""
    start, stop, _ = outputs.indices(8 * words.shape[1])
    by_word = words[:, start // 8 : words_for(stop, 4)].T.flatten()
    nibbles = unpack_bits(by_word[:, None], 4, 8).unflatten(0, (-1, len(words))).transpose(1, 2)
    return nibbles[:, _NIBBLE_OF_OUTPUT].flatten(0, 1)[start % 8 :][: stop - start]


class AwqReader(Reader):
    """`qweight` is [inputs, outputs] and `qzeros` [groups, outputs], both with the outputs packed."""

    label = "AWQ"
    parts = ("qweight", "qzeros", "scales")
    marks = ("qweight", "qzeros")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        for name in ("version", "format", "checkpoint_format"):
            if (layout := setting(settings, name, str, "gemm").lower()) != "gemm":
                raise variant_refusal(f"AWQ weights in the {layout!r:.40} layout")
        if settings.get("backend") == "llm-awq":
            raise variant_refusal("AWQ weights in the 'llm-awq' layout")
        every = module_settings(settings)
        refuse_other_types(every)
        for each in every:
            checked_bits(self.label, setting(each, "bits", int, 4), (4,))
        self.group_sizes = [checked_group_size(setting(each, "group_size", int, 128)) for each in every]

    def entries(self, tensors: Mapping[str, Tensor]) -> list[Entry]:
        for key in tensors:
            if (
                key.endswith(".scales")
                and f"{key.removesuffix('scales')}qweight" not in tensors
                and tensors[key].ndim == 1
            ):
                raise variant_refusal(f"AWQ's scaled activations, such as {key}")
        return super().entries(tensors)

    def outputs(self, entry: Entry) -> int:
        return 8 * entry.take("qweight", [torch.int32], (None, None)).shape[1]

    def read(self, entry: Entry, rows: int, cols: int) -> QuantizedMatrix:
        words = entry.take("qweight", [torch.int32], (cols, words_for(rows, 4)))
        scales = entry.take("scales", FLOATS, (None, rows))
        size = matching_group_size(entry, "scales", len(scales), cols, self.group_sizes)
        zeros = entry.take("qzeros", [torch.int32], (len(scales), words.shape[1]))
        return QuantizedMatrix(
            entry.name,
            rows,
            cols,
            "int",
            4,
            codes=lambda some: _unpack_outputs(words, slice(*some.indices(rows))),
            scales=scales.T,
            group_size=size,
            zeros=lambda: _unpack_outputs(zeros, slice(rows)),
        )
