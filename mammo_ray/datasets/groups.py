"""Things that are linked in pairs, gathered into groups: the spellings of an id, or the copies of a picture."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T", int, str)


class Groups(Generic[T]):
    def __init__(self, pairs: Iterable[Sequence[T]] = ()) -> None:
        self._earlier: dict[T, T] = {}
        for a, b in pairs:
            self.join(a, b)

    def join(self, a: T, b: T) -> None:
        first, second = sorted((self.first(a), self.first(b)))
        if first != second:
            self._earlier[second] = first

    def first(self, member: T) -> T:
        """The least member of its group."""
        while (earlier := self._earlier.get(member)) is not None:
            self._earlier[member] = self._earlier.get(earlier, earlier)
            member = earlier
        return member
