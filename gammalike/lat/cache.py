"""Keeps prepared components on disk, under a key made from everything that they depend on."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from platformdirs import user_cache_path

from gammalike.errors import InputError
from gammalike.likelihood.component import Component
from gammalike.likelihood.component_hdus import Components
from gammalike.storage import Saved, read_saved, write_atomically

log = logging.getLogger("gammalike")

MOST_BYTES = 2e9
_PREFIX = "prepared-"


@dataclass
class _Prepared(Saved, kind="prepared"):
    components: Components

    extensions: ClassVar = {"components": ""}


def cached(settings: str, files: Iterable[Path], make: Callable[[], list[Component]]) -> list[Component]:
    """`make()`, or what it gave before for the same settings, files and code."""
    folder = Path(os.environ.get("GAMMALIKE_CACHE") or user_cache_path("gammalike") / "prepared").expanduser()
    files = [*files, *sorted(Path(__file__).parent.parent.rglob("*.py"))]
    entry = folder / f"{_PREFIX}{(key := _key(settings, files))}.fits"
    notes = entry.with_suffix(".txt")
    with suppress(InputError, OSError):
        found = read_saved(entry).components
        for warning in notes.read_text(encoding="utf-8").splitlines() if notes.exists() else ():
            log.warning("%s", warning)
        entry.touch()
        return list(found)
    # A warning about the data holds as well when they come from the cache.
    warnings: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            warnings.append(record.getMessage())
        return True

    log.addFilter(note)
    try:
        components = make()
    finally:
        log.removeFilter(note)
    try:
        # A file that changed meanwhile may have been read in either state.
        if _key(settings, files) == key:
            if warnings:
                write_atomically(notes, "\n".join(warnings).encode(errors="replace"), overwrite=True)
            _Prepared(tuple(components)).write(entry, overwrite=True)
            _evict(folder)
    except OSError as error:
        log.info("The prepared data could not be kept in %s: %s.", folder, error.strerror)
    return components


def _key(settings: str, files: list[Path]) -> str:
    def stamp(path: Path) -> tuple:
        with suppress(OSError):
            # The change time moves even when a copy restores the time of modification.
            return path.resolve(), (state := path.stat()).st_size, state.st_mtime_ns, state.st_ctime_ns
        return (path,)

    return hashlib.sha256(repr([settings, *map(stamp, files)]).encode(errors="replace")).hexdigest()[:40]


def _evict(folder: Path) -> None:
    total = 0
    entries = sorted(
        ((path.stat(), path) for path in folder.glob(f"{_PREFIX}*.fits")), key=lambda pair: -pair[0].st_mtime
    )
    for number, (state, path) in enumerate(entries):
        if (total := total + state.st_size) > MOST_BYTES and number:
            path.unlink(missing_ok=True)
            path.with_suffix(".txt").unlink(missing_ok=True)
