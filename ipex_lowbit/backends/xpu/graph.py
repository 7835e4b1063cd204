"""Records a decode step once and replays it, since a token's launches take longer than its arithmetic.

`torch.xpu.XPUGraph` and `torch.cuda.CUDAGraph` go through the same code.
"""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import verification
from .layouts import MergedBuffer
from .table import StepTable

SWITCH = "IPEX_LOWBIT_GRAPH"
PATH = "The graph of a decode step"
_TRIAL_STEPS = 2  # After the step that it was recorded on, so with other tokens and other lengths.
_MOST_SEQUENCES, _MOST_GRAPHS = 32, 48

Extras = Sequence[Tensor | None]  # What a step is given beside its table.
Run = Callable[[StepTable, Extras], Tensor]


def _graph_class(device: torch.device) -> Any:
    return getattr(getattr(torch, device.type), f"{device.type.upper()}Graph", None)


def why_no_graphs(device: torch.device) -> str | None:
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH} is 0"
    if _graph_class(device) is None:
        return f"torch {torch.__version__} has no graphs on {device.type}"
    problem = verification.verdicts.get((PATH, device))
    return problem and f"it failed its self-test: {problem}"


@contextlib.contextmanager
def _recording(graph: Any, options: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if gc.isenabled():  # The collector could destroy another graph, which would end this recording.
            gc.disable()
            undo.callback(gc.enable)
        with torch.inference_mode(False):  # The first recording makes tensors that all later ones write to.
            graph.capture_begin(**options)
        undo.callback(graph.capture_end)
        yield


class _Graph:
    """Has a buffer of its own for each input. All else that a step reads, it finds through the table."""

    def __init__(self, run: Run, table: StepTable, extras: Extras, sibling: "_Graph | None") -> None:
        """It shares its scratch memory with a `sibling` that replays on the same stream, and so records on the same."""
        device, runtime = table.device, getattr(torch, table.device.type)
        with torch.inference_mode(False):
            self.table = table.on_host.to(device)
            self.extras = [None if each is None else each.clone() for each in extras]
        table.on_device, table.is_recorded = self.table, True
        self.graph, self.trials_left = _graph_class(device)(), _TRIAL_STEPS
        options: dict[str, Any] = {"capture_error_mode": "thread_local"} if device.type == "cuda" else {}
        options["pool"] = sibling and sibling.graph.pool()
        self.side: Any = sibling.side if sibling else runtime.Stream(device)
        # `torch.xpu.graph` would synchronize the whole device, which has crashed after a replay.
        current, side = runtime.current_stream(device), self.side
        side.wait_stream(current)
        try:
            with runtime.device(device), runtime.stream(side):
                run(table, self.extras)  # Whatever a library sets up for a new stream is not recorded.
                side.synchronize()
                self.repacks = MergedBuffer.repacks
                with _recording(self.graph, options):
                    self.logits = run(table, self.extras)
        finally:
            current.wait_stream(side)
        if MergedBuffer.repacks != self.repacks:
            raise RuntimeError("a weight is repacked in every step")

    def replay(self, table: StepTable, extras: Extras) -> Tensor:
        for buffer, given in zip((self.table, *self.extras), (table.on_host, *extras), strict=True):
            if buffer is not None and given is not None:
                buffer.copy_(given, non_blocking=True)
        with getattr(torch, table.device.type).device(table.device):
            self.graph.replay()
        return self.logits.clone()


def _agrees(replay: Callable[[], Tensor], plain: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, bool]:
    """Returns the plain step's logits, and whether the replay before it gave the same."""
    try:
        replayed: Tensor | Exception = replay()
    except Exception as error:
        replayed = error
    logits = plain()

    def compare() -> list[tuple[Tensor, Tensor]]:
        if isinstance(replayed, Exception):
            raise replayed
        return [(replayed.nan_to_num(1, 1, 1), logits.nan_to_num(1, 1, 1))]  # A model's own overflow is no fault.

    return logits, verification.verify_again(PATH, device, compare)


class DecodeGraphs:
    """One runner's graphs, for the steps that give each sequence one token."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[Any, ...], _Graph] = {}

    def __call__(self, run: Run, new_table: Callable[[], StepTable], extras: Extras) -> tuple[Tensor, str | None]:
        """Returns the logits, and the reason if no graph serves such steps.

        A step commits nothing, so it may run several times. Until a graph is trusted, the states get the plain step's.
        """
        table = new_table()
        device, obstacle = table.device, why_no_graphs(table.device)
        if len(table.segments) > _MOST_SEQUENCES:
            obstacle = f"there are more than {_MOST_SEQUENCES} sequences"
        elif torch.is_autocast_enabled(device.type):
            obstacle = "autocast is on"
        if obstacle:
            return run(table, extras), obstacle
        stream = getattr(torch, device.type).current_stream(device)
        key = stream, len(table.segments), table.state_layouts, table.angle_layouts
        with verification.lock:  # The graph's buffers, and the weights' layouts, are this thread's meanwhile.
            if self._graphs and next(iter(self._graphs.values())).repacks != MergedBuffer.repacks:
                self._graphs.clear()
            if (graph := self._graphs.get(key)) is not None and not graph.trials_left:
                return graph.replay(table, extras), None
            if graph is not None:
                graph.trials_left -= 1
                logits, is_right = _agrees(partial(graph.replay, table, extras), partial(run, table, extras), device)
            else:
                logits = run(table, extras)  # It compiles and tests the kernels, and repacks the weights.
                if table.host_reads:
                    return logits, table.host_reads[0]
                _, is_right = _agrees(partial(self._record, key, run, new_table(), extras), lambda: logits, device)
                logits = logits if is_right else run(table, extras)
            if not is_right:
                self._graphs.clear()
            return logits, why_no_graphs(device)

    def _record(self, key: tuple[Any, ...], run: Run, table: StepTable, extras: Extras) -> Tensor:
        """Returns the new graph's first logits."""
        if len(self._graphs) >= _MOST_GRAPHS:
            self._graphs.clear()
        sibling = next((graph for other, graph in self._graphs.items() if other[0] == key[0]), None)
        self._graphs[key] = _Graph(run, table, extras, sibling)
        return self._graphs[key].replay(table, extras)
