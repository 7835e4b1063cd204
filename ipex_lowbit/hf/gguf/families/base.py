"""What a description of one GGUF architecture consists of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ..keys import Keys, Settings

# An order takes the numbers of a file's rows or columns, and returns them as transformers arranges them.
Order = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Stored:
    """Says how a file holds one parameter. A row is one output, and each expert of a stack is treated alike."""

    names: tuple[str, ...]  # The rows of these tensors are joined.
    sizes: tuple[int, ...] | None = None  # These are their numbers of rows, if those differ.
    rows: Order | None = None
    columns: Order | None = None
    restore: Callable[[Tensor], Tensor] | None = None  # This undoes a change to the values of a vector.
    unit_axis: int | None = None  # The file may leave out this axis, whose length is 1.
    otherwise: "Stored | None" = None  # Some files hold the parameter in this way instead.


# A table's key is a name within the model or within a layer. A module's name stands for its weight and its bias, whose
# tensors' names end in `.weight` and `.bias`. A parameter's name is given whole, and so is its tensor's.
Table = Mapping[str, str | Stored]


@dataclass(frozen=True)
class Family:
    settings: Callable[[Keys], Settings]  # The result has the `model_type`, and adds to `common_settings`.
    tensors: Callable[[Any], Table]  # This takes the config.
    merged: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # One tensor may hold several, end to end.
    neutral: Mapping[str, Any] = field(default_factory=dict)  # These keys change nothing with the values listed.
    unused: Callable[[Any], list[str]] = lambda config: []  # A file may hold these tensors, which nothing reads.
    attention: str | None = None  # This is the default `attn_implementation`, where transformers' own would be wrong.


def shifted_norm(name: str) -> Stored:
    """Describes a norm that multiplies by 1 + weight. The file holds the sum."""
    return Stored((name,), restore=lambda values: values - 1)


def convolution(name: str, rows: Order | None = None) -> Stored:
    return Stored((name,), rows=rows, unit_axis=1)
