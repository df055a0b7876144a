"""`wait` and `schedule`: a lane that sleeps without a process, and an intent that recurs."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import NotRequired, TypedDict

from olane import Call, Capability, CapabilityResult, Host, hookimpl
from olane.kit import Draft, rules_of
from olane.plugins.schedules import SCHEDULER, schedule

_UNIT = r"(second|minute|hour|\w*day|week|month|morning|evening|night)"
_RECURS = re.compile(
    rf"\b((every|each|once an?) (\S+ )?{_UNIT}s?|hourly|daily|nightly|weekly|periodically)\b",
)
_WAITS = re.compile(
    rf"\b(wait|later|tomorrow|tonight|remind|(in|after) \S+ {_UNIT}s?"
    r"|(at|until) \d+(:\d\d|\s?[ap]m))",
)
_SHORTEST_SECONDS = 60


def _is_wanted(call: Call, pattern: re.Pattern[str]) -> bool:
    start = call.runner.state.start
    return start.chosen or bool(pattern.search(start.intent[:2000].lower()))


async def _tell_the_time(call: Call, draft: Draft) -> None:
    now = datetime.now().astimezone()
    note = await call.runner.prompts.message(
        "now", now=now.isoformat(timespec="minutes"), weekday=f"{now:%A}"
    )
    draft.notes += [] if note in draft.notes else [note]


class Until(TypedDict):
    seconds: NotRequired[float]
    until: NotRequired[datetime]


class WaitUntil(Capability):
    type = "wait"
    description = "Pause this task for some seconds, or until a time."
    parameters = Until
    orchestrates = True

    async def prepare(self, call: Call, draft: Draft) -> bool:
        if wanted := _is_wanted(call, _WAITS):
            await _tell_the_time(call, draft)
        return wanted

    async def run(self, call: Call) -> CapabilityResult:
        if len(call.config) != 1:
            return CapabilityResult(error="Give either seconds or until.")
        until = call.config.get("until") or datetime.now(UTC) + timedelta(
            seconds=call.config["seconds"]
        )
        if until.tzinfo is None:
            return CapabilityResult(
                error="until needs its offset from UTC, as in 2030-01-31T09:00:00+01:00."
            )
        await call.wait_until(until)
        return CapabilityResult(result={"now": datetime.now().astimezone().replace(microsecond=0)})


class Recurrence(TypedDict):
    intent: str
    every_seconds: int
    first: NotRequired[datetime]


class Schedule(Capability):
    type = "schedule"
    description = "Have a task done again and again."
    parameters = Recurrence
    idempotent = True
    requires_approval = True  # it spends tokens, and acts, with no end

    def __init__(self, host: Host) -> None:
        self._host = host

    async def prepare(self, call: Call, draft: Draft) -> bool:
        start = call.runner.state.start
        # An occurrence that could schedule would multiply.
        if wanted := _is_wanted(call, _RECURS) and start.caller != SCHEDULER and not start.parent:
            await _tell_the_time(call, draft)
        return wanted

    async def run(self, call: Call) -> CapabilityResult:
        start, given = call.runner.state.start, call.config
        if given["every_seconds"] < _SHORTEST_SECONDS:
            return CapabilityResult(error=f"every_seconds must be at least {_SHORTEST_SECONDS}.")
        self._host.model(start.model)  # raises now, and not at each occurrence, if it has none such
        rules = rules_of(start)
        if chosen := rules["enabled_capability_types"]:
            rules["enabled_capability_types"] = [n for n in chosen if n in self._host.capabilities]
        made = await schedule(
            self._host,
            f"auto-{call.idempotency_key[:13]}",
            given["intent"],
            start.node,
            every=timedelta(seconds=given["every_seconds"]),
            first=given.get("first"),
            **rules,
        )
        return CapabilityResult(result={"schedule": made.name, "first": made.first})


@hookimpl
def olane_capabilities(host: Host) -> Iterable[Capability]:
    return [WaitUntil(), Schedule(host)]
