"""A text that a scheduler continues, and the chunks in which its prompt is fed."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from .engine import Sequence
from .history import TokenHistory
from .sampler import Sampler

# The core has one attention for up to 16 tokens and another for more, and they round differently. So a prompt has the
# same bits wherever it is cut, as long as no chunk is shorter than this.
SHORTEST_EXACT_CHUNK = 17


class Opening(NamedTuple):
    """The first tokens of a prompt, which the engine cannot run because images lie among them."""

    length: int
    digest: int  # It stands for those tokens and their images, and is no token id.
    run: Callable[[Callable[[], None]], Sequence]  # It is given `Request.check_wanted`.


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampler: Sampler
    is_finished: Callable[[TokenHistory], bool]  # Asked after each new token.
    wants_logprobs: bool = False
    opening: Opening | None = None
    is_repeatable: bool = True  # Its logits may not depend on what the prefix cache holds.
    message_ends: Iterable[int] = ()  # Other prompts are likely to share the tokens before each of these.
    on_error: Callable[[Exception], None] | None = None  # With it, a request that fails is dropped and nothing raised.
    check_wanted: Callable[[], None] = lambda: None  # Work that outlasts a step calls it, and it may raise.
    tokens: list[int] = field(default_factory=list)  # The new ones so far.
    logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    finished: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)


def chunks_of(text: list[int], first: int, most: int, cuts: Iterable[int] = ()) -> deque[list[int]]:
    """Cuts the text from `first` on near each of `cuts`, and then into equal chunks of at most `most` tokens."""
    ends = [first]
    for cut in sorted(min(each, len(text) - SHORTEST_EXACT_CHUNK) for each in cuts):
        if cut - ends[-1] >= SHORTEST_EXACT_CHUNK:
            ends.append(cut)
    chunks: deque[list[int]] = deque()
    for start, end in pairwise([*ends, len(text)]):
        count = -(-(end - start) // most)
        places = [start + (end - start) * number // count for number in range(count + 1)]
        chunks.extend(text[low:high] for low, high in pairwise(places))
    return chunks
