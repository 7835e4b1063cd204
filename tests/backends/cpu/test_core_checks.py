"""The raw library refuses every argument that it cannot serve, and writes nothing when it does."""

import pytest
import tiny
import torch
from struct_fields import BLOCK, CALL, edited, linear_fields, read
from torch import nn

from ipex_lowbit import optimize_model
from ipex_lowbit.backends import cpu
from ipex_lowbit.backends.cpu import abi, library, structs
from ipex_lowbit.backends.cpu.self_test import blocks, cases, samples
from ipex_lowbit.formats import FORMATS
from ipex_lowbit.formats.matrix import Operand

HUGE = (2**31, 2**62, -(2**63))


class Calls:
    """A good call of each function. Keyword arguments replace its arguments, or the fields of its structs."""

    def __init__(self, **case):
        case, random = cases.Case("", calls=(3,), width=40, **case), samples.Samples()
        block = cases.block_of(case, random)
        self.cache = blocks._empty_cache(case, random)
        self.struct = structs.block(block)
        self.call, self.y = structs.call(cases.call_of(case, block, random)._replace(cache=self.cache))
        assert self.y.shape == (1, 3, 40)  # Every function's output fits in it.
        self.y.fill_(7)
        self.x, self.ids, self.format = torch.randn(20, 40), torch.tensor([0, 19, 3]), FORMATS["sym_int4"]
        self.packed = self.format.quantize(self.x)
        self.matrix = structs.packed_matrix(self.format, self.packed, (20, 40))

    def run(self, function, **changes):
        x, y, matrix = self.x.data_ptr(), self.y.data_ptr(), edited(self.matrix, linear_fields(), changes)
        arguments = {
            "block": {
                "block": edited(self.struct, BLOCK, changes),
                "call": edited(self.call, CALL, changes),
                "step": 0,
            },
            "linear": {"matrix": matrix, "input": x, "output": y, "dtype": 0, "tokens": 3},
            "quantize": {"matrix": matrix, "input": x, "dtype": 0, "importance": None},
            "gather": {
                "matrix": matrix,
                "codebook": self.format.codebook.data_ptr(),
                "ids": self.ids.data_ptr(),
                "count": 3,
                "output": y,
                "dtype": 0,
            },
            "read_rate": {"input": x, "bytes": self.x.nbytes},
            "multiply_rate": {},
        }[function]
        arguments = {"level": 0, "threads": 1} | arguments
        assert set(changes) <= {*arguments, *BLOCK, *CALL, *linear_fields()}
        raw = getattr(library.cores()["portable"], function).func
        return raw(*(changes.get(name, value) for name, value in arguments.items()))

    def assert_refused(self, function, reason, **changes):
        packed = self.packed.clone()
        with pytest.raises((ValueError, IndexError), match=reason):
            abi.check(self.run(function, **changes))
        assert (self.y == 7).all() and torch.equal(self.packed, packed)


KERNELS = ("block", "linear", "quantize", "gather")


@pytest.mark.parametrize("function", [*KERNELS, "read_rate", "multiply_rate"])
def test_levels_and_threads(function):
    calls = Calls()
    lacking = [number for number, name in enumerate(abi.LEVELS) if name not in library.cores()]
    for level in (-1, len(abi.LEVELS), 64, *HUGE, *lacking):
        calls.assert_refused(function, "instruction set", level=level)
    for threads in (0, -1, 4097, 2**32 + 1, *HUGE):
        calls.assert_refused(function, "thread count", threads=threads)
    if function != "multiply_rate":  # It takes seconds at this level.
        status = calls.run(function)
        assert status > 0 if function == "read_rate" else status == 0


@pytest.mark.parametrize("function", ["linear", "quantize", "gather"])
def test_matrices(function):
    calls = Calls()
    without_kernel = {"linear": [], "quantize": [0], "gather": [0, abi.FORMAT_NUMBERS["w8a8"]]}[function]
    for format in (-1, len(FORMATS) + 1, 2**32 + 1, *without_kernel):
        calls.assert_refused(function, "weight format", format=format)
    for field in ("dtype", "weight.dtype", "bias.dtype"):
        for dtype in (-1, 3, 2**32):
            calls.assert_refused(function, "dtype", **{field: dtype})
    for size in (0, -1, *HUGE):
        calls.assert_refused(function, "size", rows=size)
        calls.assert_refused(function, "size", cols=size)
    calls.assert_refused(function, "size", rows=2**30, cols=2**30)
    pointers = {"linear": ["input", "output"], "quantize": ["input"], "gather": ["codebook", "ids", "output"]}[function]
    for name in ("matrix", *pointers):
        calls.assert_refused(function, "null", **{name: None})
    calls.assert_refused(function, "null", weight=0)


def test_counts_scales_and_ids():
    calls, w8a8 = Calls(), abi.FORMAT_NUMBERS["w8a8"]
    for count in (-1, 2**62):
        calls.assert_refused("linear", "size", tokens=count)
        calls.assert_refused("gather", "size", count=count)
        calls.assert_refused("read_rate", "size", bytes=count)
    calls.assert_refused("read_rate", "null", input=None)
    for given in ("input_scale", "static_scale"):
        calls.assert_refused("linear", "null", format=w8a8, **{given: calls.x.data_ptr()})
    calls.assert_refused("linear", "size", format=w8a8, cols=2**17 + 1)
    for bad in (-1, 20, 2**32):
        calls.ids[2] = bad
        calls.assert_refused("gather", "token id")
    assert calls.run("linear", tokens=0, input=None, output=None) == calls.run("gather", count=0, ids=None) == 0


