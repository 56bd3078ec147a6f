"""The changes that any set of named parameters allows, whether a sky model's or a user's own."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from gammalike.errors import InputError, unknown
from gammalike.models.parameter import Parameter, Rule


class ParameterSet:
    """Every method returns a new object."""

    parameters: Any
    """A mapping from names to `Parameter`."""

    def with_parameters(self, changes: Mapping[str, Parameter]) -> Self:
        """With whole parameters replaced. They must hold plain numbers within their limits."""
        raise NotImplementedError

    @property
    def free_parameters(self) -> list[str]:
        """The names of the parameters that a fit varies. Linked ones count once."""
        return [name for name, parameter in self.parameters.items() if parameter.free and not parameter.link]

    def frozen(self, *names: str) -> Self:
        """With the named parameters fixed; with no names, all of them."""
        owners = [self._owner(name) for name in self._expand(names or self.parameters)]
        return self.with_parameters({n: replace(self._parameter(n), free=False, error=math.nan) for n in owners})

    def freed(self, *names: str) -> Self:
        """With the named parameters free."""
        owners = [self._owner(name) for name in self._expand(names)]
        return self.with_parameters({name: replace(self._parameter(name), free=True) for name in owners})

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """With new values, as in `model.with_values({"Crab.index": 2.2})`."""
        changes = {}
        for name, value in values.items():
            owner = self._owner(name)
            changed = replace(self._parameter(owner), value=value, error=math.nan, fitted=False)
            changes[owner] = changed.checked(name, self._rule(name).unit)
        return self.with_parameters(changes)

    def fixed_at(self, values: Mapping[str, Any]) -> Self:
        """With these parameters set and frozen, which is how a null hypothesis usually arises."""
        return self.with_values(values).frozen(*values) if values else self

    def bounded(self, name: str, min: Any = None, max: Any = None) -> Self:
        """With new limits on a parameter. None keeps a limit; infinity lifts it as far as makes sense."""
        owner = self._owner(name)
        old = self._parameter(owner)
        new = replace(old, min=old.min if min is None else min, max=old.max if max is None else max)
        return self.with_parameters({owner: self._rule(name)._replace(usual=(None, None)).apply(new, name)})

    def linked(self, name: str, *, to: str) -> Self:
        """With parameter `name` always equal to parameter `to`."""
        followers, owners = self._expand([name]), self._expand([to])
        if len(followers) != len(owners) or len(owners) > 2:
            raise InputError(f"Link one parameter to another, or one position to another, not {name!r} to {to!r}.")
        pairs = zip(followers, owners, strict=True)
        return self.with_parameters({one: replace(self._parameter(one), link=other) for one, other in pairs})

    def _parameter(self, name: str) -> Parameter:
        if name not in self.parameters:
            raise unknown("parameter", name, self.parameters)
        return self.parameters[name]

    def _rule(self, name: str) -> Rule:
        return Rule()

    def _owner(self, name: str) -> str:
        return self._parameter(name).link or name

    def _expand(self, names: Iterable[str]) -> list[str]:
        """The parameters that these names stand for."""
        return list(names)


def follow_links(parameters: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """Each linked parameter as a copy of the one at the end of its chain of links."""
    followers = {}
    for name in parameters:
        chain = [name]
        while (link := parameters[chain[-1]].link) is not None:
            if link not in parameters:
                raise unknown("parameter", link, parameters)
            if link in chain:
                raise InputError(f"These parameters are linked in a circle: {', '.join(chain)}.")
            chain.append(link)
        if len(chain) > 1:
            followers[name] = replace(parameters[chain[-1]], link=chain[-1])
    return followers
