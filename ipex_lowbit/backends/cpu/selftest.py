"""Compares a level's integer matmuls with plain torch before they are trusted."""

import torch

from ...formats import FORMATS, Codes
from ...formats.integers import UniformFormat
from . import abi
from .library import Core


def failure(core: Core) -> str | None:
    """What went wrong, if anything. The inputs are small whole numbers, so the results must be exact."""
    rows, blocks = 48, 3
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        generator = torch.Generator().manual_seed(0)
        for name in ("sym_int4", "sym_int5", "sym_int8"):
            format = FORMATS[name]
            assert isinstance(format, UniformFormat)
            codes = torch.randint(2**format.code_bits, (rows, blocks, 32), generator=generator, dtype=torch.uint8)
            codes[0], codes[1] = 0, 2**format.code_bits - 1
            packed = format.from_panels(format.pack(Codes(codes, torch.ones(rows, blocks).half())), rows, blocks * 32)
            for tokens in (1, 5, 29):
                x = torch.randint(-127, 128, (tokens, blocks * 32), generator=generator).float()
                x[:, ::32] = x[0] = 127
                y = torch.empty(tokens, rows, dtype=torch.float32)
                core.linear(1, abi.packed_matrix(format, packed, blocks * 32), x.data_ptr(), y.data_ptr(), 0, tokens)
                if not torch.allclose(
                    y.double(), x.double() @ format.values(codes).flatten(1).double().T, rtol=0, atol=0.5
                ):
                    return f"{name} at {tokens} tokens"
    return None
