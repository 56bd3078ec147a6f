"""Searches simulated skies, and compares what was found with what was put in."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from astropy.table import Table
from scipy.spatial import KDTree

from gammalike.errors import InputError
from gammalike.executor import IN_LINE, Executor, executor_for
from gammalike.fitting.table import ellipses_of, summary
from gammalike.likelihood.prediction import generator
from gammalike.likelihood.sparse.all_sky import AllSky
from gammalike.likelihood.sparse.levels import levelled
from gammalike.measure.tables import StyledTable, styled
from gammalike.parallel import serial_blas
from gammalike.search.sky.pieces import Piece, Pieces
from gammalike.search.sky.population import Population, observe
from gammalike.search.sky.survey import Plan
from gammalike.sky.directions import local_axes, to_vector
from gammalike.sky.values import Array, count
from gammalike.storage import PathLike, Saved

MOST_SKIES = 100_000
_BINS_PER_DECADE = 4
# A counterpart lies within so many 95% radii plus a pixel of the map, but never beyond the test source's reach.
_MATCHED_WITHIN = 2.0
_FOUND = ("ra", "dec", "flux", "flux_error", "index", "r95", "ts", "ts_search")
_MATCHED = ("flux_true", "index_true", "photons", "within_68", "within_95")


@dataclass(frozen=True, eq=False, repr=False)
class PopulationStudy(Saved, kind="population study"):
    """The result of `population_study`.

    Attributes
    ----------
    table
        A row for each bin of flux; see the manual for its columns.
    sources
        Every source that was found, with the truth about its counterpart, or NaN if it is false.
    skies
        For each sky: the sources `injected`, `found`, `false` and `expected_false`, and the `threshold`.
    """

    extensions: ClassVar = {"table": "FLUX_BINS", "sources": "SOURCES", "skies": "SKIES"}
    table: StyledTable
    sources: StyledTable
    skies: StyledTable

    pictured: ClassVar = True

    @property
    def purity(self) -> float:
        """The share of the sources found that were put in."""
        return _mean(np.isfinite(self.sources["flux_true"]))

    @property
    def coverage(self) -> tuple[float, float]:
        """How often the 68% and the 95% ellipses hold the true position."""
        real = self.sources[np.isfinite(self.sources["flux_true"])]
        return _mean(real["within_68"]), _mean(real["within_95"])

    def plot(self, figure: Any = None) -> Any:
        """Draw completeness and purity, flux bias, position coverage and the logN-logS. Returns the figure."""
        from gammalike.plots.whole_sky import draw_population

        return draw_population(self.table, figure)

    def __repr__(self) -> str:
        found, false, expected = (self.skies[name].sum() for name in ("found", "false", "expected_false"))
        columns = ["flux_min", "injected", "completeness", "bias", "coverage_95", "found", "purity"]
        return "\n".join(
            [
                f"{len(self.skies)} simulated skies: {found} sources found, {false} of them false "
                f"({expected:.1f} expected)",
                "The 68% and 95% ellipses hold {:.1%} and {:.1%} of the true positions".format(*self.coverage),
                summary(self.table, [*columns, "true_above", "corrected_above"]),
            ]
        )


@serial_blas
def population_study(
    sky: AllSky,
    population: Population,
    *,
    skies: int = 10,
    false_discovery: float | None = None,
    min_ts: float | None = None,
    index: Any = None,
    scheduler: Any = None,
    workers: int | None = None,
    resume: PathLike | None = None,
    seed: int | None = None,
) -> PopulationStudy:
    """Draw sources from a population, observe them with this sky's response and diffuse emission, and search.

    Each of the `skies` goes through all of `search_sky`, whose options these are. To `resume`, give the same `seed`.
    """
    plan, total = Plan(sky, false_discovery, min_ts, index, None, "galactic"), count(skies, "skies", MOST_SKIES)
    if not isinstance(population, Population):
        raise InputError(f"population must be a Population, not {type(population).__name__}.")
    seeds = {f"sky {n}": one for n, one in enumerate(generator(seed).integers(2**63, size=total).tolist(), start=1)}
    described = [np.asarray(value).tolist() for value in vars(population).values()]
    finished = Pieces(IN_LINE, resume, lambda: repr([sky.digest(photons=False), vars(plan), described, seeds["sky 1"]]))
    with executor_for(scheduler, workers=workers) as executor:
        pieces = finished.run("Simulated skies", _one_sky, (sky, population, plan, executor, resume), seeds)

    sources = {"sky": np.concatenate([np.full(len(one["ts"]), n) for n, one in enumerate(pieces, start=1)])}
    sources |= {name: np.concatenate([one[name] for one in pieces]) for name in (*_FOUND, *_MATCHED)}
    rows = [
        {"sky": n, "injected": int(one["injected"].sum()), "found": len(one["ts"])}
        | {
            "false": int(np.isnan(one["flux_true"]).sum()),
            "expected_false": one["expected"],
            "threshold": one["threshold"],
        }
        for n, one in enumerate(pieces, start=1)
    ]
    injected = np.sum([one["injected"] for one in pieces], axis=0)
    return PopulationStudy(_by_flux(_edges(population), injected, sources, total), styled(sources), styled(rows))


def _one_sky(shared: tuple[AllSky, Population, Plan, Executor, PathLike | None], seed: int) -> Piece:
    sky, population, plan, executor, resume = shared
    truth = population.draw(random := np.random.default_rng(seed))
    simulated, truth["photons"] = observe(sky, truth, random)
    survey, pieces = plan.start(levelled(simulated), executor, resume, seed, in_full=False)
    found = plan.search(survey, pieces, plan.calibrate(survey, pieces, random))
    pieces.discard()
    piece: Piece = {name: np.array(found.table[name]) for name in _FOUND}
    piece |= _matched(found.table, truth[truth["photons"] > 0], found.ts_map.grid.pixel_size, survey.reach)
    injected = np.histogram(truth["flux"], _edges(population))[0]
    return piece | {"injected": injected, "expected": found.expected_false(), "threshold": found.threshold}


def _matched(found: Table, truth: Table, pixel: float, reach: float) -> dict[str, Array]:
    """From the strongest down, each source takes the free one with the most photons within its error region."""
    vectors = to_vector(truth["ra"].value, truth["dec"].value)
    tree, taken, columns = KDTree(vectors), set[int](), np.full((len(_MATCHED), len(found)), math.nan)
    for number, row in enumerate(found):
        axes, radius = local_axes(row["ra"], row["dec"]), np.fmin(_MATCHED_WITHIN * row["semi_major_95"] + pixel, reach)
        if near := sorted(set(tree.query_ball_point(axes[0], math.radians(radius))) - taken):
            taken.add(best := max(near, key=truth["photons"].__getitem__))
            offset = np.degrees(axes[1:] @ vectors[best])
            inside = [ellipse.contains(*offset) for ellipse in ellipses_of(row).values()]
            columns[:, number] = *truth[best]["flux", "index", "photons"], *inside
    return dict(zip(_MATCHED, columns, strict=True))


def _edges(population: Population) -> Array:
    low, high = population.fluxes[[0, -1]]
    return np.geomspace(low, high, math.ceil(_BINS_PER_DECADE * math.log10(high / low) - 1e-6) + 1)


def _by_flux(edges: Array, injected: Array, sources: dict[str, Array], skies: int) -> Table:
    true, measured, rows = sources["flux_true"], sources["flux"].clip(edges[0], np.nextafter(edges[-1], 0)), []
    for low, high, put_in in zip(edges, edges[1:], injected, strict=False):
        own, listed = (true >= low) & (true < high), (measured >= low) & (measured < high)
        rows.append(
            {
                "flux_min": low,
                "flux_max": high,
                "injected": put_in,
                "completeness": own.sum() / put_in if put_in else math.nan,
                "bias": float(np.median(sources["flux"][own] / true[own])) if own.any() else math.nan,
                "coverage_68": _mean(sources["within_68"][own]),
                "coverage_95": _mean(sources["within_95"][own]),
                "found": listed.sum(),
                "purity": _mean(np.isfinite(true[listed])),
            }
        )
    table = Table(rows)
    # An empty bin lies among the brightest, where all are found.
    corrected = table["found"] / np.maximum(np.nan_to_num(table["completeness"], nan=1.0), 1e-300)
    corrected[(table["completeness"] == 0) & (table["found"] > 0)] = math.nan
    for name, numbers in {"true": injected, "found": table["found"], "corrected": corrected}.items():
        table[f"{name}_above"] = np.cumsum(numbers[::-1])[::-1] / skies
    return styled(table)


def _mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else math.nan
