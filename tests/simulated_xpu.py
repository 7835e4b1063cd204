"""A device that says it is "xpu" and computes on the CPU. It proves routing and layouts, and says nothing of speed.

It refuses what PyTorch's sources and issue tracker say that an Intel GPU refuses.
"""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import is_xpu_available
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ipex_lowbit.backends.xpu.device import kernels, why_no_triton
from ipex_lowbit.nn.readonly import ReadOnly

aten = torch.ops.aten
XPU, CPU = torch.device("xpu", 0), torch.device("cpu")
SYNCS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select)
LARGEST_ALLOCATION = 4 << 30
FREE = (aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view)


class OnXpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        assert host.dtype != torch.float64, "Arc has no float64"
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=XPU
        )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"OnXpu({tuple(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo):
        return torch.nn.Parameter(self.clone(), False) if isinstance(self, torch.nn.Parameter) else self.clone()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Ops(Counter()).__torch_dispatch__(func, types, args, kwargs)


class Graph:
    """Records launches with their arguments as they are, as a real one does, and refuses what cannot be recorded."""

    recording = None

    def __init__(self, counts):
        self.counts, self.calls = counts, []

    def capture_begin(self, pool=None):
        assert Stream.current is not Stream.default and Graph.recording is None
        assert not torch.is_inference_mode_enabled() and not gc.isenabled() and pool in (None, Stream.current)
        Graph.recording, self.stream = self, Stream.current
        self.counts["captures"] += 1

    def capture_end(self):
        Graph.recording = None

    def pool(self):
        """Memory is shared only between graphs that were recorded on one stream."""
        return self.stream

    def replay(self):
        self.counts.update(["launches", "replays"])
        with torch.inference_mode():  # A device writes to memory, whatever mode its tensors were made in.
            for call in self.calls:
                call()

    def record(self, run, args, kwargs, result):
        def call():
            for old, new in zip(tree_leaves(result), tree_leaves(run(*args, **kwargs)), strict=True):
                old.copy_(new)

        self.calls.append(call)
        for each in tree_leaves(result):  # Nothing runs while a graph is recorded.
            if each.is_floating_point():
                each.fill_(torch.nan)


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        assert Graph.recording is None

    @contextlib.contextmanager
    def used(self):
        before, Stream.current = Stream.current, self
        try:
            yield
        finally:
            Stream.current = before


Stream.current = Stream.default = Stream()


def to_host(values):
    return tree_map_only(OnXpu, lambda tensor: tensor.host, values)


