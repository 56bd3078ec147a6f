"""Whether a source can be tested against its own absence."""

from typing import Any

from gammalike.errors import InputError
from gammalike.likelihood.design import Design
from gammalike.likelihood.overlap import with_norm
from gammalike.likelihood.sums import photons_of
from gammalike.models.model import Model
from gammalike.models.parameter import owner_of
from gammalike.models.shapes import Template
from gammalike.models.sources import Emitter, Source


def shares_flux(model: Model, source: Source) -> bool:
    parameters = model.parameters
    return bool(parameters[source.norm_name].link) or any(one.link == source.norm_name for one in parameters.values())


def is_linked(model: Model, emitter: Emitter) -> bool:
    """Whether any of its parameters follows another, or is followed."""
    links = ((name, one.link) for name, one in model.parameters.items() if one.link)
    return any(owner_of(name) == emitter.name for pair in links for name in pair)


def fits_kernels(model: Model, source: Source) -> bool:
    """Whether the compiled integrals apply: to a round source that shares no parameter with another."""
    return not (is_linked(model, source) or isinstance(source.shape, Template))


def is_seen(design: Design, source: Source) -> bool:
    """Whether any flux would give photons in the bins that are used."""
    return photons_of(design, with_norm(source, 1.0)) > 0


def require_testable(design: Design, model: Model, source: Source) -> None:
    if shares_flux(model, source):
        raise InputError(f"The flux of {source.name!r} is linked to another source's, so it cannot be tested alone.")
    if not is_seen(design, source):
        raise InputError(
            f"{source.name!r} gives no photons in the bins that are used: it lies off the map or is unexposed."
        )


def added_source(null: Model, alternative: Model) -> str | None:
    """The name of the one source that the alternative adds, if it changes nothing else."""
    added = [source for source in alternative.sources if source.name not in null]
    if len(added) != 1 or not alternative.parameters[added[0].norm_name].free:
        return None

    def structure(model: Model) -> dict[str, Any]:
        parameters = {name: (one.link, one.limits) if one.free else one.value for name, one in model.parameters.items()}
        return parameters | {s.name: (type(s.shape), type(s.spectrum), s.spectrum.constants) for s in model.sources}

    return added[0].name if structure(null) == structure(alternative.without(added[0].name)) else None
