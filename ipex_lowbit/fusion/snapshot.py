"""Notices when a dict's entry or an object's attribute is replaced."""

from collections.abc import Collection, Iterator
from itertools import chain, repeat
from operator import is_
from typing import Any


class Snapshot:
    """A snapshot may be checked for every layer and token, so it keeps parallel lists and no loop runs in Python."""

    def __init__(self, entries: Collection[tuple[Any, str]], attributes: Collection[tuple[Any, str]]) -> None:
        self._tables, self._keys = [table for table, _ in entries], [key for _, key in entries]
        self._owners, self._names = [owner for owner, _ in attributes], [name for _, name in attributes]
        self._found = list(self._look_up())

    def _look_up(self) -> Iterator[Any]:
        return chain(map(dict.get, self._tables, self._keys), map(getattr, self._owners, self._names, repeat(None)))

    def unchanged(self) -> bool:
        return all(map(is_, self._look_up(), self._found))
