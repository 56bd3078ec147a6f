# %% [markdown]
# # Calibrating a significance
#
# Is a TS of 25 a 5σ detection? Only if you knew beforehand where to look. We make a field of 3° × 3° with no source in
# it, and see what noise does.

# %%
import numpy as np

import gammalike as gl

grid, edges = gl.WcsGrid.around((150.0, 30.0), 60, 0.05), np.geomspace(1e4, 1e6, 5)
counts = gl.SkyMap(np.zeros((4, 60, 60)), grid, edges)
background = np.array([0.2, 0.035, 0.006, 0.001])[:, None, None]
telescope = gl.Dataset(gl.Component(counts, exposure=3e11, psf=gl.KingPSF(0.05), background=background))
nothing = gl.Model([gl.Background()])
data = gl.simulate(telescope, nothing, seed=2)
noise = gl.ts_map(data, nothing)
noise

# %% [markdown]
# ## The slow, plain way
#
# Simulate the field again and again, and keep each map's highest pixel.

# %%
plain = gl.calibrate(data, nothing, method="plain", simulations=1000, seed=1)
plain.p_value(noise)

# %% [markdown]
# That peak is ordinary. But a thousand simulations say nothing below p = 0.001, and 5σ would take hundreds of millions.
#
# ## The far tail
#
# Importance sampling adds a source to most simulations, and weights each back by the exact ratio of the likelihoods.
# A few thousand then cover the whole curve, and agree with the plain ones where both can speak.

# %%
null = gl.calibrate(data, nothing, seed=1)
null

# %%
print("At TS 16:", plain.p_value(16).p, "plain, and", null.p_value(16).p, "weighted")
print(f"TS 25 is {null.p_value(25).sigma:.1f}σ in this field, and 5σ takes TS {null.threshold(sigma=5):.0f}.")

# %% [markdown]
# ## Using it
#
# Choose the chance of a false alarm, and let the threshold follow. A calibration holds only for the search that it
# simulated, and refuses any other.

# %%
source = gl.Source("real", gl.Point(150.4, 30.3), gl.PowerLaw(flux=8e-11, emin=1e4, emax=1e6))
observed = gl.simulate(telescope, nothing.with_sources(source), seed=2)
found = gl.find_sources(observed, nothing, false_alarm=0.01, calibration=null)
found

# %% [markdown]
# What could we have found at that threshold?

# %%
reach = gl.detection_probability(
    telescope,
    nothing.with_sources(source),
    "real",
    [1e-11, 2e-11, 4e-11, 8e-11],
    threshold=found.min_ts,
    index=2,
    simulations=20,
    seed=1,
)
reach.plot()
