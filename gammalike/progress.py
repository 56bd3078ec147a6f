"""Lets long computations report how far they are, without printing anything themselves."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

listener: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("listener", default=None)
"""Called with (what is being done, steps done, steps in all)."""


def track[T](items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yield `items`, telling the listener about each."""
    report = listener.get() or (lambda label, done, total: None)
    report(label, 0, total)
    for done, item in enumerate(items, start=1):
        yield item
        report(label, done, total)
