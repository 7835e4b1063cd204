"""The package's own exceptions and warnings."""

import difflib
from collections.abc import Iterable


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


def unknown(what: str, given: object, choices: Iterable[str]) -> ValueError:
    """Returns the error for a name that is not one of `choices`."""
    choices = list(choices)
    close = difflib.get_close_matches(str(given), choices, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return ValueError(f"Unknown {what} {given!r}{hint}. Choose from: {', '.join(choices)}.")
