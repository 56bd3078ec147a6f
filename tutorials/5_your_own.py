# %% [markdown]
# # Your own instrument, and your own likelihood
#
# ## An instrument
#
# Anything that counts photons in pixels and energy bins will do. Here is a Cherenkov telescope that watches a field for
# five hours. Its acceptance falls away from the centre, and it measures energies to 20%.

# %%
import astropy.units as u
import numpy as np
from astropy.coordinates import SkyCoord

import gammalike as gl

pointing = SkyCoord(83.6, 22.5, unit="deg")
grid, edges = gl.WcsGrid.around(pointing, 60, 0.05, projection="TAN"), np.geomspace(0.5, 20, 7) * u.TeV
offsets = grid.coordinates.separation(pointing).deg
acceptance = np.exp(-0.5 * (offsets / 1.5) ** 2)
component = gl.Component(
    gl.SkyMap(np.zeros((6, 60, 60)), grid, edges),
    exposure=2e5 * u.m**2 * 5 * u.h * acceptance,
    psf=gl.GaussianPSF([0.08, 0.04], energies=[0.5, 20] * u.TeV),
    dispersion=gl.Dispersion.lognormal(edges, 0.2),
    background=np.geomspace(1, 0.006, 6)[:, None, None] * acceptance,
    mask=offsets < 1.5,
)

# %% [markdown]
# With real data, your counts go where those zeros are. `gl.read` also opens a dataset that gammapy has written. We
# simulate a source instead, and every tool then works as it does for the LAT.

# %%
spectrum = gl.PowerLaw(flux=3e-12, emin=edges[0], emax=edges[-1], index=2.5)
start = gl.Model([gl.Background()])
data = gl.simulate(
    gl.Dataset(component), start.with_sources(gl.Source("true", gl.Point(83.63, 22.01), spectrum)), seed=1
)
found = gl.find_sources(data, start, index=2.5, seed=1)
found

# %% [markdown]
# ## A likelihood
#
# Data that are no image need a class with `parameters` and `log_likelihood`. Add `simulate`, and gammalike can find a
# p-value where no formula holds. This one is for counts on a source, and in a region five times as large off it.


# %%
class OnOff(gl.Likelihood):
    parameters = {"signal": gl.Parameter(5, min=0), "noise": gl.Parameter(2, min=1e-6)}

    def means(self, values):
        return np.array([values["signal"] + values["noise"], 5 * values["noise"]])

    def log_likelihood(self, values, data):
        return data @ np.log(self.means(values)) - self.means(values).sum()

    def simulate(self, values, data, random):
        return random.poisson(self.means(values))


on_off = np.array([135, 500])
test = gl.compare(on_off, OnOff().fixed_at({"signal": 0}), OnOff(), seed=1)
test

# %% [markdown]
# That TS is the square of Li and Ma's significance. The same class gives a posterior, here with flat priors.

# %%
belief = gl.posterior(on_off, OnOff(), seed=1)
belief.plot()
belief.interval("signal", 0.9)
