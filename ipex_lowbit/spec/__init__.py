"""What a layer is made of. Architectures fill this in, and back ends run it."""

from .collectives import Ranks, SplitNorms
from .feed_forward import MLP, ClampedSwiGLU, Experts, Router
from .layer import Block, Branch, Layer, Sublayer
from .mixers import Attention, GatedDeltaNet, Recurrent, ShortConv
from .norm import Norm
from .projections import Dense
from .stack import Stack

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Branch",
    "ClampedSwiGLU",
    "Dense",
    "Experts",
    "GatedDeltaNet",
    "Layer",
    "Norm",
    "Ranks",
    "Recurrent",
    "Router",
    "ShortConv",
    "SplitNorms",
    "Stack",
    "Sublayer",
]
