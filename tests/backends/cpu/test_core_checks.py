"""The raw library refuses every argument that it cannot serve, and writes nothing when it does."""

import ctypes
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from struct_fields import editing, places, read
from torch import nn

from ipex_lowbit import optimize_model
from ipex_lowbit.backends import cpu
from ipex_lowbit.backends.cpu import abi, header, library, structs
from ipex_lowbit.backends.cpu.self_test import cases, layers, parts, samples
from ipex_lowbit.formats import FORMATS
from ipex_lowbit.formats.matrix import Operand
from ipex_lowbit.spec import Norm, Stack

HUGE = (2**31, 2**62, -(2**63))


class Calls:
    """A good call of each function. Keyword arguments replace its arguments, or the fields of its structures."""

    def __init__(self, whole_model=False, **case):
        case, random = cases.Case("", calls=(3,), width=40, **case), samples.Samples()
        self.states, layer = layers.empty_states(case, random), parts.layer_of(case, random)
        step = layers.step_of(
            parts.inputs_of(case, random), slice(0, 3), self.states, layers.empty_memories(case, layer)
        )
        stack = Stack([layer])
        if whole_model:
            table = SimpleNamespace(weight=torch.randn(9, 40), num_embeddings=9)
            stack = Stack([layer], (), table, final_norm=Norm("rms", None), head=nn.Linear(40, 40))
            step = step._replace(x=None, ids=[0, 8, 3], logit_tokens=[0, 1, 2])
        runner = cpu.NativeRunner(stack, library.cores()["portable"])
        self.stack, (self.step, self.y) = runner.struct, runner.describe(step)
        assert self.y.shape == (3, 40)  # Every function's output fits in it.
        self.y.fill_(7)
        self.x, self.ids, self.format = torch.randn(20, 40), torch.tensor([0, 19, 3]), FORMATS["sym_int4"]
        self.packed = self.format.quantize(self.x)
        self.matrix = structs.packed_matrix(self.format, self.packed, (20, 40))
        self.words = torch.arange(624)
        self.draw = header.Draw(
            scores=self.x.data_ptr(),
            rows=20,
            vocabulary=40,
            temperature=1,
            top_k=5,
            top_p=1,
            words=self.words.data_ptr(),
            tokens=self.y.data_ptr(),
        )
        self.fields = read(self.stack, self.step)

    def run(self, function, **changes):
        x, y, matrix = self.x.data_ptr(), self.y.data_ptr(), self.matrix
        arguments = {
            "step": {"stack": self.stack, "step": self.step, "resume": 0},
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
            "draw": {"draw": self.draw},
            "read_rate": {"input": x, "bytes": self.x.nbytes},
            "multiply_rate": {},
        }[function]
        arguments = {"level": 0, "threads": 1} | arguments
        edited = {"step": (self.stack, self.step), "draw": (self.draw,)}.get(function, (matrix,))
        assert set(changes) <= {*arguments, *places(*edited)}
        raw = getattr(library.cores()["portable"], function).func
        with editing(changes, *edited):
            return raw(*(changes.get(name, value) for name, value in arguments.items()))

    def assert_refused(self, function, reason, **changes):
        packed = self.packed.clone()
        with pytest.raises((ValueError, IndexError), match=reason):
            abi.check(self.run(function, **changes))
        assert (self.y == 7).all() and torch.equal(self.packed, packed)


KERNELS = ("step", "linear", "quantize", "gather", "draw")


@pytest.mark.parametrize("function", [*KERNELS, "read_rate", "multiply_rate"])
def test_levels_and_threads(function):
    calls = Calls()
    lacking = [number for number, name in enumerate(header.LEVELS) if name not in library.cores()]
    for level in (-1, len(header.LEVELS), 64, *HUGE, *lacking):
        calls.assert_refused(function, "instruction set", level=level)
    for threads in (0, -1, 4097, 2**32 + 1, *HUGE):
        calls.assert_refused(function, "thread count", threads=threads)
    if function != "multiply_rate":  # It takes seconds at this level.
        status = calls.run(function)
        assert status > 0 if function == "read_rate" else status == 0


