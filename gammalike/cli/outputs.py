"""A command's output folder."""

import shlex
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import gammalike as gl
from gammalike.cli.scripting import announce
from gammalike.errors import InputError
from gammalike.notebook import png_bytes
from gammalike.staging import staged


class Outputs:
    """Checks before the work that the files can be written, and afterwards writes all of them or none."""

    def __init__(self, folder: Path, names: list[str], overwrite: bool) -> None:
        self.folder, self.names = folder, names
        self._overwrite = overwrite
        existing = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
        try:
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise InputError(f"Results cannot be written to {folder}: {error.strerror}.") from None
        if blocked := [name for name in names if (folder / name).is_dir()]:
            raise InputError(f"{folder / blocked[0]} is a folder, where a result is to be written.")
        if not overwrite and (taken := [name for name in names if (folder / name).exists()]):
            raise InputError(
                f"{folder} already holds {', '.join(taken)}. Choose another folder with -o, or add --overwrite."
            )

    def save(self, *contents: Any) -> None:
        """One for each name: a result, text, the `plot` method of a picture, or a function of the file's path."""
        try:
            with staged(self.folder, overwrite=self._overwrite) as staging:
                for name, content in zip(self.names, contents, strict=True):
                    _write(staging / name, content)
        except FileExistsError as error:
            raise InputError(
                f"Another command wrote {error.filename} meanwhile, so this one's results were not saved. "
                "Give each command its own folder with -o."
            ) from None
        announce("files", [str(self.folder / name) for name in self.names])

    def __str__(self) -> str:
        return f"Wrote {', '.join(self.names)} in {self.folder}"


class SearchOutputs(Outputs):
    """Those of the commands that list sources."""

    def __init__(self, folder: Path, overwrite: bool, *, report: bool) -> None:
        names = ["sources.fits", "tsmap.fits", "tsmap.png", "sources.ecsv", "sources.reg", "sources_4fgl.fits"]
        super().__init__(folder, [*names, "report.html"], overwrite)
        self.names, self._report = self.names if report else names, report

    def save_search(self, found: Any, data: Any, config: Path | None) -> None:
        from gammalike.storage import write_table

        notes = {"Command": shlex.join(["gammalike", *sys.argv[1:]])}
        notes |= {"Configuration": config.read_text(encoding="utf-8-sig", errors="replace")} if config else {}
        tables = (partial(write_table, found.table), partial(gl.write_regions, found), partial(gl.write_4fgl, found))
        self.save(found, found.ts_map, found.plot, *tables, *[gl.Report(found, data, notes=notes).write] * self._report)
        if not self._report:
            # It would describe the results that have just been replaced.
            (self.folder / "report.html").unlink(missing_ok=True)


def _write(path: Path, content: Any) -> None:
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    elif path.suffix == ".png":
        path.write_bytes(png_bytes(content))
    elif callable(content):
        content(path)
    else:
        content.write(path)
        announce(path.stem, content)
