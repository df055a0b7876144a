"""From a stored lane to the first records of its fork."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from attrs import evolve
from msgspec.structs import replace

from olane._engine import forking
from olane._engine.client_tools import client_tools_of
from olane._engine.rules import Plan
from olane._engine.sub_lanes import REQUEST_OF_A_FORK
from olane._journal.state import LaneState
from olane._journal.store import LaneQuery
from olane._lanes import finding
from olane._lanes.tracked import TrackedLane
from olane._schema.json import load_payload
from olane._values.errors import ErrorCode, OlaneError, invalid_parameters
from olane.records import LaneStatus, Link, Start

if TYPE_CHECKING:
    from olane._lanes.supervisor import Supervisor


def check_request(options: Mapping[str, Any]) -> None:
    if not options.get("previous") or options["fork"] is False:
        raise invalid_parameters("fork is True or a step, and needs previous=. Use lane.fork().")
    for name in REQUEST_OF_A_FORK:
        if options.get(name):
            raise invalid_parameters(
                f"A fork keeps the {name} of its lane. To add to the conversation, use follow_up."
            )


def request_of(start: Start) -> dict[str, Any]:
    """The options that say what a lane was asked, but for those that are records or blocks."""
    options = {
        "context": start.context,
        "chat_history": start.chat_history,
        "handoff": start.handoff,
        "client_tools": client_tools_of(start),
        "workflow": start.workflow,
        "params": load_payload(start.params),
    }
    return {name: value for name, value in options.items() if value}


async def as_a_fork(
    supervisor: "Supervisor", plan: Plan, source: TrackedLane, step: int | None
) -> Plan:
    """The plan is that of a follow-up of `source`."""
    journal = source.journal
    if source.run and not source.run.runner.stopped:
        await journal.commit()
    position = journal.saved
    state = journal.state_at(position)
    records = journal.records(position)
    if state.is_queued:
        message = f"Lane {source.id} never had its turn in its thread, so it has no step to fork."
        raise OlaneError(message, ErrorCode.INVALID_STATE)
    start = replace(plan.start, fork_of=source.id, fork_step=step, files=state.start.files)
    plan = evolve(plan, start=start)
    if state.start.workflow:
        plan = await _with_its_calls(supervisor, plan, source, step)
    else:
        was_answered = state.was_answered and not state.was_turned_away
        position = forking.cut(state, records, step)
        state = journal.state_at(position)
        if state.conversation is None or not was_answered:
            return await _from_its_start(plan, source, state)
    blocks = await supervisor.store.read(source.id, position - 1)
    if not blocks:
        raise OlaneError(f"Lane {source.id} was deleted.", ErrorCode.NOT_FOUND)
    cid, _ = blocks[0]
    return _following(plan, Link(cid, source.id, position), state.turns)


async def in_place_of(supervisor: "Supervisor", plan: Plan, ref: str) -> Plan:
    """For an edited message: a new request, after the conversation that came before a lane."""
    start = plan.start
    if start.previous or start.parent or start.workflow or start.chat_history or plan.records:
        raise invalid_parameters(
            "replaces takes the conversation from the lane that it names. It cannot go with "
            "previous, chat_history, a workflow or a sub-lane."
        )
    source = await finding.load(supervisor, ref, load_payload(start.scope))
    first = source
    while first.state.previous and first.state.previous.position:  # a fork, of the same message
        first = await finding.linked(supervisor, first.state.previous, start.scope)
    state = first.state
    if state.is_queued:
        message = f"Lane {source.id} never had its turn in its thread, so it has no place there."
        raise OlaneError(message, ErrorCode.INVALID_STATE)
    start = replace(start, fork_of=source.id, chat_history=state.start.chat_history)
    plan = evolve(plan, start=start)
    if given := state.given_messages:
        files = [await first.journal.read_file(each) for each in given.files]
        plan = evolve(plan, records=[given], files=[*plan.files, *files])
    return _following(plan, state.previous, state.earlier_turns)


def _following(plan: Plan, link: Link | None, turns: int) -> Plan:
    start = replace(
        plan.start,
        previous=link.cid if link else None,
        previous_lane=link.lane if link else "",
        previous_position=link.position if link else 0,
        earlier_turns=turns,
    )
    return evolve(plan, start=start)


async def _from_its_start(plan: Plan, source: TrackedLane, state: LaneState) -> Plan:
    """The model never answered its intent, so the fork stands in its place and does not need it."""
    given = [state.given_messages] if state.given_messages else []
    files = [await source.journal.read_file(each) for each in state.files]
    return _following(evolve(plan, records=given, files=files), state.previous, state.earlier_turns)


async def _with_its_calls(
    supervisor: "Supervisor", plan: Plan, source: TrackedLane, step: int | None
) -> Plan:
    state = source.state
    if not state.status.ended:
        raise OlaneError(
            f"Lane {source.id} is a workflow that is {state.status}. It and its fork would both "
            "make the calls that are left, so cancel it first.",
            ErrorCode.INVALID_STATE,
        )
    children = await supervisor.store.lanes(LaneQuery(parent=source.id, scope=state.start.scope))
    sub_lanes = {info.id: info.status is LaneStatus.COMPLETED for info in children}
    calls = forking.KeptCalls(state, source.journal.records(), sub_lanes)
    kept = calls.up_to(step)
    key_base = state.key_base if calls.keeps_its_keys(step) else ""
    return evolve(plan, start=replace(plan.start, key_base=key_base), records=kept)
