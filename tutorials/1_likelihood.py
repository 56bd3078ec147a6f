# %% [markdown]
# # Likelihood, from five loaves to photons
#
# Every number that gammalike prints comes from a likelihood: the probability of the data, read as a function of a
# model's parameters. Here we meet each tool on a problem small enough to check by hand. The examples follow
# M. Kerr's lecture at the 2023 Fermi Summer School.
#
# ## An estimate and its error
#
# A baker sells loaves of 100 g. We weigh five on a scale that is good to 1 g. Are they too light?

# %%
import numpy as np

import gammalike as gl

loaves = np.array([98.30, 99.90, 99.24, 100.54, 99.10])


class Normal(gl.Likelihood):
    def __init__(self, sigma="sigma"):
        self.sigma = sigma
        self.parameters = {"mean": gl.Parameter(100), sigma: gl.Parameter(1, min=0.01)}

    def log_likelihood(self, values, data):
        return np.sum(-0.5 * ((data - values["mean"]) / values[self.sigma]) ** 2 - np.log(values[self.sigma]))

    def simulate(self, values, data, random):
        return random.normal(values["mean"], values[self.sigma], len(data))


any_weight = Normal().frozen("sigma")
weighed = gl.fit(loaves, any_weight)
weighed

# %% [markdown]
# The estimate is the likelihood's peak, which here is the plain mean. The error comes from the peak's curvature, and
# is 1/√5. Where the peak is lopsided, read the error from the profile instead: 1σ is where 2 ln L has fallen by 1.

# %%
weighed.profile("mean").plot()
weighed.minos("mean")

# %% [markdown]
# ## A test
#
# TS is twice the gain in ln L from an honest baker to one who may bake any weight. By Wilks's theorem, chance alone
# gives it a χ² distribution with one degree of freedom for each added parameter. `compare` checks that the theorem
# holds before it uses it.

# %%
honest = any_weight.fixed_at({"mean": 100})
test = gl.compare(loaves, honest, any_weight, seed=1)
test

# %% [markdown]
# One honest baker in five would look this bad, so there is no case.
#
# ## Priors, the evidence and the PLR
#
# The evidence averages the likelihood over a prior instead of taking its peak. A hypothesis that allows many weights
# is charged for those that fit badly, so the Bayes factor depends on the prior's width.

# %%
factors = {}
for width in (1, 2, 5):
    odds = gl.evidence(loaves, honest, any_weight, priors={"mean": (100 - width, 100 + width)})
    factors[width] = np.exp(odds.log_bayes_factor)
factors

# %% [markdown]
# The PLR asks something else: given the posterior of the weight, how probable is it that the null's likelihood is
# below ζ times the alternative's? It needs no proper prior. For a mean with a flat prior, PLR(1) is 1 − p.

# %%
ratio = gl.plr(loaves, honest, any_weight, seed=1)
ratio.plot()
ratio.probability(1.0), 1 - test.p

# %% [markdown]
# ## Joint models
#
# Now there are two scales, a good one and a poor one. Likelihoods of independent data multiply, and a parameter that
# has the same name in both is shared. The good scale decides the mean without our choosing any weights.

# %%
random = np.random.default_rng(4)
good, poor = random.normal(99.5, 0.5, 40), random.normal(99.5, 3.0, 40)
gl.fit([good, poor], gl.Joint([Normal("good"), Normal("poor")]))

# %% [markdown]
# ## Mixtures, where Wilks fails
#
# Does a second oven bake a share of the loaves to another weight? If that share is zero, its weight has no effect,
# and the fit is free to hunt for the weight at which noise looks best. χ² knows nothing of that hunt, so `compare`
# simulates. The limits on the second weight say how far it looked.


# %%
class TwoOvens(gl.Likelihood):
    parameters = {"share": gl.Parameter(0.1, min=0, max=0.5), "second": gl.Parameter(103, min=92, max=108)}

    def log_likelihood(self, values, data):
        first, second = (np.exp(-0.5 * (data - mean) ** 2) for mean in (100, values["second"]))
        return np.sum(np.log((1 - values["share"]) * first + values["share"] * second))

    def simulate(self, values, data, random):
        return random.normal(np.where(random.random(len(data)) < values["share"], values["second"], 100))


batch = np.r_[random.normal(100, 1, 57), 102.6, 103.0, 103.2]
mixture = gl.compare(batch, TwoOvens().fixed_at({"share": 0}), TwoOvens(), simulations=100, seed=1)
mixture

# %% [markdown]
# ## Photons
#
# A gamma-ray sky is such a mixture. Each photon comes from the background or from a source, whose flux plays the part
# of the share and whose position that of the second weight. Counts in bins are Poisson, and the rest is the same.

# %%
grid = gl.WcsGrid.around((83.6, 22.0), 40, 0.1)
empty = gl.SkyMap(np.zeros((1, 40, 40)), grid, [1e4, 1e5])
telescope = gl.Dataset(gl.Component(empty, exposure=1e11, psf=gl.GaussianPSF(0.15), background=0.03))
spectrum = gl.PowerLaw(flux=8e-11, emin=1e4, emax=1e5, index=gl.Parameter(2, free=False))
sky = gl.Model([gl.Background(), gl.Source("new", gl.Point(83.6, 22.0), spectrum)])
photons = gl.simulate(telescope, sky, seed=3)
gl.fit(photons, sky).minos("new.flux")

# %% [markdown]
# With so few photons the error is larger above than below. And the same photons are less significant if we did not
# know where to look:

# %%
known = gl.source_significance(photons, sky, "new", seed=1)
searched = gl.source_significance(photons, sky.freed("new.position"), "new", seed=1)
print(known, searched, sep="\n\n")
