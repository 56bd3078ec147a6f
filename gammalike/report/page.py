"""The report of a search."""

import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

from markupsafe import escape

from gammalike._version import __version__
from gammalike.errors import InputError, unknown
from gammalike.fitting.statistic import LABELS
from gammalike.fitting.table import ellipses_of
from gammalike.notebook import png_address
from gammalike.parallel import serial_blas
from gammalike.report import cards, words
from gammalike.report.subjects import subject_of
from gammalike.sky.directions import to_vector
from gammalike.storage import PathLike, write_atomically

_LIBRARIES = ("numpy", "scipy", "astropy", "numba", "iminuit", "healpy", "matplotlib")


class Report:
    """One HTML page about a search, which needs no other file and no network. Its `plot_` methods return their axes.

    Parameters
    ----------
    found, data
        What `find_sources` returned, and the dataset that it searched; or what `search_sky` returned, alone.
    notes
        More to record under the inputs, as titles and texts.
    """

    def __init__(
        self, found: Any, data: Any = None, *, title: str | None = None, notes: Mapping[str, str] = {}
    ) -> None:
        self._subject, self.found = subject_of(found, data), found
        self._title, self._notes = title or self._subject.title, dict(notes)

    def plot_counts(self, ax: Any = None) -> Any:
        """Draw the photons of all energies, with the sources marked."""
        return self._subject.plot_photons(ax, model=False)

    def plot_model(self, ax: Any = None) -> Any:
        """Draw what the final model predicts, on the same scale."""
        return self._subject.plot_photons(ax, model=True)

    def plot_ts(self, ax: Any = None) -> Any:
        """Draw the search map."""
        return self.found.plot(ax)

    def plot_residuals(self, ax: Any = None) -> Any:
        """Draw the local significance of what the final model leaves."""
        return self._subject.plot_residuals(ax)

    def plot_calibration(self, ax: Any = None) -> Any:
        """Draw how high noise gets, with each source on the curve."""
        if not self._subject.calibrated:
            raise InputError(
                "This search has no calibration: it found nothing, or its significances were switched off."
            )
        return self._subject.plot_calibration(ax)

    def plot_position(self, name: str, ax: Any = None) -> Any:
        """Draw a found source's 68% and 95% contours."""
        from gammalike.plots.position import draw_ellipses

        row = self._row(name)
        return draw_ellipses(name, to_vector(row["ra"], row["dec"]), ellipses_of(row), None, ax)

    def plot_spectrum(self, name: str, ax: Any = None) -> Any:
        """Draw a found source's flux points and its fitted spectrum."""
        from gammalike.plots.measurements import draw_sed

        row, points = self._row(name), self._subject.spectra[name]
        band = cards.fitted_band(row, points, self.found.model.source(name).spectrum)
        return draw_sed(name, points, band, cards.CONFIDENCE, ax)

    def _row(self, name: str) -> Any:
        if name not in (names := list(self.found.table["name"])):
            raise unknown("found source", name, names)
        return self.found.table[names.index(name)]

    @serial_blas
    def html(self) -> str:
        """The whole page."""
        subject, table = self._subject, self.found.table
        plots = {"ts": self.plot_ts, "counts": self.plot_counts, "model": self.plot_model}
        plots |= {"residuals": self.plot_residuals} if subject.has_photons else {}
        plots |= {"calibration": self.plot_calibration} if subject.calibrated else {}
        plots |= {"correction": subject.systematics.plot} if subject.systematics and subject.systematics.size else {}
        return _template().render(
            title=self._title,
            subject=subject,
            energies=f"{table.meta['EMIN']:,.7g} to {table.meta['EMAX']:,.7g} MeV"
            if table.meta
            else "the analysed energies",
            status=self.found.status,
            statistic=LABELS[subject.statistic],
            flags=words.explained(self.found.flags),
            pictures={name: png_address(plot) for name, plot in plots.items()},
            cards=[
                cards.card(number, row, subject.spectra[row["name"]], self.found.model.source(row["name"]).spectrum)
                for number, row in enumerate(table, start=1)
            ],
            inputs=subject.inputs | self._notes,
            seed=self.found.seed,
            versions={"gammalike": __version__, "Python": platform.python_version()}
            | {name: version(name) for name in _LIBRARIES},
            made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        )

    def write(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Save as HTML. An existing file is replaced only if `overwrite` is set."""
        write_atomically(path, self.html().encode(errors="replace"), overwrite=overwrite)

    def __repr__(self) -> str:
        return f"Report of {self.found.status}"

    def _repr_html_(self) -> str:
        # A frame keeps the page's style and script apart from the notebook's. Links within it need its own address.
        page = self.html().replace("<head>", '<head><base href="about:srcdoc">', 1)
        return f'<iframe sandbox="allow-scripts" width="100%" height="700" srcdoc="{escape(page)}"></iframe>'


@cache
def _template() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["shown"] = words.shown
    return environment.get_template("report.html")
