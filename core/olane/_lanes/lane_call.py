"""The `Call` that a lane passes: what a tool does through it is journalled."""

import hashlib
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Unpack
from uuid import NAMESPACE_URL, uuid5

from olane._journal.journal import now_ms
from olane._journal.state import load_payload
from olane._lanes.inheritance import origin_of
from olane._lanes.options import LaneOptions
from olane._nodes.call import Call, Origin
from olane._schema.json import to_json
from olane._values.address import Address
from olane._values.errors import OlaneError, UnknownOutcomeError
from olane.records import Child, Wait

if TYPE_CHECKING:
    from olane._lanes.lane import Lane
    from olane._lanes.runner import Runner


def digest(*parts: str) -> str:
    return hashlib.sha256(to_json(parts).encode(errors="replace")).hexdigest()[:32]


class LaneCall(Call):
    """A call within a lane. `can_wait` says that it, and every call around it, is safe to rerun."""

    _inner = 0

    def __init__(self, runner: "Runner", key: str, can_wait: bool, approved: bool) -> None:
        self._runner = runner
        self.key = key
        self.caller = runner.state.start.node
        self.approved = approved
        self.can_wait = can_wait

    @property
    def idempotency_key(self) -> str:
        return str(uuid5(NAMESPACE_URL, f"olane:{self.lane.id}/{self.key}"))

    @property
    def lane(self) -> "Lane":
        return self._runner.lane

    @property
    def origin(self) -> Origin:
        return origin_of(self._runner.lane)

    @property
    def deps(self) -> Any:
        return self._runner.deps

    @property
    def runner(self) -> "Runner":
        return self._runner

    def _inner_key(self, key: str | None) -> str:
        if key is not None:
            return f"{self.key}.[{key}]"
        self._inner += 1
        return f"{self.key}.{self._inner}"

    async def use(
        self,
        address: str,
        method: str | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
    ) -> Any:
        runner, key = self._runner, self._inner_key(key)
        arguments = to_json(runner.router.jsonable_params(method or address, params))
        result = await runner.calls.inner_attempt(key, address, method, arguments, self.can_wait)
        if result.error is not None:
            raise OlaneError(result.error, result.code)
        return load_payload(result.value)

    async def spawn(
        self,
        intent: str,
        node: str | None = None,
        *,
        key: str | None = None,
        **options: Unpack[LaneOptions],
    ) -> "Lane":
        runner, key = self._runner, self._inner_key(key)
        node = str(Address(node or self.caller))
        outer = runner.state.calls.get(self.key)
        made = outer and outer.attempt
        if node != self.caller and not (made and (made.address, made.method) == (node, "intent")):
            await runner.calls.admit_sub_lane(key, node, intent, self.can_wait)
        lane_id = str(uuid5(NAMESPACE_URL, f"olane:{self.lane.id}/{key}/lane"))
        options |= {"id": lane_id, "parent_lane_id": self.lane.id}
        await runner.commit(sync=True)  # no child may be stored before its parent is
        runner.calls.spawning.add(key)
        try:
            child = await (await runner.manager.submit(intent, node, **options)).wait()
        except OlaneError as error:
            if isinstance(error, UnknownOutcomeError) or await runner.manager._store.info(lane_id):
                raise UnknownOutcomeError(f"The sub-lane {lane_id} may go on. {error}") from error
            runner.calls.spawning.discard(key)
            raise
        runner.calls.spawning.discard(key)
        if not child.status.ended:
            wait = Wait(f"lane:{child.id}", "lane", key, until=child.info.due, lane=child.id)
            if not self.can_wait:
                await child.cancel()
            runner.calls.suspend(wait, self.can_wait)
        if child.id not in runner.state.children:
            runner.record(Child(child.id, child._journal.head, child.usage, key))
        return child

    async def ask(self, question: str, *, key: str | None = None) -> str:
        key = self._inner_key(key)
        wait = Wait(f"answer:{key}:{digest(question)}", "answer", key, question=str(question))
        if wait.id not in self._runner.state.signals:
            self._runner.calls.suspend(wait, self.can_wait)
        return str(load_payload(self._runner.state.signals[wait.id]))

    async def wait_until(self, time: datetime, *, key: str | None = None) -> None:
        key = self._inner_key(key)
        # The first time asked for stands, so "five minutes from now" does not move on each run.
        wait = Wait(f"time:{key}", "time", key, until=int(time.timestamp() * 1000))
        wait = self._runner.state.waits.get(wait.id, wait)
        if now_ms() < (wait.until or 0):
            self._runner.calls.suspend(wait, self.can_wait)
