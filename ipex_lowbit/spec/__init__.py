"""What a layer is made of. Architectures fill this in, and back ends run it."""

from .layer import MLP, Attention, Block, Branch, Layer, Norm, Sublayer
from .stack import Stack

__all__ = ["MLP", "Attention", "Block", "Branch", "Layer", "Norm", "Stack", "Sublayer"]
