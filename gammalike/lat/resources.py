"""Where the public LAT files are kept on this machine. `fetch` puts them there."""

import json
import os
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from gammalike.errors import InputError

COARSE_MODEL = "diffuse/gll_iem_v07_coarse.fits"
"""It is made from an archive, not downloaded itself."""
# What serves in place of the published files that cannot be downloaded here.
_STAND_INS = {
    r"gll_psc_v2[12]\.": "It is a version of 4FGL-DR1, so write 4FGL-DR1 in model.catalogs.",
    r"gll_psc_v2[3-7]\.": "It is a version of 4FGL-DR2, so write 4FGL-DR2 in model.catalogs.",
    r"gll_psc_v(2[89]|3[01])\.": "It is a version of 4FGL-DR3, so write 4FGL-DR3 in model.catalogs.",
    r"gll_psc_v3[2-5]\.": "It is a version of 4FGL-DR4, so write 4FGL-DR4 in model.catalogs.",
    r"gll_psch_v1[0-3]\.": "It is a version of 3FHL, so write 3FHL in model.catalogs.",
    r"gll_psc": "Write a catalogue such as 4FGL-DR4 in model.catalogs.",
    r"gll_iem|gal_2yearp7|template_4years": "Give the current Galactic model, gll_iem_v07.fits, in its place.",
    r"iso_|isotrop": "Give a current one, such as iso_P8R3_SOURCE_V3_v1.txt, or leave it out to get the right one.",
    r"(aeff|psf|edisp)_P8R3.*_V2_": "Leave gtlike.irfs out to get the current response, or set $CALDB.",
}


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
    if kind == "diffuse":
        places += [folder / rest for folder in fermitools_diffuse()]
    for place in (*places, data_folder() / name):
        if place.is_file():
            return place
    if name in registry() or name == COARSE_MODEL:
        group = re.sub(r"caldb/.*?_(P8.*_V\d+)_.*", r"\1", name)
        raise InputError(f"{name} is not in {data_folder()}. Download it with: gammalike fetch {group}")
    advice = stand_in(Path(name).name) or ""
    raise InputError(f"{name} is not in {data_folder()}, and gammalike cannot download it. {advice}".strip())


def fermitools_diffuse() -> list[Path]:
    """The folders in which an installation of the Fermitools keeps its diffuse models."""
    below = {"FERMI_DIFFUSE_DIR": "", "FERMI_DIR": "refdata/fermi/galdiffuse"}
    return [Path(os.environ[variable], rest) for variable, rest in below.items() if os.environ.get(variable)]


def public_file(text: str) -> str | None:
    """The public model or catalogue that has this path's file name."""
    path = Path(text.removesuffix(".gz"))
    names = [name for name in (*registry(), COARSE_MODEL) if name.startswith(("diffuse/", "catalogs/"))]
    same = [name for name in names if name.removesuffix(".gz").endswith(f"/{path.name}")]
    # Several archives hold a template of the same name.
    named = [name for name in same if Path(name).parts[1] in path.parts[:-1]] or same
    return next((name for name in named if (data_folder() / name).is_file()), named[0] if named else None)


def stand_in(name: str) -> str | None:
    """What to do without a published file that cannot be downloaded."""
    return next((advice for pattern, advice in _STAND_INS.items() if re.match(pattern, name)), None)
