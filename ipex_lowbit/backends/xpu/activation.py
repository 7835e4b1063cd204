"""An activation with its gate, and the rotation of a linear's inputs."""

from torch import Tensor

from ...formats.rotated import rotate
from ...spec import ClampedSwiGLU
from ..torch.experts import activated
from ..verification import verified
from .device import kernels
from .operands import Inputs, Outputs
from .self_test.samples import Pairs, Samples, path_name

Activation = str | ClampedSwiGLU | None


def _in_torch(
    activation: Activation, first: Outputs, second: Outputs | None, rotation: Tensor | None, experts: Tensor | None
) -> Tensor:
    def own(tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim == 1 or experts is None else tensor.index_select(0, experts)

    def read(outputs: Outputs) -> Tensor:
        values = outputs.values.float()
        values = values if experts is None else values.repeat_interleave(len(experts) // len(values), 0)
        return values if outputs.bias is None else values + own(outputs.bias)

    x = (
        read(first)
        if activation is None
        else activated(activation, read(first), None if second is None else read(second))
    )
    return (x if rotation is None else rotate(x * own(rotation))).to(first.values.dtype)


def _compare(
    activation: Activation, first: Outputs, second: Outputs | None, rotation: Tensor | None, experts: Tensor | None
) -> Pairs:
    samples, step = Samples(first.values.device, first.values.dtype), first.values.stride(1)

    def spaced(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.repeat_interleave(step, -1)[..., ::step]

    rows = 1 if experts is None else len(experts) // len(first.values)
    pair = [each and Outputs(*map(spaced, samples.outputs(each, 2))) for each in (first, second)]  # type: ignore[arg-type]
    stacked = [each for each in (first.bias, rotation) if each is not None and each.ndim == 2]
    if experts is not None:
        experts = samples(2 * rows, spread=100).abs().int() % (len(stacked[0]) if stacked else 1)
    arguments = activation, *pair, samples.like(rotation, 1), experts
    return [(kernels().activate(*arguments), _in_torch(*arguments))]  # type: ignore[arg-type]


def activate(
    activation: Activation,
    first: Outputs,
    second: Outputs | None = None,
    rotation: Tensor | None = None,
    experts: Tensor | None = None,
) -> Inputs:
    """Returns activation(first) * second as the input of a linear. `kernels.activate` describes `experts`."""
    like = first.values
    path = path_name(
        "The Triton activation", like.dtype, width=like.shape[1], function=activation, bias=first.bias,
        factor=second is not None, factor_bias=second and second.bias, interleaved=like.stride(1) == 2,
        rotation=rotation, experts=experts,
    )  # fmt: skip
    works = verified(path, like.device, lambda: _compare(activation, first, second, rotation, experts))
    values = (kernels().activate if works else _in_torch)(activation, first, second, rotation, experts)
    return Inputs(values, rotation is not None)
