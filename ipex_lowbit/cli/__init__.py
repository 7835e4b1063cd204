"""The `ipex-lowbit` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from jinja2 import TemplateError
from safetensors import SafetensorError

from ..version import __version__
from . import chat, convert, doctor, measure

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


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ipex-lowbit", description="Small, fast Hugging Face models on CPUs and Intel GPUs."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in (chat, convert, measure, doctor):
        module.add_commands(commands)
    args = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale, or a Windows pipe, cannot hold.
        sys.stdout.reconfigure(errors="replace")
    try:
        return args.run(args) or 0
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader has closed the pipe, as `head` does. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except _EXPECTED as error:
        subject = (
            f"{args.model}: "
            if hasattr(args, "model") and args.model not in _one_line(error) and error.__cause__
            else ""
        )
        print(f"ipex-lowbit: error: {subject}{_one_line(error)}", file=sys.stderr)
        return 1
