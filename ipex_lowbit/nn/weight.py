"""The `weight` of a packed module: to all other code, a float tensor that cannot be edited in place."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import backends
from ..formats import get_format
from ..formats.matrix import Operand, PackedMatrix
from ..torch_internals import SHALLOW_COPY_CHECK, TO_COPY, TRACER_TENSORS, swap_tensor_contents, without_torch_dispatch
from .readonly import ReadOnly, aten, writes_are_dropped

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
Stack = tuple[int, int]  # These are the number of experts and the outputs of each.


class PackedWeight(ReadOnly):
    """A packed matrix that has the stock weight's shape and dtype, and decodes its values when it is read.

    Casts, moves and transposes keep it packed, and matmuls and lookups run on the bytes. Assigning other values to
    `data`, or asking for a gradient, turns this very object into an ordinary float parameter.

    A stack of experts has three dimensions. Its matrix holds expert after expert, each padded to whole panels, and
    `transposed` applies to each of them.
    """

    matrix: PackedMatrix
    transposed: bool
    stack: Stack | None
    origin: "PackedWeight | None" = None  # This tensor is the `data` or the transpose of `origin`, a parameter.
    is_decoded = False  # This is True once the tensor's own memory holds the values.
    replacements: ClassVar[list[int]] = [0]  # This counts how often any packed weight has got new contents.

    def __new__(cls, weight: "PackedWeight", requires_grad: bool = False, **attributes: Any) -> Any:
        """Returns `weight` as a parameter. accelerate makes a parameter by calling the class of the old one."""
        return nn.Parameter(weight, requires_grad)

    @classmethod
    def of(
        cls, matrix: PackedMatrix, dtype: torch.dtype, transposed: bool = False, stack: Stack | None = None
    ) -> "PackedWeight":
        # The tensor's own memory is one NaN. Its zero strides make savers ask for a contiguous copy, which holds the
        # values.
        *experts, rows = stack or (matrix.rows,)
        shape = (*experts, matrix.cols, rows) if transposed else (*experts, rows, matrix.cols)
        with torch.inference_mode(False):
            weight = cls.wrap(matrix.data.new_full((), torch.nan, dtype=dtype).expand(shape))
        weight.matrix, weight.transposed, weight.stack = matrix, transposed, stack
        return weight

    def plain(self) -> Tensor:
        values = self.matrix.dequantized().to(self.dtype)
        if self.stack:
            values = values.unflatten(0, (self.stack[0], -1))[:, : self.stack[1]]
        return (values.mT if self.transposed else values).contiguous()

    @classmethod
    def dispatch_read(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # A tracer's fake tensors have no memory, and the tracer must record the decoding.
        traced = any(isinstance(each, PackedWeight) and _is_traced(each.matrix.data) for each in args)
        if (
            func in (_VIEW_OPS if traced else _PACKED_OPS)
            and (result := _PACKED_OPS[func](*args, **kwargs)) is not None
        ):
            return result
        name = func.overloadpacket.__name__
        if name.startswith("new_") or name.endswith("_like"):
            args = (torch.empty(args[0].shape, dtype=args[0].dtype, device=args[0].device), *args[1:])
        return super().dispatch_read(func, args, kwargs)

    def _become_float(self, values: Tensor) -> None:
        with torch.inference_mode(False):
            parameter = nn.Parameter(values.clone() if values.is_inference() else values.detach(), False)
        # `torch.utils.swap_tensors` does the same, but refuses while a view or a graph holds the packed tensor.
        swap_tensor_contents(self, parameter)
        self.__class__, parameter.__class__ = parameter.__class__, self.__class__  # type: ignore[assignment]
        self.__dict__, parameter.__dict__ = parameter.__dict__, self.__dict__
        PackedWeight.replacements[0] += 1
        warnings.warn(
            "A packed weight was given new values or a gradient, so it is held as floats from now on. "
            "explain(model) names it, and optimize_model packs it again.",
            stacklevel=3,
        )

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if writes_are_dropped():
            return
        if isinstance(value, PackedWeight):
            self.matrix, self.transposed, self.stack = value.matrix, value.transposed, value.stack
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            self.wrapped, self.is_decoded = value.wrapped, value.is_decoded
            PackedWeight.replacements[0] += 1
        elif not isinstance(value, Tensor) or value.dtype not in _FLOATS:
            raise ValueError(f"A weight takes floats, not {getattr(value, 'dtype', type(value).__name__)}.")
        elif self.has_values(value):
            self.data = self.to(value.device, value.dtype)
        else:
            self._become_float(value.clone() if isinstance(value, ReadOnly) else value)

    @property
    def requires_grad(self) -> bool:
        return Tensor.requires_grad.__get__(self)  # type: ignore[attr-defined]

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad and isinstance(self, nn.Parameter):
            with torch.inference_mode(False):
                self._become_float(self.plain())
        return Tensor.requires_grad_(self, requires_grad)

    def try_copy(self, source: Tensor) -> bool:
        origin = self if isinstance(self, nn.Parameter) else self.origin
        is_transpose = isinstance(origin, PackedWeight) and origin.transposed != self.transposed
        if not isinstance(source, PackedWeight) or source.shape != self.shape or is_transpose:
            return self.has_values(source)
        source = source.to(self.device, self.dtype)
        if isinstance(origin, PackedWeight) and origin.matrix is self.matrix:
            origin.data = source
        self.data = source
        return True

    def has_values(self, other: Tensor) -> bool:
        return other.shape == self.shape and (
            other.is_meta == self.is_meta and (self.is_meta or torch.equal(self.plain(), other.to(self.device)))
        )

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.matrix.nbytes

    def _decode_into_own_memory(self) -> None:
        """Puts the values in the tensor's own memory, for code that reads it directly. Parameters never do this."""
        if not self.is_decoded:
            with torch.inference_mode(False):
                values = self.plain()
                with without_torch_dispatch():
                    Tensor.set_(self, values.untyped_storage(), 0, values.shape, values.stride())
            self.is_decoded = True

    def is_contiguous(self, memory_format: Any = torch.contiguous_format) -> bool:
        """Decodes the values first, since safetensors asks this and then writes what lies at the tensor's address."""
        if isinstance(self, nn.Parameter) or type(self.wrapped) is not Tensor or self.is_meta:
            return False
        self._decode_into_own_memory()
        return super().is_contiguous(memory_format=memory_format)

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> Tensor:
        """Returns the values, read-only where a stock weight would return itself, so that no edit is silently lost."""
        return self.clone() if self.transposed or self.requires_grad else ReadOnly(self.plain())

    def ravel(self) -> Tensor:
        return self.reshape(-1)

    def untyped_storage(self) -> Any:
        """Returns an empty storage at a unique address, so that savers do not think the weight shares memory."""
        if type(self.wrapped) is not Tensor or self.is_meta:
            return torch.UntypedStorage(0, device="meta")
        return self.wrapped.untyped_storage()[:0]

    def share_memory_(self) -> Tensor:
        if self.is_cpu and not self.is_shared():
            shared = self.matrix.with_data(self.matrix.packed().clone().share_memory_())
            self.data = PackedWeight.of(shared, self.dtype, self.transposed, self.stack)
        return self

    def is_shared(self) -> bool:
        return self.matrix.data.is_shared()

    def __deepcopy__(self, memo: Any) -> Tensor:
        twin = PackedWeight.of(copy.deepcopy(self.matrix, memo), self.dtype, self.transposed, self.stack)
        return nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        matrix = self.matrix
        stored = (matrix.format.name, matrix.cols, matrix.shareable_bytes(), matrix.scales, matrix.tie)
        return _unpickle, (*stored, self.dtype, self.transposed, isinstance(self, nn.Parameter), self.stack)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.matrix.format}, shape={tuple(self.shape)}, {self.dtype}, on {self.device})"

    # torch.compile and torch.export see the tensors below, and trace their decoding.

    @property
    def packed_bytes(self) -> Tensor:
        return self.matrix.packed()

    @property
    def input_scale(self) -> Tensor:
        return self.matrix.scales["input_scale"]

    @property
    def static_scale(self) -> Tensor:
        return self.matrix.scales["static_scale"]

    @property
    def input_order(self) -> Tensor:
        return self.matrix.scales["input_order"]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        matrix = self.matrix
        return ["packed_bytes", *matrix.scales], (
            matrix.format.name,
            matrix.cols,
            self.dtype,
            self.transposed,
            self.stack,
        )

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: Any, size: Any, stride: Any) -> Tensor:
        (name, cols, dtype, *arrangement), scales = context, dict(tensors)
        return PackedWeight.of(
            PackedMatrix(get_format(name), cols, scales.pop("packed_bytes"), scales), dtype, *arrangement
        )


