"""Puts files in place only once they are whole."""

import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = ".gammalike-partial-"
_ABANDONED_SECONDS = 86_400


@contextmanager
def staged(folder: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """A scratch folder, whose files move into `folder` if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    # What a killed run left behind. Anything newer may belong to a run that is still going.
    for old in folder.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(old)
    # It is named before it is made, so that a signal at any moment leaves nothing.
    staging = folder / f"{_PREFIX}{uuid.uuid4().hex}"
    try:
        staging.mkdir(mode=0o700)
        yield staging
        files = sorted(staging.iterdir())
        if not overwrite:
            _claim([folder / file.name for file in files])
        for file in files:
            file.replace(folder / file.name)
    except OSError as error:
        if error.errno is None or (error.filename is not None and _PREFIX not in str(error.filename)):
            raise
        # A full disk names no file, or a scratch one that the user never asked for.
        raise OSError(error.errno, error.strerror, str(folder)) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _claim(paths: list[Path]) -> None:
    """Create all of them empty, or none if one exists. Of two runs that do so at once, only one succeeds."""
    with ExitStack() as undo:
        for path in paths:
            path.touch(exist_ok=False)
            undo.callback(path.unlink)
        undo.pop_all()
