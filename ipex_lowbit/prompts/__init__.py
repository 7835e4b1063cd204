"""Turns what a user gives into a model's inputs."""

from .images import as_rgb
from .tokens import Prompter, special_tokens, tokenizer_of

__all__ = ["Prompter", "as_rgb", "special_tokens", "tokenizer_of"]
