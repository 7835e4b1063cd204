"""Keeps the states of earlier texts, so that a prompt which begins like one of them need not be run again."""

from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import NamedTuple

from torch import Tensor

from .engine import Sequence

MAX_TEXTS = 64


@dataclass(eq=False)
class _Node:
    """A run of tokens that follows those of its parent."""

    parent: "_Node | None"
    key: list[int]
    end: int
    rows: list[list[Tensor]]  # For each attention, these tokens' keys and values. A window's are all kept too.
    is_exact: bool
    position_shift: int  # After an image, a token's position may differ from its place in the text.
    snapshots: list[Tensor] | None = None  # The recurrent states after the last token.
    children: dict[int, "_Node"] = field(default_factory=dict)  # By their first tokens.
    last_use: int = 0

    @property
    def start(self) -> int:
        return self.end - len(self.key)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for group in (*self.rows, self.snapshots or ()) for each in group)


class Match(NamedTuple):
    path: list[_Node]
    length: int  # This many tokens can be restored.
    shared: int  # An earlier text had this many in common, though its recurrent state there may not have been kept.

    @property
    def is_exact(self) -> bool:
        return all(node.is_exact for node in self.path)


class PrefixCache:
    """A tree in which texts share their common beginnings. A text's key has one number for each of its tokens.

    Tokens are exact if their states have the very bits that running a long prompt gives. Decoding rounds otherwise.
    """

    def __init__(self, budget: int, is_recurrent: bool) -> None:
        self.budget, self.is_recurrent, self.nbytes = budget, is_recurrent, 0
        self._root = _Node(None, [], 0, [], True, 0)
        self._leaves: set[_Node] = set()
        self._clock = count(1)

    def _walk(self, key: list[int], most: int, only_exact: bool) -> tuple[list[_Node], int]:
        """The nodes that the first `most` tokens pass through, and how many tokens agree. The last may agree partly."""
        node, path, shared = self._root, [], 0
        while shared == node.end < most and (child := node.children.get(key[shared])):
            if only_exact and not child.is_exact:
                break
            path.append(node := child)
            own = key[shared : min(node.end, most)]
            shared += len(own) if own == node.key else next(compress(count(), map(ne, own, node.key)), len(own))
        return path, shared

    def find(self, key: list[int], most: int, only_exact: bool) -> Match:
        path, shared = self._walk(key, most, only_exact)
        if not self.is_recurrent:
            return Match(path, shared, shared)
        while path and (path[-1].end > shared or path[-1].snapshots is None):
            path.pop()
        return Match(path, path[-1].end if path else 0, shared)

    def restore(self, match: Match, sequence: Sequence, room: int) -> None:
        """Copies a match into a new sequence, whose growing states get room for that many more tokens."""
        path, length, _ = match
        for number, state in enumerate(sequence.segment.states):
            state.fill([node.rows[number] for node in path], length, 0 if state.window else room)
        for recurrent, numbers in zip(sequence.segment.recurrent_states, path[-1].snapshots or (), strict=True):
            recurrent.fill(numbers, length)
        sequence.position = length + path[-1].position_shift
        self._use(path)

    def store(self, key: list[int], sequence: Sequence, first: int, is_exact: bool) -> None:
        """Keeps the sequence's tokens from `first` on, if those before are still here and the text fits the budget."""
        end, segment = sequence.length, sequence.segment
        path, shared = self._walk(key, end, is_exact)
        added = (end - shared) * sum(state.token_bytes for state in segment.states)
        added += sum(state.snapshots[0].nbytes for state in segment.recurrent_states)
        if shared < first or added + sum(node.nbytes for node in path) > self.budget:
            return
        if not all(state.has_rows_from(shared) for state in segment.states):
            return
        if path and shared < path[-1].end and (shared < end or self.is_recurrent):
            path[-1] = self._split(path[-1], shared)
        self._use(path)
        self._make_room(added, path)
        if shared < end:
            parent = path[-1] if path else self._root
            rows = [[each.clone() for each in state.rows(shared, end)] for state in segment.states]
            if rounded_otherwise := parent.children.get(key[shared]):
                self._drop(rounded_otherwise)
            path.append(node := _Node(parent, key[shared:end], end, rows, is_exact, sequence.position - end))
            parent.children[key[shared]], self.nbytes = node, self.nbytes + node.nbytes
            self._leaves.discard(parent)
            self._leaves.add(node)
            self._use(path)
        if self.is_recurrent and (node := path[-1]).snapshots is None and (is_exact or not node.is_exact):
            node.snapshots = [state.snapshots[state.current].clone() for state in segment.recurrent_states]
            self.nbytes += sum(each.nbytes for each in node.snapshots)

    def _use(self, path: list[_Node]) -> None:
        now = next(self._clock)
        for node in path:
            node.last_use = now

    def _split(self, node: _Node, end: int) -> _Node:
        """Returns a new parent of the node, which has its tokens before `end`. Each half gets memory of its own."""
        assert node.parent is not None
        cut = end - node.start
        front = [[each[:, :cut].clone() for each in pair] for pair in node.rows]
        back = [[each[:, cut:].clone() for each in pair] for pair in node.rows]
        parent = _Node(node.parent, node.key[:cut], end, front, node.is_exact, node.position_shift)
        node.parent.children[node.key[0]], parent.children[node.key[cut]] = parent, node
        node.parent, node.key, node.rows = parent, node.key[cut:], back
        return parent

    def _make_room(self, nbytes: int, spared: list[_Node]) -> None:
        """Drops the ends of the texts that were used longest ago. Many short texts do not push out a long one."""
        while leaves := sorted(self._leaves.difference(spared), key=lambda node: node.last_use):
            if self.nbytes + nbytes > self.budget:
                self._drop(leaves[0])
            elif len(leaves) >= MAX_TEXTS:
                self._drop(min(leaves[: MAX_TEXTS // 2], key=lambda node: node.end))
            else:
                return

    def _drop(self, top: _Node) -> None:
        assert top.parent is not None
        del top.parent.children[top.key[0]]
        if not top.parent.children and top.parent is not self._root:
            self._leaves.add(top.parent)
        below = [top]
        while below:
            node = below.pop()
            below += node.children.values()
            self._leaves.discard(node)
            self.nbytes -= node.nbytes
            node.parent = None  # Without the cycle its memory is freed at once.
