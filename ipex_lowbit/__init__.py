"""Small, fast Hugging Face models on CPUs and Intel GPUs. Importing it registers the quantizer with transformers."""

from .errors import CheckpointError, FallbackWarning, RankError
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
from .version import __version__

__all__ = [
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
