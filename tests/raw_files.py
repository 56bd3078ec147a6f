"""Generated photon, spacecraft, response and diffuse files in the LAT's formats, with a response in closed form."""

from itertools import product

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

START, CENTRE = 6e8, (83.6, 22.0)
AREA, RESOLUTION, GAMMA = 0.4, 0.1, 2.5
"""Each type has AREA × cos θ square metres, a Gaussian resolution and one King function."""
GALACTIC, ISOTROPIC = 4e-8, 1e-8
"""Intensities at 1 GeV, both of index 2.5."""
PSF_WIDTHS = (1.5, 1.1, 0.85, 0.6)
"""Of the four PSF types, each of which has half of that area."""
RECORDED = [("BIT_MASK(EVENT_CLASS,128,P8R3)", "1:1"), ("ENERGY", "300:100000"), ("POS(RA,DEC)", "CIRCLE(83.6,22.0,6)")]

CONFIG = """\
data: {evfile: photons.fits, scfile: spacecraft.fits}
binning: {roiwidth: 4, binsz: 0.2, binsperdec: 3}
selection: {ra: 83.6, dec: 22.0, emin: 1000, emax: 10000, zmax: 100}
model:
  galdiff: cube.fits
  sources:
    - {name: target, ra: 83.7, dec: 22.2, Prefactor: 1e-9, Index: 2.5}
"""


def unit(ra, dec):
    ra, dec = np.radians(ra), np.radians(dec)
    return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)], axis=-1)


def angles(vectors):
    return np.degrees(np.arctan2(vectors[:, 1], vectors[:, 0])) % 360, np.degrees(np.arcsin(vectors[:, 2].clip(-1, 1)))


def psf_sigma(energy):
    """In radians."""
    return np.hypot(0.03 * (energy / 100) ** -0.8, 1e-3)


def table(name, columns, **header):
    formats = {"f4": "E", "f8": "D", "i2": "I"}
    hdu = fits.BinTableHDU.from_columns(
        [
            fits.Column(
                key,
                f"{values[0].size if values.ndim > 1 else ''}{formats.get(values.dtype.str[1:], 'X')}",
                array=values,
            )
            for key, values in columns.items()
        ],
        name=name,
    )
    hdu.header.update(header)
    return hdu


