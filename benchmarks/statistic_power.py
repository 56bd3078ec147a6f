"""How often TS, the evidence and the PLR detect a source, at the same false-alarm rate for the field.

All three search the same simulated fields with the default test indices, priors and refit. Writes docs/power.png.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
from false_alarms import CASES, use_one_thread
from fields import lat_like
from matplotlib.figure import Figure

import gammalike as gl
from gammalike.models.sources import SEARCH_INDICES

RATE, INDICES = 0.01, (1.5, 2.3, 3.2)
FIELDS = list(CASES)[:2]
MAPS = {"ts": gl.ts_map, "evidence": gl.evidence_map, "plr": gl.plr_map}
# The expected √TS of the injected sources.
STRENGTHS = (2.5, 3.5, 4.5, 5.5, 6.5)


@cache
def field(name):
    return lat_like(**CASES[name])


def source(data, position, flux, index):
    emin, emax = data.energy_range
    return gl.Source("new", gl.Point(position), gl.PowerLaw(flux=flux, index=index, emin=emin, emax=emax))


def flux_for(name, index, strength):
    """The flux whose expected TS in the middle of the field is `strength` squared."""
    data, model = field(name)
    middle = data.components[0].grid.coordinates[20, 20]
    null, unit = (gl.predict(data, one)[0].data for one in (model, gl.Model([source(data, middle, 1, index)])))
    fluxes = np.geomspace(0.5, 1e5, 80) / unit.sum()
    expected = [2 * ((null + f * unit) * np.log1p(f * unit / null) - f * unit).sum() for f in fluxes]
    return np.exp(np.interp(2 * np.log(strength), np.log(expected), np.log(fluxes)))


def peaks(trials, case):
    """(trials, statistics): each map's highest value, with a source anywhere in the field's inner part."""
    name, index, flux = case
    (data, model), random, found = (
        field(name),
        np.random.default_rng([FIELDS.index(name), int(10 * index), int(1e14 * flux)]),
        [],
    )
    for _ in range(trials):
        position = data.components[0].counts.wcs.pixel_to_world(*random.uniform(8, 31, 2))
        drawn = gl.simulate(data, model.with_sources(source(data, position, flux, index)), seed=random)
        maps = [make(drawn, model, index=SEARCH_INDICES) for make in MAPS.values()]
        found.append([maps[0].ts.data.max(), *(one.values.data.max() for one in maps[1:])])
    return np.array(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=120)
    trials = parser.parse_args().trials
    cases = [
        (name, index, flux_for(name, index, strength)) for name, index, strength in product(FIELDS, INDICES, STRENGTHS)
    ]
    with ProcessPoolExecutor(initializer=use_one_thread) as pool:
        heights = np.reshape(
            list(pool.map(partial(peaks, trials), cases)), (2, len(INDICES), len(STRENGTHS), trials, 3)
        )
    fluxes = np.reshape([flux for *_, flux in cases], heights.shape[:3])
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    print("| Field | Index | Detected by TS | Evidence − TS | PLR − TS |\n|---|---|---|---|---|")
    panels = figure.subplots(2, len(INDICES), sharey=True)
    for axes, name, field_heights, field_fluxes in zip(panels, FIELDS, heights, fluxes, strict=True):
        options = {"index": SEARCH_INDICES, "precision": 0.05, "sigma": 2.33, "seed": 1}
        thresholds = [gl.calibrate(*field(name), statistic=key, **options).threshold(false_alarm=RATE) for key in MAPS]
        for ax, index, detected, x in zip(axes, INDICES, field_heights >= thresholds, field_fluxes, strict=True):
            unit = int(np.log10(x[-1])) - 1
            for column, (label, style) in enumerate({"TS": "o-", "evidence": "s--", "PLR": "^:"}.items()):
                ax.plot(x / 10.0**unit, detected[..., column].mean(axis=1), style, markersize=4, label=label)
            ax.set(xlabel=f"Flux ($10^{{{unit}}}$ cm⁻² s⁻¹)", title=f"{name}; index {index}", ylim=(0, 1.03))
            gains = (detected[..., 1:].astype(int) - detected[..., :1]).reshape(-1, 2)
            cells = (f"{gain.mean():+.1%} ± {gain.std() / len(gain) ** 0.5:.1%} |" for gain in gains.T)
            print(f"| {name} | {index} | {detected[..., 0].mean():.1%} |", *cells, flush=True)
    figure.supylabel(f"Detected, at {RATE:.0%} false alarms per field")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(Path(__file__).parent.parent / "docs/power.png", dpi=90)
