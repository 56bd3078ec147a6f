"""What the analyses of one dataset share, within a limit on its memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

_BYTES_PER_ROW, _LEAST_BYTES, _MOST_BYTES = 1000, 40e6, 330e6
_OF_A_SERIES = 3


class Cache:
    """The least recently used entry goes first. Each is a function of its key, so no result depends on what is kept."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._kept: OrderedDict[Any, tuple[Any, int, Hashable]] = OrderedDict()
        self._spare = min(max(_BYTES_PER_ROW * rows, _LEAST_BYTES), _MOST_BYTES)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        return Cache, (self._rows,)

    def __contains__(self, key: Any) -> bool:
        return key in self._kept

    def get[T](self, key: Any, make: Callable[[], T], series: Hashable = None) -> T:
        """`make()`, or what it returned for this key a short while ago.

        Only the last few of a `series` are kept, so that the steps of one fit do not push out all else.
        """
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key][0]
        made = make()
        size = _bytes_of(made) + 1000
        with self._lock:
            if key not in self._kept:
                self._kept[key] = made, size, series
                self._spare -= size
            if series is not None:
                members = [one for one, entry in self._kept.items() if entry[2] == series]
                for early in members[:-_OF_A_SERIES]:
                    self._spare += self._kept.pop(early)[1]
            while self._spare < 0 and len(self._kept) > 1:
                self._spare += self._kept.popitem(last=False)[1][1]
        return made


def _bytes_of(entry: Any) -> int:
    return sum(map(_bytes_of, entry)) if isinstance(entry, tuple) else getattr(entry, "nbytes", 0)
