"""Answers to a waiting lane. Each is a durable signal, and the first one wins."""

from typing import TYPE_CHECKING, Any, cast

from olane._schema.json import escape_surrogates, to_json
from olane._values.errors import ErrorCode, OlaneError
from olane.records import Signal, Wait

if TYPE_CHECKING:
    from olane._lanes.lane import Lane

_NO_RESULT: Any = object()


class Answering:
    """The part of `Lane` that answers waits, its own and its sub-lanes'.

    `call` is a wait's `call` or `id`, and may be left out if the lane stopped for only one.
    Giving the same answer again does nothing; giving another one raises.
    """

    async def approve(self, call: str | None = None) -> Wait:
        return await self._answer_wait("approval", call, {"approved": True})

    async def deny(self, call: str | None = None, *, reason: str = "") -> Wait:
        """The model is told the reason, and the lane goes on."""
        return await self._answer_wait("approval", call, {"approved": False, "reason": reason})

    async def answer(self, text: str, call: str | None = None) -> Wait:
        return await self._answer_wait("answer", call, str(text))

    async def resolve(
        self,
        call: str | None = None,
        *,
        result: Any = _NO_RESULT,
        retry: bool = False,
        failed: bool | str = False,
    ) -> Wait:
        """Say how a call with an unknown outcome went, or have it run again."""
        if (result is not _NO_RESULT) + bool(retry) + bool(failed) != 1:
            raise OlaneError("Give one of result, retry and failed.", ErrorCode.INVALID_PARAMETERS)
        why = failed if isinstance(failed, str) else "The call did not take effect."
        value = {"retry": True} if retry else {"failed": why} if failed else {"result": result}
        return await self._answer_wait("outcome", call, value)

    async def open_waits(self) -> "list[tuple[Lane, Wait]]":
        """What the lane waits for now, with each waiting sub-lane replaced by its own waits."""
        waits = await self._waits(past=False)
        return [(lane, wait) for lane, wait in waits if wait.id not in lane._answered]

    async def _waits(self, *, past: bool) -> "list[tuple[Lane, Wait]]":
        lane = cast("Lane", self)
        lane._manager._owner.check_open()
        await lane._manager._owner.refresh(lane)
        found = []
        for wait in list(lane.state.waits.values()) if past else lane.state.last_status.waits:
            if wait.lane:
                # An imported journal can name any lane, so the sub-lane must agree.
                child = await lane._manager.load(wait.lane, scope=lane.scope)
                above, below = lane.state.start, child.state.start
                if below.parent == above.id and below.depth > above.depth:
                    found += await child._waits(past=past)
            else:
                found.append((lane, wait))
        return found

    async def _answer_wait(self, kind: str, call: str | None, value: Any) -> Wait:
        lane, wait = await self._choose(kind, call)
        router = lane._manager._services.router
        signal = Signal(wait.id, escape_surrogates(to_json(router.jsonable_params(kind, value))))
        router.limits.check_size("The answer", signal.value, "input_bytes")
        first = await lane._journal.store.signal(lane.id, signal)
        lane._answered |= {wait.id}
        if first != signal:
            message = f"Call {wait.call} already has another answer: {first.value[:200]}"
            raise OlaneError(message, ErrorCode.INVALID_STATE)
        return wait

    async def _choose(self, kind: str, call: str | None) -> "tuple[Lane, Wait]":
        lane = cast("Lane", self)
        for past in (False, True) if call else (False,):
            waits = [
                (owner, wait) for owner, wait in await self._waits(past=past) if wait.kind == kind
            ]
            found = [(o, w) for o, w in waits if call in (None, w.call, w.id, f"{o.id}/{w.call}")]
            if len(found) > 1 and not past:
                names = [w.call if o is lane else f"{o.id}/{w.call}" for o, w in found]
                message = (
                    f"The lane stopped for more than one {kind}. Name one of: {', '.join(names)}."
                )
                raise OlaneError(message, ErrorCode.MISSING_PARAMETERS)
            if (
                found
                and past
                and found[-1][1].id not in found[-1][0].state.signals
                and lane.status.ended
            ):
                break
            if found:
                return found[-1]
        what = f"no call {call!r} of it" if call else "none of its calls"
        message = f"Lane {lane.id} is {lane.status}, and {what} waits for an {kind}."
        raise OlaneError(message, ErrorCode.INVALID_STATE)
