"""A command's output folder."""

import tempfile
from pathlib import Path
from typing import Any

from gammalike.errors import InputError


class Outputs:
    """Checks before the work that the files can be written, and afterwards writes all of them or none."""

    def __init__(self, folder: Path, names: list[str], overwrite: bool) -> None:
        self.folder, self.names = folder, names
        existing = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
        try:
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise InputError(f"Results cannot be written to {folder}: {error.strerror}.") from None
        if not overwrite and (taken := [name for name in names if (folder / name).exists()]):
            raise InputError(
                f"{folder} already holds {', '.join(taken)}. Choose another folder with -o, or add --overwrite."
            )

    def save(self, *contents: Any) -> None:
        """One for each name: a result, a `plot` method, or text."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".partial-") as staging:
            for name, content in zip(self.names, contents, strict=True):
                _write(Path(staging, name), content)
            for name in self.names:
                Path(staging, name).replace(self.folder / name)

    def __str__(self) -> str:
        return f"Wrote {', '.join(self.names)} in {self.folder}"


def _write(path: Path, content: Any) -> None:
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    elif path.suffix == ".png":
        from matplotlib.figure import Figure

        figure = Figure()
        content(figure)
        figure.savefig(path, dpi=120, pil_kwargs={"compress_level": 3})
    else:
        content.write(path)
