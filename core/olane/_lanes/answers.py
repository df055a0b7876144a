"""Answers to a waiting lane. Each is a durable signal for one wait, and the first one wins."""

from collections.abc import Collection, Set
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from olane._engine.sub_lanes import child_id
from olane._journal.journal import Journal
from olane._journal.signals import PASSED, signal_record, stored_answer
from olane._lanes.tracked import WAITS_FOR_PEOPLE, TrackedLane
from olane._nodes.arguments import bind
from olane._schema.json import canonical, load_payload
from olane._schema.schema import Schema
from olane._values.errors import ErrorCode, OlaneError, invalid_parameters
from olane._values.secrets import is_masked
from olane.records import Wait

if TYPE_CHECKING:
    from olane._lanes.supervisor import Supervisor


class OwnedWait(NamedTuple):
    lane: TrackedLane
    wait: Wait

    @property
    def is_answered(self) -> bool:
        return self.wait.id in self.lane.answered or self.wait.id in self.lane.state.signals


async def current_waits(supervisor: "Supervisor", lane: TrackedLane) -> list[OwnedWait]:
    """Those that it stopped for, answered or not, with each sub-lane replaced by its own."""
    await lane.until_its_stop_is_stored()
    found = []
    for wait in lane.waits_to_show:
        if not wait.lane:
            found.append(OwnedWait(lane, wait))
        elif child := await load_child(supervisor, lane, wait.lane):
            found += await current_waits(supervisor, child)
    return found


async def _all_waits(supervisor: "Supervisor", lane: TrackedLane) -> list[OwnedWait]:
    """All that the lane and its descendants have ever put to a person."""
    if lane.run and (info := await supervisor.store.info(lane.id)):
        # After a database's restart, another host may have gone on with it unknown to this one.
        lane = TrackedLane(await Journal.read(supervisor.store, info), {})
    state = lane.state
    found = [
        OwnedWait(lane, wait) for wait in state.waits.values() if wait.kind in WAITS_FOR_PEOPLE
    ]
    children = [*state.children, *(child_id(state, key) for key in state.open_spawns)]
    for lane_id in children:
        if child := await load_child(supervisor, lane, lane_id):
            found += await _all_waits(supervisor, child)
    return found


async def expected_waits(
    supervisor: "Supervisor", lane: TrackedLane, shown: Set[str], *, has_answered: bool
) -> set[str]:
    """The ids of the current waits, unless a caller has missed an earlier one.

    Such a caller may be a repeated request, to whom these are a surprise.
    """
    current = {each.wait.id for each in await current_waits(supervisor, lane)}
    if has_answered:
        return current
    earlier = {each.wait.id for each in await _all_waits(supervisor, lane)} - current
    return current if earlier <= shown else set()


async def load_child(
    supervisor: "Supervisor", parent: TrackedLane, lane_id: str
) -> TrackedLane | None:
    info = await supervisor.store.info(lane_id)
    if info is None or info.scope != parent.state.start.scope:
        return None
    child = await supervisor.cache.load(info)
    # An imported journal can name any lane, so the sub-lane must agree.
    start = child.state.start
    return child if start.parent == parent.id and start.depth > parent.state.start.depth else None


async def choose(
    supervisor: "Supervisor", lane: TrackedLane, kind: str, name: str | None, shown: Collection[str]
) -> OwnedWait:
    """The one wait that an answer is for. A repeat of the answer finds the same wait, or none."""
    if not (name is None or isinstance(name, str)):
        raise invalid_parameters(f"Name the wait by wait.call or wait.id, got {name!r:.80}.")
    supervisor.check_open()
    await supervisor.cache.refresh(lane)
    current = [each for each in await current_waits(supervisor, lane) if _kind(each) == kind]
    if name is None:
        found = await _unnamed(supervisor, lane, kind, current, shown)
    else:
        found = [each for each in current if name in (each.wait.call, each.wait.id)]
        found = found or _named(lane, kind, name, await _all_waits(supervisor, lane))
    if len(found) > 1:
        names = ", ".join(each.wait.call for each in found)
        message = f"The lane stopped for more than one {kind}. Name one of: {names}."
        raise OlaneError(message, ErrorCode.MISSING_PARAMETERS)
    if found and (found[0].is_answered or not found[0].lane.state.status.ended):
        return found[0]
    what = f"no call {name!r} of it" if name else "none of its calls"
    message = f"Lane {lane.id} is {lane.state.status}, and {what} waits for an {kind}."
    raise OlaneError(message, ErrorCode.INVALID_STATE)


def _kind(waiting: OwnedWait) -> str:
    """A client's result is given just as the outcome of any other call is."""
    return "outcome" if waiting.wait.kind == "result" else waiting.wait.kind


