"""The one path of a lane's calls: resolve, replay, authorize, record, invoke, record."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from msgspec.structs import replace

from olane._engine import approvals, flags, recovery, trouble
from olane._engine.call_request import CallRequest
from olane._engine.capability import result_of
from olane._engine.lane_call import LaneCall
from olane._engine.middleware import ToolChain, check_is_let_through
from olane._journal.steps import WORKFLOW_KEY
from olane._nodes.arguments import BoundCall, bind
from olane._nodes.registry import Target
from olane._schema.json import from_json, load_payload, to_json
from olane._values.address import CAPABILITIES
from olane._values.errors import (
    ErrorCode,
    OlaneError,
    Suspended,
    UnknownOutcomeError,
    invalid_parameters,
)
from olane._values.files import File, FilesAside
from olane.records import Attempt, Json, Result, Wait

if TYPE_CHECKING:
    from olane._engine.runner import Runner

# Adds how the model is shown a result. None means that it is shown as it is.
Presenter: TypeAlias = Callable[["Runner", Result], Awaitable[Result] | None]


class Calls:
    def __init__(self, runner: "Runner") -> None:
        self._runner = runner
        self._router = runner.router
        self._state = runner.state
        self.waits: dict[str, Wait] = {}  # by the key of the call that waits
        self.effects: set[str] = set()  # the keys of side effects that have no result yet
        self.tasks: set[asyncio.Task[Any]] = set()  # of inner calls
        self.followers: set[asyncio.Task[Any]] = set()  # those that only wait for a sub-lane
        self.has_unsaved_effect = False
        self.files: dict[str, list[File]] = {}  # of the results that are not yet recorded, by key
        self.workflow_error: OlaneError | None = None
        self._running = 0
        self._idle: asyncio.Event | None = None

    async def call(self, request: CallRequest, present: Presenter | None = None) -> Result:
        """Make a call and record its result, unless the journal already has one.

        Raises `Suspended` to wait.
        """
        recorded = self._state.calls.get(request.key)
        if recorded and recorded.result:
            return recorded.result
        if self._runner.closing and request.may_suspend:
            raise Suspended
        if self.has_unsaved_effect:
            await self._runner.commit()  # or a crash in this call would put that one in doubt
        self._running += 1
        try:
            result = self._recover(request) if recorded and recorded.attempt else None
            result = result or await self._try(request)
            try:
                if present and (shown := present(self._runner, result)):
                    result = await shown
            finally:
                # A faulty template must not lose it.
                self._runner.record(result, self.files.pop(request.key, None))
            if request.key in self.effects:
                attempt = self._state.calls[request.key].attempt
                # Such a result can wait for the next side effect's sync, as that of a read does.
                can_be_had_again = attempt and attempt.repeatable and not request.caller_acts
                self.has_unsaved_effect |= not can_be_had_again
            return result
        finally:
            self.effects.discard(request.key)
            self._running -= 1
            if self._idle:
                self._idle.set()

    def _recover(self, request: CallRequest) -> Result | None:
        """For a call that started in an earlier run. None means that it is to run again."""
        try:
            is_repeatable = self.resolve(request).tool.repeatable
        except OlaneError:
            is_repeatable = True  # the try itself says what is wrong
        verdict = recovery.after_restart(
            self._state, request.key, is_repeatable=is_repeatable, may_suspend=request.may_suspend
        )
        if isinstance(verdict, Wait):
            self._wait_for_outcome(verdict, request.may_suspend)
        return verdict

    async def _try(self, request: CallRequest, *, is_repeat: bool = False) -> Result:
        earlier = self._state.calls.get(request.key)
        starts_before = earlier.starts if earlier else 0
        was_interrupted = is_repeat or bool(earlier and earlier.interrupted)
        call = None
        try:
            if self._router.transport:
                await self._runner.reach.locate(request.address)
            target = self.resolve(request)
            call = self._bind(target, request.arguments)
            attempt = Attempt(
                request.key,
                call.address,
                call.tool.name,
                to_json(call.values) if target.path_params else request.arguments,
                call.tool.repeatable,
                call.tool.read_only,
            )
            if self._runner.services.policies or call.tool.requires_approval or self._state.waits:
                approved = await approvals.authorize(self._runner, request, target, call)
                attempt = approvals.as_approved(attempt, call, approved, self._runner)
                call = approved
            if self._runner.middleware:
                return await self._through_middleware(
                    request, call, attempt, starts_before, was_interrupted
                )
            return await self._invoke(request, call, attempt)
        except OlaneError as error:
            if request.key == WORKFLOW_KEY:
                self.workflow_error = error
            if request.may_suspend:
                was_bound = call is not None
                trouble.wait_if_it_passes(self._runner, request, error, was_bound, starts_before)
            failure = recovery.Failure(
                error,
                starts_before,
                was_interrupted,
                has_own_effects=call is None or call.tool.has_own_effects,
                is_a_workflow=call is not None and call.tool.workflow,
            )
        verdict = recovery.after_failure(self._state, request.key, failure, self._runner.deps)
        if isinstance(verdict, Wait):
            self._wait_for_outcome(verdict, request.may_suspend)
        # Left to the model, a second try would be a new call with a new idempotency key.
        return verdict or await self._try(request, is_repeat=True)

    async def _through_middleware(
        self,
        request: CallRequest,
        call: BoundCall,
        attempt: Attempt,
        starts_before: int,
        was_interrupted: bool,
    ) -> Result:
        def leaves_doubt(error: OlaneError) -> bool:
            failure = recovery.Failure(
                error, starts_before, was_interrupted, call.tool.has_own_effects, call.tool.workflow
            )
            return recovery.outcome_is_unknown(self._state, request.key, failure)

        invoke = partial(self._invoke, request, call, attempt)
        chain = ToolChain(self._runner, request.key, call, invoke, leaves_doubt)
        tracer = self._router.tracer
        if tracer is None:
            return await chain.result()
        # Around the middleware, so that a trace holds nothing that the journal does not.
        lane_call = LaneCall(self._runner, request.key, may_suspend=False)
        with tracer.call(call.address, call.tool, call.keywords, lane_call) as finish:
            result = await chain.result()
            finish(load_payload(result.value))
            return result

    def resolve(self, request: CallRequest) -> Target:
        """The tool, with the stricter of its flags of today and those that the lane recorded."""
        if request.address == CAPABILITIES:
            target = self._resolve_capability(request)
        else:
            target = self._runner.reach.resolve(request.address, request.method)
        target = flags.tighten(target, self._state.definition.flags)
        if target.tool.hidden and (known := self._state.calls.get(request.key)) and known.request:
            raise self._runner.reach.refusal(request.address, request.method)
        return target

    def _resolve_capability(self, request: CallRequest) -> Target:
        found = self._runner.capabilities.get(request.method or "")
        # Only the loop, whose keys have no dot, may run a capability that is not offered.
        if found and (found.description or "." not in request.key):
            return Target(CAPABILITIES, found.tool)
        raise OlaneError(f"Unknown capability {request.method!r}.", ErrorCode.INVALID_CAPABILITY)

    def _bind(self, target: Target, arguments: Json) -> BoundCall:
        try:
            values = from_json(arguments, self._router.limits.nesting)
        except ValueError as error:
            message = f"{target.tool.name}(): the arguments are not JSON: {error}."
            raise invalid_parameters(message) from error
        return bind(target, values)

    async def _invoke(self, request: CallRequest, call: BoundCall, attempt: Attempt) -> Result:
        """Record the start of a call, and run its tool."""
        runner = self._runner
        tool = call.tool
        lane_call = LaneCall(runner, request.key, request.may_suspend and tool.repeatable)
        lane_call.is_cut_off = request.is_cut_off
        if tool.before:
            await tool.before(lane_call)  # if this fails, the call has not started
        if not tool.is_async:
            await self._router.threads.reserve(tool)
        try:
            if runner.closing and request.may_suspend:
                raise Suspended
            runner.record(attempt)
            if tool.has_own_effects:
                self.effects.add(request.key)
            if not tool.read_only:
                await runner.commit(sync=True)
            if tool.workflow:
                lane_call.begin_workflow()
            value = await self._router.invoke(call, lane_call, trace=not runner.middleware)
        finally:
            if not tool.is_async:
                self._router.threads.release()
            if lane_call.inner_calls:
                await lane_call.inner_calls.finish()
        if self._state.waits:
            lane_call.check_nothing_was_left_out()
        with self.files_aside(request.key) as files:
            if call.address == CAPABILITIES:
                result = result_of(request.key, tool.name, value, self._router, runner.deps)
            else:
                result = Result(request.key, self._router.encode(tool.name, value))
        return self.with_files(result, files) if files else result

    def files_aside(self, key: str) -> FilesAside:
        """Code gets bytes as base64, which would mean nothing to a model."""
        call = self._state.calls.get(key)
        return FilesAside(bytes_too=call is not None and call.request is not None)

    def with_files(self, result: Result, by_cid: dict[str, File]) -> Result:
        files = self.files[result.call] = list(by_cid.values())
        return replace(result, files=tuple(file.attachment for file in files))

    async def authorize(self, request: CallRequest) -> BoundCall:
        """All that comes before a call starts, without starting it."""
        try:
            call = await self._authorize(request)
            if self._runner.middleware:
                await check_is_let_through(self._runner, request.key, call)
            return call
        except OlaneError as error:
            if request.may_suspend:
                trouble.wait_if_it_passes(self._runner, request, error, False, 0)
            raise

    async def _authorize(self, request: CallRequest) -> BoundCall:
        await self._runner.reach.locate(request.address)
        target = self.resolve(request)
        call = self._bind(target, request.arguments)
        return await approvals.authorize(self._runner, request, target, call)

    async def request_approval_early(self, request: CallRequest) -> None:
        """Ask now for any approval that a later call will need, so that all are shown at once."""
        with suppress(OlaneError, Suspended):
            await self._authorize(request)

    def _wait_for_outcome(self, wait: Wait, may_suspend: bool) -> NoReturn:
        if not may_suspend:
            raise UnknownOutcomeError(f"The outcome of {wait.method}() is unknown. {wait.question}")
        self.suspend(wait, may_suspend)

    def suspend(self, wait: Wait, may_suspend: bool) -> NoReturn:
        if not may_suspend:
            raise OlaneError(
                f"The lane would have to wait ({wait.kind}) inside a tool that is not safe to "
                "run again. Mark that tool read_only or idempotent.",
                ErrorCode.INVALID_STATE,
            )
        self.waits[wait.key] = wait
        raise Suspended

    async def until_idle(self) -> None:
        while self._running:
            self._idle = asyncio.Event()
            await self._idle.wait()
