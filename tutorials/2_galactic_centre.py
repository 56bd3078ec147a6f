# %% [markdown]
# # A TS map and a search of the Galactic centre
#
# The data are seven years of photons above 10 GeV in 20° × 10°, binned by the Fermitools. Run
# `gammalike fetch examples` once to get them. The model has the diffuse emission and three extended sources.

# %%
import gammalike as gl

data, model = gl.load(gl.data_folder() / "galactic-centre/config.yaml")
model

# %% [markdown]
# ## The TS map
#
# At each pixel we add a point source, fit its flux along with the model's normalisations, and note twice the gain in
# ln L. This first map takes the diffuse model as exact, as the Fermitools do.

# %%
gl.ts_map(data, model, index=2.3, systematics=False)

# %% [markdown]
# ## The search
#
# A peak is not yet a source: a bright one hides its neighbours and raises false ones. The finder adds peaks to the
# model, refits, and maps again until nothing is left. It then simulates the field to see how high noise gets.
#
# It also measures how wrong the diffuse model is here, and allows for that. `ts_statistical` is TS without it.

# %%
found = gl.find_sources(data, model, min_ts=25, counterparts="3FHL", seed=1)
found

# %% [markdown]
# Compare `ts` with `sigma_global`. The faintest sources have √TS above 5, but among 80,000 pixels noise often does as
# well. That 3FHL lists them too checks the arithmetic and no more, since it was made from these same photons.
#
# ## What is left
#
# A residual map shows deficits too. Those along the plane are errors in the diffuse model, which the search has
# allowed for. `found.systematics.plot()` draws the correction that it fitted.

# %%
gl.goodness_of_fit(data, found.model, seed=1)

# %% [markdown]
# ## One source, and the report
#
# `found.model` holds the new sources by name, for any measurement.

# %%
gl.sed(data, found.model, found.table["name"][1])

# %%
gl.Report(found, data, title="The Galactic centre above 10 GeV").write("galactic-centre.html", overwrite=True)
gl.write_regions(found, "galactic-centre.reg", overwrite=True)
