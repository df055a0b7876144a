"""Intents and workflows that recur. Each occurrence is a lane, whose id starts it only once."""

from collections.abc import Iterable, Mapping

from olane import Host, Node, hookimpl
from olane.plugins.schedules._api import (
    next_occurrence,
    schedule,
    schedule_workflow,
    schedules,
    unschedule,
)
from olane.plugins.schedules._clock import Scheduler
from olane.plugins.schedules._schedule import SCHEDULER, Schedule, settings_of_model

__all__ = [
    "SCHEDULER",
    "Schedule",
    "Scheduler",
    "next_occurrence",
    "schedule",
    "schedule_workflow",
    "schedules",
    "settings_of_model",
    "unschedule",
]


@hookimpl
def olane_nodes(host: Host) -> Iterable[Node]:
    # A host that takes up no lanes, such as that of one command, starts none either.
    return [Scheduler(host)] if host.adopts else []


@hookimpl
def olane_commands() -> Mapping[str, str]:
    return {"schedules": f"{__name__}.commands:group"}
