"""`call.spawn`: a sub-lane as a call of its parent."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn
from uuid import NAMESPACE_URL, uuid5

from attrs import evolve
from msgspec.structs import replace

from olane._engine.budgets import DOLLARS, TOKENS
from olane._engine.call_request import CallRequest
from olane._engine.equipment import MissingError
from olane._engine.options import LaneOptions, check_options, context_text, scope_text
from olane._engine.recovery import error_of, error_result
from olane._engine.services import Services
from olane._engine.waits import last_wait, new_wait
from olane._journal.codec import cid_bytes
from olane._journal.state import HANDOFF, LaneState
from olane._nodes.call import Origin
from olane._nodes.lane_view import LaneView
from olane._schema.json import digest, load_payload, to_json
from olane._values import world
from olane._values.address import Address
from olane._values.errors import ErrorCode, OlaneError, StoreError, Suspended, UnknownOutcomeError
from olane._values.files import FilesAside
from olane._values.money import dollars_text
from olane.records import Child, InnerCall

if TYPE_CHECKING:
    from olane._engine.runner import Runner

_LOOK_AGAIN_MS = 5000
_WORDS = ("instructions", "extra_instructions", "chat_history")
_DATA = ("chat_history", "files", "params")
# What a fork takes from its lane, and so cannot be given.
REQUEST_OF_A_FORK = ("context", "chat_history", "files", "workflow", "params", "handoff")


def child_id(state: LaneState, key: str) -> str:
    """It follows from the call, so a tool that runs again finds the sub-lane that it started."""
    start = state.start
    return str(uuid5(NAMESPACE_URL, f"olane:{start.id}{start.nonce}/{key}/lane"))


def origin_of(state: LaneState, running_ms: int) -> Origin:
    start = state.start
    return Origin(
        lane=start.id,
        node=start.node,
        scope=start.scope,
        reach=start.reach,
        capabilities=start.capabilities,
        depth=start.depth,
        max_cycles=start.max_cycles,
        tokens=TOKENS.left(state),
        nanodollars=DOLLARS.left(state),
        milliseconds=start.time_budget_ms and start.time_budget_ms - running_ms,
    )


def bounds_of(state: LaneState, running_ms: int, services: Services) -> Origin:
    """The origin of a sub-lane, with all that binds it in whichever process it runs."""
    versions = {policy.name: policy.version for policy in services.policies}
    return evolve(
        origin_of(state, running_ms),
        flags=state.definition.flags,
        policies=tuple((dict.fromkeys(state.start.policies, "") | versions).items()),
        middleware=tuple(each.name for each in services.middleware),
    )


def _as_a_fork_of(lane_id: str, options: LaneOptions, parent: LaneState) -> LaneOptions:
    """So that it repeats none of the calls of the sub-lane that failed."""
    kept: Any = {name: value for name, value in options.items() if name not in REQUEST_OF_A_FORK}
    if "max_cycles" in parent.definition.given:  # it may be what the sub-lane ran out of
        kept.setdefault("max_cycles", parent.start.max_cycles)
    return {**kept, "previous": lane_id, "fork": True}  # type: ignore[typeddict-item]


class SubLane:
    def __init__(
        self,
        runner: "Runner",
        outer_key: str,
        key: str,
        intent: str,
        node: str | None,
        options: Any,
    ) -> None:
        check_options(options)
        scope = options.get("scope")
        if scope is not None and scope_text(scope) != runner.state.start.scope:
            message = "A sub-lane has its parent's scope, and cannot be given another."
            raise OlaneError(message, ErrorCode.NOT_AUTHORIZED)
        if options.get("thread"):
            message = "A sub-lane is a part of its parent, and cannot be a turn of a thread."
            raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
        self._runner = runner
        self._state = runner.state
        self._outer_key = outer_key
        self._key = key
        self._intent = intent
        self._node = str(Address(node or runner.state.start.node))
        self._options: LaneOptions = options
        self._id = child_id(runner.state, key)
        self._was_asked_before = key in runner.state.open_spawns

    def as_inner_call(self) -> InnerCall:
        options: Mapping[str, Any] = self._options
        words = [options.get(name) for name in _WORDS]
        previous = options.get("previous")
        request = [
            str(self._intent),
            context_text(options),
            [text if isinstance(text, str) else "" for text in words],
            str(getattr(previous, "id", previous or "")),
        ]
        if options.get("handoff"):
            return InnerCall(self._key, "spawn", self._node, HANDOFF, digest(*request))
        given = [options.get(name) for name in _DATA]
        request += [each for each in given if each and not isinstance(each, str)]
        request += [options["workflow"]] if options.get("workflow") else []
        with FilesAside():
            return InnerCall(self._key, "spawn", self._node, digest=digest(*request))

    async def run(self, may_suspend: bool) -> LaneView:
        """The sub-lane, once it has ended. While it waits, so does its parent."""
        runner = self._runner
        if (refused := self._state.calls.get(self._key)) and refused.result:
            raise error_of(refused.result)
        recorded = self._state.inner_calls[self._outer_key][self._key]
        task = asyncio.current_task()
        assert task
        if may_suspend:
            runner.calls.followers.add(task)
        try:
            if recorded.outcome:  # the lane that this one is a fork of ran it
                return await runner.other_lanes.load(load_payload(recorded.outcome), self._options)
            child = await self._follow(may_suspend)
        except StoreError as error:
            self._give_way_to(error, may_suspend)
        except asyncio.CancelledError:
            if runner.closing and may_suspend and not runner.stopped:
                raise Suspended from None
            raise
        finally:
            runner.calls.followers.discard(task)
        if not child.status.ended:
            if not may_suspend:  # so the wait is an error, and must leave nothing running
                await child.cancel()
                await self._record_end(child, may_suspend)
            self._wait_for(child.info.due, may_suspend, child.blocked)
        await self._record_end(child, may_suspend)
        return child

    async def _follow(self, may_suspend: bool) -> LaneView:
        lanes = self._runner.other_lanes
        if not await lanes.is_stored(self._id):
            await self._start(may_suspend)
        try:
            child = await lanes.follow_child(
                self._runner.lane.id, self._id, self._options, parent_can_wait=may_suspend
            )
        except OlaneError as error:
            if not may_suspend:
                raise self._may_go_on(error) from error
            # The host that resumes a blocked lane wakes its parent.
            why = await lanes.why_blocked(self._id)
            self._wait_for(None if why else world.now_ms() + _LOOK_AGAIN_MS, True, why)
        return child

    def _may_go_on(self, error: OlaneError) -> UnknownOutcomeError:
        return UnknownOutcomeError(f"The sub-lane {self._id} may go on. {error}")

    async def _start(self, may_suspend: bool) -> None:
        runner = self._runner
        try:
            await self._authorize(may_suspend)
            await runner.commit(sync=True)  # no child may be stored before its parent is
            bounds = bounds_of(self._state, runner.budgets.running_ms, runner.services)
            bounds = evolve(bounds, path=f"{self._state.path}{self._key}/")
            options: LaneOptions = {**self._options, "id": self._id}
            options.pop("scope", None)
            earlier = self._state.inner_calls[self._outer_key][self._key].fork_of
            if earlier and await runner.other_lanes.is_stored(earlier):
                options = _as_a_fork_of(earlier, options, self._state)
            await runner.other_lanes.start_child(bounds, self._intent, self._node, options)
        except OlaneError as error:
            if may_suspend and isinstance(error, MissingError):
                runner.block(f"It cannot start a sub-lane. {error}")
            if may_suspend and runner.closing and not isinstance(error, UnknownOutcomeError):
                raise Suspended from None
            if isinstance(error, UnknownOutcomeError) or self._may_run_on_another_store():
                raise self._may_go_on(error) from error
            if not await runner.other_lanes.is_stored(self._id):
                if not isinstance(error, StoreError):
                    runner.record(error_result(self._key, error))
                    raise
                self._wait_for(world.now_ms() + _LOOK_AGAIN_MS, may_suspend)

    def _may_run_on_another_store(self) -> bool:
        approval = last_wait(self._state, "approval", self._key)
        was_held_until_now = approval and approval.id in self._runner.new_signals
        if was_held_until_now or not self._was_asked_before:
            return False
        return not self._runner.router.registry.serves(self._node)

    async def _authorize(self, may_suspend: bool) -> None:
        """A sub-lane on another node meets the policies as a call of that node's `intent`."""
        outer = self._state.calls.get(self._outer_key)
        made = outer and outer.attempt
        is_that_call = made and (made.address, made.method) == (self._node, "intent")
        if self._node == self._state.start.node or is_that_call:
            return
        if workflow := self._options.get("workflow"):
            await self._check_reach(workflow)
        values = {"intent": self._intent}
        if context := context_text(self._options):
            values["context"] = context
        request = CallRequest(self._key, self._node, "intent", to_json(values), may_suspend)
        approved = await self._runner.calls.authorize(request)
        if self._options.get("handoff") and approved.values != values:
            self._options["handoff"] = False  # or the model would never be shown the edit
        self._intent = approved.values["intent"]
        self._options["context"] = approved.values.get("context")

    async def _check_reach(self, name: str) -> None:
        """`o://node/intent` lets a lane hand tasks to that node's model, and not run its code."""
        reach = self._runner.reach
        await reach.locate(self._node)
        reach.resolve(self._node, name)

    async def _record_end(self, child: LaneView, may_suspend: bool) -> None:
        try:
            usage, nanodollars, misses_replies = await self._runner.other_lanes.used_by(child.state)
        except StoreError as error:
            self._give_way_to(error, may_suspend)
        if child.id not in self._state.children:
            cost = None if nanodollars is None else dollars_text(nanodollars)
            cid = cid_bytes(child.cid)
            self._runner.record(Child(child.id, cid, usage, self._key, cost, misses_replies))

    def _give_way_to(self, error: StoreError, may_suspend: bool) -> NoReturn:
        """It says nothing of the sub-lane."""
        if not may_suspend:
            raise self._may_go_on(error) from error
        self._runner.try_again_later(error)
        raise Suspended from None

    def _wait_for(
        self, until: int | None, may_suspend: bool, blocked: str | None = None
    ) -> NoReturn:
        wait = last_wait(self._state, "lane", self._key)
        wait = wait or new_wait(self._state, "lane", self._key, lane=self._id)
        self._runner.calls.suspend(replace(wait, until=until, question=blocked or ""), may_suspend)
