"""Error ellipses from a source's profile likelihood in position."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gammalike.fitting.best_fit import Fit
from gammalike.fitting.ellipse import DROP_68, DROP_95, Ellipse
from gammalike.fitting.local import FINE
from gammalike.fitting.newton import maximise
from gammalike.fitting.refit import Refitter
from gammalike.likelihood.design import Design
from gammalike.likelihood.poisson import SkyLikelihood, image_width
from gammalike.likelihood.sums import photons_of
from gammalike.models.parameter import owner_of
from gammalike.sky.values import Array

_ANGLES = np.arange(8) * np.pi / 4
_RAYS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
# Correlations with the position. Below the first, a neighbour's response is taken as linear.
_BLENDED, _SIZE_CORRELATED = 0.3, 0.15
_IRREGULAR = 0.35
# The χ² levels hold for infinite TS. At TS 25 to 120 they cover too rarely, by a term in 1/TS (a Bartlett
# correction) and one in how far the spectrum's error changes the image's width. Both are measured on injections.
_FAINT_ALLOWANCE, _WIDTH_ALLOWANCE = 2.0, np.array([3.0, 6.0])
_MAX_WIDTH_VARIANCE = 0.1
# With a handful of photons the PSF's tail matters more than either. This is over their number plus two.
_FEW_ALLOWANCE = np.array([1.3, 2.5])


class Regions(NamedTuple):
    inner: Ellipse
    outer: Ellipse
    flags: list[str]


def position_regions(refitter: Refitter, result: Fit, name: str, ts: float) -> Regions:
    """The 68% and 95% ellipses of a source whose position was free in a fit, at which the refitter stands.

    Along eight rays it finds where the profile falls to each level, and fits an ellipse to those points.
    """
    correlations = _correlations(result, name)
    blended = {owner_of(other) for other, correlation in correlations.items() if correlation > _BLENDED} - {name}
    design, model, _ = refitter.local([result.model.source(name)], FINE, neighbours=sorted(blended))
    model = model.bounded(f"{name}.ra", -math.inf, math.inf).bounded(f"{name}.dec", -90, 90)
    # Each new size costs a convolution, so one takes part only if it would change the ellipse by a per cent.
    sizes = {f"{one.name}.{key}" for one in model.sources for key in list(one.shape.parameters)[2:]}
    free = [one for one in model.free_parameters if one not in sizes or correlations[one] > _SIZE_CORRELATED]
    likelihood = SkyLikelihood(design, model, free)
    probe = SkyLikelihood(design, model, likelihood.names, held=[f"{name}.ra", f"{name}.dec"])
    rows, width = likelihood.rows(f"{name}.ra", f"{name}.dec"), image_width(design, result.model.source(name))
    state = likelihood.at(likelihood.start)
    top, information = state.log_likelihood, state.information
    held = np.isin(np.arange(len(likelihood.names)), rows)
    loose = ~held & (np.diag(information) > 0) & likelihood.inside_limits(likelihood.start)
    scale = np.diag(information)[loose] ** -0.5
    coupling = information[loose][:, rows] * scale[:, None]
    response = np.linalg.pinv(information[np.ix_(loose, loose)] * np.outer(scale, scale), hermitian=True) @ coupling
    curvatures, directions = np.linalg.eigh(information[np.ix_(rows, rows)] - coupling.T @ response)
    # Rays are spread evenly in the frame where the Gaussian approximation is round.
    frame = directions / np.sqrt(np.maximum(curvatures, width**-2))
    limits = np.minimum(
        likelihood.trust_radii(likelihood.start), np.where(likelihood.is_norm, likelihood.start / 2, math.inf)
    )

    def root_drop(offset: Array) -> float:
        step = np.zeros(len(held))
        step[rows] = offset
        step[loose] = np.clip(-scale * (response @ offset), -limits[loose], limits[loose])
        optimum = maximise(probe, probe.moved(probe.start, step), tolerance=0.1)
        return math.sqrt(min(max(2 * (top - optimum.log_likelihood), 0.0), 1e6))

    ellipses, misfit, reach = [], 0.0, np.ones(len(_RAYS))
    allowance = _FAINT_ALLOWANCE / max(ts, 1e-3) + _WIDTH_ALLOWANCE * _width_variance(design, result, name, width)
    allowance = np.maximum(allowance, _FEW_ALLOWANCE / (photons_of(refitter.design, result.model.source(name)) + 2))
    for drop in np.array([DROP_68, DROP_95]) * (1 + allowance):
        level = math.sqrt(drop)
        if ts > drop:
            reach = np.array(
                [
                    _crossing(root_drop, frame @ ray, guess, level, 30 * width)
                    for ray, guess in zip(_RAYS, reach, strict=True)
                ]
            )
        if ts <= drop or np.isinf(reach).any():
            ellipses.append(Ellipse.unbounded())
            continue
        # The ellipse stays centred on the best position, so opposite rays are averaged.
        radii = np.sqrt((reach[:4] ** 2 + reach[4:] ** 2) / 2)
        x, y = _RAYS[:4].T
        xx, xy, yy = np.linalg.lstsq(np.column_stack([x * x, 2 * x * y, y * y]) * radii[:, None] ** 2, np.ones(4))[0]
        form = np.array([[xx, xy], [xy, yy]]) if xx * yy > xy**2 and xx > 0 else np.eye(2) / radii.max() ** 2
        misfit = np.abs(np.log(reach * np.sqrt(np.einsum("ri,ij,rj->r", _RAYS, form, _RAYS)))).max()
        ellipses.append(Ellipse.from_matrix(drop * frame @ np.linalg.inv(form) @ frame.T))
    if math.isinf(ellipses[1].radius):
        return Regions(ellipses[0], ellipses[1], ["position_unbounded"])
    return Regions(ellipses[0], ellipses[1], ["not_elliptical"] if misfit > _IRREGULAR else [])


def _width_variance(design: Design, result: Fit, name: str, width: float) -> float:
    """The variance of ln(image width) that the fitted shape of the spectrum implies."""
    model, slopes = result.model, {}
    for key, parameter in model.source(name).spectrum.parameters.items():
        free = parameter.link or f"{name}.{key}"
        if free in model.free_parameters and (fitted := model.parameters[free]).error > 0:
            step = min(0.1 * fitted.error, (fitted.limits[1] - fitted.value) / 2)
            moved = model.with_values({free: fitted.value + step}).source(name)
            slopes[model.free_parameters.index(free)] = math.log(image_width(design, moved) / width) / step
    rows, gradient = list(slopes), np.array(list(slopes.values()))
    return min(float(gradient @ result.covariance[np.ix_(rows, rows)] @ gradient), _MAX_WIDTH_VARIANCE)


def _crossing(root_drop: Callable[[Array], float], ray: Array, guess: float, level: float, limit: float) -> float:
    """Where along a ray √(drop in TS) reaches `level`, as a multiple of the Gaussian prediction."""
    (below, below_height), (above, above_height) = (0.0, 0.0), (math.inf, math.inf)
    distance = guess * level
    for _ in range(25):
        if distance * math.hypot(*ray) > limit:
            return math.inf
        height = root_drop(distance * ray)
        if abs(height / level - 1) < 0.07:
            return distance / height
        if height < level:
            below, below_height = distance, height
        else:
            above, above_height = distance, height
        if math.isinf(above):
            distance *= min(max(level / max(height, 1e-9), 1.1), 2)
        else:
            distance = below + (above - below) * min(
                max((level - below_height) / (above_height - below_height), 0.1), 0.9
            )
    return distance / level


def _correlations(result: Fit, name: str) -> dict[str, float]:
    """Of each free parameter with the source's ra or dec, whichever is stronger; 0 where that is not known."""
    names = result.model.free_parameters
    rows, errors = [names.index(f"{name}.{key}") for key in ("ra", "dec")], np.sqrt(np.diag(result.covariance))
    strongest = np.nan_to_num(np.abs(result.covariance[rows]) / np.outer(errors[rows], errors)).max(axis=0)
    return dict(zip(names, strongest.tolist(), strict=True))
