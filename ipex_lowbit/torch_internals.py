"""The private names of torch that the package relies on."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

__all__ = ["tree_leaves", "tree_map_only"]

# These tables hold the hooks that run for every module.
GLOBAL_HOOKS: list[Any] = [
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_forward_pre_hooks,
]


def is_jit_tracing() -> bool:
    return bool(torch._C._get_tracing_state())


def hooks_registered() -> int:
    """Returns a count that grows whenever any hook is registered, on any module or tensor."""
    return RemovableHandle.next_id


def is_functorch_active() -> bool:
    """Whether `vmap` or another transform of `torch.func` is running, under which tensors have no values to read."""
    return torch._C._are_functorch_transforms_active()


def extension_path() -> str:
    """Returns the path of torch's C extension, which links torch's native libraries."""
    return torch._C.__file__


def schema_of(operator: Any) -> Any:
    """Returns an aten operator's signature, which says which arguments it writes to."""
    return operator._schema


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b)


def int4_matmul(x: Tensor, codes: Tensor, group_size: int, scales: Tensor, zeros: Tensor) -> Tensor:
    return torch.ops.aten._weight_int4pack_mm_with_scales_and_zeros(x, codes, group_size, scales, zeros)


TWISTER_WORDS = 624


class TwisterState(ctypes.Structure):
    """The start of a CPU generator's `get_state()`, which is a Mersenne Twister."""

    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("left", ctypes.c_int32),
        ("is_seeded", ctypes.c_int32),
        ("next", ctypes.c_uint64),
        ("words", ctypes.c_int64 * TWISTER_WORDS),
    )

    @classmethod
    def within(cls, state: Tensor) -> "TwisterState | None":
        """Shares the memory of a state, if that has the size that we know."""
        return cls.from_buffer(state.numpy().data) if state.nbytes == 5056 else None

    @property
    def words_used(self) -> int:
        return TWISTER_WORDS + 1 - self.left

    @words_used.setter
    def words_used(self, count: int) -> None:
        self.left, self.next = TWISTER_WORDS + 1 - count, count


ConvBase = torch.nn.modules.conv._ConvNd
builtin_linear = torch._C._nn.linear  # This is `F.linear`, unless something has patched that.

# A tensor subclass needs the names below.
TRACER_TENSORS = (FakeTensor, FunctionalTensor)
TO_COPY = torch.ops.aten._to_copy.default  # Every cast and move dispatches to this operator.
SHALLOW_COPY_CHECK = torch.ops.aten._has_compatible_shallow_copy_type.default  # `tensor.data = x` runs this first.
make_subclass = Tensor._make_subclass
make_wrapper_subclass = Tensor._make_wrapper_subclass
swap_tensor_contents = torch._C._swap_tensor_impl
no_torch_function: Any = torch._C._disabled_torch_function_impl
without_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
without_torch_dispatch = torch._C._DisableTorchDispatch