def test_every_enumeration_of_a_block():
    calls = Calls()
    kinds = {
        "dtype": (4, [name for name in BLOCK + CALL if name.endswith(".dtype")]),
        "weight format": (14, [name for name in BLOCK if name.endswith(".format")]),
        "cache format": (6, ["cache.format"]),
        "norm": (3, [name for name in BLOCK if name.endswith(".kind")]),
        "activation": (3, ["activation"]),
        "gate": (3, ["gate_kind"]),
        "flag": (2, ["cross", "parallel", "spans_heads", "causal", "attention.is_gate", "mlp.is_gate"]),
    }
    for reason, (first_unknown, fields) in kinds.items():
        for field in fields:
            for value in (-1, first_unknown, 2**32):
                calls.assert_refused("block", reason, **{field: value})
    calls.assert_refused("block", "dtype", **{"input.dtype": abi.MASK_DTYPES[torch.bool]})
    calls.assert_refused("block", "norm", **{"attention.pre.kind": 0})


def test_sizes_and_pointers_of_a_block():
    calls = Calls(cache="sym_int8", wide=2, rotary_dim=8, mask="bool")
    shapes = ["width", "heads", "kv_heads", "head_dim", "qkv_count"]
    shapes += [name for name in BLOCK if name.endswith((".rows", ".cols"))]
    good = read(calls.struct, BLOCK)
    for field in shapes:
        for size in (0, -1, good[field] + 1, *HUGE):
            calls.assert_refused("block", "size", **{field: size})
    strides = [name for name in CALL if name.endswith("stride")]
    counts = ["batch", "tokens", "rotary_dim", "source_tokens", "cache.capacity", "cache.past", "cache.wide_count"]
    for field in strides + counts:
        for size in (-1, 2**62):
            calls.assert_refused("block", "size", **{field: size})
    for changes in (
        {"window": -1},
        {"batch": 0},
        {"tokens": 0},
        {"rotary_dim": 7},
        {"rotary_dim": 22},
        {"source_tokens": 1},
        {"cache.capacity": 2},
        {"cache.past": calls.cache.capacity - 2},
        {"cache.wide_count": 1},
        {"cache.wide_count": 34},
        {"cache.format": 0},  # Only a quantized cache has wide channels.
    ):
        calls.assert_refused("block", "size", **changes)
    for field in (
        "input",
        "output",
        "cos",
        "sin",
        "cache.keys",
        "cache.values",
        "cache.wide",
        "v.weight",
        "gate.weight",
    ):
        calls.assert_refused("block", "null", **{field: 0})
    for changes in ({"block": None}, {"call": None}, {"mlp.is_gate": 1}):
        calls.assert_refused("block", "null", **changes)
    assert Calls(cache="sym_int8", wide=2, rotary_dim=8, mask="bool").run("block") == 0
    for channel in (-1, 20):
        calls.cache.wide[-1, -1] = channel
        calls.assert_refused("block", "channel")


def test_cross_attention():
    calls = Calls(cross=True)
    calls.assert_refused("block", "causal", causal=1)
    calls.assert_refused("block", "null", source=0)
    calls.assert_refused("block", "size", source_tokens=0)
    calls.assert_refused("block", "size", qkv_count=1)
    assert calls.run("block") == 0


def test_a_step_must_be_where_the_thread_paused():
    calls = Calls()
    for step in (-1, 1, 2, *HUGE):
        calls.assert_refused("block", "step", step=step)


def test_a_paused_call_whose_scratch_memory_was_reused_is_refused(monkeypatch):
    """A signal handler can run another model between the parts of a long call."""
    block, other = library.core().block, optimize_model(nn.Linear(64, 64))

    def interrupted(*arguments):
        if arguments[-1]:
            other(torch.ones(64))
        return block(*arguments)

    monkeypatch.setattr(library.core(), "block", interrupted)
    model = optimize_model(tiny.build("llama", num_hidden_layers=1))
    with pytest.raises(ValueError, match="came in between"):
        for doublings in range(6):  # However fast the machine is.
            model(torch.ones(1, 8000 << doublings, dtype=torch.long), logits_to_keep=1)


def test_refusals_reach_the_caller(monkeypatch):
    table, linear = optimize_model(nn.Embedding(20, 40)), optimize_model(nn.Linear(40, 20))
    with pytest.raises(IndexError, match="token id"):
        cpu.embedding(Operand(optimize_model(nn.Embedding(20, 40)).matrix), torch.tensor([20]))
    monkeypatch.setitem(abi.FORMAT_NUMBERS, table.format_name, 99)
    monkeypatch.setitem(abi.FORMAT_NUMBERS, linear.format_name, 99)
    for call in (
        lambda: table(torch.tensor([1])),
        lambda: linear(torch.ones(40)),
        lambda: cpu.quantize(linear.format, torch.ones(20, 40), None),
    ):
        with pytest.raises(ValueError, match="weight format is unknown"):
            call()
    with pytest.raises(ValueError, match="status -99"):
        abi.check(-99)
