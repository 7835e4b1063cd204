"""The CPU self-test names each kernel that is broken, and neither depends on nor changes the caller's state."""

import contextlib
import copy
import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import accelerate
import psutil
import pytest
import torch
from struct_fields import editing, read
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ipex_lowbit.backends import verification
from ipex_lowbit.backends.cpu import header, library, self_test
from ipex_lowbit.backends.cpu.self_test import ends, layers, matrices
from ipex_lowbit.formats import FORMATS

DTYPES = list(header.DTYPES)
MATRICES = {"dense": 0, **header.FORMAT_NUMBERS}


def spoil(address, count, dtype):
    """Moves the last of `count` numbers by a tenth of the largest."""
    values = torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)
    values[-1] += values.abs().max() / 10


@pytest.fixture
def failure_with(monkeypatch):
    """The self-test's verdict on a core with one function replaced. The half that cannot call it is skipped."""

    def failure(name, replacement):
        core = copy.copy(library.core())
        right = getattr(core, name)
        setattr(core, name, lambda *arguments: replacement(right, *arguments))
        for skipped in (matrices,) if name == "step" else (layers, ends):
            monkeypatch.setattr(skipped, "check", lambda *_: None)
        return self_test.failure(core) or "nothing failed"

    return failure


def test_every_level_passes(level):
    assert self_test.failure(library.core()) is None


@pytest.mark.parametrize("kind", ["one-token", "many-token"])
@pytest.mark.parametrize("name", MATRICES)
def test_a_wrong_matmul(name, kind, failure_with):
    spoiled = MATRICES[name] % 3  # The dtypes take turns.

    def linear(right, threads, matrix, x, y, dtype, tokens):
        status, fields = right(threads, matrix, x, y, dtype, tokens), read(matrix)
        if (fields["format"], dtype) == (MATRICES[name], spoiled) and (tokens == 1) == (kind == "one-token"):
            spoil(y, tokens * fields["rows"], DTYPES[dtype])
        return status

    found = failure_with("linear", linear)
    assert f"{kind} {name} " in found and f"on {DTYPES[spoiled]}" in found


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if not format.scales_inputs])
def test_a_wrong_lookup(name, failure_with):
    def gather(right, threads, table, codebook, ids, count, rows, dtype):
        status, fields = right(threads, table, codebook, ids, count, rows, dtype), read(table)
        if (fields["format"], dtype) == (MATRICES[name], MATRICES[name] % 3):
            spoil(rows, count * fields["cols"], DTYPES[dtype])
        return status

    assert f"the {name} embedding lookup" in failure_with("gather", gather)


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.has_native_quantizer])
def test_a_wrong_quantizer(name, failure_with):
    def quantize(right, threads, target, source, dtype, importance):
        status, fields = right(threads, target, source, dtype, importance), read(target)
        if (fields["format"], dtype) == (MATRICES[name], MATRICES[name] % 3):
            ctypes.c_uint8.from_address(fields["weight.data"] + 129).value ^= 0x44
        return status

    assert f"the {name} quantizer" in failure_with("quantize", quantize)


def test_a_quantizer_that_ignores_importance(failure_with):
    assert "quantizer" in failure_with("quantize", lambda right, *arguments: right(*arguments[:-1], None))