def _unpickle(
    name: str,
    cols: int,
    data: Tensor,
    scales: Any,
    tie: Any,
    dtype: torch.dtype,
    transposed: bool,
    is_parameter: bool,
    stack: Stack | None = None,
) -> Tensor:
    matrix = PackedMatrix(get_format(name), cols, data, scales)
    matrix.tie = tie
    weight = PackedWeight.of(matrix, dtype, transposed, stack)
    return nn.Parameter(weight, False) if is_parameter else weight


def _may_share_memory(tensor: Tensor, source: Tensor) -> bool:
    """Decodes or refuses a packed `source` in `tensor.data = source`.

    torch runs this check before that assignment, which is the one copy that it never reports to a tensor subclass.
    """
    if isinstance(source, PackedWeight) and not isinstance(tensor, PackedWeight):
        if isinstance(source, nn.Parameter):
            raise ValueError("A packed weight has no float memory that `.data =` could share. Assign its clone().")
        source._decode_into_own_memory()
    return SHALLOW_COPY_CHECK.decompose(tensor, source)


torch.serialization.add_safe_globals([_unpickle])
# Only calls with a tensor subclass, or under a dispatch mode, reach this dispatch key.
_library = torch.library.Library("aten", "IMPL")
_library.impl(SHALLOW_COPY_CHECK, _may_share_memory, "PythonTLSSnapshot")


