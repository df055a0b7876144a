"""Schedules, as named values in the store."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Unpack

from olane import Address, ErrorCode, Host, OlaneError
from olane.kit import (
    ANY_SCOPE,
    LaneOptions,
    Schema,
    escape_surrogates,
    from_json,
    model_settings,
    options_as_json,
    scope_text,
    to_json,
)

SCHEDULER = "o://schedules"
# These are not JSON, so they are no lane's scope, and `o://lane` cannot reach them.
SCHEDULES, LAST_RUNS = "olane.schedules", "olane.schedules.last"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}")
_OF_ONE_LANE = frozenset({"id", "caller", "previous", "parent_lane_id"})


class Schedule(NamedTuple):
    name: str
    intent: str
    node: str
    every: timedelta
    first: datetime
    options: dict[str, Any]
    policies: list[str]
    has_deps: bool
    middleware: tuple[str, ...] = ()
    model_settings: str | None = None
    program: str = ""

    def what_is_missing(self, host: Host) -> str | None:
        """Of the rules that it was made under."""
        if policies := set(self.policies) - {policy.name for policy in host.policies}:
            return f"the policy {min(policies)!r}"
        if middleware := set(self.middleware) - {each.name for each in host.middleware}:
            return f"the middleware {min(middleware)!r}"
        if self.has_deps and not host.deps:
            return "the deps"
        name = self.options.get("model")
        if self.model_settings not in (None, settings_of_model(host, self.node, name)):
            return f"the model {name!r} with {self.model_settings}"
        return None

    def latest(self, now: datetime) -> datetime | None:
        """The time of the last occurrence that is due."""
        return (
            self.first + (now - self.first) // self.every * self.every
            if now >= self.first
            else None
        )


async def schedule(
    host: Host,
    name: str,
    intent: str,
    node: str,
    *,
    every: timedelta,
    first: datetime | None = None,
    **options: Unpack[LaneOptions],
) -> Schedule:
    """Make or replace the schedule of this name. Calling it again at each start changes nothing."""
    if not _NAME.fullmatch(name):
        raise _bad(f"{name!r:.100} cannot name a schedule. Use up to 80 of A-Z a-z 0-9 _ . -")
    if not timedelta(seconds=1) <= every <= timedelta(days=3660):
        raise _bad(f"every must be a second or more, and at most ten years, got {every}.")
    if first and first.tzinfo is None:
        raise _bad("first needs a time zone.")
    if not intent.strip():
        raise _bad("The intent must be text that says what to do.")
    old = await read(host, name)
    if old and scope_text(old.options.get("scope")) != scope_text(options.get("scope")):
        raise OlaneError(
            f"The name {name!r} is taken by a schedule of another scope.", ErrorCode.INVALID_STATE
        )
    first = first or (old.first if old else datetime.now(UTC).replace(microsecond=0))
    node = str(Address(node))
    if old and host.lanes.program_of(node) and not host.lanes.is_own(node, old.program):
        message = f"The name {name!r} is taken by a schedule of the program {old.program}."
        raise OlaneError(f"{message} Choose another, or unschedule it.", ErrorCode.INVALID_STATE)
    stored = _storable(options)
    made = Schedule(
        name,
        intent,
        node,
        every,
        first,
        stored,
        policies=[policy.name for policy in host.policies],
        has_deps=host.deps is not None,
        middleware=tuple(each.name for each in host.middleware),
        model_settings=settings_of_model(host, node, stored.get("model")),
        program=host.lanes.program_of(node),
    )
    await host.store.put(SCHEDULES, name, escape_surrogates(to_json(made)))
    return made


def settings_of_model(host: Host, node: str, name: str | None) -> str | None:
    """Those of the model that a lane of this node would get by this name, if it would get one."""
    if name is None or node not in host.nodes:
        return None
    of_node = host.nodes[node].olane_defaults.get("model")
    try:
        model = host.model(of_node if getattr(of_node, "name", None) == name else name)
    except OlaneError:
        return None
    return model_settings(model)


def _storable(options: LaneOptions) -> dict[str, Any]:
    if name := min(_OF_ONE_LANE.intersection(options), default=None):
        raise _bad(f"A schedule cannot keep the option {name}.")
    return options_as_json(options)


async def read(host: Host, name: str) -> Schedule | None:
    text = await host.store.get(SCHEDULES, name)
    return None if text is None else Schema.of(Schedule).convert(from_json(text))


async def schedules(host: Host, *, scope: Any = ANY_SCOPE) -> Sequence[Schedule]:
    found = [await read(host, name) for name in await host.store.keys(SCHEDULES, "")]
    return [each for each in found if each and _is_in(each, scope)]


async def unschedule(host: Host, name: str, *, scope: Any = ANY_SCOPE) -> None:
    """Start no more occurrences. One that has started goes on."""
    found = _NAME.fullmatch(name) and await read(host, name)
    if not (found and _is_in(found, scope)):
        raise OlaneError(f"No schedule {name!r:.100}.", ErrorCode.NOT_FOUND)
    # Its count stays, or a later schedule of this name could use the ids of deleted lanes again.
    await host.store.put(SCHEDULES, name, None)


def _is_in(found: Schedule, scope: Any) -> bool:
    return scope is ANY_SCOPE or scope_text(found.options.get("scope")) == scope_text(scope)


def _bad(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.INVALID_PARAMETERS)