WRONG_OUTPUTS = {
    "few-token attention": lambda f: f["sequence.tokens"] <= 16,
    "many-token attention": lambda f: f["sequence.tokens"] > 16,
    "RMS norms": lambda f: f["first.pre_norm.kind"] == 1,
    "silu": lambda f: f["mlp.activation"] == 0,
    "no gate": lambda f: f["mlp.gate_kind"] == 0,
    "packed gate": lambda f: f["mlp.gate_kind"] == 2,
    "cross attention": lambda f: f["attention.cross"] and not f["source.data"],
    "no cache": lambda f: not f["state.keys"],
    "in a ring": lambda f: f["state.window"] and f["sequence.past"] - f["state.origin"] > f["state.capacity"],
    "reads as streams": lambda f: f["width"] >= 96,
    "a delta net": lambda f: f["delta_net.key_heads"] and f["sequence.past"],
    "a short convolution": lambda f: f["short_conv.conv.taps"] and f["sequence.past"],
    "experts, in many": lambda f: f["experts.count"] and f["sequence.tokens"] > 1,
    "experts of four bits": lambda f: f["experts.first.up.format"] == MATRICES["sym_int4"] and f["sequence.past"],
    "splits of keys": lambda f: f["sequence.past"] > 256,
    **{f"{dtype} states": lambda f, n=header.DTYPES[dtype]: f["input.dtype"] == n for dtype in DTYPES[1:]},
    **{
        f"{name} weights": lambda f, n=number: f["mlp.down.format"] == n
        for name, number in header.FORMAT_NUMBERS.items()
    },
    **{
        f"the {name} cache, in {kind}-token": lambda f, key=(number, kind == "few"): (
            (f["state.format"], f["sequence.tokens"] <= 16) == key and f["attention.head_dim"] > 64
        )
        for name, number in header.CACHE_NUMBERS.items()
        for kind in ("few", "many")
    },
    **{
        f"the {name} cache with outlier": lambda f, n=number: f["state.format"] == n and f["state.outlier_count"]
        for name, number in list(header.CACHE_NUMBERS.items())[3:]
    },
}


@pytest.mark.parametrize("name", WRONG_OUTPUTS)
def test_a_layer_with_one_wrong_element(name, failure_with):
    def run(right, threads, stack, step, resume):
        status, f = right(threads, stack, step, resume), read(stack, step)
        if not status and f["output.data"] and WRONG_OUTPUTS[name](f):
            count = f["sequence_count"] * f["sequence.tokens"] * f["width"]
            spoil(f["output.data"], count, DTYPES[f["output.dtype"]])
        return status

    assert name in failure_with("step", run)


@pytest.mark.parametrize(
    ("name", "when", "changes"),
    [
        ("layer norms", {"second.pre_norm.kind": 2}, {"second.pre_norm.kind": 1}),
        ("norms after the branches", {}, {"second.post_norm.offset": 0}),
        ("norms after the sums", {}, {"first.sum_norm.kind": 0}),
        ("layer scales", {"first.scale_is_gate": 0}, {"first.scale.data": None}),
        ("each head", {}, {"attention.k_norm.kind": 0}),
        ("across the heads", {}, {"attention.qk_norm_spans_heads": 0}),
        ("RoPE", {}, {"sequence.rotary_count": 0}),
        ("RoPE", {}, {"sequence.rotary_row": 0}),
        ("gelu,", {"mlp.activation": 1}, {"mlp.activation": 2}),
        ("gelu_tanh", {"mlp.activation": 2}, {"mlp.activation": 1}),
        ("parallel", {}, {"second.shares_input": 0}),
        ("bool mask", {"sequence.mask.entries.dtype": 3}, {"sequence.mask.head_stride": 0}),
        ("additive mask", {"sequence.mask.entries.dtype": 0}, {"sequence.mask.token_stride": 0}),
        ("window", {"attention.window": 5}, {"attention.window": 6}),
        ("stored padding", {}, {"sequence.visible_count": 0}),
        ("softcap", {}, {"attention.softcap": 0}),
        ("cross attention", {}, {"mlp_row_scale.data": None}),
        ("embedding to logits", {}, {"embedding_scale": 1}),
        ("embedding to logits", {}, {"final_norm.kind": 0}),
        ("embedding to logits", {}, {"logit_softcap": 0}),
        ("embedding to logits", {}, {"logit_divisor": 1}),
        ("embedding to logits", {}, {"adds_positions": 0}),
        ("RoPE on neighbours", {"attention.rope": 2}, {"attention.rope": 1}),
        ("sinks", {}, {"attention.sinks.data": None}),
        ("a norm on V", {}, {"attention.v_norm.kind": 0}),
        ("both sides", {"attention.causal": 0}, {"attention.window": 0}),
        ("adapters", {}, {"adapter.scale": 1}),
        ("grouped delta net", {}, {"delta_net.grouped": 0}),
        ("short convolution", {}, {"short_conv.conv.bias.data": None}),
        ("experts", {}, {"experts.renormalizes": 0}),
        ("clamp", {}, {"experts.first.sharpness": 1}),
        ("sigmoid router", {}, {"experts.choice_bias.data": None}),
        ("joined", {}, {"third.joint_norm.kind": 0}),
        ("largest logit", {}, {"best": None}),
        ("gave the status -10", {}, {"mlp.activation": 9}),
    ],
)
def test_a_step_that_computes_something_else(name, when, changes, failure_with):
    def run(right, threads, stack, step, resume):
        with editing(changes if when.items() <= read(stack, step).items() else {}, stack, step):
            return right(threads, stack, step, resume)

    assert name in failure_with("step", run)


