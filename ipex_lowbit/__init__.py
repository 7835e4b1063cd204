"""Small, fast Hugging Face models on CPUs and Intel GPUs. Importing it registers the quantizer with transformers."""

import importlib
import os
import re
import sys
from typing import TYPE_CHECKING

from .version import __version__


def _is_starting_our_command() -> bool:
    """Whether Python is importing the package on its way to `cli.main`, which parses its arguments before torch loads.

    A process that multiprocessing has spawned has its parent's `sys.argv`, but a `sys.orig_argv` of its own.
    """
    if f"{__name__}.cli" in sys.modules or not 0 < len(sys.argv) < len(sys.orig_argv):
        return False
    started = sys.orig_argv[-len(sys.argv)]
    if sys.argv[0] == "-m":
        return bool(re.fullmatch(r"(-\w*m)?ipex_lowbit", started))
    return started == sys.argv[0] and os.path.basename(started).lower() in ("ipex-lowbit", "ipex-lowbit.exe")


if TYPE_CHECKING or not _is_starting_our_command():
    from .errors import AccuracyWarning, CheckpointError, FallbackWarning, RankError
    from .hf.auto import (
        AutoModel,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
        AutoModelForMaskedLM,
        AutoModelForQuestionAnswering,
        AutoModelForSeq2SeqLM,
        AutoModelForSequenceClassification,
        AutoModelForSpeechSeq2Seq,
        AutoModelForTokenClassification,
    )
    from .hf.export import dequantize
    from .optimize import load_low_bit, low_memory_init, optimize_model
    from .quantize.config import LowBitConfig
    from .report import explain
else:

    def __getattr__(name: str) -> object:
        """Runs this file again when the command, or a tool that it runs, first asks for a name."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return vars(importlib.reload(sys.modules[__name__]))[name]


__all__ = [
    "AccuracyWarning",
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForMaskedLM",
    "AutoModelForQuestionAnswering",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForTokenClassification",
    "CheckpointError",
    "FallbackWarning",
    "LowBitConfig",
    "RankError",
    "__version__",
    "dequantize",
    "explain",
    "load_low_bit",
    "low_memory_init",
    "optimize_model",
]
