"""Where the files that a configuration or a model names are looked for."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gammalike.errors import InputError
from gammalike.lat.resources import fermitools_diffuse, public_file, resource, stand_in

_LONGEST_NAME = 255
_VARIABLE = re.compile(r"\$\((\w+)\)|\$\{(\w+)\}|\$(\w+)")


def expand(text: str) -> Path:
    """With `~`, `$VAR`, `${VAR}` and `$(VAR)` replaced."""
    # fermipy sets this variable itself, to a folder that is searched anyway.
    known = {"FERMIPY_WORKDIR": "."} | dict(os.environ)

    def variable(match: re.Match[str]) -> str:
        if (name := match[1] or match[2] or match[3]) not in known:
            raise InputError(f"the environment variable {name} is not set. Set it, or write the path in full")
        return known[name]

    path = Path(os.path.expanduser(_VARIABLE.sub(variable, text)))  # noqa: PTH111  (pathlib's raises for an unknown user)
    if "\0" in text or any(len(part.encode(errors="replace")) > _LONGEST_NAME for part in path.parts):
        raise InputError(f"{text!r:.60} cannot be the name of a file")
    return path


def is_file(path: Path) -> bool:
    """Unlike pathlib's, it does not raise for a name that is too long."""
    return os.path.isfile(path)  # noqa: PTH113


class Places(NamedTuple):
    folders: tuple[Path, ...]
    """What a relative path may be relative to, best first."""
    shelves: tuple[Path, ...] = ()
    """Folders of templates and diffuse models, in which a file's bare name is enough."""

    def starting_at(self, *folders: Path) -> Places:
        return self._replace(folders=(*folders, *self.folders))

    def below(self, texts: Iterable[str]) -> tuple[Path, ...]:
        """The folders that these texts may mean. They are only searched, so an unset variable does no harm."""
        found: list[Path] = []
        for text in texts:
            path = Path(text)
            with suppress(InputError):
                path = expand(text)
            found += [folder / path for folder in self.folders]
        return tuple(dict.fromkeys(found))

    def find(self, text: str) -> Path:
        """The first that exists, or else where it was looked for first."""
        paths = [folder / expand(text) for folder in self.folders]
        return next(filter(is_file, paths), paths[0])

    def locate(self, text: str) -> Path:
        """A model's file: where the text says, on a shelf, or the public file of that name.

        So the paths in a model that was written for another machine still lead to the standard files.
        """
        name, unset = Path(text).name, None
        try:
            path = self.find(text)
        except InputError as error:
            path, unset = Path(text), InputError(f"{text:.300}: {error}.")
        shelves = [*self.shelves, *(shelf / "Templates" for shelf in self.shelves), *fermitools_diffuse()]
        if found := next(filter(is_file, [path, *(shelf / name for shelf in shelves)]), None):
            return found
        if public := public_file(text):
            return resource(public)
        if advice := stand_in(name):
            raise InputError(f"{text:.300} does not exist, and gammalike cannot download it. {advice}")
        if unset:
            raise unset
        return path
