"""The `Call` that a lane passes: what a tool does through it is journalled."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, TypeVar
from uuid import NAMESPACE_URL, uuid5

from olane._engine import sub_lanes
from olane._engine.inner_calls import InnerCalls
from olane._engine.recovery import error_of
from olane._engine.waits import last_wait, new_wait
from olane._nodes.call import Call, Origin
from olane._nodes.lane_view import LaneView
from olane._schema.json import digest, escape_surrogates, load_payload, to_json
from olane._values import world
from olane._values.address import Address
from olane._values.errors import Suspended
from olane.records import InnerCall

if TYPE_CHECKING:
    from olane._engine.runner import Runner

T = TypeVar("T")


class LaneCall(Call):
    """A call within a lane. `may_suspend` says that it, and all around it, can safely run again."""

    approved = True
    _is_unwinding = False
    is_cut_off: Callable[[], bool] | None = None

    def __init__(self, runner: "Runner", key: str, may_suspend: bool) -> None:
        self._runner = runner
        self.key = key
        self.caller = runner.state.start.node
        self.may_suspend = may_suspend
        self.inner_calls: InnerCalls | None = None  # made on first use

    @property
    def idempotency_key(self) -> str:
        start = self._runner.state.start
        return str(uuid5(NAMESPACE_URL, f"olane:{start.id}{start.nonce}/{self.key}"))

    @property
    def lane(self) -> LaneView:
        return self._runner.lane

    @property
    def origin(self) -> Origin:
        return sub_lanes.origin_of(self._runner.state, self._runner.budgets.running_ms)

    @property
    def deps(self) -> Any:
        return self._runner.deps

    @property
    def runner(self) -> "Runner":
        return self._runner

    def branch(self) -> Self:
        """A call for one task among several, which goes on while the others wait.

        Once an inner call must wait, the call that made it starts no other.
        """
        self._inner()
        return copy.copy(self)

    async def use(
        self,
        address: str,
        method: str | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
    ) -> Any:
        key = self._inner().next_key(key)
        address = str(Address(address))
        values = self._runner.router.jsonable_params(method or address, params)
        asked = InnerCall(key, "use", address, str(method or ""), digest(values))
        arguments = to_json(values)
        result = await self._do(
            await self._inner().as_recorded(asked, values),
            lambda: self._inner().use(key, address, method, arguments),
        )
        if result.error is not None:
            raise error_of(result)
        return load_payload(result.value)

    async def spawn(
        self, intent: str, node: str | None = None, *, key: str | None = None, **options: Any
    ) -> LaneView:
        key = self._inner().next_key(key)
        request = sub_lanes.SubLane(self._runner, self.key, key, intent, node, options)
        return await self._do(request.as_inner_call(), lambda: request.run(self.may_suspend))

    async def ask(self, question: str, *, key: str | None = None) -> str:
        key = self._inner().next_key(key)
        question = escape_surrogates(str(question))
        state = self._runner.state

        async def ask() -> str:
            wait = last_wait(state, "answer", key)
            wait = wait or new_wait(state, "answer", key, question=question)
            if wait.id not in state.signals:
                self._runner.calls.suspend(wait, self.may_suspend)
            return str(load_payload(state.signals[wait.id].value))

        return await self._do(InnerCall(key, "ask", digest=digest(question)), ask)

    async def wait_until(self, time: datetime, *, key: str | None = None) -> None:
        key = self._inner().next_key(key)
        until = int(time.timestamp() * 1000)
        state = self._runner.state

        async def wait_until() -> None:
            # The first time asked for stands, so "in five minutes" does not move on each run.
            wait = last_wait(state, "time", key) or new_wait(state, "time", key, until=until)
            if world.now_ms() < (wait.until or 0):
                self._runner.calls.suspend(wait, self.may_suspend)

        await self._do(InnerCall(key, "wait_until"), wait_until)

    def check_nothing_was_left_out(self) -> None:
        if self.may_suspend and self.key in self._runner.state.inner_calls:
            self._inner().check_nothing_was_left_out()

    def _inner(self) -> InnerCalls:
        self.inner_calls = self.inner_calls or InnerCalls(self._runner, self.key, self.may_suspend)
        return self.inner_calls

    async def _do(self, asked: InnerCall, work: Callable[[], Awaitable[T]]) -> T:
        # A tool that is being unwound will run again, and its `finally` blocks with it.
        inner = self._inner()
        if interruption := self._interruption():
            raise interruption
        if self._is_unwinding and not inner.was_recorded(asked):
            raise Suspended
        try:
            return await inner.run(asked, work, self._unwind)
        except asyncio.CancelledError:
            inner.is_cut_off = self._interruption() is not None
            raise

    def _interruption(self) -> type[BaseException] | None:
        """What is unwinding the tool from outside: its timeout, or a tool around it."""
        if self.may_suspend and self.deadline and self.deadline.expired():
            return TimeoutError
        if self.may_suspend and self.is_cut_off and self.is_cut_off():
            return asyncio.CancelledError
        return None

    def _unwind(self) -> None:
        self._is_unwinding = True
