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
from struct_fields import BLOCK, CALL, edited, linear_fields, read
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ipex_lowbit.backends import verification
from ipex_lowbit.backends.cpu import abi, library, self_test
from ipex_lowbit.backends.cpu.self_test import blocks, matrices
from ipex_lowbit.formats import FORMATS

DTYPES = list(abi.DTYPES)
MATRICES = {"dense": 0, **abi.FORMAT_NUMBERS}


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
        monkeypatch.setattr(matrices if name == "block" else blocks, "check", lambda *_: None)
        return self_test.failure(core) or "nothing failed"

    return failure


def test_every_level_passes(level):
    assert self_test.failure(library.core()) is None


@pytest.mark.parametrize("kind", ["one-token", "many-token"])
@pytest.mark.parametrize("name", MATRICES)
def test_a_wrong_matmul(name, kind, failure_with):
    spoiled = MATRICES[name] % 3  # The dtypes take turns.

    def linear(right, threads, matrix, x, y, dtype, tokens):
        status, fields = right(threads, matrix, x, y, dtype, tokens), read(matrix, linear_fields())
        if (fields["format"], dtype) == (MATRICES[name], spoiled) and (tokens == 1) == (kind == "one-token"):
            spoil(y, tokens * fields["rows"], DTYPES[dtype])
        return status

    found = failure_with("linear", linear)
    assert f"{kind} {name} " in found and f"on {DTYPES[spoiled]}" in found


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "w8a8"])
def test_a_wrong_lookup(name, failure_with):
    def gather(right, threads, table, codebook, ids, count, rows, dtype):
        status, fields = right(threads, table, codebook, ids, count, rows, dtype), read(table, linear_fields())
        if (fields["format"], dtype) == (MATRICES[name], MATRICES[name] % 3):
            spoil(rows, count * fields["cols"], DTYPES[dtype])
        return status

    assert f"the {name} embedding lookup" in failure_with("gather", gather)


@pytest.mark.parametrize("name", FORMATS)
def test_a_wrong_quantizer(name, failure_with):
    def quantize(right, threads, target, source, dtype, importance):
        status, fields = right(threads, target, source, dtype, importance), read(target, linear_fields())
        if (fields["format"], dtype) == (MATRICES[name], MATRICES[name] % 3):
            ctypes.c_uint8.from_address(fields["weight"] + 129).value ^= 0x44
        return status

    assert f"the {name} quantizer" in failure_with("quantize", quantize)


def test_a_quantizer_that_ignores_importance(failure_with):
    assert "quantizer" in failure_with("quantize", lambda right, *arguments: right(*arguments[:-1], None))


WRONG_OUTPUTS = {
    "few-token attention": lambda f: f["tokens"] <= 16,
    "many-token attention": lambda f: f["tokens"] > 16,
    "RMS norms": lambda f: f["attention.pre.kind"] == 1,
    "silu": lambda f: f["activation"] == 0,
    "no gate": lambda f: f["gate_kind"] == 0,
    "packed gate": lambda f: f["gate_kind"] == 2,
    "cross attention": lambda f: f["cross"] and not f["source"],
    "no cache": lambda f: not f["cache.keys"],
    "segments of keys": lambda f: f["cache.past"] > 256,
    **{f"{dtype} states": lambda f, n=abi.DTYPES[dtype]: f["input.dtype"] == n for dtype in DTYPES[1:]},
    **{f"{name} weights": lambda f, n=number: f["down.format"] == n for name, number in abi.FORMAT_NUMBERS.items()},
    **{
        f"the {name} cache, in {kind}-token": lambda f, key=(number, kind == "few"): (
            (f["cache.format"], f["tokens"] <= 16) == key and f["head_dim"] > 64
        )
        for name, number in abi.CACHE_NUMBERS.items()
        for kind in ("few", "many")
    },
    **{
        f"the {name} cache with wide": lambda f, n=number: f["cache.format"] == n and f["cache.wide_count"]
        for name, number in list(abi.CACHE_NUMBERS.items())[3:]
    },
}


@pytest.mark.parametrize("name", WRONG_OUTPUTS)
def test_a_block_with_one_wrong_element(name, failure_with):
    def block(right, threads, block, call, step):
        status, f = right(threads, block, call, step), read(block, BLOCK) | read(call, CALL)
        if not status and WRONG_OUTPUTS[name](f):
            spoil(f["output"], f["batch"] * f["tokens"] * f["width"], DTYPES[f["output.dtype"]])
        return status

    assert name in failure_with("block", block)


@pytest.mark.parametrize(
    ("name", "when", "changes"),
    [
        ("layer norms", {"mlp.pre.kind": 2}, {"mlp.pre.kind": 1}),
        ("norms after the branches", {}, {"mlp.post.offset": 0}),
        ("layer scales", {"attention.is_gate": 0}, {"attention.scale": 0}),
        ("each head", {}, {"k_norm.kind": 0}),
        ("across the heads", {}, {"spans_heads": 0}),
        ("RoPE", {}, {"rotary_dim": 0}),
        ("RoPE", {}, {"rotary_stride": 0}),
        ("gelu,", {"activation": 1}, {"activation": 2}),
        ("gelu_tanh", {"activation": 2}, {"activation": 1}),
        ("parallel", {}, {"parallel": 0}),
        ("bool mask", {"mask.dtype": 3}, {"mask.head_stride": 0}),
        ("additive mask", {"mask.dtype": 0}, {"mask.batch_stride": 0}),
        ("window", {"window": 5}, {"window": 6}),
        ("softcap", {}, {"softcap": 0}),
        ("cross attention", {}, {"row_scale": 0}),
        ("gave the status -10", {}, {"activation": 9}),
    ],
)
def test_a_block_that_computes_something_else(name, when, changes, failure_with):
    def block(right, threads, block, call, step):
        if when.items() <= (read(block, BLOCK) | read(call, CALL)).items():
            block, call = edited(block, BLOCK, changes), edited(call, CALL, changes)
        return right(threads, block, call, step)

    assert name in failure_with("block", block)


@pytest.mark.parametrize("name", abi.CACHE_NUMBERS)
def test_a_wrong_write_to_the_cache(name, failure_with):
    def block(right, threads, block, call, step):
        status, f = right(threads, block, call, step), read(call, CALL)
        if not status and f["cache.format"] == abi.CACHE_NUMBERS[name] and not f["cache.past"]:
            ctypes.c_uint8.from_address(f["cache.values"] + 3).value ^= 0x88
        return status

    found = failure_with("block", block)
    assert " caches is off" in found and (name in found or name == "fp32")  # The plainest block has an fp32 cache.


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
    block, process = core.block, psutil.Process()
    core.block = lambda *arguments: seen.update(each.id for each in process.threads()) or block(*arguments)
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
