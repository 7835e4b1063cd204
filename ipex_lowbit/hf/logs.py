"""Keeps transformers' log from repeating or burying what we tell the user."""

from collections.abc import Iterator
from contextlib import contextmanager

import transformers


@contextmanager
def only_errors_logged() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
