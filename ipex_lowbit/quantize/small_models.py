"""Warns, once in a process, that plain rounding to four bits costs a small model accuracy."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from ..errors import AccuracyWarning
from ..formats import Format, RotatedFormat

# The models measured, of 135M to 1.7B parameters, all have a KL above 0.13 in sym_int4. Anything under 10M is a toy.
_SMALL = range(10_000_000, 2_000_000_000)
_is_silent = False


@contextmanager
def no_accuracy_warning() -> Iterator[None]:
    """For a model that the user never gets. A warnings filter would use up the process's one warning."""
    global _is_silent
    before, _is_silent = _is_silent, True
    try:
        yield
    finally:
        _is_silent = before


def warn_if_coarse(model: nn.Module, formats: Sequence[Format]) -> None:
    """`formats` has the format of each matrix of the model that has just been rounded from floats."""
    global _is_silent
    coarse = [each.name for each in formats if each.code_bits <= 4 and not isinstance(each, RotatedFormat)]
    if _is_silent or 2 * len(coarse) <= len(formats):
        return
    if (parameters := sum(each.numel() for each in model.parameters())) in _SMALL:
        _is_silent = True
        warnings.warn(
            f"{max(coarse, key=coarse.count)} costs a model this small ({parameters / 1e6:,.0f}M parameters) real "
            "accuracy. rot4 loses far less at 4 bits, and sym_int8 almost none at 8.",
            AccuracyWarning,
            stacklevel=2,
        )