def int4_matmul(x, w, group, scale, zero):
    """oneDNN's op, with the contract that its own shape function leaves unchecked."""
    (_, cols), rows = x.shape, len(w)
    assert x.dtype in (torch.float16, torch.bfloat16) and group % 32 == 0 and cols % group == 0
    assert (w.dtype, scale.dtype, zero.dtype) == (torch.int32, x.dtype, torch.int8)
    assert w.shape == (rows, cols // 8) and scale.shape == zero.shape == (cols // group, rows)
    assert all(each.is_contiguous() for each in (x, w, scale, zero))
    codes = (w[..., None] >> torch.arange(0, 32, 4) & 15).view(rows, -1, group)
    return (x.float() @ ((codes - zero.T[..., None]) * scale.T[..., None].float()).flatten(1).T).to(x.dtype)


def check_sdpa(q, k, mask, is_causal, enable_gqa):
    assert Graph.recording is None, "fused SDPA cannot be recorded"
    if mask is not None:
        assert isinstance(mask, OnXpu) and not is_causal
        assert not (mask.ndim == 4 and q.shape[3] == 64 and q.shape[2] > 16 and k.shape[2] > 128), "the device is lost"
        assert not (enable_gqa and mask.ndim == 4 and mask.shape[1] > 1), "partition compile failed"


class Ops(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op = dict(kwargs or {}), func.overloadpacket
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(isinstance(each, ReadOnly) for each in tensors):
            return NotImplemented  # They come back here with the tensors that they hold.
        if torch.is_inference_mode_enabled():  # It hands us the composite ops, such as `to`, whole.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        from_xpu = any(isinstance(each, OnXpu) for each in tensors)
        to_xpu = torch.device(kwargs["device"]).type == "xpu" if kwargs.get("device") is not None else from_xpu
        if not from_xpu and not to_xpu:
            return func(*args, **kwargs)
        if from_xpu and op not in (aten.copy_, aten._has_compatible_shallow_copy_type):
            mixed = tensors[:1] if op in (aten.index, aten.index_put_) else tensors
            if any(not isinstance(each, OnXpu) and each.ndim for each in mixed):
                raise RuntimeError(f"Expected all tensors to be on the same device in {func}")
        if to_xpu and "device" in kwargs:
            kwargs["device"] = CPU
        from_host = any(not isinstance(each, OnXpu) and each.ndim for each in tensors)
        blocks = op in (aten.copy_, aten._to_copy) and not (kwargs.get("non_blocking") or args[2:] == (True,))
        launches = not (func.is_view or op in FREE or op in SYNCS)
        if Graph.recording and (op in SYNCS or not to_xpu or from_host):
            raise RuntimeError(f"{func} involves the host, and cannot be recorded in a graph")
        self.counts["syncs"] += op in SYNCS or not to_xpu or (from_host and blocks)
        self.counts["launches"] += launches
        self.counts[op.__name__] += 1
        run = int4_matmul if op.__name__ == "_weight_int4pack_mm_with_scales_and_zeros" else func
        result = run(*to_host(args), **to_host(kwargs))
        if op is aten.empty and result.nbytes >= LARGEST_ALLOCATION:
            raise torch.OutOfMemoryError(f"An Arc A770 cannot allocate {result.nbytes} bytes at once")
        if Graph.recording and launches:
            Graph.recording.record(run, to_host(args), to_host(kwargs), result)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False):  # A view is of the same kind as its base.
                return tree_map_only(torch.Tensor, OnXpu, result)
        return tree_map_only(torch.Tensor, OnXpu, result) if to_xpu else result


class Functions(TorchFunctionMode):
    """What torch would route by device before the dispatcher sees it. Each is one kernel on a real device."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in (torch.tensor, torch.as_tensor) and torch.device(kwargs.get("device") or "cpu").type == "xpu":
            return func(*to_host(args), **kwargs | {"device": CPU}).to(XPU)
        if not args or not isinstance(args[0], OnXpu):
            return func(*args, **kwargs)
        if func is torch.Tensor.data_ptr:
            return args[0].host.data_ptr()
        if func is torch.Tensor.tolist:
            return args[0].cpu().tolist()
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(each) if isinstance(each, list) else each for each in index)
            value = [
                each if isinstance(each, torch.Tensor) else torch.tensor(each, dtype=args[0].dtype) for each in args[2:]
            ]
            return func(args[0], index, *value)
        if func is F.scaled_dot_product_attention:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            check_sdpa(*args[:2], mask, **{name: kwargs.get(name) for name in ("is_causal", "enable_gqa")})
        if func in (F.scaled_dot_product_attention, F.rms_norm, F.layer_norm, F.conv2d):
            self.counts.update(["launches", func.__name__])
            result = func(*to_host(args), **to_host(kwargs))
            if Graph.recording:
                Graph.recording.record(func, to_host(args), to_host(kwargs), result)
            return OnXpu(result)
        return func(*args, **kwargs)


@functools.cache
def register_device_guard(folder):
    source, library, home = folder / "guard.cpp", folder / "guard.so", Path(torch.__file__).parent
    source.write_text(
        "#include <c10/core/impl/DeviceGuardImplInterface.h>\n"
        "C10_REGISTER_GUARD_IMPL(XPU, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::XPU>);\n"
    )
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", "-lc10"]
    subprocess.run(["c++", source, *flags, "-o", library], check=True)
    ctypes.CDLL(str(library))


def skip_kernel(kernel, grid, args, named):
    """Stands in for `interpret` where only the launches matter. The result is zeros, so that it repeats."""
    args[0].zero_()


def interpret(kernel, grid, args, named):
    """Spares Triton's interpreter two chores that change no result, and take most of its time.

    It would compute every integer twice for an assertion that is switched off, and patch the language again for each
    call of a helper.
    """
    from triton.runtime import interpreter

    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if (package := function.__module__.partition(".")[0]) not in patched:
            patched.add(package)
            return patch_language(function)

    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch, _disable_current_modes(), torch._C.DisableTorchFunction():
        patch.setattr(interpreter, "_patch_lang", patch_once)
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        kernel[grid](*args, **named)


@contextlib.contextmanager
def running(folder, monkeypatch):
    """Yields the counts of launches, syncs and ops."""
    register_device_guard(folder)
    stand_ins = {
        "_lazy_init": None,
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "_exchange_device": 0,
    }
    stand_ins |= {
        "_maybe_exchange_device": 0,
        "get_device_properties": SimpleNamespace(name="simulated", driver_version="1.2.3", uuid="serial-77"),
        "manual_seed_all": None,
        "empty_cache": None,
    }
    stand_ins |= {"mem_get_info": (2**33, 2**33), "memory_reserved": 0, "memory_allocated": 0}
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.xpu, name, lambda *args, value=value, **kwargs: value)
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # The modes below hold for this thread only.
    counts = Counter()

    def launch(kernel, grid, *args, **named):
        assert all(isinstance(each, OnXpu) for each in (*args, *named.values()) if isinstance(each, torch.Tensor))
        counts.update(["launches", kernel.fn.__name__])
        call = functools.partial(interpret, kernel, grid, to_host(args), to_host(named))
        Graph.recording.calls.append(call) if Graph.recording else call()

    for name, value in {
        "XPUGraph": functools.partial(Graph, counts),
        "Stream": Stream,
        "stream": Stream.used,
        "current_stream": lambda device=None: Stream.current,
    }.items():
        monkeypatch.setattr(torch.xpu, name, value, raising=False)
    if not why_no_triton():
        monkeypatch.setattr(kernels().launcher, "launch", launch)
    is_xpu_available.cache_clear()  # accelerate remembers the answer from other tests.
    try:
        with Ops(counts), Functions(counts):
            yield counts
    finally:
        is_xpu_available.cache_clear()
