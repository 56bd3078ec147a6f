# %% [markdown]
# # A catalogue of the whole sky
#
# The LAT's 2FHL catalogue was made from 80 months of photons above 50 GeV. Run `gammalike fetch examples` once to get
# those photons. We search them without looking at any catalogue, which takes about a minute.

# %%
import numpy as np

import gammalike as gl

sky = gl.load_sky(gl.data_folder() / "all-sky/config.yaml")
sky

# %% [markdown]
# With hundreds of sources, a 1% chance of any false one would be far too strict. We ask instead that 1% of the list be
# false, and simulations of the diffuse emission set the threshold.

# %%
found = gl.search_sky(sky, false_discovery=0.01, counterparts="4FGL-DR4", seed=1)
found

# %% [markdown]
# ## Was the promise kept?
#
# The 4FGL has far more photons, at lower energies, so nearly every real source should be in it. We keep away from the
# Galactic plane, where the example's diffuse model is too coarse.

# %%
high = found.table[np.abs(found.table["glat"]) > 10]
print(f"{np.sum(high['counterpart'] == '')} of {len(high)} sources have no counterpart.")
print(f"Noise should give {found.expected_false():.1f} in the whole sky.")

# %% [markdown]
# A lower threshold buys more sources, and the curve shows the price.

# %%
found.plot_false_sources()

# %% [markdown]
# ## Keeping it

# %%
found.write("sky-sources.fits", overwrite=True)
gl.Report(found).write("sky.html", overwrite=True)
gl.to_4fgl(found)[:5]

# %% [markdown]
# To count sources you also need to know which were missed. `gl.population_study` simulates skies and searches each;
# the manual's page on the whole sky shows it, and how to run it on a cluster.