def pointings(first, rows):
    """Survey mode: an inclined orbit that precesses, with the boresight rocked 50° to each side in turn."""
    start = START + 30.0 * np.arange(first, first + rows)
    phase, node, tilt = (
        2 * np.pi * (start - START) / 5760,
        -2 * np.pi * (start - START) / (53 * 86400),
        np.radians(25.6),
    )
    along = np.column_stack([np.cos(node), np.sin(node), 0 * node])
    pole = np.column_stack([np.sin(tilt) * np.sin(node), -np.sin(tilt) * np.cos(node), np.cos(tilt) + 0 * node])
    zenith = np.cos(phase)[:, None] * along + np.sin(phase)[:, None] * np.cross(pole, along)
    rock = np.where(phase // (2 * np.pi) % 2, -50.0, 50.0)
    boresight = np.cos(np.radians(rock))[:, None] * zenith + np.sin(np.radians(rock))[:, None] * pole
    single = dict(
        zip(("RA_SCZ", "DEC_SCZ", "RA_ZENITH", "DEC_ZENITH"), (*angles(boresight), *angles(zenith)), strict=True)
    )
    return {"START": start, "STOP": start + 30, "LIVETIME": 27 + np.sin(phase)} | {
        **{key: values.astype("f4") for key, values in (single | {"ROCK_ANGLE": rock}).items()},
        "DATA_QUAL": (np.arange(first, first + rows) % 500 >= 25).astype("i2"),
    }


def write_spacecraft(path, rows):
    fits.HDUList([fits.PrimaryHDU(), table("SC_DATA", rows)]).writeto(path, overwrite=True)


def bits(values):
    return (values[:, None] >> np.arange(31, -1, -1)) & 1 > 0


def write_photons(path, photons, good, cuts=(), recorded=RECORDED):
    cuts = [*recorded, *cuts]
    header = {f"DS{kind}{n}": cut[i] for n, cut in enumerate(cuts, start=1) for i, kind in enumerate(("TYP", "VAL"))}
    columns = {key: bits(values) if key.upper().startswith("EVENT_") else values for key, values in photons.items()}
    times = dict(zip(("START", "STOP"), np.array(good, float).T, strict=True))
    hdus = [
        fits.PrimaryHDU(),
        table("EVENTS", columns, PASS_VER="P8R3", NDSKEYS=len(cuts), **header),
        table("GTI", times),
    ]
    fits.HDUList(hdus).writeto(path, overwrite=True)


def draw_photons(rows, density, seed=0, source=(83.7, 22.2)):
    """One by one, with no use of gammalike: a point source of index 2.5, and both kinds of diffuse emission."""
    random, boresights = np.random.default_rng(seed), unit(rows["RA_SCZ"], rows["DEC_SCZ"])
    per_density = 2e4 * AREA * rows["LIVETIME"].sum() * 1e3 / 1.5 * 0.4**-1.5
    cone = 2 * np.pi * (1 - np.cos(np.radians(6)))
    own, diffuse = random.poisson([per_density * density, per_density * cone * (GALACTIC + ISOTROPIC)])
    energies, total = 400 * random.random(own + diffuse) ** (-1 / 1.5), own + diffuse
    places = np.vstack(
        [
            np.tile(unit(*source), (own, 1)),
            scattered(
                np.tile(unit(*CENTRE), (diffuse, 1)), np.arccos(1 - cone / 2 / np.pi * random.random(diffuse)), random
            ),
        ]
    )
    row = random.choice(len(boresights), total, p=rows["LIVETIME"] / rows["LIVETIME"].sum())
    cosines = (places * boresights[row]).sum(axis=1)
    offsets = psf_sigma(energies) * np.sqrt(2 * GAMMA * (random.random(total) ** (1 / (1 - GAMMA)) - 1))
    seen = scattered(places, offsets, random)
    # The isotropic spectrum is by convention one of measured energies.
    dispersed = (np.arange(total) < own) | (random.random(total) < GALACTIC / (GALACTIC + ISOTROPIC))
    zeniths = np.degrees(np.arccos((seen * unit(rows["RA_ZENITH"], rows["DEC_ZENITH"])[row]).sum(axis=1).clip(-1, 1)))
    single = (
        energies * (1 + RESOLUTION * random.normal(size=total) * dispersed),
        *angles(seen),
        zeniths,
        random.random(total),
    )
    photons = {
        key: values.astype("f4")
        for key, values in zip(("ENERGY", "RA", "DEC", "ZENITH_ANGLE", "PULSE_PHASE"), single, strict=True)
    }
    photons |= {
        "TIME": rows["START"][row] + 30 * random.random(total),
        "EVENT_CLASS": np.full(total, 128),
        "EVENT_TYPE": random.integers(1, 3, total),
    }
    kept = np.flatnonzero((cosines > 0.2) & (random.random(total) < cosines))
    return {key: values[kept[np.argsort(photons["TIME"][kept])]] for key, values in photons.items()}


def scattered(vectors, offsets, random):
    aside = np.cross(vectors, random.normal(size=vectors.shape))
    return np.cos(offsets)[:, None] * vectors + np.sin(offsets)[:, None] * aside / np.linalg.norm(
        aside, axis=1, keepdims=True
    )


def write_response(folder):
    """P8R3_SOURCE_V3 by conversion and by PSF type, and its isotropic spectra, laid out as the data folder is."""
    edges, cosines = np.geomspace(5, 4e6, 60), np.linspace(0.2, 1, 33)
    axes = {"ENERG_LO": edges[:-1], "ENERG_HI": edges[1:], "CTHETA_LO": cosines[:-1], "CTHETA_HI": cosines[1:]}
    middles = (cosines[1:] + cosines[:-1]) / 2
    king = dict.fromkeys(("NCORE", "SCORE", "STAIL"), 1) | {"NTAIL": 0, "GCORE": GAMMA, "GTAIL": GAMMA}
    gaussian = (
        dict.fromkeys(("F", "K1", "K2"), 1)
        | dict.fromkeys(("S1", "S2"), 2**0.5)
        | {"BIAS": 0, "BIAS2": 0, "PINDEX1": 2, "PINDEX2": 2}
    )
    kinds = {
        "ea/aeff": ("EFFECTIVE AREA", {"EFFAREA": AREA * middles[:, None]}, "EFFICIENCY_PARAMS", np.zeros((2, 6))),
        "psf/psf": ("RPSF", king, "PSF_SCALING_PARAMS", [[0.03, 1e-3, -0.8]]),
        "edisp/edisp": ("ENERGY DISPERSION", gaussian, "EDISP_SCALING_PARAMS", [[0, 0, 0, 0, 0, RESOLUTION]]),
    }
    partitions = {"FB": {"FRONT": 1, "BACK": 1}, "PSF": {f"PSF{n}": width for n, width in enumerate(PSF_WIDTHS)}}
    for (name, (title, values, other, terms)), (partition, parts) in product(kinds.items(), partitions.items()):
        hdus = [fits.PrimaryHDU()]
        for part, width in parts.items():
            factors = {"EFFAREA": 2 / len(parts), "SCORE": width}
            columns = axes | {
                key: np.broadcast_to(one * factors.get(key, 1), (32, 59)).ravel() for key, one in values.items()
            }
            hdus.append(table(f"{title}_{part}", {key: one[None].astype("f4") for key, one in columns.items()}))
            hdus.append(table(f"{other}_{part}", {"TERMS": np.array(terms, "f4")}))
        (path := folder / f"caldb/bcf/{name}_P8R3_SOURCE_V3_{partition}.fits").parent.mkdir(parents=True, exist_ok=True)
        fits.HDUList(hdus).writeto(path)
    (folder / "diffuse").mkdir()
    for part in ("", "_FRONT", "_BACK"):
        np.savetxt(
            folder / f"diffuse/iso_P8R3_SOURCE_V3{part}_v1.txt",
            np.c_[edges, ISOTROPIC * (edges / 1e3) ** -2.5, 0 * edges],
        )


def write_cube(
    path, brightness=lambda lon, lat: 1 + 0 * lat, step=2.0, energies=(100, 1e3, 1e4, 1e5), extent=(360, 180)
):
    """A Galactic map cube of index 2.5."""
    wcs, shape = WCS(naxis=2), (round(extent[1] / step) + 1, round(extent[0] / step))
    wcs.wcs.ctype, wcs.wcs.cdelt, wcs.wcs.crpix = (
        ["GLON-CAR", "GLAT-CAR"],
        [-step, step],
        [(shape[1] + 1) / 2, (shape[0] + 1) / 2],
    )
    lat, lon = np.ogrid[: shape[0], : shape[1]]
    image = np.broadcast_to(brightness(-step * (lon - (shape[1] - 1) / 2), step * (lat - (shape[0] - 1) / 2)), shape)
    cube = (GALACTIC * (np.array(energies) / 1e3) ** -2.5).astype("f4")[:, None, None] * image.astype("f4")
    fits.HDUList(
        [fits.PrimaryHDU(cube, wcs.to_header()), table("ENERGIES", {"Energy": np.array(energies, float)})]
    ).writeto(path, overwrite=True)
