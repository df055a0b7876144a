"""The flags of the tools in a lane's reach. Of two versions of a tool, the stricter holds.

They are recorded as JSON: by address, each of `Tool.guards` with the tools that have it.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

from attrs import evolve

from olane._nodes.registry import Target
from olane._nodes.tool import Tool
from olane._schema.json import canonical, load_payload
from olane.records import Json

_Guards = Mapping[tuple[str, str], frozenset[str]]


def of_tools(tools: Mapping[tuple[str, str], Tool]) -> Json:
    return _as_text({key: tool.guards for key, tool in tools.items()})


@lru_cache(maxsize=64)
def stricter(one: Json, other: Json) -> Json:
    merged = dict(_read(one))
    for key, guards in _read(other).items():
        merged[key] = guards.union(merged.get(key, ()))
    return _as_text(merged)


def tighten(target: Target, recorded: Json) -> Target:
    tool = target.tool
    guards = _read(recorded).get((target.address, tool.name))
    if guards is None or guards <= tool.guards:
        return target
    guards |= tool.guards
    tightened = evolve(
        tool,
        read_only="effect" not in guards,
        idempotent="once" not in guards,
        requires_approval="approval" in guards,
        hidden="hidden" in guards,
        workflow=tool.workflow and "once" not in guards,
        orchestrates=tool.orchestrates and "once" not in guards,
    )
    return evolve(target, tool=tightened)


def _as_text(guards: _Guards) -> Json:
    by_address: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for address, name in sorted(guards):
        for guard in guards[address, name]:
            by_address[address][guard].append(name)
    return canonical(by_address).decode()


@lru_cache(maxsize=64)
def _read(text: Json) -> _Guards:
    guards: dict[tuple[str, str], set[str]] = defaultdict(set)
    for address, by_guard in load_payload(text).items():
        for guard, names in by_guard.items():
            for name in names:
                guards[address, name].add(guard)
    return {key: frozenset(found) for key, found in guards.items()}
