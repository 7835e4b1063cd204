"""Compares every kernel of one instruction set with plain torch, before any of them is used."""

from ..functions import Core
from ..isolation import isolated
from . import ends, layers, matrices
from .samples import Mismatch, Samples


def failure(core: Core) -> str | None:
    """Names the first kernel that is wrong, if any is."""

    def check_all() -> None:
        samples = Samples()
        for part in (matrices, layers, ends):
            part.check(core, samples)

    try:
        isolated(check_all)
    except Mismatch as mismatch:
        return str(mismatch)
    return None
