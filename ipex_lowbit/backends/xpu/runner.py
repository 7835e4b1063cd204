"""A stack on a GPU. With Triton, one kernel does all that lies between two matmuls, and decoding is replayed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...formats.matrix import Operand
from ...spec import MLP, Attention, Experts, Norm, Recurrent, Stack, Sublayer
from ...spec.projections import adapters_of, base_of
from ...state import RecurrentState
from ..step import Step, check_ids
from ..torch.runner import TorchRunner, has_new_padding, padding_as_zeros, position_rows
from . import attention, experts, linear, recurrent
from .activation import activate
from .device import triton_works
from .graph import DecodeGraphs, Extras
from .operands import Inputs, Outputs, Update
from .residual import add_and_normalize
from .table import StepTable


def _project(projections: Sequence[Any], inputs: Inputs) -> list[Outputs]:
    """Each projection's outputs, with what its adapters add."""
    projected, cast = linear.project_each([base_of(each) for each in projections], inputs), inputs.values
    for projection, outputs in zip(projections, projected, strict=True):
        for a, b, scale in adapters_of(projection):
            cast = cast if cast.dtype == a.weight.dtype else inputs.values.to(a.weight.dtype)
            outputs.values.add_(b.forward(a.forward(cast)), alpha=scale)
    return projected


def _rotation(projections: Sequence[Any], dtype: torch.dtype) -> Tensor | None:
    """The scales with which a kernel may rotate these projections' input as it writes it."""
    if any(map(adapters_of, projections)):
        return None
    return linear.rotation_of([base_of(each) for each in projections], dtype)


def _is_same(one: Norm | None, other: Norm | None) -> bool:
    if one is None or other is None:
        return one is other
    settings = [(each.kind, each.eps, each.offset) for each in (one, other)]
    return one.weight is other.weight and one.bias is other.bias and settings[0] == settings[1]


def _is_decoding(step: Step) -> bool:
    segments = step.segments
    has_all_logits = step.x is None and step.source is None and list(step.logit_tokens) == list(range(len(segments)))
    return has_all_logits and all(
        each.tokens == 1 and each.states and each.mask is None and each.cross_mask is None for each in segments
    )


def _with_recurrent_states(step: Step, stack: Stack) -> Step:
    """The kernels need states, even where nothing is to be remembered."""
    if not stack.recurrents or step.segments[0].recurrent_states:
        return step
    fresh = (tuple(RecurrentState(op, stack.device) for op in stack.recurrents) for _ in step.segments)
    return step._replace(segments=[replace(each, recurrent_states=next(fresh)) for each in step.segments])


