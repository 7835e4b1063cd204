"""Reads GPTQ's layout, as AutoGPTQ, GPTQModel, optimum and auto-round write it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .files import FLOATS, Entry
from .matrix import QuantizedMatrix, unpack_bits, words_for
from .reader import Reader, checked_bits, checked_group_size, input_order, matching_group_size, setting
from .refusals import variant_refusal

_WORDS = (torch.int32, torch.int16, torch.int8, torch.int64)


def module_settings(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the model's settings, and then each variation of them that some modules have."""
    found = [dict(settings)]
    for name in ("dynamic", "extra_config"):
        changes = setting(settings, name, dict, {})
        for pattern in changes:
            own = setting(changes, pattern, dict, {}) if changes[pattern] is not False else {}
            if not pattern.startswith("-:") and setting(own, "bits", int, 0) < 16:
                found.append({**settings, **{key: value for key, value in own.items() if value is not None}})
    return found


def refuse_other_types(settings: Iterable[Mapping[str, Any]]) -> None:
    """Refuses what auto-round's settings may ask for besides integer weights."""
    for each in settings:
        if not (data_type := setting(each, "data_type", str, "int")).startswith("int") or each.get("super_bits"):
            raise variant_refusal(f"the data_type {data_type!r:.40}")


class GptqReader(Reader):
    """`qweight` is [inputs, outputs] with the inputs packed, and `qzeros` [groups, outputs] with the outputs packed."""

    label = "GPTQ"
    parts = ("qweight", "qzeros", "scales", "g_idx")
    marks = ("qweight", "qzeros", "g_idx")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        layouts = [setting(settings, name, str, "").lower() for name in ("checkpoint_format", "format")]
        for layout in [*layouts, "marlin" * bool(settings.get("is_marlin_format"))]:
            if layout not in ("", "gptq", "gptq_v2"):
                raise variant_refusal(f"GPTQ weights in the {layout!r:.40} layout")
        self.is_v2 = next(filter(None, layouts), "gptq") == "gptq_v2"
        self.by_gptqmodel = "gptqmodel" in str(setting(settings, "meta", dict, {}).get("quantizer"))
        every = module_settings(settings)
        refuse_other_types(every)
        self.bits = [checked_bits(self.label, setting(each, "bits", int), (2, 3, 4, 8)) for each in every]
        self.group_sizes = [checked_group_size(setting(each, "group_size", int, -1)) for each in every]
        self.is_symmetric = all(setting(each, "sym", bool, False) for each in every)
        self.needs_order = all(each.get("desc_act") and not each.get("static_groups") for each in every)

    def outputs(self, entry: Entry) -> int:
        return entry.take("qweight", _WORDS, (None, None)).shape[1]

    def read(self, entry: Entry, rows: int, cols: int) -> QuantizedMatrix:
        words = entry.take("qweight", _WORDS, (None, rows))
        width = 8 * words.element_size()
        bits = next((each for each in self.bits if words_for(cols, each, width) == len(words)), self.bits[0])
        if len(words) != (needed := words_for(cols, bits, width)):
            raise entry.error("qweight", f"has shape {tuple(words.shape)}, but {bits} bits need {(needed, rows)}")
        if bits == 3 and width != 32:
            raise variant_refusal(f"GPTQ weights of 3 bits in words of {width}")
        scales = entry.take("scales", FLOATS, (None, rows))
        size = matching_group_size(entry, "scales", len(scales), cols, self.group_sizes)
        entry.take("qzeros", [words.dtype], (len(scales), words_for(rows, bits, width)))
        has_order = "g_idx" in entry or (self.needs_order and len(scales) > 1)
        return QuantizedMatrix(
            entry.name,
            rows,
            cols,
            "int",
            bits,
            codes=lambda some: unpack_bits(words[:, some].T, bits, cols),
            scales=scales.T,
            group_size=size,
            zeros=lambda: self._zeros(entry, bits, rows),
            input_order=input_order(entry, "g_idx", cols, size) if has_order else None,
        )

    def _zeros(self, entry: Entry, bits: int, rows: int) -> Tensor:
        """The first version of the layout stores each zero point less one."""
        words = entry.tensors["qzeros"]
        if self.is_v2:
            zeros = unpack_bits(words, bits, rows)
        elif self.by_gptqmodel and bits != 3:
            # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
            ones = sum(1 << at for at in range(0, 8 * words.element_size(), bits))
            zeros = unpack_bits(words + ones, bits, rows)
        else:
            zeros = unpack_bits(words, bits, rows) + 1 & (1 << bits) - 1
        if self.is_symmetric and (zeros != 1 << bits - 1).any():
            layout = "gptq_v2" if self.is_v2 else "gptq"
            raise entry.error(
                "qzeros",
                f"contradicts the config: in the checkpoint_format {layout!r} it is not symmetric, as sym says",
            )
        return zeros.T
