"""A device that says it is "xpu" and computes on the CPU. It proves routing and layouts, and says nothing of speed."""

import contextlib
import ctypes
import functools
import subprocess
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate.utils import is_xpu_available
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ipex_lowbit.backends.xpu.device import kernels, why_no_triton
from ipex_lowbit.nn.readonly import ReadOnly

aten = torch.ops.aten
XPU, CPU = torch.device("xpu", 0), torch.device("cpu")
SYNCS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select)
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


class Ops(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op = dict(kwargs or {}), func.overloadpacket
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(isinstance(each, ReadOnly) for each in tensors):
            return NotImplemented  # They come back here with the tensors that they hold.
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
        self.counts["syncs"] += op in SYNCS or not to_xpu
        self.counts["launches"] += not (func.is_view or op in FREE or op in SYNCS)
        self.counts[op.__name__] += 1
        run = int4_matmul if op.__name__ == "_weight_int4pack_mm_with_scales_and_zeros" else func
        result = run(*to_host(args), **to_host(kwargs))
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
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
        if func is torch.Tensor.tolist:
            return args[0].cpu().tolist()
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = (
                tuple(torch.tensor(each) if isinstance(each, list) else each for each in args[1])
                if isinstance(args[1], tuple)
                else args[1]
            )
            value = [
                each if isinstance(each, torch.Tensor) else torch.tensor(each, dtype=args[0].dtype) for each in args[2:]
            ]
            return func(args[0], index, *value)
        if func is F.scaled_dot_product_attention:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            assert mask is None or (isinstance(mask, OnXpu) and not kwargs.get("is_causal"))
        if func in (F.scaled_dot_product_attention, F.rms_norm, F.layer_norm, F.conv2d):
            self.counts["launches"] += 1
            return OnXpu(func(*to_host(args), **to_host(kwargs)))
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


@contextlib.contextmanager
def running(folder, monkeypatch):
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
        "get_device_name": "simulated",
        "manual_seed_all": None,
        "empty_cache": None,
    }
    stand_ins |= {"mem_get_info": (2**33, 2**33), "memory_reserved": 0, "memory_allocated": 0}
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.xpu, name, lambda *args, value=value, **kwargs: value)
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # The modes below hold for this thread only.
    counts = Counter()

    def launch(kernel, grid, *args, **constants):
        assert all(isinstance(each, OnXpu) for each in args if isinstance(each, torch.Tensor))
        counts.update(["launches", kernel.fn.__name__])
        kernel[grid](*to_host(args), **constants)

    if not why_no_triton():
        monkeypatch.setattr(kernels().launcher, "launch", launch)
    is_xpu_available.cache_clear()  # accelerate remembers the answer from other tests.
    try:
        with Ops(counts), Functions(counts):
            yield counts
    finally:
        is_xpu_available.cache_clear()
