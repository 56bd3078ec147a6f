"""Where the public LAT files are kept on this machine. `fetch` puts them there."""

import json
import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from gammalike.errors import InputError

COARSE_MODEL = "diffuse/gll_iem_v07_coarse.fits"
"""It is made from an archive, not downloaded itself."""
_LONGEST_NAME = 255
_VARIABLE = re.compile(r"\$\((\w+)\)|\$\{(\w+)\}|\$(\w+)")


class Resource(NamedTuple):
    url: str
    size: int
    sha256: str


@cache
def registry() -> dict[str, Resource]:
    """By their paths in the data folder."""
    origins = json.loads(Path(__file__).with_name("resources.json").read_bytes())
    return {
        name: Resource(f"{base}/{rest}", size, sha256)
        for base, files in origins.items()
        for name, (rest, size, sha256) in files.items()
    }


def data_folder() -> Path:
    """Where `fetch` puts the public files and the examples."""
    return Path(os.environ.get("GAMMALIKE_DATA") or user_cache_path("gammalike") / "data").expanduser().absolute()


def resource(name: str, *folders: Path) -> Path:
    """A file of the data folder's layout, from `folders`, from a Fermitools installation, or from that folder."""
    places = [folder / Path(name).name for folder in folders]
    kind, _, rest = name.partition("/")
    if kind == "caldb" and (caldb := os.environ.get("CALDB")):
        places += [Path(caldb, rest), Path(caldb, "data/glast/lat", rest)]
    if kind == "diffuse" and (diffuse := os.environ.get("FERMI_DIFFUSE_DIR")):
        places.append(Path(diffuse, rest))
    for place in (*places, data_folder() / name):
        if place.is_file():
            return place
    if name in registry() or name == COARSE_MODEL:
        group = re.sub(r"caldb/.*?_(P8.*_V\d+)_.*", r"\1", name)
        raise InputError(f"{name} is not in {data_folder()}. Download it with: gammalike fetch {group}")
    raise InputError(f"{name} is not in {data_folder()}, and is not a file that gammalike can download.")


def expand(text: str, folder: Path) -> Path:
    """With `~`, `$VAR`, `${VAR}` and `$(VAR)` replaced, and relative to `folder`."""

    def variable(match: re.Match[str]) -> str:
        if (name := match[1] or match[2] or match[3]) not in os.environ:
            raise InputError(f"the environment variable {name} is not set")
        return os.environ[name]

    path = Path(os.path.expanduser(_VARIABLE.sub(variable, text)))  # noqa: PTH111  (pathlib's raises for an unknown user)
    if "\0" in text or any(len(part.encode(errors="replace")) > _LONGEST_NAME for part in path.parts):
        raise InputError(f"{text!r:.60} cannot be the name of a file")
    return folder / path


def locate(text: str, folder: Path, others: Iterable[Path] = ()) -> Path:
    """A model's file: where the text says, in one of the `others`, or the public file of that name.

    So the paths in a model that was written for another machine still lead to the standard files.
    """
    parts, others = Path(text).parts, list(others)
    names = [name for name in (*registry(), COARSE_MODEL) if name.startswith(("diffuse/", "catalogs/"))]
    public = [name for name in names if parts and Path(name.removesuffix(".gz")).name == parts[-1].removesuffix(".gz")]
    # Several archives hold a template of the same name.
    public.sort(key=lambda name: (Path(name).parts[1] not in parts, not (data_folder() / name).is_file()))
    try:
        path = expand(text, folder)
    except InputError as error:
        if not public and not any(os.path.isfile(other / parts[-1]) for other in others):  # noqa: PTH113
            raise InputError(f"{text:.300}: {error}.") from None
        path = Path(text)
    if path.is_file() or not parts:
        return path
    if len(parts) == 1 and (diffuse := os.environ.get("FERMI_DIFFUSE_DIR")):
        others.append(Path(diffuse))
    for other in others:
        if (other / parts[-1]).is_file():
            return other / parts[-1]
    return resource(public[0]) if public else path
