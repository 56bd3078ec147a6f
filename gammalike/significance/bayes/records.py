"""Priors and flags as results show and save them."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any

from gammalike.models.position_priors import BoxPrior, DiskPrior, LimitsPrior
from gammalike.models.priors import GaussianPrior, LogUniformPrior, PowerLawPrior, UniformPrior
from gammalike.storage import record_codec

FLAG_MEANINGS = {
    "prior_centred_on_fit": "the position is from the data but its prior ignores the search, which overstates this",
    "dominated_elsewhere": "most of the evidence comes from another place in the field, where the model lacks a source",
    "beyond_prior": "the best flux or spectrum lies outside its prior",
}
_TYPES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (UniformPrior, LogUniformPrior, PowerLawPrior, GaussianPrior, DiskPrior, BoxPrior, LimitsPrior)
}


def priors_to_record(priors: Mapping[str, Any]) -> dict[str, Any]:
    """A scipy distribution and a field are kept as their descriptions."""

    def entry(prior: Any) -> Any:
        if type(prior).__name__ not in _TYPES:
            return prior if isinstance(prior, float | str | None) else repr(prior)
        return {"type": type(prior).__name__} | {
            one.name: getattr(prior, one.name) for one in fields(prior) if one.init and one.compare
        }

    return {name: entry(prior) for name, prior in priors.items()}


def priors_from_record(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _TYPES[one.pop("type")](**one) if isinstance(one, dict) else one for name, one in record.items()}


Priors = Annotated[Mapping[str, Any], record_codec(priors_to_record, priors_from_record)]


def describe(priors: Mapping[str, Any], flags: Sequence[str] = ()) -> list[str]:
    def text(prior: Any) -> str:
        return "fixed" if prior is None else f"fixed at {prior:.4g}" if isinstance(prior, float) else str(prior)

    lines = [f"Prior on {name}: {text(prior)}" for name, prior in priors.items()]
    return lines + [f"Flag: {flag}: {FLAG_MEANINGS[flag]}" for flag in flags]
