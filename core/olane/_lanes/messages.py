"""A conversation as data, read from the journals of its lanes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from olane._engine.sub_lanes import child_id
from olane._journal.keys import outer_key
from olane._journal.state import LaneState
from olane._journal.steps import STOP, CallState
from olane._lanes import finding
from olane._lanes.answers import load_child
from olane._lanes.threads import turn_before
from olane._lanes.tracked import TrackedLane
from olane._schema.json import load_payload
from olane._values.chat import ChatMessage
from olane._values.files import describe
from olane.records import Reply

if TYPE_CHECKING:
    from olane._lanes.supervisor import Supervisor


async def messages_up_to(
    supervisor: "Supervisor", last: TrackedLane, turns: int | None
) -> list[ChatMessage]:
    """Oldest first. `turns` counts the user's messages, from the last."""
    parts: list[list[ChatMessage]] = []
    lane: TrackedLane | None = last
    position = asked = 0
    while lane and (turns is None or asked < turns):
        state = lane.state
        if state.was_withdrawn and state.start.turn > 1 and not position:
            lane = await turn_before(supervisor, state.start)
            continue
        if position or not (state.was_turned_away or state.was_withdrawn):
            parts.append([*_opening(state), *await _answers(supervisor, lane, position)])
            asked += not state.start.previous_position
        if turns is None or asked < turns:
            parts.append(list(_given(state)))
        lane, position = await _lane_before(supervisor, state)
    return [message for part in reversed(parts) for message in part]


async def _lane_before(
    supervisor: "Supervisor", state: LaneState
) -> tuple[TrackedLane | None, int]:
    """With the position up to which a fork keeps it."""
    if state.is_queued and not (state.previous or state.start.fork_of):
        return await turn_before(supervisor, state.start), 0
    if state.previous:
        lane = await finding.linked(supervisor, state.previous, state.start.scope)
        return lane, state.previous.position
    return None, 0


def _given(state: LaneState) -> Iterator[ChatMessage]:
    start = state.start
    if state.given_messages:
        for number, message in enumerate(load_payload(state.given_messages.messages), 1):
            yield message | {"id": f"{start.id}/h{number}", "lane": start.id}


def _opening(state: LaneState) -> Iterator[ChatMessage]:
    start = state.start
    if not (start.previous_position or start.handoff):
        asked = _message(state, "user", start.intent, start.id, state.created)
        if start.files:
            asked["files"] = [describe(file) for file in start.files]
        yield asked


def _message(state: LaneState, role: Any, content: str, name: str, time: int) -> ChatMessage:
    place = {"id": name, "lane": state.start.id, "node": state.start.node, "time": time}
    return {"role": role, "content": content, **place}  # type: ignore[typeddict-item]


async def _answers(supervisor: "Supervisor", lane: TrackedLane, position: int) -> list[ChatMessage]:
    """With a `position`, only what a fork keeps."""
    state = lane.journal.state_at(position) if position else lane.state
    found = list(_replies(lane, state, position or len(lane.journal.entries)))
    child = state.handoff and await load_child(supervisor, lane, child_id(state, state.handoff))
    if child:
        if position:
            _forget_the_result(found, outer_key(state.handoff or ""))
        found += await _answers(supervisor, child, 0)
        if position and found and "calls" not in found[-1]:
            del found[-1]  # the answer that the fork gives afresh
    elif state.steps and (last := state.steps[-1]).type == STOP and not (last.reply or last.error):
        name = f"{lane.id}/result"
        message = _message(state, "assistant", "", name, lane.journal.times[-1])
        found.append(_with_result(message, last.result))
    return found


def _forget_the_result(messages: list[ChatMessage], key: str) -> None:
    """That of a handoff is its answer, which a fork gives afresh."""
    for message in messages:
        for call in message.get("calls", ()):
            if call["call"] == key and "result" in call:
                call["result"] = None


def _replies(lane: TrackedLane, state: LaneState, length: int) -> Iterator[ChatMessage]:
    steps = {id(step.reply): step for step in state.steps if step.reply}
    turn = state.earlier_turns
    for position, reply in enumerate(lane.journal.entries[:length], 1):
        if type(reply) is not Reply:
            continue
        turn += 1
        step = steps.get(id(reply))
        if reply.stop not in ("end", "paused") or (step and step.error):
            continue  # it was of no use, and the model was asked again
        time = lane.journal.times[position - 1]
        message = _message(state, "assistant", reply.text, f"{lane.id}/{position}", time)
        if reply.calls and step and step.type == STOP:
            message["output"] = step.result
        elif reply.calls:
            keys = (f"{turn}.{number}" for number in range(1, len(reply.calls) + 1))
            message["calls"] = [_call(state.calls[key]) for key in keys]
        yield message


def _with_result(message: ChatMessage, result: Any) -> ChatMessage:
    if isinstance(result, str):
        message["content"] = result
    else:
        message["output"] = result
    return message


def _call(call: CallState) -> dict[str, Any]:
    """It has neither `result` nor `error` until it has ended."""
    data = call.as_json()
    arguments = data.get("edited_arguments", data["arguments"])
    shown = {"call": call.key, "name": call.name, "arguments": arguments}
    if call.result is None:
        return shown
    outcome = "result" if call.result.error is None else "error"
    return shown | {outcome: data[outcome]}
