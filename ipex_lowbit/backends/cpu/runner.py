"""A step as one native call, which pauses wherever ranks must sum their shards' outputs."""

from array import array as int_array
from collections.abc import Sequence
from ctypes import addressof, c_int64
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import Unsupported
from ...spec import Stack
from ...spec.projections import features
from ...torch_internals import is_jit_tracing
from ..step import Segment, Step, check_ids
from ..torch.runner import DecodeStep, TorchRunner
from . import abi, header, structs
from .functions import Core
from .segments import floats, sequences
from .stacks import stack_struct


class NativeRunner(TorchRunner):
    """Runs on the memory of the stack's own tensors, so that a change of their values shows at once."""

    def __init__(self, stack: Stack, core: Core) -> None:
        super().__init__(stack)
        self.core, self.struct = core, stack_struct(stack)
        self.vocabulary = self.struct.head[0].rows if self.struct.head else 0
        crosses = [op.is_cross for op in stack.attentions]
        self.own_state, self.cross_state = (crosses.index(each) if each in crosses else None for each in (False, True))
        self.source_width = max((features(op.qkv[-1])[1] for op in stack.attentions if op.is_cross), default=0)

    def project(self, linears: Sequence[nn.Module], x: Tensor) -> Tensor:
        matrices = [structs.linear(each) for each in linears]
        return torch.cat([self.core.multiply(each, each.rows, x.contiguous()) for each in matrices], -1)

    def decode_step(self, segments: Sequence[Segment]) -> DecodeStep:
        return NativeDecodeStep(self, segments) if self.stack.layer_inputs is None else DecodeStep(self, segments)

    def __call__(self, step: Step) -> Tensor:
        if is_jit_tracing():
            raise Unsupported("the model is being traced")
        struct, result = self.describe(self.with_layer_inputs(step))
        abi.check(self.run(struct, torch.get_num_threads()))
        return result

    def run(self, step: header.Step, threads: int) -> int:
        status = self.core.step(threads, self.struct, step, 0)
        while status > 0:  # Python takes Ctrl-C between the parts of a long call.
            if (ranks := self.stack.ranks) is not None and step.count_to_sum.value:
                ranks.sum(step.to_sum[: step.count_to_sum.value])
            status = self.core.step(threads, self.struct, step, status)
        return status

    def describe(self, step: Step) -> tuple[header.Step, Tensor]:
        """The step's structure, and the tensor that the core will write the result to."""
        owners: list[Any] = []
        table = sequences(step.segments, self.own_state, self.cross_state, owners)
        made = header.Step(sequences=table, sequence_count=len(table), owners=owners)
        tokens = sum(each.tokens for each in step.segments)
        if step.x is None:
            check_ids(step.ids, self.stack.embedding.num_embeddings)
            if len(step.ids) != tokens:
                raise ValueError(f"A step of {tokens} tokens has {len(step.ids)} token ids.")
            owners.append(ids := int_array("q", step.ids))
            made.ids, made.output.dtype = ids.buffer_info()[0], header.DTYPES[self.stack.dtype]
        else:
            made.input = given = abi.array(step.x.contiguous(), owners)
            made.output.dtype, x = given.dtype, owners[-1]
            if x.numel() != tokens * self.struct.width:
                raise ValueError(f"A step of {tokens} tokens has hidden states of the shape {tuple(x.shape)}.")
        if step.source is not None:
            sources = sum(each.source_tokens for each in step.segments)
            made.source = abi.array(floats(step.source), owners, (sources, self.source_width))
        if step.mlp_row_scale is not None:
            made.mlp_row_scale = abi.array(floats(step.mlp_row_scale), owners, (tokens,))
        if step.layer_inputs is not None:
            made.layer_input_width = width = step.layer_inputs.shape[-1]
            made.layer_inputs = abi.array(floats(step.layer_inputs), owners, (tokens, width))
        if self.stack.has_collectives:
            made.to_sum = torch.empty(tokens * max(self.struct.width, 2), dtype=torch.float32, device="cpu")
            made.count_to_sum = c_int64()
            made.partials, made.partial_count = abi.address(made.to_sum), addressof(made.count_to_sum)
        if self.vocabulary:
            result = torch.empty(len(step.logit_tokens), self.vocabulary, dtype=torch.float32, device="cpu")
            owners.append(wanted := int_array("q", step.logit_tokens))
            made.logit_tokens, made.logit_count = wanted.buffer_info()
            made.logits = abi.address(result) if len(wanted) else None
        else:
            result = torch.empty_like(x)
            made.output.data = abi.address(result)
        return made, result


class NativeDecodeStep(DecodeStep):
    """Builds the step's structures once. Each run then sets the token ids, and advances the sequences' counts.

    A token's weights push Python's own code and data out of the CPU's caches, so each line that runs here is slow.
    """

    runner: NativeRunner

    def __init__(self, runner: NativeRunner, segments: Sequence[Segment]) -> None:
        super().__init__(runner, segments)
        count = len(segments)
        self.struct, self.logits = runner.describe(Step(segments, ids=[0] * count, logit_tokens=range(count)))
        self.ids, self.best = (c_int64 * count)(), (c_int64 * count)()
        self.struct.ids, self.struct.best = addressof(self.ids), addressof(self.best)
        self.sequences = [self.struct.sequences[row] for row in range(count)]

    def __call__(self, ids: list[int]) -> list[int] | None:
        self.ids[:] = ids  # type: ignore[assignment]
        if status := self.runner.run(self.struct, torch.get_num_threads()):
            abi.check(status)
        for sequence in self.sequences:
            sequence.past += 1
            sequence.rotary_row += 1
        best = self.best[:]
        return None if -1 in best else best