def _named(lane: TrackedLane, kind: str, name: str, waits: list[OwnedWait]) -> list[OwnedWait]:
    waits = [each for each in waits if _kind(each) == kind]
    by_name = [each for each in waits if name in (each.wait.call, each.wait.id)]
    # A call's key, as a trace shows it, will do where it has only ever meant one wait.
    by_lane = [each for each in waits if name == f"{each.lane.id}/{each.wait.key}"]
    by_key = [each for each in waits if name == each.wait.key]
    return by_name or by_lane or [each for each in by_key if each.lane.id == lane.id] or by_key


async def _unnamed(
    supervisor: "Supervisor",
    lane: TrackedLane,
    kind: str,
    current: list[OwnedWait],
    shown: Collection[str],
) -> list[OwnedWait]:
    if len(current) > 1 or (current and current[0].wait.id in shown):
        return current
    everything = await _all_waits(supervisor, lane)
    if not current:
        same_kind = [each for each in everything if _kind(each) == kind]
        return same_kind if len(everything) == len(same_kind) == 1 else []
    open_now = {each.wait.id for each in await current_waits(supervisor, lane)}
    if all(each.wait.id in open_now for each in everything):
        return current
    wait = current[0].wait
    subject = f"{wait.method}() with {wait.arguments:.300}" if wait.method else wait.question[:300]
    raise OlaneError(
        f"This is not the first wait of lane {lane.id}, so an answer must name its call, or a "
        f"repeat of an earlier one could land here. Call {wait.call} waits: {subject}",
        ErrorCode.MISSING_PARAMETERS,
    )


def edited_arguments(supervisor: "Supervisor", waiting: OwnedWait, arguments: Any) -> Any:
    """They are checked now as far as this host can, so that a mistake leaves the wait open."""
    wait = waiting.wait
    started = waiting.lane.state.calls.get(wait.key)
    if started and started.attempt and not waiting.is_answered:
        raise OlaneError(
            f"Call {wait.call} had started before it needed an approval, so it can only go on "
            "with the arguments that it has. Approve it as it is, or deny it.",
            ErrorCode.INVALID_STATE,
        )
    router = supervisor.services.router
    values = router.jsonable_params(wait.method, arguments)
    if not isinstance(values, dict):
        raise invalid_parameters(f"arguments must be an object, got {arguments!r:.80}.")
    # A default that was copied from the wait stays a default. It may have been shown masked.
    shown = load_payload(wait.arguments)
    for name in wait.defaults:
        if name in values and values[name] == shown[name]:
            del values[name]
    values = _without_masks(values, shown)
    if wait.schema:
        Schema.of(load_payload(wait.schema)).parse(values, wait.method)
    node = router.registry.nodes.get(wait.address)
    tool = node.olane_tools.get(wait.method) if node else None
    if tool and (not wait.schema or tool.signature.parameters.checks_the_same_as(wait.schema)):
        bind(router.registry.resolve(wait.address, wait.method), values)
    return values


def _without_masks(typed: Any, shown: Any) -> Any:
    """A secret default inside an argument, copied as it was shown, stays a default too."""
    if isinstance(typed, list) and isinstance(shown, list):
        return [_without_masks(*pair) for pair in zip_longest(typed, shown[: len(typed)])]
    if not (isinstance(typed, dict) and isinstance(shown, dict)):
        return typed
    return {
        name: _without_masks(value, shown.get(name))
        for name, value in typed.items()
        if not (isinstance(value, str) and value == shown.get(name) and is_masked(value))
    }


async def give(supervisor: "Supervisor", waiting: OwnedWait, answer: Any, by: str) -> bool:
    """Store an answer. False if the same one was there already; raises if another was."""
    lane, wait = waiting
    if not isinstance(by, str):
        raise invalid_parameters(f"by must be text that says who answers, got {by!r:.80}.")
    router = supervisor.services.router
    signal = stored_answer(wait.id, router.jsonable_params(wait.kind, answer), by)
    router.limits.check_size("The answer", signal.value, "input_bytes")
    first = await supervisor.store.signal(lane.id, signal)
    lane.answered |= {wait.id}
    earlier = signal_record(first).value
    if earlier == PASSED:
        message = f"Call {wait.call} no longer waits, since its thread has had a new message."
        raise OlaneError(message, ErrorCode.INVALID_STATE)
    if canonical(load_payload(earlier)) != canonical(load_payload(signal_record(signal).value)):
        message = f"Call {wait.call} already has another answer: {earlier[:200]}"
        raise OlaneError(message, ErrorCode.INVALID_STATE)
    return first == signal
