"""Descriptions of the architectures that run fused, and the means to add one."""

from ..spec import MLP, Attention, Block, Branch, Norm
from . import gemma, internvl, llama, mllama, phi, phi3, siglip  # noqa: F401 (importing registers them)
from .registry import describe, describes, is_described

__all__ = ["MLP", "Attention", "Block", "Branch", "Norm", "describe", "describes", "is_described"]