@pytest.mark.parametrize("experts", [None, "plain"])
def test_the_last_feed_forward_skips_the_tokens_without_logits(experts):
    calls, stages = Calls(whole_model=True, experts=experts), (header.Stage * 32)()
    profile = header.StageProfile(stages=stages, room=32)
    assert calls.run("step") == 0
    expected = calls.y.clone()

    def tasks_for(token):
        wanted = ctypes.c_int64(token)
        changes = {"logit_tokens": ctypes.addressof(wanted), "logit_count": 1, "profile": ctypes.addressof(profile)}
        assert calls.run("step", threads=8, **changes) == 0 and torch.equal(calls.y[0], expected[token])
        return [each.tasks for each in stages[: profile.count]]

    assert tasks_for(2) != tasks_for(0)  # Eight threads cut one token's matmuls finer than three tokens'.


def test_a_profile():
    stages = (header.Stage * 3)()
    for calls, profile, reason in (
        (Calls(), header.StageProfile(stages=stages, room=-1), "size"),
        (Calls(), header.StageProfile(room=1), "null"),
        (Calls(shards=True), header.StageProfile(stages=stages, room=2), "flag"),
    ):
        calls.assert_refused("step", reason, profile=ctypes.addressof(profile))
    assert Calls().run("step", profile=ctypes.addressof(profile)) == 0
    assert profile.count == 5 and [bool(each.tasks) for each in stages] == [True, True, False]


@pytest.mark.parametrize("function", ["linear", "quantize", "gather"])
def test_matrices(function):
    calls = Calls()
    numbers = [(header.FORMAT_NUMBERS[name], format) for name, format in FORMATS.items()]
    without_kernel = {
        "linear": [],
        "quantize": [0, *(number for number, format in numbers if not format.has_native_quantizer)],
        "gather": [0, *(number for number, format in numbers if format.scales_inputs)],
    }[function]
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
    calls.assert_refused(function, "null", **{"weight.data": None})


def test_counts_scales_and_ids():
    calls, w8a8 = Calls(), header.FORMAT_NUMBERS["w8a8"]
    for count in (-1, 2**62):
        calls.assert_refused("linear", "size", tokens=count)
        calls.assert_refused("gather", "size", count=count)
        calls.assert_refused("read_rate", "size", bytes=count)
    calls.assert_refused("read_rate", "null", input=None)
    for given in ("input_scale", "static_scale"):
        calls.assert_refused("linear", "null", format=w8a8, **{given: calls.x.data_ptr()})
    calls.assert_refused("linear", "size", format=w8a8, cols=2**17 + 1)
    rot4, anywhere = header.FORMAT_NUMBERS["rot4"], calls.x.data_ptr()
    calls.assert_refused("linear", "null", format=rot4)
    calls.assert_refused("quantize", "null", format=rot4)
    calls.assert_refused("linear", "weight format", format=rot4, input_scale=anywhere, input_order=anywhere)
    calls.assert_refused("gather", "weight format", input_order=anywhere)
    for bad in (-1, 20, 2**32):
        calls.ids[2] = bad
        calls.assert_refused("gather", "token id")
    assert calls.run("linear", tokens=0, input=None, output=None) == calls.run("gather", count=0, ids=None) == 0


def test_a_draw():
    calls = Calls()
    for name, beyond in {"rows": 0, "vocabulary": 4, "top_k": 41, "words_used": 625}.items():
        for size in (beyond, -1, *HUGE):
            calls.assert_refused("draw", "size", **{name: size})
    for temperature in (0, -1, float("nan")):
        calls.assert_refused("draw", "size", temperature=temperature)
    for name in ("draw", "scores", "words", "tokens"):
        calls.assert_refused("draw", "null", **{name: None})


