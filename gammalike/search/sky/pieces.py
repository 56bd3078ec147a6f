"""Runs the pieces of a long job, and keeps each on disk as it finishes so that the job can go on after a break."""

import hashlib
import io
import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from gammalike.errors import InputError, PieceError
from gammalike.executor import Executor
from gammalike.progress import track
from gammalike.storage import PathLike, write_atomically

Piece = dict[str, Any]
"""Arrays, and whatever JSON can hold."""

_PREFIX = "pieces-"
_NAMED = 10
_SAVED = "The finished pieces are saved, and the same call goes on from them."


class Pieces:
    def __init__(self, executor: Executor, folder: PathLike | None, identity: Callable[[], str]) -> None:
        """Pieces are taken up again only by a job with the same `identity`, run by the same code."""
        self._executor, self._folder = executor, None
        if folder is not None:
            if Path(folder).is_file():
                raise InputError(f"resume must be a folder, but {folder} is a file.")
            key = hashlib.sha256(identity().encode() + _code()).hexdigest()[:32]
            self._folder = Path(folder) / f"{_PREFIX}{key}"

    def run[S, T](self, step: str, function: Callable[[S, T], Piece], shared: S, items: Mapping[str, T]) -> list[Piece]:
        """The results in order. The items are handed out in that order too, so put the slow ones first."""
        done = {name: piece for name in items if (piece := self._saved(step, name)) is not None}
        names, failed = [name for name in items if name not in done], {}
        outcomes = self._executor.outcomes(function, shared, [items[name] for name in names])
        try:
            for number, outcome in track(outcomes, step, len(names)):
                if isinstance(outcome, Exception):
                    failed[names[number]] = outcome
                else:
                    done[names[number]] = outcome
                    self._save(step, names[number], outcome)
        except PieceError as error:
            if self._folder and _SAVED not in str(error):
                raise PieceError(f"{error}\n{_SAVED}") from error
            raise
        if failed:
            causes = [f"{name}: {type(failed[name]).__name__}: {failed[name]}" for name in names if name in failed]
            lines = [f"{step} failed in {len(failed)} of {len(items)} pieces.", *causes[:_NAMED]]
            lines += [f"Also: {', '.join(list(failed)[_NAMED:])}"] * (len(failed) > _NAMED)
            lines += [_SAVED] * bool(self._folder)
            raise PieceError("\n".join(lines)) from next(iter(failed.values()))
        return [done[name] for name in items]

    def discard(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, step: str, name: str) -> Path:
        assert self._folder
        return self._folder / f"{hashlib.sha256(repr((step, name)).encode()).hexdigest()[:24]}.npz"

    def _save(self, step: str, name: str, piece: Piece) -> None:
        if self._folder:
            arrays: Any = {key: value for key, value in piece.items() if isinstance(value, np.ndarray)}
            text, buffer = json.dumps({key: piece[key] for key in piece.keys() - arrays}), io.BytesIO()
            np.savez_compressed(buffer, record=np.frombuffer(text.encode(), np.uint8), **arrays)
            write_atomically(self._path(step, name), buffer.getvalue(), overwrite=True)

    def _saved(self, step: str, name: str) -> Piece | None:
        if self._folder:
            # A piece that is missing or damaged is made again.
            with (
                suppress(OSError, ValueError, EOFError, KeyError, BadZipFile),
                self._path(step, name).open("rb") as file,
            ):
                arrays = dict(np.load(file))
                return json.loads(arrays.pop("record").tobytes()) | arrays
        return None


def discard_pieces(folder: Path) -> None:
    """Those of every job there, and the folder if nothing else is in it."""
    for job in folder.glob(f"{_PREFIX}*"):
        shutil.rmtree(job, ignore_errors=True)
    with suppress(OSError):
        folder.rmdir()


@cache
def _code() -> bytes:
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()
