"""A lane's calls: reach, policy, the write before the call, and what is never done twice."""

import asyncio
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from olane._journal.state import CallState, load_payload
from olane._lanes.capability import CapabilityResult
from olane._lanes.lane_call import LaneCall, digest
from olane._nodes.policy import decide
from olane._nodes.registry import Target
from olane._nodes.tool import Tool
from olane._schema.json import from_json, to_json
from olane._values.address import CAPABILITIES, Address
from olane._values.errors import (
    ErrorCode,
    OlaneError,
    Suspended,
    UnknownOutcomeError,
    redacted_message,
)
from olane.records import Attempt, Cycle, Json, Result, Wait

if TYPE_CHECKING:
    from olane._lanes.runner import Runner

_UNREACHED = (ErrorCode.FAILED_TO_DIAL_TARGET, ErrorCode.NOT_FOUND)


class Calls:
    def __init__(self, runner: "Runner") -> None:
        self._runner: Runner = runner
        self._router = runner.router
        self._state = runner.state
        self.waits: dict[str, Wait] = {}
        # From the store, not the journal: an imported journal cannot vouch for an approval.
        self.signals: dict[str, Json] = {}
        self.effects = 0  # running calls that are not safe to repeat
        self.inner: dict[asyncio.Task[Result], str] = {}  # with their keys
        self.spawning: set[str] = set()  # the keys of sub-lanes that have not been seen to end
        self._retried: set[str] = set()
        self._running = 0
        self._idle: asyncio.Event | None = None

    async def attempt(
        self, key: str, address: str, method: str | None, arguments: Json, can_wait: bool = True
    ) -> Result:
        """Make the call with this key, unless the journal already knows how it went.

        The caller gives the result to `runner.answer` before it awaits anything else.
        """
        if self._runner.closing and can_wait:
            raise Suspended
        known = self._state.calls.get(key)
        if known and (known.attempt or known.result):
            result = self._recall(known, address, method, arguments, can_wait)
            if result:
                return result
        unsure = False
        while True:
            try:
                if self._router.transport:
                    await self._runner.reach.locate(address)
                target, values, keywords = self._prepare(key, address, method, arguments)
                if self._runner.policies or target.tool.requires_approval or self._state.waits:
                    await self._authorize(key, target, values, can_wait)
                recorded = to_json(values) if target.path_params else arguments
                return await self._run(key, target, recorded, keywords, can_wait)
            except OlaneError as error:
                lost = isinstance(error, UnknownOutcomeError) or (
                    unsure and error.code in _UNREACHED
                )
                known = self._state.calls.get(key)
                if known and known.attempt and await self._is_in_doubt(known.attempt, error, lost):
                    # Left to the model, a second try would be a new call with a new key.
                    if known.attempt.repeatable and self._runner.closing and can_wait:
                        raise Suspended from error
                    if known.attempt.repeatable and not unsure:
                        unsure = True
                        continue
                    self._resolution(known, redacted_message(error), can_wait)
                return Result(
                    key, error=redacted_message(error) or error.code.name, code=int(error.code)
                )

    async def inner_attempt(
        self, key: str, address: str, method: str | None, arguments: Json, can_wait: bool
    ) -> Result:
        """A call from inside another. Only the lane's end cuts a side effect off half way."""

        async def whole() -> Result:
            result = await self.attempt(key, address, method, arguments, can_wait)
            self._runner.answer(result)
            return result

        task = asyncio.create_task(whole())
        self.inner[task] = key
        task.add_done_callback(self._inner_done)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            call = self._state.calls.get(key)
            if not (call and call.attempt) or self._only_reads(call.attempt):
                task.cancel()
            raise

    def _inner_done(self, task: asyncio.Task[Result]) -> None:
        del self.inner[task]
        if not task.cancelled():
            task.exception()  # its caller may be gone; a wait is in `waits` all the same

    async def _is_in_doubt(self, attempt: Attempt, error: OlaneError, lost: bool) -> bool:
        """Whether a failed call may have had an effect that its error does not own up to."""
        within = f"{attempt.call}."
        if running := [task for task, key in self.inner.items() if key.startswith(within)]:
            await asyncio.wait(running)
        if any(key.startswith(within) for key in self.spawning):
            return True
        if not (lost or error.code is ErrorCode.TIMEOUT or running):
            return False
        inner = (call for key, call in self._state.calls.items() if key.startswith(within))
        effects = [call for call in inner if call.attempt and not self._only_reads(call.attempt)]
        if effects and (lost or error.code is ErrorCode.TIMEOUT):
            return True
        return (lost and not self._only_reads(attempt)) or not all(call.result for call in effects)

    def _recall(
        self, call: CallState, address: str, method: str | None, arguments: Json, can_wait: bool
    ) -> Result | None:
        """The result of a call that was made before, or None if it is to be made again."""
        if call.attempt:
            _check_same(call.attempt, address, method, arguments)
        if call.result or not call.attempt:
            return call.result
        tool = self._tool_of(call.attempt)
        safe = call.attempt.repeatable and (tool is None or tool.repeatable)
        if safe and _outcome_id(call) not in self._state.waits:
            return None
        if not can_wait and call.key not in self._retried and self._is_inside_a_retry(call.key):
            self._retried.add(call.key)
            return None
        asked = self._state.waits.get(_outcome_id(call))
        return self._resolution(
            call, asked.question if asked else "Its host stopped while it ran.", can_wait
        )

    def _is_inside_a_retry(self, key: str) -> bool:
        """Only a person makes a side effect run again, and that covers the calls inside it."""
        while key := key.rpartition(".")[0]:
            outer = self._state.calls.get(key)
            if outer and outer.attempt and outer.starts > 1 and not outer.attempt.repeatable:
                return True
        return False

    async def admit_sub_lane(self, key: str, node: str, intent: str, can_wait: bool) -> None:
        """A sub-lane on another node meets the policies as a call of that node's `intent`."""
        await self._runner.reach.locate(node)
        target = self._runner.reach.resolve(node, "intent", by_model=False)
        await self._authorize(key, target, {"intent": intent}, can_wait)

    def _tool_of(self, attempt: Attempt) -> Tool | None:
        try:
            target = self.resolve(attempt.call, attempt.address, attempt.method)
        except OlaneError:
            return None
        found: Tool | None = target.tool
        return found

    def _only_reads(self, attempt: Attempt) -> bool:
        tool = self._tool_of(attempt)
        return attempt.repeatable and tool is not None and tool.read_only

    async def screen(self, key: str, address: str, method: str | None, arguments: Json) -> None:
        """Ask now for any approval that a later call will need, so that all are shown at once."""
        try:
            target, values, _ = self._prepare(key, address, method, arguments)
            await self._authorize(key, target, values, can_wait=True)
        except (OlaneError, Suspended):
            pass

    def resolve(self, key: str, address: str, method: str | None) -> Target:
        if address == CAPABILITIES:
            found = self._runner.capabilities.get(method or "")
            # Only the loop, whose keys have no dot, may run a capability that is not offered.
            if found and (found.description or "." not in key):
                return Target(CAPABILITIES, found.tool)
            raise OlaneError(f"Unknown capability {method!r}.", ErrorCode.INVALID_CAPABILITY)
        call = self._state.calls.get(key)
        return self._runner.reach.resolve(address, method, by_model=bool(call and call.request))

    def _prepare(
        self, key: str, address: str, method: str | None, arguments: Json
    ) -> tuple[Target, Any, dict[str, Any]]:
        target = self.resolve(key, address, method)
        try:
            values = from_json(arguments, self._router.limits.nesting)
        except ValueError as error:
            message = f"{target.tool.name}(): the arguments are not JSON: {error}."
            raise OlaneError(message, ErrorCode.INVALID_PARAMETERS) from error
        values = target.complete(values) if target.path_params else values
        return target, values, target.tool.signature.parameters.parse(values, target.tool.name)

    async def _authorize(self, key: str, target: Target, values: Any, can_wait: bool) -> None:
        tool, arguments = target.tool, to_json(values)
        decision = await decide(self._runner.policies, self._runner.lane, target, arguments)
        asks = decision == "ask" or (tool.requires_approval and decision is None)
        if not (asks or self._state.waits):
            return
        # The id binds an answer to this call, this target and these arguments.
        wait_id = f"approval:{key}:{digest(target.address, tool.name, arguments)}"
        answer = load_payload(self.signals.get(wait_id))
        if answer is None and (asks or wait_id in self._state.waits):
            self.suspend(
                Wait(wait_id, "approval", key, target.address, tool.name, arguments), can_wait
            )
        if answer is not None and answer.get("approved") is not True:
            reason = f" The reason given: {answer['reason']}" if answer.get("reason") else ""
            message = f"{tool.name}() was not approved, and did not run.{reason}"
            raise OlaneError(message, ErrorCode.NOT_AUTHORIZED)

    async def _run(
        self, key: str, target: Target, arguments: Json, keywords: dict[str, Any], can_wait: bool
    ) -> Result:
        runner, tool = self._runner, target.tool
        repeatable = tool.repeatable
        runner.record(Attempt(key, target.address, tool.name, arguments, repeatable))
        self._running += 1
        self.effects += not repeatable
        try:
            if not tool.read_only:
                await runner.commit(sync=True)
            call = LaneCall(runner, key, can_wait and repeatable, True)
            value = await self._router.invoke(target, keywords, call)
        finally:
            self._running -= 1
            self.effects -= not repeatable
            if self._idle:
                self._idle.set()
        if target.address != CAPABILITIES:
            return Result(key, self._router.encode(tool.name, value))
        cycle = self.cycle_of(tool.name, value)
        rest = cycle.next, cycle.config, cycle.rerun_on_start
        return Result(key, cycle.value, cycle.error, None, None, *rest)

    def cycle_of(self, name: str, outcome: CapabilityResult) -> Cycle:
        if not isinstance(outcome, CapabilityResult):
            message = f"The capability {name!r} returned {outcome!r:.80}, not a CapabilityResult."
            raise OlaneError(message, ErrorCode.INVALID_RESPONSE)
        if outcome.result is outcome.error is outcome.config is None and not outcome.rerun_on_start:
            return _bare_cycle(name, outcome.type)
        encode = self._router.encode
        return Cycle(
            name,
            str(outcome.type),
            None if outcome.result is None else encode(name, outcome.result),
            None if outcome.error is None else redacted_message(outcome.error) or "It failed.",
            None if outcome.config is None else encode(name, outcome.config),
            bool(outcome.rerun_on_start),
        )

    def _resolution(self, call: CallState, why: str, can_wait: bool) -> Result | None:
        """What a person said of a call whose outcome is unknown. None means: try it again."""
        attempt = call.attempt
        assert attempt
        wait_id = _outcome_id(call)
        answer = load_payload(self._state.signals.get(wait_id))
        if answer is None and not can_wait:
            raise UnknownOutcomeError(f"The outcome of {attempt.method}() is unknown. {why}")
        if answer is None:
            where = attempt.address, attempt.method, attempt.arguments
            self.suspend(Wait(wait_id, "outcome", call.key, *where, question=why), can_wait)
        if "result" in answer:
            return Result(call.key, to_json(answer["result"]))
        if "failed" in answer:
            return Result(call.key, error=answer["failed"], code=int(ErrorCode.UNKNOWN))
        return None

    def suspend(self, wait: Wait, can_wait: bool) -> NoReturn:
        if not can_wait:
            raise OlaneError(
                f"The lane would have to wait ({wait.kind}) inside a tool that is not safe to "
                "run again. Mark that tool read_only or idempotent.",
                ErrorCode.INVALID_STATE,
            )
        self.waits[wait.id] = wait
        raise Suspended

    async def until_idle(self) -> None:
        while self._running:
            self._idle = asyncio.Event()
            await self._idle.wait()


@lru_cache(maxsize=64)
def _bare_cycle(name: str, following: str) -> Cycle:
    return Cycle(name, str(following))


def _outcome_id(call: CallState) -> str:
    return f"outcome:{call.key}:{call.starts}"


def _check_same(attempt: Attempt, address: str, method: str | None, arguments: Json) -> None:
    asked = Address(address), method or "whoami", arguments
    by_path = asked[0].startswith(f"{attempt.address}/")
    if not by_path and asked != (attempt.address, attempt.method, attempt.arguments):
        raise OlaneError(
            f"Call {attempt.call} was recorded as {attempt.method}() with other arguments. A tool "
            "that runs again must make the same calls in the same order, or give each a key.",
            ErrorCode.INVALID_STATE,
        )