def test_every_enumeration_of_a_step():
    calls = Calls(rotary_dim=8)
    names = [name for name in calls.fields if "cross_mask" not in name]
    kinds = {
        "dtype": (4, [name for name in names if name.endswith(".dtype")]),
        "weight format": (
            len(FORMATS) + 1,
            [name for name in names if name.endswith(".format") and name != "state.format"],
        ),
        "cache format": (6, ["state.format"]),
        "norm": (3, [name for name in names if name.endswith(".kind")]),
        "activation": (6, ["mlp.activation"]),
        "gate": (4, ["mlp.gate_kind"]),
        "op": (5, ["first.op", "second.op"]),
        "flag": (
            2,
            [
                name
                for name in names
                if re.search("cross|causal|spans|is_gate|gated|shares|ends_l|borrows|joins|takes|transp", name)
            ],
        ),
    }
    for reason, (first_unknown, fields) in kinds.items():
        assert fields
        for field in fields:
            for value in (-1, first_unknown, 2**32):
                calls.assert_refused("step", reason, **{field: value})
    calls.assert_refused("step", "dtype", **{"input.dtype": header.MASK_DTYPES[torch.bool]})
    calls.assert_refused("step", "flag", **{"first.shares_input": 1})
    for changes in ({"second.ends_layer": 0}, {"second.joins_next": 1}, {"attention.rope": 3}, {"attention.angles": 3}):
        calls.assert_refused("step", "flag", **changes)
    calls.assert_refused("step", "flag", adds_positions=1)


def sizes_of(prefix, *names):
    return [{f"{prefix}.{name}": size} for name in names for size in (0, -1, 99999, *HUGE)]


MEMORY = [*sizes_of("memory", "floats", "keep"), {"memory.slots": 1}, {"memory.origin": 1}]
# For each case, the changes that are refused for each reason.
REFUSED_OPS = {
    "experts": (
        {"experts": "sigmoid", "joins": True},
        {
            "size": [
                *sizes_of("experts", "count", "top_k", "router.rows", "first.up.rows", "first.down.cols"),
                *({"experts.top_k": 6}, {"mlp.layer_input_column": 1}, {"layer_input_width": 39}),
            ],
            "null": [{"third.experts": None}, {"experts.first.up.weight.data": None}, {"layer_inputs.data": None}],
            "flag": [{"experts.scoring": 2}, {"experts.renormalizes": 2}, {"mlp.gate_kind": 1}],
            "gate": [{"experts.first.gate_kind": 1}, {"mlp.limit": 1}],
            "dtype": [{"experts.choice_bias.dtype": 3}, {"experts.expert_scales.dtype": 3}],
        },
    ),
    "delta net": (
        {"mixer": "delta net", "cache": None},
        {
            "size": [
                *sizes_of("delta_net", "key_heads", "value_heads", "key_dim", "value_dim", "input_count", "conv.taps"),
                *({"delta_net.state": 1}, {"delta_net.key_heads": 3}, {"delta_net.b.rows": 9}, *MEMORY),
            ],
            "null": [
                {name: None}
                for name in (
                    "first.delta_net",
                    "delta_net.a_log.data",
                    "delta_net.conv.weight.data",
                    "memory.snapshots",
                )
            ],
            "flag": [{"delta_net.grouped": 2}],
        },
    ),
    "short convolution": (
        {"mixer": "short convolution", "cache": None},
        {
            "size": [*sizes_of("short_conv", "conv.taps", "input.rows", "out.cols"), {"short_conv.state": -1}, *MEMORY],
            "null": [{"first.short_conv": None}, {"sequence.recurrent_states": None}],
        },
    ),
    "adapters": (
        {"adapters": True},
        {
            "size": [*sizes_of("adapter", "a.rows", "a.cols", "b.rows", "b.cols"), {"mlp.down.adapter_count": 65}],
            "null": [{"mlp.down.adapters": None}, {"adapter.b.weight.data": None}],
            "weight format": [{"adapter.a.format": 1}],
        },
    ),
    "borrowed keys": (
        {"borrows": True},
        {"size": [{"attention.qkv_count": 3}, {"attention.state": 1}], "null": [{"sequence.states": None}]},
    ),
}


