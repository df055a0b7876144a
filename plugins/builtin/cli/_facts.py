"""What `olane show` tells of workflows, threads, forks, handoffs and files."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from olane import Lane
from olane.kit import (
    WORKFLOW_KEY,
    LaneState,
    child_id,
    describe,
    load_payload,
    one_line,
    result_text,
)
from olane.plugins.cli.support import count
from olane.records import InnerCall


def as_json(state: LaneState) -> dict[str, Any]:
    start = state.start
    return {
        "workflow": start.workflow or None,
        "params": load_payload(start.params),
        "thread": start.thread or None,
        "turn": start.turn or None,
        "fork_of": start.fork_of or None,
        "fork_step": start.fork_step,
        "handoff": _handoff(state),
        "files": [describe(file) for file in dict.fromkeys(state.files)],
    }


def _handoff(state: LaneState) -> dict[str, str] | None:
    for calls in state.inner_calls.values() if state.handoff else ():
        if spawn := calls.get(state.handoff or ""):
            is_refused = spawn.call in state.calls
            lane = child_id(state, spawn.call)
            return None if is_refused else {"node": spawn.address, "lane": lane}
    return None


def as_rows(lane: Lane) -> list[tuple[str, str | None]]:
    """Names and values, of which those that are None are to be left out."""
    start = lane.state.start
    handoff = _handoff(lane.state)
    step = f", from step {start.fork_step}" if start.fork_step else ""
    return [
        ("Workflow", start.workflow),
        ("Params", start.params),
        ("Thread", start.thread and f"{start.thread}, turn {start.turn}"),
        ("Handed by" if start.handoff else "Part of", start.parent),
        ("Fork of", start.fork_of and f"{start.fork_of}{step}"),
        ("Follows", None if start.fork_of else lane.info.previous),
        ("Handed to", f"{handoff['node']}, as lane {handoff['lane']}" if handoff else None),
        *(("File", file_line(describe(file))) for file in dict.fromkeys(lane.state.files)),
    ]


def file_line(file: Mapping[str, Any]) -> str:
    return f"{one_line(file['file'], 120)} ({file['media_type']}, {file['size']:,} bytes)"


def workflow_trace(state: LaneState) -> str:
    """Its calls, under the numbers that `olane fork --step` takes."""
    lines = []
    for number, inner in enumerate(state.inner_calls.get(WORKFLOW_KEY, {}).values(), 1):
        first, *inside = _lines_of(state, inner)
        lines += [f"{number:>3}  {first}", *(f"{'':5}{line}" for line in inside)]
    error = state.last_status.error
    status = f"Status: {state.status}" + (f". {one_line(error, 1000)}" if error else "")
    return "\n".join([*lines, status])


def _lines_of(state: LaneState, inner: InnerCall) -> list[str]:
    lines = [f"{one_line(_asked(state, inner))} -> {one_line(_outcome(state, inner))}"]
    for each in state.inner_calls.get(inner.call, {}).values():
        lines += (f"  {line}" for line in _lines_of(state, each))
    return lines


def _asked(state: LaneState, inner: InnerCall) -> str:
    waits = list(state.waits_by_key.get(inner.call, {}).values())
    if inner.action == "spawn":
        return f"sub-lane at {inner.address}"
    if inner.action != "use":
        return f"{inner.action} {waits[-1].question if waits else ''}"
    call = state.calls.get(inner.call)
    name = inner.method or inner.address
    if call and call.edited_arguments:
        return f"{name} {call.arguments}, edited to {call.edited_arguments}"
    if call and call.attempt:
        return f"{name} {call.attempt.arguments}"
    if call and call.unstarted and call.result and call.result.error is None:
        return f"{name} {call.unstarted.arguments}"  # which a fork has kept
    return f"{name} {waits[-1].arguments}" if waits else name


def _outcome(state: LaneState, inner: InnerCall) -> str:
    call = state.calls.get(inner.call)
    if call and call.result:
        if call.result.error is not None:
            return f"error: {call.result.error}"
        was_kept = state.start.fork_of and not call.attempt
        return f"{'kept: ' if was_kept else ''}{result_text(call.result)}"
    if inner.action == "spawn":
        return f"lane {load_payload(inner.outcome) or child_id(state, inner.call)}"
    if inner.outcome is None:
        return "no result" if state.status.ended else "no result yet"
    if inner.action == "files":
        return count(len(load_payload(inner.outcome)), "file")
    if inner.action == "now":
        time = datetime.fromtimestamp(load_payload(inner.outcome) / 1000).astimezone()
        return time.isoformat(timespec="seconds")
    return "done" if inner.action == "wait_until" else str(load_payload(inner.outcome))
