# %% [markdown]
# # Localising a nova from raw files
#
# Nova Herculis 2021 shone in gamma rays for less than a day. Run `gammalike fetch examples` once to get the photon and
# spacecraft files that the LAT data server delivers for three days round it. The configuration is fermipy's.

# %%
from astropy.coordinates import SkyCoord

import gammalike as gl

config = gl.data_folder() / "nova/config.yaml"
print(config.read_text(encoding="utf-8"))

# %% [markdown]
# `load` selects and bins the photons, sums the livetime, and computes the exposure, PSF, energy dispersion and diffuse
# emission for each of the four PSF types. The next call finds all that in a cache.

# %%
data, model = gl.load(config)
data

# %% [markdown]
# ## Is it there?
#
# The position in the configuration was not taken from these photons, so the p-value is local.

# %%
gl.source_significance(data, model, "NHer2021", seed=1)

# %% [markdown]
# ## Where is it?
#
# `localize` looks for the highest peak nearby, and follows the profile likelihood out to the 68% and 95% contours.

# %%
where = gl.localize(data, model, "NHer2021")
where.plot()
where

# %%
optical = SkyCoord("18h57m30.98s", "+16d53m39.6s")
print(f"The optical nova is {where.position.separation(optical).deg:.2f}° away, and r95 is {where.r95.deg:.2f}°.")

# %% [markdown]
# ## When, and at what energies?
#
# Bins with no detection get upper limits. The test for a flare counts the bins that were tried.

# %%
gl.light_curve(data, model, "NHer2021", step=6 * 3600, seed=1)

# %%
gl.sed(data, model, "NHer2021", per_decade=1)
