"""A window is a ring."""

import torch

from ipex_lowbit.state import SlidingWindowState
from ipex_lowbit.state.codecs import CODECS


def add(state, tokens):
    numbers = torch.arange(state.length, state.length + tokens).float()[None, :, None].expand(2, -1, 16)
    state.reserve(tokens)
    state.write(numbers, -numbers)
    keys, values = state.read(state.length - state.in_view, state.length + tokens)
    assert keys[1, :, 3].tolist() == list(range(max(0, state.length - 19), state.length + tokens))
    assert torch.equal(keys, -values)
    state.length += tokens


def test_a_full_window_never_moves_or_grows():
    state = SlidingWindowState(20, CODECS["fp32"], 2, 16, torch.device("cpu"), None)
    add(state, 500)
    state.trim()
    buffers = state.buffers
    for step in range(300):
        add(state, 1 + step % 7)
        state.trim()
    assert state.buffers is buffers and state.capacity <= 40


def test_drafts_can_be_taken_back_for_ever():
    state = SlidingWindowState(20, CODECS["fp32"], 2, 16, torch.device("cpu"), None)
    state.keep_past(True)
    for step in range(200):
        add(state, 5)
        assert state.can_crop(5)
        state.crop(step % 5)
    assert state.capacity < 60 and not state.can_crop(1)
