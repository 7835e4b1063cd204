"""The AMX level gives the very bits of the vector kernels. `.ci/check-native` runs this on any CPU."""

import ctypes

import pytest
import tiny
import torch
from conftest import use_core
from torch import nn

from ipex_lowbit import optimize_model
from ipex_lowbit.backends.cpu import library
from ipex_lowbit.formats import FORMATS

WITHOUT_AMX = ("fp16", "bf16", "fp8_e4m3", "fp8_e5m2", "q6_k", "q3_k", "q2_k")


@pytest.fixture(autouse=True)
def amx(monkeypatch):
    if "amx" not in library.cores():
        pytest.skip("this CPU or build has no amx")
    use_core(monkeypatch, library.cores()["amx"])
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def multiplies(work):
    """How many tile multiplications `work` ran. Only the stand-in counts them."""
    core = ctypes.CDLL(str(library.PATH))
    if not hasattr(core, "lb_amx_multiplies"):
        pytest.skip("the processor does not count its tile instructions")
    counter = ctypes.c_int64.in_dll(core, "lb_amx_multiplies")
    before = counter.value
    work()
    return counter.value - before


def packed(name, cols, rows):
    return optimize_model(nn.Linear(cols, rows), name, calibration=[torch.randn(9, cols)] if "rot" in name else None)


@pytest.mark.parametrize("name", FORMATS)
def test_sixteen_tokens_take_the_tiles(name):
    linear, x = packed(name, 96, 64), torch.randn(33, 96)
    assert multiplies(lambda: linear(x[:15])) == 0
    panel_blocks = 0 if name in WITHOUT_AMX else 4 * 3
    assert multiplies(lambda: linear(x[:16])) == panel_blocks
    assert multiplies(lambda: linear(x)) == 3 * panel_blocks


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in WITHOUT_AMX])
@pytest.mark.parametrize(("cols", "rows", "tokens"), [(1, 1, 16), (128, 33, 17), (300, 48, 70), (545, 16, 31)])
def test_the_bits_of_the_vector_kernels(name, cols, rows, tokens):
    linear, x = packed(name, cols, rows), torch.randn(tokens, cols) * torch.logspace(-2, 2, tokens)[:, None]
    x[3], x[5], x[7, 0] = 127, -127, torch.nan
    expected = torch.cat([linear(few) for few in x.split(7)])
    for threads in (1, 5):
        torch.set_num_threads(threads)
        torch.testing.assert_close(linear(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("phi3", {}), ("llama-biased", {"gate_proj": "fp16", "k_proj": "q6_k"}), ("granite-moe", {}), ("gpt-oss", {})],
)
def test_layers(family, overrides):
    """Formats with and without tiles share a stage, and many threads start an expert's tokens inside a tile."""
    model = optimize_model(tiny.build(family), "sym_int4", overrides=overrides).model
    x = torch.randn(280, 1, 72)

    def run(rows):
        return model(inputs_embeds=rows, use_cache=False).last_hidden_state

    expected = torch.cat([run(few) for few in x.split(14)])
    for threads in (1, 9):
        torch.set_num_threads(threads)
        assert torch.equal(run(x), expected)
    tiny.assert_fused(model, "cpu-amx")
    assert multiplies(lambda: run(x)) > 0
