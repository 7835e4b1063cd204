"""The package's own exceptions and warnings."""

import difflib
import re
from collections.abc import Iterable

# Each pattern for llama.cpp's names has our formats, nearest first. Weights and caches offer different ones.
_LLAMA_CPP_NAMES = {
    r"f32": ("fp32", "fp16"),
    r"f16": ("fp16",),
    r"bf16": ("bf16",),
    r"q8_\w+": ("sym_int8",),
    r"q6_k\w*": ("q6_k", "sym_int8"),
    r"q5_0": ("sym_int5", "sym_int8"),
    r"q5_\w+": ("asym_int5", "sym_int8"),
    r"q4_0\w*": ("sym_int4",),
    r"q4_1": ("asym_int4", "sym_int4"),
    r"iq4_nl": ("iq4_nl", "sym_int4"),
    r"mxfp4\w*": ("mxfp4", "sym_int4"),
    r"i?q4_\w+": ("rot4", "sym_int4"),
    r"q3_k": ("q3_k", "sym_int4"),
    r"i?q3_\w+": ("rot3", "sym_int4"),
    r"[it]?q[12]_\w+": ("q2_k", "sym_int4"),
}


class CheckpointError(ValueError):
    """A saved model cannot be opened."""


class Unsupported(Exception):
    """A layer, or one call of it, cannot run fused. The message says why, and the stock forward runs instead."""


class WeightsMoved(Unsupported):
    """Another thread moved a weight while native code may have been reading it, so the result is not used."""

    def __str__(self) -> str:
        return "its weights moved during the call"


class AnotherRankFallsBack(Unsupported):
    """The ranks of a sharded model all take the same path."""

    def __str__(self) -> str:
        return f"rank {self.args[0]} falls back"


class RankError(RuntimeError):
    """Another rank of a sharded model has failed, or is not making the same call as this one."""


class FallbackWarning(UserWarning):
    """Something takes a slower path than it could, or stays larger. Results are still right."""


class AccuracyWarning(UserWarning):
    """A format costs this model much accuracy, and another would cost less."""


def unknown(what: str, given: object, choices: Iterable[str]) -> ValueError:
    """Returns the error for a name that is not one of `choices`."""
    choices = list(choices)
    close = difflib.get_close_matches(str(given), choices, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    for pattern, ours in _LLAMA_CPP_NAMES.items():
        nearest = next((each for each in ours if each in choices), None)
        if nearest and re.fullmatch(f"(ud-)?{pattern}", str(given), re.IGNORECASE):
            hint = f" (that is llama.cpp's name; our nearest format is {nearest!r})"
            break
    return ValueError(f"Unknown {what} {given!r}{hint}. Choose from: {', '.join(choices)}.")
