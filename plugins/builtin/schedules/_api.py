"""Making, listing and removing schedules."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Unpack
from zoneinfo import ZoneInfo

from olane import Address, ErrorCode, Host, Node, OlaneError
from olane.kit import (
    ANY_SCOPE,
    LaneOptions,
    RequestOptions,
    now_ms,
    options_as_json,
    scope_text,
    workflow_intent,
)
from olane.plugins.schedules import _storage
from olane.plugins.schedules._occurrences import Occurrences
from olane.plugins.schedules._schedule import (
    Schedule,
    as_datetime,
    next_time,
    scope_of,
    settings_of_model,
)
from olane.plugins.schedules._storage import Place
from olane.plugins.schedules._upgrade import upgrade
from olane.plugins.schedules.checks import check_intent, check_lane, check_times

_URL_WITH_SECRETS = re.compile(r"://[^/\s]*@|://\S*\?")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}")
_OF_ONE_LANE = frozenset({"id", "caller", "previous", "replaces", "parent_lane_id"})
_WHY_NOT = {
    "thread": "Each occurrence would cancel a turn that waits for a person. "
    "An occurrence is told the result of the one before it anyway.",
    "files": "Give the node a tool that returns the file, so that each occurrence reads it anew.",
    "fork": "A fork is of one lane.",
    "handoff": 'To let its lanes hand over, give offer=["handoff"].',
}


async def schedule(
    host: Host,
    name: str,
    intent: str,
    node: Node | str,
    *,
    every: timedelta | None = None,
    cron: str | None = None,
    timezone: str | ZoneInfo | None = None,
    first: datetime | None = None,
    **options: Unpack[LaneOptions],
) -> Schedule:
    """Make or replace its scope's schedule of this name. Calling it again changes nothing.

    Give `every`, or `cron` with a `timezone` (UTC by default). Nothing starts before `first`.
    """
    node = _address_of(node)
    is_default_store = any(map(host.lanes.program_of, host.nodes))
    if is_default_store and node not in host.nodes:
        raise OlaneError(
            f"Start {node} before you schedule for it. All your programs share the default store, "
            "and a schedule belongs to that of its node. For another program's node, name a store.",
            ErrorCode.INVALID_STATE,
        )
    return await make_schedule(host, name, intent, node, every, cron, timezone, first, options)


async def schedule_workflow(
    host: Host,
    name: str,
    node: Node | str,
    workflow: str,
    params: Mapping[str, Any] | None = None,
    *,
    every: timedelta | None = None,
    cron: str | None = None,
    timezone: str | ZoneInfo | None = None,
    first: datetime | None = None,
    **options: Unpack[RequestOptions],
) -> Schedule:
    """As `schedule`, for a workflow. The node must be in this host, which checks the params."""
    if not (isinstance(workflow, str) and workflow):
        raise _bad(f"Name the workflow as text, got {workflow!r:.80}.")
    asked: Any = {**options, "workflow": workflow, "params": params}
    intent = workflow_intent(workflow, params)
    node = _address_of(node)
    return await make_schedule(host, name, intent, node, every, cron, timezone, first, asked)


def _address_of(node: Node | str) -> str:
    return str(node.address if isinstance(node, Node) else Address(node))


async def make_schedule(
    host: Host,
    name: str,
    intent: str,
    node: str,
    every: timedelta | None,
    cron: str | None,
    timezone: str | ZoneInfo | None,
    first: datetime | None,
    options: LaneOptions,
) -> Schedule:
    """For the command too, which has no node, and is no program."""
    if not _NAME.fullmatch(name):
        raise _bad(f"{name!r:.100} cannot name a schedule. Use up to 80 of A-Z a-z 0-9 _ . -")
    check_intent(intent)
    zone = timezone.key if isinstance(timezone, ZoneInfo) else timezone
    if cron is not None and timezone is None:
        zone = "UTC"
    check_times(every, cron, zone, first)
    if option := min(_OF_ONE_LANE.intersection(options), default=None):
        raise _bad(f"A schedule cannot keep the option {option}.")
    stored = options_as_json(options)
    node = str(Address(node))
    _check_request(host, node, stored)
    check_lane(host, intent, node, stored)
    made = Schedule(
        name,
        intent,
        node,
        every,
        first or as_datetime(now_ms()).replace(microsecond=0),
        stored,
        policies=[policy.name for policy in host.policies],
        has_deps=host.deps is not None,
        middleware=tuple(each.name for each in host.middleware),
        model_settings=settings_of_model(host, node, stored.get("model")),
        program=host.lanes.program_of(node),
        cron=cron and " ".join(cron.split()),
        timezone=zone,
        first_was_given=first is not None,
    )
    await upgrade(host.store)
    if old := await _storage.read(host.store, _storage.place_of(made)):
        if made.program and not host.lanes.is_own(node, old.program):
            message = f"The name {name!r} is taken by a schedule of the program {old.program}."
            raise OlaneError(
                f"{message} Choose another, or unschedule it.", ErrorCode.INVALID_STATE
            )
        made = made._replace(program=made.program or old.program)
        if first is None and _keeps_its_first(old, made):
            made = made._replace(first=old.first, first_was_given=old.first_was_given)
    await _storage.write(host.store, made)
    return made


def _check_request(host: Host, node: str, options: Mapping[str, Any]) -> None:
    for option, why in _WHY_NOT.items():
        if options.get(option):
            raise _bad(f"A schedule cannot keep the option {option}. {why}")
    if _URL_WITH_SECRETS.search(str(options.get("model", ""))):
        raise _bad(
            "A schedule is stored, so its model's URL cannot have a password or a query. "
            "Make that model a default of the node."
        )
    if options.get("workflow") and node not in host.nodes:
        message = f"Start {node} before you schedule its workflow, so that its params are checked."
        raise OlaneError(message, ErrorCode.INVALID_STATE)


def _keeps_its_first(old: Schedule, new: Schedule) -> bool:
    """If not, a time of the new pattern that has just passed does not count as an occurrence."""
    has_not_begun = old.first_was_given and old.first > new.first
    return has_not_begun or (old.cron, old.timezone) == (new.cron, new.timezone)


async def schedules(host: Host, *, scope: Any = ANY_SCOPE) -> Sequence[Schedule]:
    """By name, and then by scope."""
    await upgrade(host.store)
    found = {}
    only = None if scope is ANY_SCOPE else scope_text(scope)
    for pointer in await _storage.pointers(host.store, only):
        if each := await _storage.follow(host.store, pointer):
            found[each.name, scope_of(each)] = each
    return [found[key] for key in sorted(found)]


async def unschedule(host: Host, name: str, *, scope: Any = ANY_SCOPE) -> None:
    """Start no more occurrences. One that has started goes on.

    `scope` may be left out if only one scope has a schedule of this name.
    """
    if scope is ANY_SCOPE:
        found = [each for each in await schedules(host) if each.name == name]
    else:
        await upgrade(host.store)
        one = await _storage.read(host.store, Place.of(scope_text(scope), name))
        found = [one] if one else []
    if not found:
        raise OlaneError(f"No schedule {name!r:.100}.", ErrorCode.NOT_FOUND)
    if len(found) > 1:
        raise _bad(f"{len(found)} scopes have a schedule {name!r}. Give the scope.")
    await _storage.remove(host.store, _storage.place_of(found[0]))
    await Occurrences(host, found[0]).cancel_unstarted()


def next_occurrence(schedule: Schedule) -> datetime | None:
    """The time of its next occurrence after this moment, in its time zone."""
    time = next_time(schedule, now_ms())
    if time is None:
        return None
    return as_datetime(time).astimezone(ZoneInfo(schedule.timezone) if schedule.timezone else None)


def _bad(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.INVALID_PARAMETERS)
