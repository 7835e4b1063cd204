"""Draws tokens after a temperature, top-k and top-p in one native call, from the state of a torch generator."""

from ctypes import addressof, c_int64

import torch
from torch import Tensor

from ...torch_internals import TwisterState
from . import abi, header
from .functions import Core


def draw(
    core: Core, scores: Tensor, temperature: float, top_k: int, top_p: float, generator: torch.Generator
) -> list[int] | None:
    """Takes float32 [rows, vocabulary] scores. None leaves the draw to the caller, and the generator as it was."""
    scores, state = abi.alias(scores).contiguous(), generator.get_state()
    if scores.dtype != torch.float32 or (twister := TwisterState.within(state)) is None:
        return None
    (rows, vocabulary), before = scores.shape, bytes(twister)
    tokens = (c_int64 * rows)()
    call = header.Draw(
        scores=abi.address(scores),
        rows=rows,
        vocabulary=vocabulary,
        temperature=temperature,
        top_k=min(top_k, vocabulary),
        top_p=top_p,
        words=addressof(twister.words),
        words_used=twister.words_used,
        tokens=addressof(tokens),
    )
    abi.check(core.draw(1, call))
    twister.words_used, chosen = call.words_used, tokens[:]
    # Another thread may have drawn from the generator meanwhile, and must not get the same numbers again.
    now = TwisterState.within(generator.get_state())
    if -1 in chosen or now is None or bytes(now) != before:
        return None
    generator.set_state(state)
    return chosen
