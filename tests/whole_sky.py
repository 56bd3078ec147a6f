"""Photon files of the whole sky, drawn one by one with no use of gammalike."""

import numpy as np

from tests import raw_files

CONFIG = """\
data: {evfile: sky.fits, scfile: spacecraft.fits}
selection: {emin: 20000, emax: 200000, zmax: 105}
binning: {binsperdec: 3}
model: {galdiff: cube.fits}
"""
_RANDOM = np.random.default_rng(7)
# On the poles, on longitude 0, on corners of the tiles in both frames, a close pair, and anywhere.
_PLACES = [(0, 90), (192.85948, 27.12825), (266.405, -28.936), (0, 0), (90, 0), (150, 40), (150, 40.5)]
_PLACES += zip(_RANDOM.uniform(0, 360, 13), np.degrees(np.arcsin(_RANDOM.uniform(-1, 1, 13))), strict=True)
RA, DEC = np.transpose(_PLACES)
FLUXES = np.r_[1e-5, np.geomspace(1e-7, 5e-8, len(RA) - 1)]
"""From 20 to 200 GeV, with index 2.5."""


def ridge(lon, lat):
    return np.exp(-0.5 * (lat / 12) ** 2) + 0 * lon


def draw_photons(rows, seed=0):
    """Sources, a Galactic ridge, and an even background of which half is charged particles in the loosest class."""
    random, boresights = np.random.default_rng(seed), raw_files.unit(rows["RA_SCZ"], rows["DEC_SCZ"])
    own = np.repeat(
        raw_files.unit(RA, DEC), random.poisson(FLUXES * 2e4 * raw_files.AREA * rows["LIVETIME"].sum()), axis=0
    )
    even, galactic = (random.normal(size=(size, 3)) for size in (20_000, 80_000))
    even, galactic = (one / np.linalg.norm(one, axis=1, keepdims=True) for one in (even, galactic))
    latitudes = np.degrees(np.arcsin(galactic @ raw_files.unit(*_PLACES[1])))
    places = np.vstack([even, galactic[random.random(len(galactic)) < ridge(0, latitudes)], own])
    total = len(places)
    energies = 2e4 * (1 - random.random(total) * (1 - 10**-1.5)) ** (-1 / 1.5)
    kinds = random.integers(0, 4, total)
    king = np.sqrt(2 * raw_files.GAMMA * (random.random(total) ** (1 / (1 - raw_files.GAMMA)) - 1))
    seen = raw_files.scattered(
        places, raw_files.psf_sigma(energies) * np.take(raw_files.PSF_WIDTHS, kinds) * king, random
    )
    row = random.choice(len(boresights), total, p=rows["LIVETIME"] / rows["LIVETIME"].sum())
    cosines = (places * boresights[row]).sum(axis=1)
    zeniths = (seen * raw_files.unit(rows["RA_ZENITH"], rows["DEC_ZENITH"])[row]).sum(axis=1)
    single = energies, *raw_files.angles(seen), np.degrees(np.arccos(zeniths.clip(-1, 1)))
    photons = {key: one.astype("f4") for key, one in zip(("ENERGY", "RA", "DEC", "ZENITH_ANGLE"), single, strict=True)}
    loosest = (np.arange(total) < len(even) // 2) | (random.random(total) < 0.1)
    photons |= {
        "TIME": rows["START"][row] + 30 * random.random(total),
        "EVENT_CLASS": np.where(loosest, 128, 128 + 256 + 512 + 1024),
        "EVENT_TYPE": random.integers(1, 3, total) + (4 << kinds),
    }
    kept = np.flatnonzero((cosines > 0.2) & (random.random(total) < cosines))
    return {key: values[kept[np.argsort(photons["TIME"][kept])]] for key, values in photons.items()}


def write_sky(folder, rows):
    raw_files.write_spacecraft(folder / "spacecraft.fits", rows)
    good = [(rows["START"][0], rows["STOP"][-1])]
    raw_files.write_photons(folder / "sky.fits", draw_photons(rows), good, recorded=raw_files.RECORDED[:1])
    raw_files.write_cube(folder / "cube.fits", ridge, step=3.0, energies=(1e3, 1e6))
    (folder / "sky.yaml").write_text(CONFIG + "gtlike: {edisp: false}\n")
