"""The model of a field: its sources and backgrounds."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from gammalike.errors import InputError, unknown
from gammalike.models.parameter import Parameter
from gammalike.models.records import emitter_from_record, emitter_to_record
from gammalike.models.sources import Background, Emitter, Source
from gammalike.sky.values import number
from gammalike.storage import Saved


@dataclass(frozen=True, init=False, repr=False)
class Model(Saved, kind="model"):
    """Sources and backgrounds. Every method returns a new model.

    A parameter is called "<source>.<parameter>", as in "Crab.index". "Crab.position" stands
    for its ra and dec together.
    """

    emitters: tuple[Emitter, ...]

    def __init__(self, emitters: Iterable[Emitter] = ()) -> None:
        emitters = tuple(emitters)
        for emitter in emitters:
            if not isinstance(emitter, Emitter):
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
        return _parameters_of(self.emitters)

    @property
    def free_parameters(self) -> list[str]:
        """The names of the parameters that a fit varies. Linked ones count once."""
        return [name for name, parameter in self.parameters.items() if parameter.free and not parameter.link]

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
        for name, parameter in _parameters_of(kept).items():
            if parameter.link in gone:
                heir = heirs.setdefault(parameter.link, name)
                changes[name] = gone[parameter.link] if heir == name else replace(parameter, link=heir)
        return type(self)(_changed(kept, changes))

    def frozen(self, *names: str) -> Self:
        """With the named parameters or whole sources fixed; with no names, everything."""
        parameters = self.parameters
        chosen = [self._owner(name) for name in self._expand(names or self.names)]
        return self.with_parameters({name: replace(parameters[name], free=False, error=math.nan) for name in chosen})

    def freed(self, *names: str) -> Self:
        """With the named parameters free. A source's name frees those that are free by default."""
        parameters = self.parameters
        usual = [
            f"{name}.{key}"
            for name in names
            if name in self
            for key in self[name].parameters
            if self[name].rules[key].free
        ]
        chosen = [self._owner(name) for name in self._expand([n for n in names if n not in self] + usual)]
        return self.with_parameters({name: replace(parameters[name], free=True) for name in chosen})

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """With new values, as in `model.with_values({"Crab.index": 2.2})`."""
        changes = {}
        for name, value in values.items():
            owner = self._owner(name)
            changed = replace(self._parameter(owner), value=value, error=math.nan)
            changes[owner] = changed.checked(name, self._rule(name).unit)
        return self.with_parameters(changes)

    def bounded(self, name: str, min: Any = None, max: Any = None) -> Self:
        """With new limits on a parameter. None keeps a limit; infinity lifts it as far as makes sense."""
        owner = self._owner(name)
        old = self._parameter(owner)
        new = replace(old, min=old.min if min is None else min, max=old.max if max is None else max)
        return self.with_parameters({owner: self._rule(name)._replace(usual=(None, None)).apply(new, name)})

    def linked(self, name: str, *, to: str) -> Self:
        """With parameter `name` always equal to parameter `to`."""
        followers, owners = self._expand([name]), self._expand([to])
        if len(followers) != len(owners) or name in self or to in self:
            raise InputError(f"Link one parameter to another, or one position to another, not {name!r} to {to!r}.")
        pairs = zip(followers, owners, strict=True)
        return self.with_parameters({one: replace(self._parameter(one), link=other) for one, other in pairs})

    def with_parameters(self, changes: Mapping[str, Parameter]) -> Self:
        """With whole parameters replaced. They must hold plain numbers within their limits."""
        for name, parameter in changes.items():
            self._parameter(name)
            number(parameter.value, "", name)
        return type(self)(_changed(self.emitters, changes))

    def _parameter(self, name: str) -> Parameter:
        emitter, _, key = name.rpartition(".")
        if emitter not in self or key not in self[emitter].parameters:
            raise unknown("parameter", name, [*self.parameters, *self.names])
        return self[emitter].parameters[key]

    def _rule(self, name: str) -> Any:
        emitter, _, key = name.rpartition(".")
        return self[emitter].rules[key]

    def _owner(self, name: str) -> str:
        return self._parameter(name).link or name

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

    def to_hdus(self) -> tuple[list[Any], dict[str, Any]]:
        return [], {"model": self.to_record()}

    @classmethod
    def from_hdus(cls, hdus: Any, record: dict[str, Any]) -> Self:
        return cls.from_record(record["model"])


def _parameters_of(emitters: Iterable[Emitter]) -> dict[str, Parameter]:
    return {f"{emitter.name}.{key}": value for emitter in emitters for key, value in emitter.parameters.items()}


def _changed(emitters: Iterable[Emitter], changes: Mapping[str, Parameter]) -> tuple[Emitter, ...]:
    grouped: dict[str, dict[str, Parameter]] = {}
    for name, parameter in changes.items():
        emitter, _, key = name.rpartition(".")
        grouped.setdefault(emitter, {})[key] = parameter
    return tuple(one.with_parameters(grouped[one.name]) if one.name in grouped else one for one in emitters)


def _with_links_followed(emitters: tuple[Emitter, ...]) -> tuple[Emitter, ...]:
    """Make each linked parameter a copy of the one at the end of its chain of links."""
    if not any(parameter.link for emitter in emitters for parameter in emitter.parameters.values()):
        return emitters
    parameters = _parameters_of(emitters)
    rules = {f"{emitter.name}.{key}": rule for emitter in emitters for key, rule in emitter.rules.items()}
    changes = {}
    for name in parameters:
        chain = [name]
        while (link := parameters[chain[-1]].link) is not None:
            if link not in parameters:
                raise unknown("parameter", link, parameters)
            if link in chain:
                raise InputError(f"These parameters are linked in a circle: {', '.join(chain)}.")
            chain.append(link)
        owner = chain[-1]
        if (rules[name].unit, rules[name].possible) != (rules[owner].unit, rules[owner].possible):
            raise InputError(f"{name} cannot be linked to {owner}, which is another kind of quantity.")
        if owner != name and parameters[name] != replace(parameters[owner], link=owner):
            changes[name] = replace(parameters[owner], link=owner)
    return _changed(emitters, changes)