@pytest.mark.parametrize("name", REFUSED_OPS)
def test_the_other_ops(name):
    case, refused = REFUSED_OPS[name]
    calls = Calls(**case)
    for reason, many in refused.items():
        for changes in many:
            calls.assert_refused("step", reason, **changes)
    assert calls.run("step") == 0 and not (calls.y == 7).any()


def test_shards():
    calls = Calls(shards=True, qk_norm="width")
    for reason, many in {
        "null": [{"partials": None}, {"partial_count": None}],
        "flag": [{"second.is_shard": 2}, {"first.is_shard": 0}, {"attention.qk_norm_spans_heads": 0}],
        "size": [{f"attention.{name}_norm_width": size} for name in "qk" for size in (0, -1, *HUGE)],
        "norm": [{"attention.q_norm.kind": 0}, {"attention.k_norm.kind": 2}],
    }.items():
        for changes in many:
            calls.assert_refused("step", reason, **changes)
    counts, status = [], 0
    while (status := calls.run("step", resume=status)) > 0:
        counts.append(calls.step.count_to_sum.value)
    assert status == 0 and list(filter(None, counts)) == [3 * 2, 3 * 40, 3 * 40] and not (calls.y == 7).any()


def test_sizes_and_pointers_of_a_step():
    options = {"cache": "sym_int8", "outliers": 2, "rotary_dim": 8, "mask": "bool", "padding": True}
    calls = Calls(**options)
    good = calls.fields
    shapes = ["width", *(f"attention.{name}" for name in ("heads", "kv_heads", "head_dim", "qkv_count"))]
    shapes += ["state.heads", "state.head_dim"]
    shapes += [name for name in good if name.endswith((".rows", ".cols")) and name != "rotary.rows"]
    for field in shapes:
        for size in (0, -1, good[field] + 1, *HUGE):
            calls.assert_refused("step", "size", **{field: size})
    counts = ["sequence_count", "sublayer_count", "logit_count", "attention.rotary", "rotary.rows", "rotary.dim"]
    counts += [f"state.{name}" for name in ["capacity", "head_rows", "origin", "window", "outlier_count"]]
    counts += [name for name in good if re.match(r"sequence\.(\w*(tokens|past|count|row)|mask\.\w+_stride)$", name)]
    for field in counts:
        for size in (-1, 2**62):
            calls.assert_refused("step", "size", **{field: size})
    for changes in (
        {"attention.window": -1},
        {"attention.rotary": 1},
        {"sequence_count": 0},
        {"sublayer_count": 0},
        {"logit_count": 1},  # The stack has no head.
        {"rotary.dim": 7},
        {"rotary.dim": 22},
        {"sequence.tokens": 0},
        {"sequence.rotary_row": 1},
        {"sequence.state_count": 0},
        {"sequence.source_tokens": 1, "source.data": calls.x.data_ptr()},
        {"sequence.past": good["state.capacity"] - 2},
        {"sequence.past": 99, "state.window": good["state.capacity"] - 1},
        {"state.capacity": 2},
        {"state.head_rows": good["state.capacity"] - 1},
        {"state.origin": 1},
        {"state.outlier_count": 1},
        {"state.outlier_count": 34},
        {"state.format": 0},  # Only a quantized cache has outlier channels.
    ):
        calls.assert_refused("step", "size", **changes)
    pointers = "stack step sublayers sequences input.data output.data first.attention second.mlp rotary.cos.data"
    pointers += " rotary.sin.data state.keys state.values state.outliers attention.v.weight.data mlp.gate.weight.data"
    for field in (pointers + " sequence.states sequence.rotaries sequence.visible").split():
        calls.assert_refused("step", "null", **{field: None})
    calls.assert_refused("step", "null", **{"second.scale_is_gate": 1})
    assert Calls(**options).run("step") == 0
    for channel in (-1, 20):
        calls.states[0].outliers[-1, -1] = channel
        calls.assert_refused("step", "channel")


