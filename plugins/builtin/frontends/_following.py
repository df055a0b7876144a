"""A turn's updates from its start, and then live until it ends or needs the client."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from olane import Event, Host, Lane
from olane.kit import load_payload, logger, redacted_message
from olane.plugins.frontends import _calls
from olane.plugins.frontends._access import Access
from olane.plugins.frontends._transcript import Transcript, answer_id
from olane.plugins.frontends._translation import Translation
from olane.plugins.frontends._updates import (
    Cancelled,
    CaughtUp,
    Completed,
    End,
    Failed,
    Idle,
    Update,
    Waiting,
)
from olane.records import LaneStatus

IDLE_SECONDS = 1.0
_SUB_LANE_SECONDS = 0.1  # between looks at the journals of sub-lanes that are running

_REFUSED = Failed("refused", "This request was refused.")
_LIMIT = Failed("limit", "This request reached its limit before it was finished.")
_FAILED = Failed("failed", "Something went wrong, and this request was not finished.")
_FAILURES = {"guardrail": _REFUSED, "refused": _REFUSED, "max_cycles": _LIMIT, "budget": _LIMIT}
_BLOCKED = Failed("blocked", "This request cannot go on until an operator has looked at it.")
_UNAVAILABLE = Failed("unavailable", "The service is not available just now. Connect again.")


class Follower:
    def __init__(self, host: Host, lane: Lane, access: Access) -> None:
        self._lane = lane
        self._access = access
        self._translation = Translation(host, lane)
        # Deltas are not stored. Half a reply is not shown: it comes whole once it is recorded.
        self._may_have_missed_text = lane.status is LaneStatus.RUNNING

    async def transcript(self) -> Transcript:
        """What is recorded so far. It waits for nothing."""
        translation = self._translation
        transcript = Transcript(answer_id(self._lane.id))
        has_ended = self._lane.status.ended
        updates: list[Update] = [*await translation.of_forked_lanes()]
        updates += await translation.of_stored_records()
        if has_ended:
            updates += translation.of_the_end()
        elif waiting := await self._waits_for_the_client():
            updates += [*translation.draft.ensure_step(), waiting]
        for update in updates:
            transcript.add(update)
        return transcript

    async def updates(self) -> AsyncGenerator[Update, None]:
        """The last one is an `End`."""
        try:
            async with aclosing(self._updates()) as updates:
                async for update in updates:
                    yield update
        except Exception as error:
            cause = redacted_message(error)
            logger.warning("The stream of lane %s broke off: %s", self._lane.id, cause)
            for update in self._translation.draft.retract():
                yield update
            yield _BLOCKED if self._lane.blocked else _UNAVAILABLE

    async def _updates(self) -> AsyncGenerator[Update, None]:
        translation = self._translation
        update: Update
        for update in await translation.of_forked_lanes():
            yield update
        for update in await translation.of_stored_records():
            yield update
        translation.is_live = True
        yield CaughtUp()
        waits_for_others = False
        while True:
            async with aclosing(self._live(through_waits=waits_for_others)) as updates:
                async for update in updates:
                    yield update
            if self._lane.status.ended and translation.position == self._lane.position:
                for update in translation.of_the_end():
                    yield update
                yield self._outcome()
                return
            if waits_for_others:
                waits_for_others = False
            elif end := await self._why_it_cannot_go_on():
                for update in await translation.of_stored_records():
                    yield update
                for update in translation.draft.ensure_step():
                    yield update
                yield end
                return
            else:
                waits_for_others = True

    async def _live(self, *, through_waits: bool) -> AsyncGenerator[Update, None]:
        """Until the lane ends or needs an answer. With `through_waits`, until its next wait."""
        events = self._lane.events(self._translation.position, through_waits=through_waits)
        async with aclosing(_with_pauses(events, self._seconds_to_next_look)) as paused:
            async for event in paused:
                for update in await self._translate(event):
                    yield update
                if through_waits and event and event.type == "status" and event.data.waits:
                    return

    async def _translate(self, event: Event | None) -> list[Update]:
        translation = self._translation
        if event is None:
            is_running = self._lane.status is LaneStatus.RUNNING
            return [*(await translation.of_sub_lanes() if is_running else ()), Idle()]
        if event.type != "delta":
            return [*await translation.of_record(event)]
        earlier = await translation.of_sub_lanes()  # since this may be a handoff's text
        if event.data.reset or translation.has_read_a_live_record:
            self._may_have_missed_text = False
        if self._may_have_missed_text and event.data.text:
            return [*earlier, Idle()]
        return [*earlier, *translation.of_delta(event.data)]

    def _seconds_to_next_look(self) -> float:
        is_running = self._lane.status is LaneStatus.RUNNING
        return _SUB_LANE_SECONDS if is_running and self._translation.has_sub_lanes else IDLE_SECONDS

    async def _why_it_cannot_go_on(self) -> End | None:
        """None if it waits for a time, a model, another turn or another person's approval."""
        if waiting := await self._waits_for_the_client():
            return waiting
        kinds = {wait.kind for _, wait in await self._lane.open_waits()}
        return _BLOCKED if "outcome" in kinds or self._lane.blocked else None

    async def _waits_for_the_client(self) -> Waiting | None:
        kinds = {"answer", "result"}
        if self._access.may_approve:
            kinds.add("approval")
        waits = [
            _calls.open_wait(owner.state, wait)
            for owner, wait in await self._lane.open_waits()
            if wait.kind in kinds
        ]
        return Waiting(tuple(waits)) if waits else None

    def _outcome(self) -> End:
        state = self._lane.state
        if state.status is LaneStatus.COMPLETED:
            return Completed(load_payload(state.steps[-1].record.value))
        if state.status is LaneStatus.CANCELLED:
            return Cancelled()
        return _FAILURES.get(state.last_status.reason or "", _FAILED)


async def _with_pauses(
    events: AsyncGenerator[Event, None], seconds: Callable[[], float]
) -> AsyncGenerator[Event | None, None]:
    """The events, and None each time that nothing has come for a while."""
    async with aclosing(events):
        while True:
            reading = asyncio.ensure_future(anext(events, None))
            try:
                while not (await asyncio.wait([reading], timeout=seconds()))[0]:
                    yield None
            finally:
                if reading.cancel():
                    await asyncio.wait([reading])
            event = reading.result()
            if event is None:
                return
            yield event
