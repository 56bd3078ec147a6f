"""A result is saved by its fields' annotations, with no code of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Column, Table

import gammalike as gl
from gammalike.fitting.ellipse import Ellipse
from gammalike.significance.result import Significance
from gammalike.sky.values import Array
from gammalike.storage import Saved
from tests.saved_values import values_of

GRID = gl.WcsGrid.around((10, 20), (2, 3), 0.1)


@dataclass
class Earlier(Saved):
    kind: ClassVar = "example"
    name: str


@dataclass
class Later(Earlier):
    image: gl.SkyMap | None = None
    cubes: Mapping[str, gl.SkyMap] = field(default_factory=dict)
    table: Table | None = None
    fluxes: Array | None = None
    ellipses: tuple[Ellipse, ...] = ()
    chance: Significance | None = None
    model: gl.Model | None = None
    count: int = 7


@pytest.fixture(autouse=True)
def example_kind(monkeypatch):
    monkeypatch.setitem(Saved.kinds, "example", Later)


def test_fields_of_every_type_come_back(tmp_path):
    cube = gl.SkyMap(np.arange(12.0).reshape(2, 2, 3), GRID, [1e3, 2e3, 4e3], unit="cm2 s")
    result = Later(
        "é",
        image=cube.summed(),
        cubes={"front": cube, "back": cube.with_data(-cube.data)},
        table=Table([Column([1.5, np.nan], "norm", unit="deg", format="{:.1f}", description="galdiff")], meta={"N": 2}),
        fluxes=np.array([[1e-13, np.inf]]),
        ellipses=(Ellipse(0.2, 0.1, 30.0),),
        chance=Significance(9.0, -6.6, 0.0, "chernoff", "regular", "local", ("extrapolated",)),
        model=gl.Model([gl.Background(norm=1.2)]),
        count=np.int64(3),
    )
    result.write(tmp_path / "result.fits")
    again = gl.read(tmp_path / "result.fits")
    np.testing.assert_equal(values_of(again), values_of(result))
    assert (again.ellipses, again.chance) == (result.ellipses, result.chance)
    assert again.table["norm"].description == "galdiff"
    with fits.open(tmp_path / "result.fits") as hdus:
        cubes = ["CUBES_FRONT", "CUBES_FRONT_EBOUNDS", "CUBES_BACK", "CUBES_BACK_EBOUNDS"]
        assert [hdu.name for hdu in hdus] == ["IMAGE", *cubes, "TABLE", "RECORD"]


def test_a_file_from_before_a_field_was_added_gets_its_default(tmp_path):
    Earlier("a").write(tmp_path / "result.fits")
    assert gl.read(tmp_path / "result.fits") == Later("a")


def test_two_extensions_of_one_name_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Later, "extensions", {"table": "IMAGE"})
    with pytest.raises(TypeError, match="one name to two extensions"):
        Later("a", image=gl.SkyMap(np.ones((2, 3)), GRID), table=Table({"x": [1]})).write(tmp_path / "result.fits")
