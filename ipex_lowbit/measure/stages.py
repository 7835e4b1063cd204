"""Shows how the native core would share a step among any number of threads, on a machine with few."""

import ctypes
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..backends.cpu import NativeRunner, header
from ..engine import Feed, Sequence
from ..fusion.model import model_plan

_MOST_STAGES = 1 << 16


class Stage(NamedTuple):
    """The threads meet after each stage."""

    tasks: int
    seconds: float  # What all its tasks took.
    serial_seconds: float  # What one thread did after them.

    def busy_share(self, threads: int) -> float:
        """The share of that many threads that has a task at any time, if the tasks are equal."""
        return self.tasks / (self.tasks + -self.tasks % threads)


class _Profiler(NativeRunner):
    """Cuts the work for that many threads, and times each task on the calling one."""

    def __init__(self, runner: NativeRunner, threads: int) -> None:
        super().__init__(runner.stack, runner.core)
        self.threads = threads
        self.profile = header.StageProfile(stages=(header.Stage * _MOST_STAGES)(), room=_MOST_STAGES)

    def run(self, step: header.Step, threads: int) -> int:
        # With its output asked for, the last layer does as much as any other.
        tokens = sum(each.tokens for each in step.sequences[: step.sequence_count])
        output = torch.empty(tokens, self.struct.width, dtype=self.stack.dtype, device="cpu")
        step.output.data, step.profile = output.data_ptr(), ctypes.pointer(self.profile)
        return super().run(step, self.threads)


def stages_of(
    model: Any, threads: int, tokens: int = 1, batch: int = 1, depth: int = 0, rounds: int = 1
) -> list[Stage]:
    """A step that gives `batch` sequences `tokens` each, after `depth` others. Each stage has its quickest round."""
    plan = model_plan(model)
    if not isinstance(plan.engine.runner, NativeRunner):
        raise ValueError("Only a model that runs on the native core has stages.")
    profiler, vocabulary = _Profiler(plan.engine.runner, threads), plan.engine.runner.vocabulary
    sequences = [Sequence(plan.new_states()) for _ in range(batch)]

    def feeds(count: int) -> list[Feed]:
        return [
            Feed(each, [(row + at * batch) % vocabulary for at in range(count)]) for row, each in enumerate(sequences)
        ]

    if depth:
        plan.engine.step(feeds(depth))
    runs = []
    for _ in range(rounds):
        replace(plan.engine, runner=profiler).step(feeds(tokens))
        held = profiler.profile.stages[: min(profiler.profile.count, _MOST_STAGES)]
        runs.append([Stage(each.tasks, each.seconds, each.serial_seconds) for each in held])
        if rounds > 1:
            for each in sequences:
                each.crop(tokens)
    return [min(each, key=lambda stage: stage.seconds) for each in zip(*runs, strict=True)]


def busy_share(stages: list[Stage], threads: int) -> float:
    """The share of the threads' time that goes to tasks. It leaves out what meeting and sharing memory cost."""
    work = sum(each.seconds + each.serial_seconds for each in stages)
    return work / sum(each.seconds / each.busy_share(threads) + threads * each.serial_seconds for each in stages)
