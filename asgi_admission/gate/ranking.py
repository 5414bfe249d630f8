"""A set in the order of keys that can change."""

import math
from collections.abc import Iterator
from typing import Generic, TypeVar

from sortedcontainers import SortedList

T = TypeVar("T")
# Values, and last a ticket's number: it breaks ties in arrival order and makes each key unique.
Key = tuple[float, ...]


class Ranking(Generic[T]):
    __slots__ = ("_items", "_keys", "_order")

    def __init__(self) -> None:
        self._order: SortedList[Key] = SortedList()
        self._keys: dict[T, Key] = {}
        self._items: dict[Key, T] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, item: T) -> bool:
        return item in self._keys

    def __getitem__(self, position: int) -> T:
        return self._items[self._order[position]]

    def __iter__(self) -> Iterator[T]:
        return (self._items[key] for key in self._order)

    def put(self, item: T, key: Key) -> None:
        if self._keys.get(item) != key:
            self.discard(item)
            self._keys[item] = key
            self._items[key] = item
            self._order.add(key)

    def discard(self, item: T) -> None:
        key = self._keys.pop(item, None)
        if key is not None:
            del self._items[key]
            self._order.remove(key)

    def first_key(self) -> Key:
        return self._order[0]

    def key_of(self, item: T) -> Key:
        return self._keys[item]

    def key_at(self, position: int) -> Key:
        return self._order[position]

    def last_key(self) -> Key:
        return self._order[-1]

    def last_with(self, values: Key) -> T:
        """Of those whose keys begin so. There must be one."""
        return self[self._order.bisect_left((*values, math.inf)) - 1]

    def position(self, item: T) -> int:
        return self._order.bisect_left(self._keys[item])

    def after(self, key: Key) -> Iterator[T]:
        return (self._items[k] for k in self._order.irange(key, inclusive=(False, True)))