@pytest.mark.parametrize("name", header.CACHE_NUMBERS)
def test_a_wrong_write_to_the_cache(name, failure_with):
    def run(right, threads, stack, step, resume):
        status, f = right(threads, stack, step, resume), read(step)
        if not status and f["state.format"] == header.CACHE_NUMBERS[name] and not f["sequence.past"]:
            ctypes.c_uint8.from_address(f["state.values"] + 3).value ^= 0x88
        return status

    found = failure_with("step", run)
    assert " caches is off" in found and (name in found or name == "fp32")  # The plainest layer has an fp32 cache.


def refuse(self, function, *_, **__):
    raise AssertionError(f"the caller's mode saw {function}")


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
        assert get() == value
    finally:
        put(before)


STATES = {
    "bfloat16": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
    "float64": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "precision": lambda: setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "threads": lambda: setting(torch.get_num_threads, torch.set_num_threads, 3),
    "meta": lambda: torch.device("meta"),
    "autocast": lambda: torch.autocast("cpu"),
    "inference": torch.inference_mode,
    "empty weights": lambda: accelerate.init_empty_weights(include_buffers=False),
    "empty buffers": lambda: accelerate.init_empty_weights(include_buffers=True),
    "function mode": type("Refusing", (TorchFunctionMode,), {"__torch_function__": refuse}),
    "dispatch mode": type("Refusing", (TorchDispatchMode,), {"__torch_dispatch__": refuse}),
}


@pytest.mark.parametrize("state", STATES)
def test_the_callers_state_is_neither_used_nor_changed(state):
    core, random = library.core(), torch.get_rng_state()
    with STATES[state]():
        found = self_test.failure(core)
    assert found is None and torch.equal(torch.get_rng_state(), random)


@pytest.mark.skipif(sys.platform != "linux", reason="counts the threads of GNU OpenMP")
def test_it_starts_no_openmp_threads():
    core, seen = copy.copy(library.core()), set()
    step, process = core.step, psutil.Process()
    core.step = lambda *arguments: seen.update(each.id for each in process.threads()) or step(*arguments)
    with setting(torch.get_num_threads, torch.set_num_threads, 3):
        before = {each.id for each in process.threads()}
        assert self_test.failure(core) is None
        assert len(seen - before) == 1
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == 3


def test_threads_that_arrive_together_share_one_run(monkeypatch):
    runs, failure, together = [], self_test.failure, Barrier(4)
    monkeypatch.setattr(self_test, "failure", lambda core: runs.append(core) or failure(core))
    choose = library._once(library.core.__wrapped__)
    with ThreadPoolExecutor(4) as pool:
        chosen = list(pool.map(lambda _: (together.wait(), choose())[1], range(4)))
    assert len(runs) == 1 and chosen == runs * 4


def test_a_devices_self_test_sees_one_wrong_element(untested_paths):
    expected = verification.sample(512, 512)
    got = expected.clone()
    got[7, 7] += 1
    with pytest.warns(match="self-test"):
        assert not verification.verified("A path", torch.device("cpu"), lambda: [(got, expected)])
