"""Counterparts in the LAT's catalogues, by overlap of error regions."""

import os
from collections.abc import Sequence

import numpy as np
from astropy.table import Table

from gammalike.fitting.ellipse import DROP_95
from gammalike.fitting.table import column
from gammalike.lat.catalogues import Catalogue
from gammalike.sky.directions import local_axes
from gammalike.sky.values import Array
from gammalike.storage import PathLike

# Two measurements of one position are further apart than this, in χ², one time in 370.
_FARTHEST = 11.83
# A 95% radius in degrees, for the pointing errors that our statistical ellipses leave out.
_SYSTEMATIC = 0.0075
# In degrees: a catalogue would not list a disk of this radius as a point.
_LARGE = 0.25


def associate(table: Table, catalogues: PathLike | Sequence[PathLike]) -> Table:
    """A source table with its `counterpart` column filled from the first of these catalogues that has one.

    A counterpart's position agrees within the joint 99.7% error ellipse. A point source goes before an extended one
    that merely covers the place, and a more probable one before a less.
    A large disk is matched to extended sources only.
    """
    return with_counterparts(table, open_catalogues(catalogues))


def open_catalogues(names: PathLike | Sequence[PathLike]) -> list[Catalogue]:
    return [Catalogue(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)]


def with_counterparts(table: Table, catalogues: Sequence[Catalogue]) -> Table:
    associated = table.copy()
    names = [next(filter(None, (_counterpart(row, catalogue) for catalogue in catalogues)), "") for row in table]
    associated["counterpart"] = column("counterpart", names)
    return associated


def _counterpart(row: Table.Row, catalogue: Catalogue) -> str:
    ellipse = np.array([[row[key] for key in ("semi_major_95", "semi_minor_95", "position_angle")]])
    if np.isinf(ellipse).any():
        return ""
    local = catalogue.vectors @ local_axes(row["ra"], row["dec"]).T
    near = np.flatnonzero(local[:, 0] > 0.95)
    offsets, extended = np.degrees(local[near, 1:]), catalogue.is_extended[near]
    # An outline is the whole of an extended source, not a part of a wider distribution.
    theirs = _covariances(catalogue.regions[near]) * np.where(extended, DROP_95 / _FARTHEST, 1)[:, None, None]
    joint = theirs + _covariances(np.nan_to_num(ellipse)) + _SYSTEMATIC**2 / DROP_95 * np.eye(2)
    distances = np.einsum("ni,nij,nj->n", offsets, np.linalg.inv(joint), offsets)
    possible = extended | ("radius" not in row.colnames or not row["radius"] > _LARGE)
    ranks = np.where(
        (distances < _FARTHEST) & possible, distances + np.log(np.linalg.det(joint)) + 1e3 * extended, np.inf
    )
    return catalogue.names[near[ranks.argmin()]] if np.isfinite(ranks).any() else ""


def _covariances(ellipses: Array) -> Array:
    """In (east, north), from rows of 95% semi-axes and position angle."""
    sin, cos = np.sin(np.radians(ellipses[:, 2])), np.cos(np.radians(ellipses[:, 2]))
    axes = np.array([[sin, cos], [cos, -sin]]).transpose(2, 0, 1) * ellipses[:, :2, None]
    return np.asarray(axes.transpose(0, 2, 1) @ axes / DROP_95)
