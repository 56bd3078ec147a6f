"""Compiled kernels and the threads that run them."""

import logging
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import event
from threadpoolctl import ThreadpoolController

from gammalike.errors import InputError
from gammalike.progress import track

log = logging.getLogger("gammalike")

_THREAD_NAME = "gammalike-worker"
_alone = ContextVar("alone", default=False)

# Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "arcp", "nsz"}}


@cache
def _kernel_checksum() -> int:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return zlib.crc32(b"".join(source for source in sources if b"@kernel" in source or b"@inner" in source))


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls or that allocates arrays. The result is cached on disk."""
    # numba watches only a kernel's own file, so after an update it would keep old helpers from other files.
    function.__qualname__ += f"_{_kernel_checksum():08x}"
    compiled = numba.njit(_nrt=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    # In a container there may be no folder to write to, and each run then compiles afresh.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(F, compiled)


def called[F: Callable[..., Any]](function: F, *, inline: bool = False) -> F:
    """Compile a helper that only kernels call and that allocates nothing.

    It skips reference counting, which would otherwise cost more than most helpers do.
    """
    options = {"_nrt": False, "forceinline": inline, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(**options, **_OPTIONS)(function))


def inner[F: Callable[..., Any]](function: F) -> F:
    """As `called`, for a small helper that is to be part of its caller's loop."""
    return called(function, inline=True)


class _CompileNotice(event.Listener):
    """Explains the pause when a kernel is not in the cache yet."""

    announced = False

    def on_start(self, started: event.Event) -> None:
        if not self.announced and started.data["dispatcher"].py_func.__module__.startswith("gammalike."):
            self.announced = True
            log.info("Compiling the numerical kernels for this machine. This happens once per installation.")

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())


def thread_count() -> int:
    """`GAMMALIKE_THREADS`, or else the number of cores that this process may use."""
    setting = "1" if _alone.get() else os.environ.get("GAMMALIKE_THREADS")
    if not setting:
        return int(numba.config.NUMBA_NUM_THREADS)
    if not setting.isdecimal() or int(setting) < 1:
        raise InputError(f"GAMMALIKE_THREADS must be a positive whole number, not {setting!r}.")
    return int(setting)


@contextmanager
def one_thread() -> Iterator[None]:
    """For a task that has been given one core."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    # Keyed on the process, because a forked child inherits the pool but not its threads.
    return ThreadPoolExecutor(threads, thread_name_prefix=_THREAD_NAME)


def thread_map[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, in order, on the shared threads. Called from one of them, it stays on that thread."""
    work = list(items)
    if thread_count() == 1 or len(work) < 2 or threading.current_thread().name.startswith(_THREAD_NAME):
        return map(function, work)
    return _pool(thread_count(), os.getpid()).map(function, work)


def tracked_map[T, R](function: Callable[[T], R], items: Sequence[T], label: str) -> list[R]:
    """As `thread_map`, with reports of progress. The first item runs alone, since it makes what the others share."""

    def results() -> Iterator[R]:
        yield from map(function, items[:1])
        yield from thread_map(function, items[1:])

    return list(track(results(), label, len(items)))


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def serial_blas[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Keep BLAS to one thread: its idle threads spin on our cores, and its sums depend on their number."""

    @wraps(function)
    def limited(*args: P.args, **kwargs: P.kwargs) -> R:
        with _libraries().limit(limits=1, user_api="blas"):
            return function(*args, **kwargs)

    return limited
