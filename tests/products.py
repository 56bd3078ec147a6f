"""Writes a generated field as the Fermitools would, with a configuration file."""

import numpy as np
from astropy.io import fits

from tests import fields

CONFIG = """\
data:
  counts: counts.fits
  exposure: exposure.fits
  psf: psf.fits
model:
  background: background.fits
  sources:
    - {name: known, ra: 266.4, dec: -29.0, Prefactor: 1.0e-11, Index: 2.0}
"""


def table(name, **columns):
    return fits.BinTableHDU.from_columns(
        [fits.Column(key, form, unit, array=values) for key, (form, unit, values) in columns.items()], name=name
    )


def write_products(folder):
    """A field with the source "known" at its centre and an unknown one beside it. Returns the dataset."""
    field = fields.sparse(shape=(30, 40))
    data, _ = field.observe(field.source("known", 0, 0, 200), field.source("unknown", 0.5, 0.3, 80))
    component, header = data.components[0], field.grid.wcs.to_header()
    bounds = table("EBOUNDS", E_MIN=("E", "keV", 1e3 * field.edges[:-1]), E_MAX=("E", "keV", 1e3 * field.edges[1:]))
    angles, energies = 20 * np.linspace(0, 1, 300) ** 2, np.geomspace(field.edges[0], field.edges[-1], 25)
    psf = table(
        "PSF", Energy=("D", None, energies), Psf=("300D", None, [component.psf.density(e, angles) for e in energies])
    )
    files = {
        "counts": [fits.PrimaryHDU(component.counts.data.astype(np.int32), header), bounds],
        "background": [fits.PrimaryHDU(field.background.astype(np.float32), header), bounds],
        "exposure": [
            fits.PrimaryHDU(component.exposure.values.astype(np.float32), header),
            table("ENERGIES", Energy=("D", None, field.edges)),
        ],
        "psf": [fits.PrimaryHDU(), psf, table("THETA", Theta=("D", None, angles))],
    }
    for name, hdus in files.items():
        fits.HDUList(hdus).writeto(folder / f"{name}.fits")
    (folder / "config.yaml").write_text(CONFIG)
    return data
