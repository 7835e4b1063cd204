"""The `ipex-lowbit` command."""

import importlib
import sys
from collections.abc import Sequence

from .parser import parse


def main(arguments: Sequence[str] | None = None) -> int:
    args = parse(sys.argv[1:] if arguments is None else arguments)
    module, _, name = args.function.partition(".")

    def command() -> int:
        return getattr(importlib.import_module(f".{module}", __name__), name)(args) or 0

    if hasattr(args, "tool"):  # Another tool's output, warnings and errors are its own.
        return command()
    from .messages import with_plain_messages  # It imports huggingface_hub, which is slow.

    return with_plain_messages(command, getattr(args, "model", None))
