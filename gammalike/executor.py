"""One way to run independent pieces of work: on threads, on local processes, or on a Dask cluster."""

import logging
import os
import pickle
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, as_completed
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any
from uuid import uuid4

from gammalike.errors import InputError, PieceError
from gammalike.parallel import one_thread, serial_blas, thread_count, thread_map

log = logging.getLogger("gammalike")

MOST_WORKERS = 1024
_FRUITLESS_ROUNDS = 3
_CONNECT_SECONDS = 10


class Executor(ABC):
    """Calls `function(shared, item)` for each item. `shared` reaches each worker once."""

    at_once = 32

    @abstractmethod
    def outcomes[S, T, R](
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T]
    ) -> Iterator[tuple[int, Any]]:
        """Each item's number with its result or its exception, as they finish."""

    def map[S, T, R](self, function: Callable[[S, T], R], shared: S, items: Iterable[T]) -> Iterator[R]:
        """The results in order. Only a few items are drawn ahead, so they may be a long stream."""
        stream = iter(items)
        while some := list(islice(stream, self.at_once)):
            done: dict[int, Any] = {}
            outcomes = self.outcomes(function, shared, some)
            for number in range(len(some)):
                while number not in done:
                    done.update([next(outcomes)])
                if isinstance(done[number], Exception):
                    raise done[number]
                yield done.pop(number)


class Threads(Executor):
    """For work that is mostly compiled kernels."""

    def outcomes[S, T, R](
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T]
    ) -> Iterator[tuple[int, Any]]:
        return enumerate(thread_map(partial(_attempt, function, shared), items))


class InLine(Executor):
    """For a function that spreads its own work over the cores."""

    at_once = 1

    def outcomes[S, T, R](
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T]
    ) -> Iterator[tuple[int, Any]]:
        return enumerate(function(shared, item) for item in items)


THREADS, IN_LINE = Threads(), InLine()


class OneCore(Executor):
    def outcomes[S, T, R](
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T]
    ) -> Iterator[tuple[int, Any]]:
        return enumerate(_alone(function, shared, item) for item in items)


class _Remote(Executor):
    """What a lost worker leaves undone is handed out again."""

    at_once = 512
    _shipped: tuple[Any, Any] | None = None

    @abstractmethod
    def _ship(self, shared: Any) -> Any: ...

    @abstractmethod
    def _submit(self, function: Callable, handle: Any, items: list) -> list[Future]: ...

    def outcomes[S, T, R](
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T]
    ) -> Iterator[tuple[int, Any]]:
        waiting, fruitless = list(range(len(items))), 0
        while waiting:
            if self._shipped is None or self._shipped[0] is not shared:
                self._shipped = shared, self._ship(shared)
            # After a round with no result, one item at a time shows which of them kills its worker.
            tried, lost = waiting[:1] if fruitless else waiting, {}
            futures = dict(zip(self._submit(function, self._shipped[1], [items[i] for i in tried]), tried, strict=True))
            try:
                for future in as_completed(futures):
                    if error := CancelledError() if future.cancelled() else future.exception():
                        lost[futures.pop(future)] = error
                    else:
                        yield futures.pop(future), future.result()
            finally:
                for future in futures:
                    future.cancel()
            waiting, fruitless = sorted(lost) + waiting[len(tried) :], (fruitless + 1) * (len(lost) == len(tried))
            if lost:
                self._shipped = None
            if fruitless == _FRUITLESS_ROUNDS:
                cause = type(lost[waiting[0]]).__name__
                yield (
                    waiting.pop(0),
                    RuntimeError(f"its worker was lost each time ({cause}), perhaps for want of memory"),
                )
                fruitless = 0


class Processes(_Remote):
    """For work that is mostly Python. Unlike those of multiprocessing, they do not run the user's script again."""

    def __init__(self, workers: int, folder: Path) -> None:
        self._workers, self._folder = workers, folder

    def _ship(self, shared: Any) -> Path:
        if self._shipped:
            self._shipped[1].unlink()
        path = self._folder / uuid4().hex
        path.write_bytes(pickle.dumps(shared))
        return path

    def _submit(self, function: Callable, handle: Any, items: list) -> list[Future]:
        from loky import get_reusable_executor

        # A worker's caches fill as it goes, which loky would take for a leak.
        pool = get_reusable_executor(
            self._workers, initializer=_follow_parent, initargs=(os.getpid(),), env={"LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"}
        )
        return [_submitted(pool, _alone_from_file, function, handle, item) for item in items]


class Cluster(_Remote):
    def __init__(self, client: Any) -> None:
        self._client = client

    def _ship(self, shared: Any) -> Any:
        try:
            if not self._client.nthreads():
                # A batch queue may take any time to start the first.
                log.warning("The Dask scheduler has no worker. Waiting for one.")
                self._client.wait_for_workers(1)
            return self._client.scatter([_Whole(shared)], broadcast=True, hash=False)[0]
        except (OSError, RuntimeError, AttributeError) as error:
            raise PieceError(f"The Dask cluster was lost: {error}") from error

    def _submit(self, function: Callable, handle: Any, items: list) -> list[Future]:
        pool = self._client.get_executor(pure=False)
        return [_submitted(pool, _alone_unwrapped, _Whole(function), handle, _Whole(item)) for item in items]


class _Whole:
    """Keeps Dask from taking tuples and lists apart."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _submitted(pool: Any, *call: Any) -> Future:
    try:
        return pool.submit(*call)
    except (OSError, RuntimeError, CancelledError) as error:
        # The pool, or the shared data, was lost a moment ago.
        failed: Future = Future()
        failed.set_exception(error)
        return failed


def _attempt(function: Callable, shared: Any, item: Any) -> Any:
    try:
        return function(shared, item)
    except Exception as error:  # noqa: BLE001  (the caller reports it, once the other pieces are safe)
        return error


def _follow_parent(parent: int) -> None:
    """A worker would outlive a parent that is killed outright, which may happen before the worker has started."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@serial_blas
def _alone(function: Callable, shared: Any, item: Any) -> Any:
    with one_thread():
        return _attempt(function, shared, item)


def _alone_unwrapped(*wrapped: _Whole) -> Any:
    return _alone(*(one.value for one in wrapped))


def _alone_from_file(function: Callable, path: Path, item: Any) -> Any:
    return _alone(function, _loaded(path), item)


@lru_cache(maxsize=1)
def _loaded(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


@contextmanager
def executor_for(scheduler: Any, local: Executor | None = None, *, workers: int | None = None) -> Iterator[Executor]:
    """A Dask scheduler's address or `Client`; or else the `local` executor, by default so many processes."""
    if workers is not None and not (isinstance(workers, Integral) and 1 <= workers <= MOST_WORKERS):
        raise InputError(f"workers must be a whole number from 1 to {MOST_WORKERS}, not {workers!r}.")
    with ExitStack() as stack:
        if scheduler is not None:
            if workers is not None:
                raise InputError("Give scheduler or workers, not both: a cluster has its own workers.")
            yield Cluster(
                stack.enter_context(_connected(scheduler)) if isinstance(scheduler, str) else _client(scheduler)
            )
        elif local:
            yield local
        elif (workers := int(workers or thread_count())) == 1:
            yield OneCore()
        else:
            yield Processes(workers, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gammalike-"))))


def _client(given: Any) -> Any:
    if not hasattr(given, "get_executor"):
        raise InputError(f"scheduler must be an address or a dask.distributed Client, not a {type(given).__name__}.")
    return given


def _connected(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError('A scheduler needs Dask. Install it with: pip install "gammalike[dask]"') from None
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address!r}: {error}") from None
