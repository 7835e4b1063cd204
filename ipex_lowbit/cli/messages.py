"""Turns the errors that a user can cause, and the warning about accuracy, into one line each."""

import io
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from jinja2 import TemplateError
from safetensors import SafetensorError

from ..errors import AccuracyWarning

_EXPECTED = (OSError, ValueError, MemoryError, ImportError, SafetensorError, TemplateError)


def _one_line(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            return "the model is gated: accept its licence on huggingface.co, then run `hf auth login`"
        if isinstance(cause, RepositoryNotFoundError):
            return "no such model: it is neither a folder here nor a repository that you can read on huggingface.co"
        cause = cause.__cause__
    subject = "the model's chat template failed: " if isinstance(error, TemplateError) else ""
    return subject + (" ".join(str(error).split())[:600] or type(error).__name__)


def _show_warning(otherwise: Callable[..., None], message: Warning | str, *details: Any) -> None:
    if isinstance(message, AccuracyWarning):
        print(f"ipex-lowbit: warning: {message}", file=sys.stderr)
    else:
        otherwise(message, *details)


def with_plain_messages(command: Callable[[], int], model: str | None) -> int:
    """Runs a command, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale, or a Windows pipe, cannot hold.
        sys.stdout.reconfigure(errors="replace")
    show_warning = warnings.showwarning
    warnings.showwarning = partial(_show_warning, show_warning)
    try:
        return command()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader has closed the pipe, as `head` does. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except _EXPECTED as error:
        subject = f"{model}: " if model is not None and model not in _one_line(error) and error.__cause__ else ""
        print(f"ipex-lowbit: error: {subject}{_one_line(error)}", file=sys.stderr)
        return 1
    finally:
        warnings.showwarning = show_warning
