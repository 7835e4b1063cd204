"""The processes that run one sharded model, on `torch.distributed`.

Sums and polls have process groups of their own, and all polls have one size. So ranks that are out of step may wait for
each other until one gives up, but never add up numbers that do not belong together.
"""

import contextlib
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import RankError, Unsupported

TIMEOUT = timedelta(minutes=10)  # A rank waits this long for one that is alive and silent.
FAILURE_TIMEOUT = timedelta(seconds=5)  # A rank that has failed waits this long to tell the others.
_FAILED = "a failure"


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


class Estimate(NamedTuple):
    """A number in which the ranks may differ by their rounding."""

    value: float = 0
    tolerance: float = 0


_NO_ESTIMATE = Estimate()


class _Answer(NamedTuple):
    topic: float
    facts: float = 0
    is_ready: float = 0
    work: float = 0
    estimate: float = 0
    tolerance: float = 0


class RankGroup:
    """All processes of `torch.distributed`."""

    _latest: ClassVar["RankGroup | None"] = None

    @classmethod
    def join(cls, device: torch.device) -> "RankGroup":
        """Waits for all ranks. Their models share one group, since each connection costs threads."""
        latest = cls._latest
        is_lost = latest is None or not latest._groups or latest._world() is not dist.group.WORLD
        try:
            # The default group's timeout is the one that allows for a rank that takes longer to load.
            dist.all_reduce(lost := torch.tensor([float(is_lost)], device=device))
        except RuntimeError as error:
            raise RankError(f"Another rank has died or failed during the load: {error}") from error
        if lost.item() or latest is None:
            latest = cls._latest = cls(device)
        return latest

    def __init__(self, device: torch.device) -> None:
        self.rank, self.size, self._world = dist.get_rank(), dist.get_world_size(), weakref.ref(dist.group.WORLD)
        self._groups = {name: dist.new_group(timeout=TIMEOUT, backend="gloo") for name in ("polls", "host")}
        if device.type != "cpu":
            self._groups["device"] = dist.new_group(timeout=TIMEOUT)
        self._lock, self._depth = threading.RLock(), 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "RankGroup":
        return self

    def __reduce__(self) -> Any:
        raise ValueError("A sharded model cannot be pickled, since this process holds only a part of its weights.")

    def sum(self, tensor: Tensor) -> None:
        self._all_reduce("host" if tensor.is_cpu else "device", tensor, TIMEOUT)

    def _all_reduce(self, name: str, tensor: Tensor, timeout: timedelta) -> None:
        if not self._groups:
            raise RankError("The ranks have lost each other in an earlier error. Load the model again on all of them.")
        options = dist.AllreduceOptions()
        options.timeout = timeout
        try:
            self._groups[name].allreduce([tensor], options).wait()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
        else:
            return
        self._close()
        raise RankError(f"Another rank has died, failed or stopped answering rank {self.rank}: {cause}")

    def _close(self) -> None:
        """Drops the connections, which wakes every rank that waits on them with an error."""
        while self._groups:
            with contextlib.suppress(RuntimeError, ValueError, AssertionError):  # The caller may have destroyed them.
                dist.destroy_process_group(self._groups.popitem()[1])

    def first_tensor(self, tensor: Tensor) -> Tensor:
        """Returns a copy of rank 0's tensor."""
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        self.sum(total.zero_() if self.rank else total)
        return total

    def first(self, numbers: Sequence[int]) -> list[int]:
        """Returns rank 0's numbers."""
        return self.first_tensor(torch.tensor(numbers, dtype=torch.int64, device="cpu")).tolist()

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """Returns for each flag whether any rank has it set."""
        self.sum(counts := torch.tensor(flags, dtype=torch.int64, device="cpu"))
        return counts.bool().tolist()

    def _answers(self, own: _Answer, timeout: timedelta) -> list[_Answer]:
        table = torch.zeros(self.size, len(own), dtype=torch.float64, device="cpu")
        table.numpy()[self.rank] = own
        self._all_reduce("polls", table, timeout)
        return [_Answer(*row) for row in table.tolist()]

    def poll(
        self,
        topic: str,
        facts: object = None,
        is_ready: bool = True,
        work: object = None,
        estimate: Estimate = _NO_ESTIMATE,
    ) -> int | None:
        """Returns the first rank that is not ready for the fast path, or None if all are.

        All ranks raise unless they agree in the `topic`, the `facts`, the `estimate` and, if all are ready, the `work`.
        """
        own = _Answer(_checksum(topic), _checksum(facts), is_ready, _checksum(work), *estimate)
        first, *_ = answers = self._answers(own, TIMEOUT)
        unready = next((rank for rank, each in enumerate(answers) if not each.is_ready), None)
        for rank, each in enumerate(answers):
            if each.topic == _checksum(_FAILED):
                raise RankError(f"Rank {rank} has failed with an error of its own.")
        for rank, each in enumerate(answers):
            if each.topic != first.topic:
                raise RankError(f"Ranks 0 and {rank} are not making the same call. Rank {self.rank} is at {topic}.")
            is_apart = abs(each.estimate - first.estimate) > max(each.tolerance, first.tolerance)
            if each.facts != first.facts or is_apart or (unready is None and each.work != first.work):
                raise RankError(f"Ranks 0 and {rank} differ in {topic}. Every rank must be given the same.")
        return unready

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Surrounds a call that all ranks make. If it fails on this rank, it ends with an error on the others too."""
        if not self._lock.acquire(blocking=False):
            raise RuntimeError("Sharded models serve one thread at a time, and another thread is running one.")
        self._depth += 1
        try:
            yield
        except (RankError, Unsupported):  # All ranks know of these.
            raise
        except BaseException:
            if self._depth == 1:
                with contextlib.suppress(RankError):
                    self._answers(_Answer(_checksum(_FAILED)), FAILURE_TIMEOUT)
            raise
        finally:
            self._depth -= 1
            self._lock.release()
