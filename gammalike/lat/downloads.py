"""Downloads the public files that analyses and examples need."""

import io
import logging
import os
import tarfile
from pathlib import Path
from urllib.parse import quote, urlsplit

from astropy.io import fits

from gammalike.errors import InputError, unknown
from gammalike.lat.catalogues import RELEASES
from gammalike.lat.resources import COARSE_MODEL, data_folder, public_file, registry, stand_in
from gammalike.progress import track
from gammalike.storage import write_atomically

log = logging.getLogger("gammalike")

_ARCHIVE = "diffuse/diffuse.tar.gz"
_EXAMPLES = ("galactic-centre", "nova", "all-sky", "crab-sparse", "formats")
# What the examples and the tests on them use besides their own folders.
_FOR_EXAMPLES = (
    "P8R3_SOURCE_V3",
    "P8R2_SOURCE_V6",
    "P8R3_SOURCEVETO_V3",
    COARSE_MODEL,
    "3FGL",
    "4FGL-DR3",
    "4FGL-DR4",
    "3FHL",
    "2FHL",
    "catalogs/Extended_8years",
)


def groups() -> dict[str, list[str]]:
    """What each name that `fetch` takes stands for: files, folders or other names."""
    irfs = {name.split("aeff_")[1].rpartition("_")[0] for name in registry() if "/aeff_" in name}
    named = {irf: [name for name in registry() if f"_{irf}_" in name] for irf in sorted(irfs)}
    named |= {
        name: [f"catalogs/{one.file}", *(f"catalogs/{t}" for t in one.templates[:1])] for name, one in RELEASES.items()
    }
    return named | {
        "4FGL": ["4FGL-DR1"],
        "irfs": ["caldb"],
        "examples": [*_EXAMPLES, *_FOR_EXAMPLES],
        COARSE_MODEL: [_ARCHIVE],
    }


def _files(name: str) -> list[str]:
    known = groups()
    if name in known:
        return [file for part in known[name] for file in _files(part)]
    if files := [file for file in registry() if f"{file}/".startswith(f"{name.rstrip('/')}/")]:
        return files
    if public := public_file(name):
        return _files(public)
    if advice := stand_in(Path(name).name):
        raise InputError(f"gammalike cannot download {name}. {advice}")
    raise unknown("resource", name, [*known, "diffuse", "catalogs", *_EXAMPLES, *registry()])


def fetch(*names: str) -> Path:
    """Download these groups or files, or everything, and return the data folder. Files that are intact are kept.

    The names are "irfs", "diffuse", "catalogs" and "examples", one response or catalogue, or a public file.
    """
    # Importing requests would slow every start.
    from gammalike.lat.transfer import UnreachableError, download, is_intact

    folder, mirror = data_folder(), os.environ.get("GAMMALIKE_MIRROR", "").rstrip("/")
    files = list(dict.fromkeys(file for name in names for file in _files(name))) if names else list(registry())
    log.info("Fetching %d files, %.0f MB, into %s", len(files), sum(registry()[f].size for f in files) / 1e6, folder)
    failures: dict[str, str] = {}
    unreachable = set()
    for file in track(files, "Downloading", len(files)):
        wanted = registry()[file]._replace(url=f"{mirror}/{quote(file)}") if mirror else registry()[file]
        server = mirror or urlsplit(wanted.url).netloc
        if is_intact(folder / file, wanted):
            continue
        if server in unreachable:
            failures[file] = ""
            continue
        try:
            download(wanted, folder / file)
        except OSError as error:
            failures[file] = f"{file}, from {wanted.url}: {str(error)[:300]}"
            if isinstance(error, UnreachableError):
                unreachable.add(server)
    if _ARCHIVE in files and _ARCHIVE not in failures and not (folder / COARSE_MODEL).exists():
        _extract_coarse_model(folder)
    for example in Path(__file__).with_name("examples").glob("*.yaml"):
        config = folder / example.stem / "config.yaml"
        if any(file.startswith(f"{example.stem}/") for file in files - failures.keys()) and not config.exists():
            write_atomically(config, example.read_bytes(), overwrite=False)
    if failures:
        summary = f"{len(failures)} of {len(files)} files could not be downloaded. Fetching again goes on from here."
        raise OSError("\n".join([summary, *[cause for cause in failures.values() if cause][:10]]))
    return folder


def _extract_coarse_model(folder: Path) -> None:
    with tarfile.open(folder / _ARCHIVE) as archive:
        hdus = fits.HDUList.fromstring(archive.extractfile("diffuse/gll_iem_v07.fits").read())  # type: ignore[union-attr]
    # As published, this copy puts the Galactic plane half a pixel too far north.
    hdus[0].header["CRPIX2"] = 66.0
    hdus.writeto(buffer := io.BytesIO(), output_verify="ignore")
    write_atomically(folder / COARSE_MODEL, buffer.getvalue(), overwrite=True)
