"""What a layer is made of. Architectures fill this in, and back ends run it."""

from .layer import MLP, Attention, Block, Branch, Norm

__all__ = ["MLP", "Attention", "Block", "Branch", "Norm"]
