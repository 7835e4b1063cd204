"""Keeps the ranks of a sharded model in step while it generates. Rank 0 chooses each token, and any rank may stop."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from ...backends.ranks import RankGroup
from ...errors import AnotherRankFallsBack, Unsupported
from ...fusion.sharded_layer import too_late
from .logits import LogitsSource

Result = TypeVar("Result")
RANKS = "_low_bit_ranks"  # A sharded model keeps its `RankGroup` here, which spares each call a search.
_SETTINGS = ("do_sample", "num_beams", "prompt_lookup_num_tokens", "prefill_chunk_size", "use_cache")


def _take_random_state_of_first(ranks: RankGroup, device: torch.device) -> None:
    torch.set_rng_state(ranks.first_tensor(torch.get_rng_state()))
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.set_rng_state(ranks.first_tensor(module.get_rng_state(device)), device)


@contextlib.contextmanager
def one_random_state(ranks: RankGroup, device: torch.device) -> Iterator[None]:
    """Has every rank draw rank 0's random numbers, even in a loop that is not ours. The others get theirs back."""
    devices = [] if device.type == "cpu" else [device]
    with ranks.together(), torch.random.fork_rng(devices, enabled=ranks.rank > 0, device_type=device.type):
        ranks.poll("the start of generate()")
        _take_random_state_of_first(ranks, device)
        yield


def on_all_ranks(
    ranks: RankGroup, topic: str, facts: object, prepare: Callable[[], Result], work_of: Callable[[Result], object]
) -> Result:
    """Prepares a fast path. If that raises `Unsupported` on any rank, it does on all."""
    try:
        prepared = prepare()
    except Unsupported:
        ranks.poll(topic, facts, is_ready=False)
        raise
    if (unready := ranks.poll(topic, facts, work=work_of(prepared))) is not None:
        raise AnotherRankFallsBack(unready)
    return prepared


def prompt_work(source: LogitsSource) -> object:
    return source.engine_takes_prompt, source.prompt_tokens, source.positions


def facts_of_call(ids: Tensor, mode: Any, config: Any, arguments: dict[str, Any]) -> object:
    mask = arguments.get("attention_mask")
    listed = mask.tolist() if isinstance(mask, Tensor) and mask.ndim == 2 else None
    return ids.tolist(), listed, mode.value, [getattr(config, name) for name in _SETTINGS]


class ShardedLogitsSource(LogitsSource):
    """The engine takes a step only if it can on every rank."""

    _agreed: Unsupported | None = None  # All ranks know of this reason to leave the engine.

    def _follow_changes(self, drafts: int) -> bool:
        assert self.ranks is not None
        follow = partial(super()._follow_changes, drafts)
        try:
            return on_all_ranks(self.ranks, "the tokens of generate()", (self.history.latest, drafts), follow, bool)
        except Unsupported as agreed:
            self._agreed = agreed
            raise

    def _stock_step(self, why: Unsupported | None, tokens: int, drafts: list[int]) -> Tensor:
        if why is not None and why is not self._agreed:
            raise too_late(why) from why
        return super()._stock_step(why, tokens, drafts)


class _StopTogether(StoppingCriteriaList):
    ranks: RankGroup

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        stops = super().__call__(input_ids, scores, **kwargs)
        self.ranks.poll("the tokens of generate()", input_ids[:, -1].tolist())
        return torch.tensor(self.ranks.any(stops.tolist()), device=stops.device)


def shared_callbacks(ranks: RankGroup, processors: Any, criteria: Any) -> tuple[Any, Any]:
    """Returns processors and criteria under which transformers' own loops choose alike on every rank."""

    def scores_of_first(input_ids: Tensor, scores: Tensor) -> Tensor:
        ranks.poll("the scores of generate()", (scores.shape, scores.dtype))
        _take_random_state_of_first(ranks, scores.device)
        return ranks.first_tensor(scores)

    together = _StopTogether(criteria)
    together.ranks = ranks
    return LogitsProcessorList([*processors, scores_of_first]), together
