"""One description for each architecture that a GGUF file may name: its settings, and where its tensors belong."""

from . import gemma, gemma4, gpt_oss, granite, lfm2, llama, phi3, qwen, qwen3_5
from .base import Family

ARCHITECTURES: dict[str, Family] = {
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gpt-oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE,
    "lfm2": lfm2.LFM2,
    "llama": llama.LLAMA,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen2moe": qwen.QWEN2_MOE,
    "qwen2vl": qwen.QWEN2_VL,
    "qwen3": qwen.QWEN3,
    "qwen3moe": qwen.QWEN3_MOE,
    "qwen3next": qwen3_5.QWEN3_NEXT,
    "qwen3vl": qwen.QWEN3_VL,
    "qwen3vlmoe": qwen.QWEN3_VL_MOE,
    "qwen35": qwen3_5.QWEN3_5,
    "qwen35moe": qwen3_5.QWEN3_5_MOE,
}
