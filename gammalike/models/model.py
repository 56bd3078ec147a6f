"""The model of a field: its sources and backgrounds."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from gammalike.errors import InputError, unknown
from gammalike.models.parameter import Parameter, Rule, owner_of
from gammalike.models.parameter_set import ParameterSet, follow_links
from gammalike.models.records import emitter_from_record, emitter_to_record
from gammalike.models.sources import Background, Emitter, Source
from gammalike.sky.values import number
from gammalike.storage import Saved


@dataclass(frozen=True, init=False, repr=False)
class Model(ParameterSet, Saved, kind="model"):
    """Sources and backgrounds. Every method returns a new model.

    A parameter is called "<source>.<parameter>", as in "Crab.index". "Crab.position" stands
    for its ra and dec together, and "Crab" for all of its parameters.
    """

    emitters: tuple[Emitter, ...]

    def __init__(self, emitters: Iterable[Emitter] = ()) -> None:
        emitters = tuple(emitters)
        for emitter in emitters:
            if not isinstance(emitter, (Source, Background)):
                raise InputError(f"A Model holds Source and Background objects, not {emitter!r}.")
        for name, count in Counter(emitter.name for emitter in emitters).items():
            if count > 1:
                raise InputError(f"The name {name!r} is used {count} times in the model.")
        vars(self)["emitters"] = _with_links_followed(emitters)

    @property
    def names(self) -> list[str]:
        """Of the sources and backgrounds, in order."""
        return [emitter.name for emitter in self.emitters]

    @property
    def sources(self) -> list[Source]:
        return [emitter for emitter in self.emitters if isinstance(emitter, Source)]

    @property
    def backgrounds(self) -> list[Background]:
        return [emitter for emitter in self.emitters if isinstance(emitter, Background)]

    @property
    def parameters(self) -> dict[str, Parameter]:
        return dict(self._parameters)

    @cached_property
    def _parameters(self) -> dict[str, Parameter]:
        return _parameters_of(self.emitters)

    @cached_property
    def _by_name(self) -> dict[str, Emitter]:
        return {emitter.name: emitter for emitter in self.emitters}

    def __getitem__(self, name: str) -> Emitter:
        if name not in self._by_name:
            raise unknown("source", name, self.names)
        return self._by_name[name]

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __iter__(self) -> Iterator[Emitter]:
        return iter(self.emitters)

    def __len__(self) -> int:
        return len(self.emitters)

    def __repr__(self) -> str:
        lines = [f"Model with {len(self.sources)} sources and {len(self.free_parameters)} free parameters"]
        return "\n  ".join(lines + [repr(emitter) for emitter in self.emitters])

    def source(self, name: str) -> Source:
        """Like `model[name]`, but refuses a background."""
        emitter = self[name]
        if not isinstance(emitter, Source):
            raise InputError(f"{name!r} is a background, not a source.")
        return emitter

    def with_linked(self, names: Iterable[str]) -> list[Emitter]:
        """Those of these emitters that it has, and all that share parameters with them."""
        chosen = set(names)
        linked = (one for one in self.emitters if one.has_links)
        pairs = [{one.name, owner_of(p.link)} for one in linked for p in one.parameters.values() if p.link]
        while joined := [pair for pair in pairs if pair & chosen and pair - chosen]:
            chosen = chosen.union(*joined)
        return [emitter for emitter in self.emitters if emitter.name in chosen]

    def with_sources(self, *emitters: Emitter) -> Self:
        """With more sources or backgrounds."""
        return type(self)(self.emitters + emitters)

    def replaced(self, *emitters: Emitter) -> Self:
        """With these in place of the ones that have their names."""
        by_name = {self[emitter.name].name: emitter for emitter in emitters}
        return type(self)(by_name.get(old.name, old) for old in self.emitters)

    def without(self, *names: str) -> Self:
        """Without these sources. Parameters that were linked to theirs stay linked to each other."""
        gone = _parameters_of([self[name] for name in names])
        kept = [emitter for emitter in self.emitters if emitter.name not in names]
        heirs: dict[str, str] = {}
        changes = {}
        for name, parameter in _parameters_of(one for one in kept if one.has_links).items():
            if parameter.link in gone:
                heir = heirs.setdefault(parameter.link, name)
                changes[name] = gone[parameter.link] if heir == name else replace(parameter, link=heir)
        return type(self)(_changed(kept, changes))

    def freed(self, *names: str) -> Self:
        """With the named parameters free. A source's name frees those that are free by default."""
        whole = [self[name] for name in names if name in self]
        usual = [f"{one.name}.{key}" for one in whole for key in one.parameters if one.rules[key].free]
        return super().freed(*(name for name in names if name not in self), *usual)

    def with_parameters(self, changes: Mapping[str, Parameter]) -> Self:
        for name, parameter in changes.items():
            self._parameter(name)
            number(parameter.value, "", name)
        return type(self)(_changed(self.emitters, changes))

    def _parameter(self, name: str) -> Parameter:
        emitter, _, key = name.rpartition(".")
        if emitter not in self or key not in self[emitter].parameters:
            raise unknown("parameter", name, [*self.parameters, *self.names])
        return self[emitter].parameters[key]

    def _rule(self, name: str) -> Rule:
        emitter, _, key = name.rpartition(".")
        return self[emitter].rules[key]

    def _expand(self, names: Iterable[str]) -> list[str]:
        expanded: list[str] = []
        for name in names:
            emitter, _, key = name.rpartition(".")
            if name in self:
                expanded += _parameters_of([self[name]])
            else:
                expanded += [f"{emitter}.ra", f"{emitter}.dec"] if key == "position" else [name]
        return expanded

    def to_record(self) -> list[dict[str, Any]]:
        return [emitter_to_record(emitter) for emitter in self.emitters]

    @classmethod
    def from_record(cls, record: list[dict[str, Any]]) -> Self:
        return cls(emitter_from_record(entry) for entry in record)

    def to_hdus(self, name: str) -> tuple[list[Any], Any]:
        return [], self.to_record()

    @classmethod
    def from_hdus(cls, hdus: Any, record: Any) -> Self:
        return cls.from_record(record)


def _parameters_of(emitters: Iterable[Emitter]) -> dict[str, Parameter]:
    parameters: dict[str, Parameter] = {}
    for emitter in emitters:
        parameters |= emitter.named_parameters
    return parameters


def _changed(emitters: Iterable[Emitter], changes: Mapping[str, Parameter]) -> tuple[Emitter, ...]:
    grouped: dict[str, dict[str, Parameter]] = {}
    for name, parameter in changes.items():
        emitter, _, key = name.rpartition(".")
        grouped.setdefault(emitter, {})[key] = parameter
    return tuple(one.with_parameters(grouped[one.name]) if one.name in grouped else one for one in emitters)


def _with_links_followed(emitters: tuple[Emitter, ...]) -> tuple[Emitter, ...]:
    """Make each linked parameter a copy of the one at the end of its chain of links."""
    if not any(emitter.has_links for emitter in emitters):
        return emitters
    parameters = _parameters_of(emitters)
    rules = {f"{emitter.name}.{key}": rule for emitter in emitters for key, rule in emitter.rules.items()}
    followers = follow_links(parameters)
    for name, follower in followers.items():
        own, other = rules[name], rules[str(follower.link)]
        if (own.unit, own.possible) != (other.unit, other.possible):
            raise InputError(f"{name} cannot be linked to {follower.link}, which is another kind of quantity.")
    return _changed(emitters, {name: one for name, one in followers.items() if one != parameters[name]})
