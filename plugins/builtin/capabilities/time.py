"""`wait` and `schedule`: a lane that sleeps without a process, and an intent that recurs.

A model is offered them only if its lane names them, as in `offer=["wait"]`.
"""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, NotRequired, TypedDict

from attrs import evolve

from olane import Capability, CapabilityResult, ErrorCode, Host, OlaneError, hookimpl
from olane.kit import (
    Draft,
    LaneCall,
    LaneOptions,
    Runner,
    Schema,
    Tool,
    load_payload,
    model_settings,
    model_text,
    now_ms,
)
from olane.plugins.capabilities._loaders import prompts_of
from olane.plugins.schedules import SCHEDULER, next_occurrence, schedule, settings_of_model
from olane.plugins.schedules.checks import check_intent, check_times

_SHORTEST_SECONDS = 60
_LONGEST_SECONDS = 3660 * 86400


def _now() -> datetime:
    return datetime.fromtimestamp(now_ms() / 1000, UTC).astimezone()


async def _tell_the_time(call: LaneCall, draft: Draft) -> None:
    now = _now()
    note = await prompts_of(call.runner).message(
        "now", now=now.isoformat(timespec="minutes"), weekday=f"{now:%A}"
    )
    if note not in draft.notes:
        draft.notes.append(note)


class Until(TypedDict):
    seconds: NotRequired[float]
    until: NotRequired[datetime]


class WaitUntil(Capability):
    type = "wait"
    description = "Pause this task for some seconds, or until a time."
    parameters = Until
    orchestrates = True

    async def prepare(self, call: LaneCall, draft: Draft) -> bool:
        if wanted := call.runner.was_asked_for(self):
            await _tell_the_time(call, draft)
        return wanted

    async def run(self, call: LaneCall) -> CapabilityResult:
        if len(call.config) != 1:
            return CapabilityResult(error="Give either seconds or until.")
        until = call.config.get("until") or _now() + timedelta(seconds=call.config["seconds"])
        if until.tzinfo is None:
            return CapabilityResult(
                error="until needs its offset from UTC, as in 2030-01-31T09:00:00+01:00."
            )
        await call.wait_until(until)
        return CapabilityResult(result={"now": _now().replace(microsecond=0)})


class Recurrence(TypedDict):
    intent: str
    every_seconds: NotRequired[int]
    cron: NotRequired[str]
    timezone: NotRequired[str]
    first: NotRequired[datetime]


class _Interval(TypedDict):
    """All that `schedule` took in Olane 0.1.0."""

    intent: str
    every_seconds: int
    first: NotRequired[datetime]


class _RecurrenceSchema(Schema):
    """A call that has waited for its approval since that release still means the same."""

    def checks_the_same_as(self, text: str) -> bool:
        return super().checks_the_same_as(text) or Schema.of(_Interval).checks_the_same_as(text)


class Schedule(Capability):
    type = "schedule"
    description = "Have a task done again and again."
    parameters = Recurrence
    idempotent = True
    requires_approval = True  # it spends tokens, and acts, with no end

    def __init__(self, host: Host) -> None:
        self._host = host

    @cached_property
    def tool(self) -> Tool:
        plain: Tool = super().tool
        parameters = plain.signature.parameters

        def convert(value: Any) -> Any:
            # Here, a mistake goes back to the model before a person is asked to approve it.
            arguments = parameters.convert(value)
            _check_recurrence(arguments["config"])
            return arguments

        return evolve(plain, schema=_RecurrenceSchema(parameters.schema, convert))

    async def prepare(self, call: LaneCall, draft: Draft) -> bool:
        start = call.runner.state.start
        # An occurrence that could schedule would multiply.
        may_schedule = start.caller != SCHEDULER and not start.parent
        if wanted := may_schedule and call.runner.was_asked_for(self):
            await _tell_the_time(call, draft)
        return wanted

    async def run(self, call: LaneCall) -> CapabilityResult:
        start, given = call.runner.state.start, call.config
        rules = _rules_of(call.runner, self._host)
        made = await schedule(
            self._host,
            f"auto-{call.idempotency_key[:13]}",
            given["intent"],
            start.node,
            every=_interval(given),
            cron=given.get("cron"),
            timezone=given.get("timezone"),
            first=given.get("first"),
            **rules,
        )
        first = next_occurrence(made) if made.cron else made.first
        return CapabilityResult(result={"schedule": made.name, "first": first})


def _interval(given: Mapping[str, Any]) -> timedelta | None:
    return timedelta(seconds=given["every_seconds"]) if "every_seconds" in given else None


def _check_recurrence(given: Mapping[str, Any]) -> None:
    check_intent(given["intent"])
    if problem := _problem_with_times(given):
        raise OlaneError(problem, ErrorCode.INVALID_PARAMETERS)
    check_times(_interval(given), given.get("cron"), given.get("timezone"), given.get("first"))


def _problem_with_times(given: Mapping[str, Any]) -> str | None:
    if ("every_seconds" in given) == ("cron" in given):
        return "Give either every_seconds or cron."
    # The model has been told the local time, so UTC would be a trap as a default.
    if ("cron" in given) != ("timezone" in given):
        return "cron and timezone go together. Name the zone as in Europe/Berlin, or UTC."
    if not _SHORTEST_SECONDS <= given.get("every_seconds", _SHORTEST_SECONDS) <= _LONGEST_SECONDS:
        return f"every_seconds must be at least {_SHORTEST_SECONDS}, and at most ten years."
    return None


def _rules_of(runner: Runner, host: Host) -> LaneOptions:
    """The options that put an occurrence under this lane's rules, or else under its node's."""
    state = runner.state
    start = state.start
    named = state.definition.given
    rules: LaneOptions = {
        "extra_instructions": start.extra_instructions,
        "reach": start.reach,
        "scope": load_payload(start.scope),
        "max_cycles": start.max_cycles,
        "token_budget": start.token_budget,
        "cost_budget": start.cost_budget,
        "time_budget": start.time_budget_ms and start.time_budget_ms / 1000,
        "offer": state.definition.offer,
    }
    of_node = host.nodes[start.node].olane_defaults
    if state.model and ("model" in named or "model" not in of_node):  # a workflow has none
        model = model_text(runner.model)
        if settings_of_model(host, start.node, model) != model_settings(runner.model):
            message = f"No later lane could have this lane's model, {state.model!r}."
            raise OlaneError(
                f"{message} Make it the node's or the host's.", ErrorCode.NOT_CONFIGURED
            )
        rules["model"] = model
    # `schedule` refuses what is an object here, since no occurrence could have it.
    if "instructions" in named:
        rules["instructions"] = runner.equipment.instructions or state.definition.instructions
    if "middleware" in named:
        rules["middleware"] = runner.middleware
    if "capabilities" in named or "enabled_capability_types" in named:
        rules["enabled_capability_types"] = [
            name
            for name, capability in runner.capabilities.items()
            if type(capability) is type(host.capabilities.get(name))
            and name not in state.definition.own_capabilities
        ]
    return rules


@hookimpl
def olane_capabilities(host: Host) -> Iterable[Capability]:
    return [WaitUntil(), Schedule(host)]
