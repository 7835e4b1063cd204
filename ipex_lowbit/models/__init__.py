"""Descriptions of the architectures that run fused, and the means to add one."""

from ..spec import MLP, Attention, Block, Branch, Layer, Norm, Sublayer
from . import gemma, internvl, llama, mllama, phi, phi3, siglip  # noqa: F401 (importing registers them)
from .registry import describe, describes, is_described

__all__ = ["MLP", "Attention", "Block", "Branch", "Layer", "Norm", "Sublayer", "describe", "describes", "is_described"]
