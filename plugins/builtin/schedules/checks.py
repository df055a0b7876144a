"""Refusing a schedule that could never start a lane, while its maker is there to be told."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from olane import CapabilityType, ErrorCode, Host, Node, OlaneError
from olane.kit import did_you_mean, to_json
from olane.plugins.schedules import _cron
from olane.plugins.schedules._schedule import model_of

__all__ = ["check_intent", "check_lane", "check_times"]

_STEPS_OF_THE_LOOP = (CapabilityType.STOP, CapabilityType.HANDSHAKE, CapabilityType.UNKNOWN)


def check_intent(intent: object) -> None:
    if not (isinstance(intent, str) and intent.strip()):
        raise _bad("The intent must be text that says what to do.")


def check_times(
    every: timedelta | None, cron: str | None, zone: str | None, first: datetime | None
) -> None:
    if (every is None) == (cron is None):
        raise _bad("Give either every or cron.")
    if first is not None:
        if not isinstance(first, datetime) or first.utcoffset() is None:
            raise _bad(f"first must be a datetime with a time zone, got {first!r:.80}.")
        if not 1970 < first.year < 9000:
            raise _bad(f"first must be after 1970 and before the year 9000, got {first}.")
    if cron is not None:
        _cron.check(cron, zone or "")
    elif zone is not None:
        raise _bad("timezone goes with cron. every is a fixed interval, the same in all zones.")
    elif not isinstance(every, timedelta):
        raise _bad(f"every must be a timedelta, got {every!r:.80}.")
    elif not timedelta(seconds=1) <= every <= timedelta(days=3660):
        raise _bad(f"every must be a second or more, and at most ten years, got {every}.")


def check_lane(host: Host, intent: str, node: str, options: Mapping[str, Any]) -> None:
    """`options` are JSON. A host without the node cannot know which names its hosts have."""
    text = to_json([intent, options])
    host.router.limits.check_size("The intent with its context", text, "input_bytes")
    if "params" in options and not options.get("workflow"):
        raise _bad("params are a workflow's. Name it with workflow=.")
    if node not in host.nodes:
        return
    if options.get("workflow"):
        _check_workflow(host.nodes[node], options["workflow"], options.get("params", {}))
    if options.get("model"):
        model_of(host, node, options["model"])
    of_node = host.nodes[node].olane_defaults.get("capabilities") or ()
    known = {*host.capabilities, *(str(each.type) for each in of_node)}
    for name in (*options.get("offer", ()), *options.get("enabled_capability_types", ())):
        if name not in known and name not in _STEPS_OF_THE_LOOP:
            raise _bad(f"Unknown capability {name!r:.80}.{did_you_mean(name, known)}")


def _check_workflow(node: Node, name: str, params: Any) -> None:
    tool = node.olane_tools.get(name)
    if tool is None or not tool.workflow:
        known = [each.name for each in node.olane_tools.values() if each.workflow]
        way = " Mark it with @workflow." if tool else did_you_mean(name, known)
        raise OlaneError(f"{node.address} has no workflow {name!r:.100}.{way}", ErrorCode.NOT_FOUND)
    tool.signature.parameters.parse(params, name)


def _bad(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.INVALID_PARAMETERS)