def _alias(weight: PackedWeight, flip: bool = False) -> Tensor:
    alias = PackedWeight.of(weight.matrix, weight.dtype, weight.transposed != flip, weight.stack)
    alias.origin = weight if isinstance(weight, nn.Parameter) else weight.origin
    return alias


def _permute(weight: PackedWeight, order: Sequence[int]) -> Tensor | None:
    order = [dim % weight.ndim for dim in order]
    if sorted(order) != list(range(weight.ndim)) or (weight.stack and order[0]):
        return None
    return _alias(weight, order[-2] > order[-1])


def _transpose(weight: PackedWeight, first: int, second: int) -> Tensor | None:
    order = list(range(weight.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(weight, order)


def _convert(weight: PackedWeight, dtype: Any = None, device: Any = None, **options: Any) -> Tensor | None:
    if (dtype or weight.dtype) not in _FLOATS or weight.is_decoded:
        return None
    return PackedWeight.of(
        weight.matrix.to(device or weight.device), dtype or weight.dtype, weight.transposed, weight.stack
    )


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not isinstance(weight, PackedWeight) or not weight.transposed or weight.stack or isinstance(x, ReadOnly):
        return None
    fits = x.shape[1] == weight.shape[0] and x.is_floating_point() and (bias is None or bias.shape == weight.shape[1:])
    return backends.linear(Operand(weight.matrix, bias), x) if fits else None


def _look_up(weight: Tensor, ids: Tensor, *gradient_options: Any) -> Tensor | None:
    if not isinstance(weight, PackedWeight) or weight.transposed or weight.stack or weight.matrix.scales:
        return None
    return backends.embedding(Operand(weight.matrix, dtype=weight.dtype), ids)


def _select(weight: PackedWeight, dim: int, index: int) -> Tensor | None:
    """Decodes a single row or expert, so that indexing a large table or stack does not decode all of it."""
    if dim not in (0, -weight.ndim) or not -len(weight) <= index < len(weight):
        return None
    with torch.inference_mode(False):
        if weight.stack:
            outputs = weight.stack[1]
            expert = weight.matrix.expert(index % len(weight), outputs)
            return ReadOnly(PackedWeight.of(expert, weight.dtype, weight.transposed, (1, outputs)).plain()[0])
        row = _look_up(weight, torch.tensor(index % len(weight), device=weight.device))
        return None if row is None else ReadOnly(row)


def _is_traced(data: Tensor) -> bool:
    return isinstance(data, TRACER_TENSORS)


# These operators need no decoded copy. A handler returns None for a case that does need one.
_VIEW_OPS: dict[Any, Callable[..., Tensor | None]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.t.default: lambda weight: _permute(weight, (1, 0)),
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    TO_COPY: _convert,
}
_PACKED_OPS: dict[Any, Callable[..., Tensor | None]] = _VIEW_OPS | {
    aten.mm.default: _multiply,
    aten.addmm.default: lambda bias, x, weight, **factors: None if factors else _multiply(x, weight, bias),
    aten.embedding.default: _look_up,
    aten.select.int: _select,
}