def test_the_embedding_and_the_head():
    calls = Calls(whole_model=True)
    for field in ("ids", "logits", "logit_tokens", "embedding.weight.data", "head.weight.data"):
        calls.assert_refused("step", "null", **{field: None})
    for changes in ({"embedding.cols": 41}, {"head.cols": 41}, {"head.rows": 0}, {"logit_count": 4}):
        calls.assert_refused("step", "size", **changes)
    calls.assert_refused("step", "weight format", **{"embedding.format": header.FORMAT_NUMBERS["w8a8"]})
    calls.assert_refused("step", "null", **{"embedding.format": header.FORMAT_NUMBERS["sym_int4"]})  # No code book.
    calls.assert_refused("step", "token id", **{"embedding.rows": 8})
    calls.assert_refused("step", "token id", logit_tokens=calls.ids.data_ptr())
    assert calls.run("step") == 0 and not (calls.y == 7).any()


def test_cross_attention():
    calls = Calls(cross=True)
    calls.assert_refused("step", "causal", **{"attention.causal": 1})
    calls.assert_refused("step", "null", **{"source.data": None})
    calls.assert_refused("step", "dtype", **{"sequence.cross_mask.entries.dtype": 4})
    for changes in ({"sequence.source_tokens": 0}, {"attention.qkv_count": 1}, {"state.window": 30}):
        calls.assert_refused("step", "size", **changes)
    assert calls.run("step") == 0


def test_a_step_resumes_only_where_the_thread_paused():
    calls = Calls()
    for resume in (-1, 1, 2, *HUGE):
        calls.assert_refused("step", "did not pause", resume=resume)


def test_python_declares_what_the_header_does():
    """The library reports every field and constant of the header, and Python's agree with that report."""
    source = re.sub("//.*", "", (Path(__file__).parents[3] / "csrc/api.h").read_text())
    names = set(re.findall(r"\bk[A-Z]\w+", source)) - {"kAbiVersion"}
    for name, body in re.findall(r"(?s)struct (?!Kernels|LayoutEntry)(\w+) \{(.*?)\};", source):
        names |= {name, *(f"{name}.{field}" for field in re.findall(r"(\w+)(?:\[\d\])?[,;]", body))}
    built = header.built_layout(ctypes.CDLL(str(library.PATH)))
    assert built.keys() == names and built == header.declared_layout()


def test_a_library_with_another_layout_is_not_used(monkeypatch):
    layout = header.declared_layout()
    layout["Linear.rows"], layout["Linear.cols"] = layout["Linear.cols"], layout["Linear.rows"]
    monkeypatch.setattr(header, "declared_layout", lambda: layout)
    with pytest.raises(OSError, match="another version"):
        library.cores.__wrapped__()


def test_a_paused_call_whose_scratch_memory_was_reused_is_refused(monkeypatch):
    """A signal handler can run another model between the parts of a long call."""
    step, other = library.core().step, optimize_model(nn.Linear(64, 64))

    def interrupted(*arguments):
        if arguments[-1]:
            other(torch.ones(64))
        return step(*arguments)

    monkeypatch.setattr(library.core(), "step", interrupted)
    model = optimize_model(tiny.build("llama", num_hidden_layers=1))
    with pytest.raises(ValueError, match="came in between"):
        for doublings in range(6):  # However fast the machine is.
            model(torch.ones(1, 8000 << doublings, dtype=torch.long), logits_to_keep=1)


def test_refusals_reach_the_caller(monkeypatch):
    table, linear = optimize_model(nn.Embedding(20, 40)), optimize_model(nn.Linear(40, 20))
    with pytest.raises(IndexError, match="token id"):
        cpu.embedding(Operand(optimize_model(nn.Embedding(20, 40)).matrix), torch.tensor([20]))
    monkeypatch.setitem(header.FORMAT_NUMBERS, table.format_name, 99)
    monkeypatch.setitem(header.FORMAT_NUMBERS, linear.format_name, 99)
    for call in (
        lambda: table(torch.tensor([1])),
        lambda: linear(torch.ones(40)),
        lambda: cpu.quantize(linear.format, torch.ones(20, 40), None),
    ):
        with pytest.raises(ValueError, match="weight format is unknown"):
            call()
    with pytest.raises(ValueError, match="status -99"):
        abi.check(-99)