class DeviceRunner(TorchRunner):
    """Its own hidden states are [tokens, width]. Without Triton it is the plain runner over oneDNN's matmuls."""

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        self._graphs, self._verdicts = DecodeGraphs(), dict[tuple[Any, ...], bool]()

    def project(self, linears: Sequence[nn.Module], x: Tensor) -> Tensor:
        return linear.project(linears, x)

    def look_up(self, table: Operand, ids: Tensor) -> Tensor:
        return linear.rows_of(table, ids)

    def normalize(self, norm: Norm, x: Tensor) -> Tensor:
        if not triton_works(x.device) or not x.numel():
            return super().normalize(norm, x)
        return add_and_normalize(x.reshape(-1, x.shape[-1]), None, norm)[1].values.view(x.shape)

    def __call__(self, step: Step) -> Tensor:
        stack, device, is_decoding = self.stack, self.stack.device, _is_decoding(step)
        if not triton_works(device):
            self.graph_outcome = (False, "it needs Triton") if is_decoding else self.graph_outcome
            return super().__call__(step)
        if step.x is not None and step.x.device != device:
            raise RuntimeError(f"The input is on {step.x.device}, but the layer is on {device}.")
        step, positions = _with_recurrent_states(self.with_layer_inputs(step), stack), None
        if step.x is None:
            check_ids(step.ids, len(stack.embedding.weight))
        if stack.adds_positions:
            positions = position_rows(step.segments)
        new_table, extras = partial(StepTable, step, device), (step.layer_inputs, positions)
        if not is_decoding:
            return self._run(new_table(), extras)
        obstacle: str | None
        if stack.has_collectives or (stack.recurrents and has_new_padding(step.segments)):
            obstacle = "it waits for other ranks" if stack.has_collectives else "a new token is masked"
            logits = self._run(new_table(), extras)
        else:
            logits, obstacle = self._graphs(self._run, new_table, extras)
        self.graph_outcome = obstacle is None, obstacle
        return logits

    def _run(self, table: StepTable, extras: Extras) -> Tensor:
        stack, (layer_inputs, positions) = self.stack, extras
        step = table.step._replace(layer_inputs=layer_inputs)
        given = self._embed_checked(table.section("ids")) if step.x is None else step.x
        x = self._run_layers((given if positions is None else given + positions).flatten(0, -2), step, table)
        return x.reshape(given.shape) if stack.head is None else self._logits(x[None], step.logit_tokens)

    def _run_layers(self, x: Tensor, step: Step, table: StepTable) -> Tensor:
        """A sublayer's update waits for the next sublayer, so that one launch adds it and applies that one's norm."""
        update: Update | None = None
        joining: Tensor | None = None
        op_input, inputs, last_norm = x, Inputs(x), None
        for number, sublayer in ((n, each) for n, layer in enumerate(self.stack.layers) for each in layer.sublayers):
            op, norm = sublayer.op, sublayer.pre_norm
            run_op = self._in_kernels(op, step, table, self.stack.rotary_kind(number), x.dtype)
            is_only_reader = run_op and (isinstance(op, Attention) or (isinstance(op, MLP) and op.output_gate is None))
            rotation = _rotation(op.linear_groups[0], x.dtype) if is_only_reader else None
            norm = norm if run_op else None  # The plain op applies its own.
            if not sublayer.shares_input:
                x, inputs = add_and_normalize(x, update, norm, rotation)
                op_input = x
            else:
                x = add_and_normalize(x, update)[0]
                if inputs.is_rotated or rotation is not None or not _is_same(norm, last_norm):
                    inputs = add_and_normalize(op_input, None, norm, rotation)[1]
            last_norm = norm
            outputs = (
                run_op(inputs, op_input) if run_op else Outputs(self._run_op(sublayer, op_input[None], step, number)[0])
            )
            if sublayer.summed_over is not None:
                outputs = Outputs(self.sum_over_ranks(sublayer, outputs.with_bias()))
            update = Update(outputs, sublayer.post_norm)
            if sublayer.joins_next or sublayer.joint_norm or joining is not None:
                joining = add_and_normalize(joining, update, sublayer.joint_norm)[1].values
                update, joining = (None, joining) if sublayer.joins_next else (Update(Outputs(joining)), None)
            update = update and self._scaled(update, sublayer, step)
        return add_and_normalize(x, update)[0]

    @staticmethod
    def _scaled(update: Update, sublayer: Sublayer[Any], step: Step) -> Update:
        row_scale = step.mlp_row_scale if isinstance(sublayer.op, MLP | Experts) else None
        scales = sublayer.scale, sublayer.gate, sublayer.multiplier
        return Update(update.outputs, update.norm, row_scale, *scales, sublayer.sum_norm, sublayer.sum_scale)

    def _works(self, key: tuple[Any, ...], test: Callable[[], bool]) -> bool:
        """Spares each step the naming of a path that has its verdict."""
        if key not in self._verdicts:
            self._verdicts[key] = test()
        return self._verdicts[key]

    def _in_kernels(
        self, op: Any, step: Step, table: StepTable, rotary_kind: int, dtype: torch.dtype
    ) -> Callable[[Inputs, Tensor], Outputs] | None:
        """Returns what runs the op on its normed and its bare input, or None if the plain runner must."""
        if isinstance(op, MLP):
            return partial(self._mlp_in_kernels, op, step)
        if isinstance(op, Experts):
            if not experts.is_packed(op):
                table.host_reads.append("float experts are chosen on the host")
                return None
            if self._works((op, dtype), partial(experts.kernels_work, op, dtype, table.device)):
                return partial(self._experts_in_kernels, op)
        elif isinstance(op, Recurrent):
            if self._works((op, dtype), partial(recurrent.kernels_work, op, dtype, table.device)):
                return partial(self._recurrent_in_kernels, op, table)
        elif (op.is_cross and step.source is not None) or (
            not table.state_layouts and (op.is_cross or op.borrowed_heads)
        ):
            return None  # A source's keys are made once, for all of a text.
        else:
            index, kind = self.stack.state_numbers[op], attention.rotary_kind_of(op, table, rotary_kind)
            rotation = _rotation((op.out,), dtype) if attention.can_rotate(op, table) else None
            layouts = table.state_layouts[index:][:1], table.angle_layouts, table.mask_dtype(op.is_cross)
            test = partial(attention.kernels_work, self, op, table, index, kind, dtype, rotation is not None)
            if self._works((op, dtype, layouts, rotation is None), test):
                return partial(self._attention_in_kernels, op, table, index, kind, rotation)
        table.host_reads.append(f"the kernels of its {type(op).__name__} failed their self-test")
        return None

    def _attention_in_kernels(
        self,
        op: Attention,
        table: StepTable,
        index: int,
        kind: int | None,
        rotation: Tensor | None,
        inputs: Inputs,
        _: Tensor,
    ) -> Outputs:
        mixed = attention.mix_heads(self, op, _project(op.linear_groups[0], inputs), table, index, kind, rotation)
        return _project((op.out,), mixed)[0]

    def _mlp_in_kernels(self, op: MLP, step: Step, inputs: Inputs, _: Tensor) -> Outputs:
        inner = _project(op.inputs, inputs)
        if op.packed_gate:
            inner = inner[0].split([inner[0].values.shape[1] // 2] * 2)
        elif op.takes_layer_input:
            assert step.layer_inputs is not None
            inner.append(Outputs(step.layer_inputs[:, self.stack.layer_input_columns[op]]))
        rotation = _rotation((op.down,), inputs.values.dtype)
        (outputs,) = _project((op.down,), activate(self.activations[op], inner[0], [*inner, None][1], rotation))
        if op.output_gate is None:
            return outputs
        return Outputs(outputs.with_bias() * _project((op.output_gate,), inputs)[0].with_bias().sigmoid())

    def _experts_in_kernels(self, op: Experts, inputs: Inputs, bare: Tensor) -> Outputs:
        router = op.router
        (logits,) = _project(
            (router.linear,), inputs if router.norm is None else add_and_normalize(bare, None, router.norm)[1]
        )
        return Outputs(experts.run_experts(op, self.activations[op], inputs.values, logits))

    def _recurrent_in_kernels(self, op: Recurrent, table: StepTable, inputs: Inputs, _: Tensor) -> Outputs:
        projected = self._adapted(op.inputs, padding_as_zeros(inputs.values[None], table.segments))[0]
        return _project((op.out,), Inputs(recurrent.mix(op, projected, table, self.stack.recurrents.index(op))))[0]
