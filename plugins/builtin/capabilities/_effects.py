"""The side effects of other lanes, which a model must know of though it is not shown them."""

from collections.abc import AsyncIterator

from olane import ErrorCode, OlaneError
from olane.kit import CallState, LaneQuery, LaneState, Runner, child_id

_TURNS_READ = 50


async def state_or_none(runner: Runner, lane_id: str) -> LaneState | None:
    """It may have been refused or deleted, or be in another store."""
    try:
        return (await runner.other_lanes.load(lane_id)).state
    except OlaneError as error:
        if error.code is not ErrorCode.NOT_FOUND:
            raise
        return None


async def handed_to(runner: Runner, state: LaneState) -> LaneState | None:
    """The lane that took its conversation over."""
    return await state_or_none(runner, child_id(state, state.handoff)) if state.handoff else None


def own_effects(state: LaneState) -> list[CallState]:
    """The calls of its model or its workflow that may have changed something, but for a handoff."""
    handoff = state.handoff.rpartition(".")[0] if state.handoff else None
    steps = state.inner_calls.get("c1", {}) if state.start.workflow else {}
    return [
        call
        for key, call in state.calls.items()
        if (call.request or key in steps) and call.attempt and key != handoff
        if _had_an_effect(state, key)
    ]


def _had_an_effect(state: LaneState, key: str) -> bool:
    call = state.calls.get(key)
    if call and call.attempt and not call.attempt.read_only:
        return True
    inside = state.inner_calls.get(key, {}).values()
    return any(each.action == "spawn" or _had_an_effect(state, each.call) for each in inside)


async def effects_of(
    runner: Runner, state: LaneState, kept: LaneState | None = None
) -> list[CallState]:
    """With those of its sub-lanes, and without those that had started in the `kept` part of it."""

    def is_kept(key: str) -> bool:
        call = kept.calls.get(key) if kept else None
        return bool(call and call.attempt)

    effects = [call for call in own_effects(state) if not is_kept(call.key)]
    for outer, inside in state.inner_calls.items():
        for key, inner in inside.items():
            if inner.action != "spawn" or is_kept(outer):
                continue
            child = await state_or_none(runner, child_id(state, key))
            if child and child.start.depth > state.start.depth:
                effects += await effects_of(runner, child)
    return effects


async def effects_left_behind(runner: Runner) -> list[CallState]:
    """A fork or an edit goes back in the conversation, but the world does not go back with it."""
    link = runner.state.previous
    kept = await runner.other_lanes.state_at(link) if link else None
    dropped = {state.start.id: state async for state in _dropped_lanes(runner, kept)}
    effects = []
    for state in sorted(dropped.values(), key=lambda each: (each.start.turn, each.created)):
        is_kept_in_part = link and link.lane == state.start.id
        effects += await effects_of(runner, state, kept if is_kept_in_part else None)
    return effects


async def _dropped_lanes(runner: Runner, kept: LaneState | None) -> AsyncIterator[LaneState]:
    """The lanes whose place it takes, and in a thread all the turns that came after those."""
    start = runner.state.start
    state: LaneState | None = runner.state
    for _ in range(_TURNS_READ):
        has_more = state and state.start.fork_of and not (kept and kept.start.id == state.start.id)
        state = await state_or_none(runner, state.start.fork_of) if state and has_more else None
        if state is None:
            break
        yield state
    if start.thread:
        last_kept = kept.start.turn if kept and kept.start.thread == start.thread else 0
        query = LaneQuery(scope=start.scope, thread=start.thread, limit=_TURNS_READ)
        for info in await runner.services.store.lanes(query):
            if last_kept < info.turn < start.turn and (
                turn := await state_or_none(runner, info.id)
            ):
                yield turn
