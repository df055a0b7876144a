"""What a tool or a capability knows of the call that it serves."""

import asyncio
import json
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from attrs import frozen

from olane._nodes.lane_view import LaneView
from olane._values import world
from olane._values.address import HOST
from olane._values.errors import ErrorCode, OlaneError
from olane.records import Json

if TYPE_CHECKING:
    from olane._nodes.router import Router


@frozen(kw_only=True)
class Origin:
    """The lane behind a call, with what is left of its budgets. It can cross processes.

    The last four fields are there only for a sub-lane, which they bind.
    """

    lane: str
    node: str
    scope: Json
    reach: tuple[str, ...]
    capabilities: tuple[str, ...]
    depth: int
    max_cycles: int
    tokens: int | None = None
    milliseconds: int | None = None
    path: str = ""
    flags: Json = "{}"
    policies: tuple[tuple[str, str], ...] = ()
    middleware: tuple[str, ...] = ()


class Call:
    """Given to a parameter of this type, which the model never sees.

    This class serves calls from outside any lane; a lane passes a subclass that journals.
    """

    config: Any = None
    """A capability's input: its parameters, or the `config` of the result that chose it."""

    deadline: asyncio.Timeout | None = None
    """That of the call's `timeout`, if it has one."""

    def __init__(self, router: "Router", caller: str = HOST, *, approved: bool = True) -> None:
        self._router = router
        self.caller = caller
        self.approved = approved
        self._key: str | None = None

    @property
    def idempotency_key(self) -> str:
        """The same each time this call is repeated, and different for every other call."""
        self._key = self._key or world.current.new_id()
        return self._key

    @property
    def lane(self) -> LaneView | None:
        """The lane that makes the call, if it runs in this process."""
        return None

    @property
    def origin(self) -> Origin | None:
        """The lane that makes the call, in whichever process it runs."""
        return None

    @property
    def scope(self) -> Any:
        """That lane's scope. None outside a lane."""
        return json.loads(origin.scope) if (origin := self.origin) else None

    @property
    def deps(self) -> Any:
        """What `Host(deps=...)` built for the lane's scope. None outside a lane."""
        return None

    @property
    def runner(self) -> Any:
        """The `olane.kit.Runner`: the lane from the inside, for capabilities that drive it."""
        raise _needs_lane("runner")

    async def use(
        self,
        address: str,
        method: str | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
    ) -> Any:
        """Call another tool. In a lane it is journalled, and a resume returns the recorded result.

        Inner calls are told apart by their order. Give each a `key` if that order can vary.
        """
        call = Call(self._router, self.caller, approved=self.approved)
        return await self._router.use(address, method, params, call)

    async def spawn(
        self,
        intent: str,
        node: str | None = None,
        *,
        key: str | None = None,
        **options: Any,
    ) -> LaneView:
        """Run a sub-lane to its end, on this lane's node or on another within its reach.

        `options` are a lane's.
        """
        raise _needs_lane("spawn")

    async def ask(self, question: str, *, key: str | None = None) -> str:
        """Make the lane wait for a person's answer. The tool then runs again from its top."""
        raise _needs_lane("ask")

    async def wait_until(self, time: datetime, *, key: str | None = None) -> None:
        """Make the lane wait until a time. The tool then runs again from its top."""
        raise _needs_lane("wait_until")


def _needs_lane(name: str) -> OlaneError:
    return OlaneError(f"call.{name} works only in a lane.", ErrorCode.INVALID_STATE)
