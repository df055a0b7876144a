"""A schedule, and the times at which it is due. Those are in milliseconds since 1970."""

from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from olane import Host, Model, OlaneError
from olane.kit import model_settings, scope_text
from olane.plugins.schedules import _cron

SCHEDULER = "o://schedules"
LATENESS_MS = 3_600_000  # an occurrence that has not started by then is missed
_SKEW_MS = 60_000  # by how much two clocks can differ while both are taken to be right
_MILLISECOND = timedelta(milliseconds=1)
_EPOCH = datetime.fromtimestamp(0, UTC)


class Schedule(NamedTuple):
    """It has either `every`, or `cron` and `timezone`."""

    name: str
    intent: str
    node: str
    every: timedelta | None
    first: datetime
    options: dict[str, Any]
    policies: list[str]
    has_deps: bool
    middleware: tuple[str, ...] = ()
    model_settings: str | None = None
    program: str = ""
    cron: str | None = None
    timezone: str | None = None
    first_was_given: bool = True

    @property
    def scope(self) -> Any:
        return self.options.get("scope")


def scope_of(schedule: Schedule) -> str:
    return scope_text(schedule.scope)


def as_ms(time: datetime) -> int:
    return (time - _EPOCH) // _MILLISECOND


def as_datetime(time: int) -> datetime:
    return _EPOCH + time * _MILLISECOND


def next_time(schedule: Schedule, after: int) -> int | None:
    first = as_ms(schedule.first)
    # A `first` that was not given is when the schedule was made. If that lies well ahead, it was
    # read from a clock that was wrong, and waiting for it would silence the schedule.
    if schedule.first_was_given or after >= first - _SKEW_MS:
        after = max(after, first - 1)
    return _next_in_pattern(schedule, after)


def due_time(schedule: Schedule, now: int) -> int | None:
    """The time of the occurrence that may start now."""
    latest = latest_in_pattern(schedule, now)
    if latest is None or now - latest > LATENESS_MS:
        return None
    first = as_ms(schedule.first)
    was_made_by_a_fast_clock = not schedule.first_was_given and now < first - _SKEW_MS
    return latest if latest >= first or was_made_by_a_fast_clock else None


def latest_in_pattern(schedule: Schedule, now: int) -> int | None:
    """For a cron expression, it looks back only as far as an occurrence may be late."""
    if schedule.every:
        return now - (now - as_ms(schedule.first)) % (schedule.every // _MILLISECOND)
    latest = None
    time = _next_in_pattern(schedule, now - LATENESS_MS - 1)
    while time is not None and time <= now:
        latest = time
        time = _next_in_pattern(schedule, time)
    return latest


def _next_in_pattern(schedule: Schedule, after: int) -> int | None:
    if schedule.every:
        interval = schedule.every // _MILLISECOND
        return after + interval - (after - as_ms(schedule.first)) % interval
    assert schedule.cron
    assert schedule.timezone
    return _cron.next_time(schedule.cron, schedule.timezone, after)


def what_is_missing(schedule: Schedule, host: Host) -> str | None:
    """Of the rules that it was made under."""
    if policies := set(schedule.policies) - {policy.name for policy in host.policies}:
        return f"the policy {min(policies)!r}"
    if middleware := set(schedule.middleware) - {each.name for each in host.middleware}:
        return f"the middleware {min(middleware)!r}"
    if schedule.has_deps and not host.deps:
        return "the deps"
    name = schedule.options.get("model")
    if schedule.model_settings not in (None, settings_of_model(host, schedule.node, name)):
        return f"the model {name!r} with {schedule.model_settings}"
    return None


def settings_of_model(host: Host, node: str, name: str | None) -> str | None:
    """Those of the model that a lane of this node would get by this name, if it would get one."""
    if name is None or node not in host.nodes:
        return None
    try:
        model = model_of(host, node, name)
    except OlaneError:
        return None
    return model_settings(model)


def model_of(host: Host, node: str, name: str) -> Model:
    return host.model(name, node=node)
