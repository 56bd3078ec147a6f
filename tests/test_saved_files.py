"""Files that a released version wrote, against what its results held before they were saved."""

import gzip
import json
from pathlib import Path

import pytest
from astropy.io import fits

import gammalike as gl
from gammalike.storage import Saved
from tests.saved_values import values_of

FOLDER = Path(__file__).parents[1] / "data/saved"
FILES = sorted(FOLDER.glob("version-*/*.fits.gz"))
each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name.split('.')[0]}")


def expected_values(path):
    return json.loads(gzip.decompress(path.with_name("values.json.gz").read_bytes()))[path.name.split(".")[0]]


def assert_holds(actual, expected, where="result"):
    """A result may have gained attributes or columns since the file was written, but has lost none."""
    if isinstance(expected, dict):
        assert set(expected) <= set(actual), where
        for key, value in expected.items():
            assert_holds(actual[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for number, value in enumerate(expected):
            assert_holds(actual[number], value, f"{where}[{number}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-12, abs=0, nan_ok=True), where
    else:
        assert actual == expected, where


def test_every_kind_has_a_file():
    assert gl.read  # Its import defines every kind.
    kinds = {kind for kind, cls in Saved.kinds.items() if cls.__module__.startswith("gammalike.")}
    assert {fits.getval(path, "GL_KIND") for path in FILES} == kinds


@each_file
def test_a_file_opens_whole_and_can_be_saved_again(path, tmp_path):
    result = gl.read(path)
    assert_holds(values_of(result), expected_values(path))
    result.write(tmp_path / "again.fits")
    again = gl.read(tmp_path / "again.fits")
    assert_holds(values_of(again), expected_values(path))
    assert str(again) == str(result)


@each_file
def test_other_tools_find_the_same_extensions_in_a_file_saved_again(path, tmp_path):
    gl.read(path).write(tmp_path / "again.fits")
    with fits.open(path) as old, fits.open(tmp_path / "again.fits") as new:
        assert [hdu.name for hdu in new] == [hdu.name for hdu in old]
        for before, after in zip(old[:-1], new[:-1], strict=True):
            if before.name == "SOURCES" and (added := set(after.columns.names) - set(before.columns.names)):
                kept = [one for one in after.columns if one.name not in added]
                after = fits.BinTableHDU.from_columns(kept, after.header)
            difference = fits.HDUDiff(before, after, ignore_keywords=["CREATOR", "GL_FMT"], rtol=1e-12)
            assert difference.identical, difference.report()
