"""One step of a language model: new token ids of several sequences go in, and logits come out."""

import sys
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from operator import add, attrgetter
from typing import NamedTuple

from torch import Tensor

from ..backends.step import Segment, Step
from ..backends.torch.runner import DecodeStep, TorchRunner
from ..errors import WeightsMoved
from ..spec import Stack
from ..state import KVState, RecurrentState

Angles = Callable[[list[int]], tuple[tuple[Tensor, Tensor], ...]]  # RoPE's cos and sin at those positions, by kind.
_ANGLES_AHEAD = 128
_LONG_STEP = 64
State = KVState | RecurrentState
_LENGTH = attrgetter("length")


class Sequence:
    """A text that is being continued. It owns the states of a stack's attentions and recurrent ops."""

    def __init__(
        self, states: Iterable[State], visible: Tensor | None = None, position: int = 0, sources: Container[State] = ()
    ) -> None:
        """Those of the states that are in `sources` hold the keys of cross attention, and take no tokens."""
        states = list(states)
        self.segment = Segment(0, tuple(each for each in states if isinstance(each, KVState)), visible=visible)
        self.segment.recurrent_states = tuple(each for each in states if isinstance(each, RecurrentState))
        self.states = [each for each in states if each not in sources]
        self._growing = [each for each in self.states if isinstance(each, KVState)]
        self.position = position  # The next token's, for RoPE.
        self.furthest_position = 0  # Angles that depend on the text's length are made for a text this long.
        self._room = self._angles_left = 0

    @property
    def length(self) -> int:
        return self._growing[0].length

    def _reserve(self, tokens: int) -> None:
        for state in self._growing:
            state.reserve(tokens)
        self._room = min(state.room for state in self._growing)

    def expect(self, tokens: int) -> None:
        """Makes room at once for a prompt that will come in chunks, so that no buffer moves between them."""
        for state in self._growing:
            if state.window is None:
                state.reserve(tokens)

    def crop(self, tokens: int) -> None:
        """Forgets the last `tokens` of the last step, such as drafts that were wrong. No state may be recurrent."""
        assert not self.segment.recurrent_states
        for state in self._growing:
            state.crop(tokens)
        self.position -= tokens
        self.segment.rotary_row -= tokens
        self._angles_left = self._angles_left and self._angles_left + tokens
        self._room += tokens
        if self.segment.tokens > _LONG_STEP:
            self.trim()

    def trim(self) -> None:
        """Gives back the room in a sliding window that only a long prompt needed."""
        for state in self._growing:
            state.trim()
        self._room = 0


class Feed(NamedTuple):
    """One sequence's new tokens."""

    sequence: Sequence
    ids: list[int]
    logits: int = 1  # How many of the last tokens get logits.
    positions: list[int] | None = None  # By default they go on from the sequence's position.


def _states_of(sequences: list[Sequence]) -> list[State]:
    return [state for each in sequences for state in each.states]


@dataclass(eq=False)
class Engine:
    """Several threads may step one engine, each with sequences of its own."""

    runner: TorchRunner
    angles: Angles
    angles_vary: bool  # The angles of a position depend on the furthest position that is asked for with it.
    weights_in_place: Callable[[], bool]
    # The layers up to the last that writes a state. They serve the steps from which no logits are wanted.
    front: TorchRunner | None = None
    position_count: int | None = None  # There are no angles for later positions.
    read_as: Mapping[int, int] = field(default_factory=dict)  # The model reads some token ids as others.

    @property
    def stack(self) -> Stack:
        return self.runner.stack

    def _as_read(self, ids: list[int]) -> list[int]:
        return [self.read_as.get(each, each) for each in ids] if self.read_as else ids

    def _make_ready(self, sequence: Sequence, tokens: int, positions: list[int] | None, separate: bool) -> None:
        if tokens > sequence._room:
            sequence._reserve(tokens)
        for state in sequence.segment.recurrent_states:
            state.reserve(tokens)
        if tokens > sequence._angles_left or positions is not None:
            self._make_angles(sequence, tokens, positions, separate)
        sequence.segment.tokens = tokens

    def _commit(self, sequences: list[Sequence], states: list[State], counts: Iterable[int]) -> None:
        """Counts the tokens of a step that has run. `counts` has the number for each of the sequences' `states`."""
        if not self.weights_in_place():
            raise WeightsMoved
        # No bytecode runs within this line, so Ctrl-C cannot leave some layers ahead of the others.
        any(map(setattr, states, repeat("length"), map(add, map(_LENGTH, states), counts)))
        for sequence in sequences:
            tokens = sequence.segment.tokens
            sequence.segment.rotary_row += tokens
            sequence.position += tokens
            sequence._room -= tokens
            sequence._angles_left -= tokens

    def step(self, feeds: Iterable[Feed], separate_angles: bool = False) -> Tensor:
        """Returns float32 [logit tokens, vocabulary] logits. After any exception, no sequence has taken a token.

        Dynamic RoPE remembers the longest text that it has seen. `separate_angles` has it forget between sequences.
        """
        sequences, ids, logit_tokens = [], list[int](), list[int]()
        for sequence, new, logits, positions in feeds:
            self._make_ready(sequence, len(new), positions, separate_angles)
            sequences.append(sequence)
            ids += new
            logit_tokens += range(len(ids) - logits, len(ids))
        runner = self.runner if logit_tokens else self.front or self.runner
        result = runner(Step([each.segment for each in sequences], ids=self._as_read(ids), logit_tokens=logit_tokens))
        counts = [each.segment.tokens for each in sequences for _ in each.states]
        self._commit(sequences, _states_of(sequences), counts)
        return result

    def _make_angles(self, sequence: Sequence, tokens: int, positions: list[int] | None, separate: bool) -> None:
        positions = positions or list(range(sequence.position, sequence.position + tokens))
        following = positions[-1] + 1
        if self.angles_vary:
            if separate:
                self.angles([0])
            ahead, sequence._angles_left = [sequence.furthest_position], tokens
        else:
            ahead = list(range(following, min(following + _ANGLES_AHEAD, self.position_count or sys.maxsize)))
            sequence._angles_left = tokens + len(ahead)
        sequence.segment.rotaries, sequence.segment.rotary_row = self.angles(positions + ahead), 0
        sequence.position = following - tokens


class DecodeBatch:
    """Gives each of the same sequences one token, step after step, with less work in Python than `Engine.step`.

    Nothing else may feed or crop those sequences while it is in use, and it is not used again after an exception.
    """

    step: DecodeStep

    def __init__(self, engine: Engine, sequences: list[Sequence]) -> None:
        self.engine, self.sequences, self._steps_left = engine, sequences, 0
        self._states = _states_of(sequences)

    def __call__(self, ids: list[int]) -> list[int] | None:
        """Leaves the logits in `step.logits`. Returns each row's best token, if the back end has found them."""
        if not self._steps_left:
            for sequence in self.sequences:
                self.engine._make_ready(sequence, 1, None, False)
            self.step = self.engine.runner.decode_step([each.segment for each in self.sequences])
            self._steps_left = min(min(each._room, each._angles_left) for each in self.sequences)
        best = self.step(self.engine._as_read(ids))
        self.engine._commit(self.sequences, self._states, repeat(1))
        self._steps_left -= 1
        return best
