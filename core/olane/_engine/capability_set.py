"""A lane's capabilities, with what its journal records of them."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from olane._engine import flags
from olane._engine.capability import Capability
from olane._values.address import CAPABILITIES
from olane._values.errors import invalid_parameters
from olane.records import Json


def class_name(value: object) -> str:
    """Without the module, which differs between a script and its import, unless that is ours."""
    kind = type(value)
    is_ours = kind.__module__.startswith("olane.")
    return f"olane.{kind.__name__}" if is_ours else kind.__name__


class CapabilitySet:
    """A host's is worked out once, and serves every lane that names no others."""

    def __init__(self, by_name: Mapping[str, Capability]) -> None:
        self.by_name = by_name
        self.names = tuple(by_name)
        self.classes = tuple(map(class_name, by_name.values()))

    @classmethod
    def of(cls, given: Iterable[object]) -> "CapabilitySet":
        found: dict[str, Capability] = {}
        for capability in given:
            if not isinstance(capability, Capability) or not hasattr(capability, "type"):
                raise invalid_parameters(
                    f"{capability!r:.80} is not an instance of a Capability with a type."
                )
            other = found.setdefault(str(capability.type), capability)
            if other is not capability:
                both = f"{type(other).__name__} and {type(capability).__name__}"
                raise invalid_parameters(f"{both} both have the type {capability.type!r}.")
        return cls(found)

    def only(self, names: Iterable[str]) -> "CapabilitySet":
        wanted = set(names)
        if wanted.issuperset(self.names):
            return self
        return CapabilitySet({name: self.by_name[name] for name in self.names if name in wanted})

    def configured_apart_from(self, other: "CapabilitySet") -> tuple[str, ...]:
        """Those for which the other's instance of the same class would not do."""
        if other is self:
            return ()
        return tuple(
            name
            for name, capability in self.by_name.items()
            if capability is not other.by_name.get(name) and _has_settings(capability)
        )

    @cached_property
    def flags(self) -> Json:
        calls = (each for each in self.by_name.values() if not each.is_part_of_the_loop)
        return flags.of_tools({(CAPABILITIES, str(each.type)): each.tool for each in calls})


def _has_settings(capability: Capability) -> bool:
    state = object.__getstate__(capability)  # its attributes, and its slots if it has any
    parts: Any = state if isinstance(state, tuple) else (state,)
    names = {name for part in parts if part for name in part}
    return bool(names - {"tool", "is_part_of_the_loop"})
