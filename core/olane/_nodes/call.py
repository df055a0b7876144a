"""What a tool or a capability knows of the call that it serves."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    overload,
)

from attrs import frozen

from olane._nodes.branches import Branches
from olane._nodes.lane_view import LaneView
from olane._values import world
from olane._values.address import HOST
from olane._values.errors import ErrorCode, OlaneError
from olane._values.files import File
from olane._values.type_variables import Deps, Output
from olane.records import Json

if TYPE_CHECKING:
    from olane._nodes.router import Router
    from olane._values.type_variables import OutputForm

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class _TakesACallByName(Protocol[R_co]):
    def __call__(self, *arguments: Any, call: Any, **keywords: Any) -> R_co: ...


if TYPE_CHECKING:
    # No type says "these parameters without that one", so such a tool's arguments go unchecked.
    _TakesACall: TypeAlias = (
        _TakesACallByName[R]
        | Callable[Concatenate["Call[Any]", ...], R]
        | Callable[Concatenate[Any, "Call[Any]", ...], R]
        | Callable[Concatenate[Any, Any, "Call[Any]", ...], R]
        | Callable[Concatenate[Any, Any, Any, "Call[Any]", ...], R]
        | Callable[Concatenate[Any, Any, Any, Any, "Call[Any]", ...], R]
        | Callable[Concatenate[Any, Any, Any, Any, Any, "Call[Any]", ...], R]
    )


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
    nanodollars: int | None = None
    milliseconds: int | None = None
    path: str = ""
    flags: Json = "{}"
    policies: tuple[tuple[str, str], ...] = ()
    middleware: tuple[str, ...] = ()


class Call(Generic[Deps]):
    """Given to a parameter of this type, which the model never sees.

    This class serves calls from outside any lane; a lane passes a subclass that journals.
    Write `Call[MyDeps]` to give `deps` a type.
    """

    branches: Branches | None = None
    """For a workflow: how the calls of its tasks are told apart."""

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
    def deps(self) -> Deps:
        """What `Host(deps=...)` built for the lane's scope. None outside a lane."""
        return None  # type: ignore[return-value]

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

    @overload
    async def tool(
        self, function: Callable[P, Awaitable[R]], /, *arguments: P.args, **keywords: P.kwargs
    ) -> R: ...
    @overload
    async def tool(
        self, function: Callable[P, R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> R: ...
    @overload
    async def tool(
        self, function: "_TakesACall[Awaitable[R]]", /, *arguments: Any, **keywords: Any
    ) -> R: ...
    @overload
    async def tool(self, function: "_TakesACall[R]", /, *arguments: Any, **keywords: Any) -> R: ...
    async def tool(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """As `use`, for a tool that is named by its function. The result has that one's type."""
        return await self._router.use_function(function, arguments, keywords, self)

    async def now(self, *, key: str | None = None) -> datetime:
        """The time, in UTC. In a lane it is recorded, so code that runs again gets the same."""
        return datetime.fromtimestamp(world.now_ms() / 1000, UTC)

    async def files(self, *, turns: int = 1, key: str | None = None) -> list[File]:
        """The files of the lane's intent, and those that its tools have returned, oldest first.

        `turns` says how many turns of its conversation to take them from, this one included.
        """
        raise _needs_lane("files")

    async def spawn(
        self,
        intent: str,
        node: str | None = None,
        *,
        key: str | None = None,
        output: "OutputForm[Output]" = None,
        **options: Any,
    ) -> LaneView[Output]:
        """Run a sub-lane to its end, on this lane's node or on another within its reach.

        `options` are a lane's. In a workflow, it raises if the sub-lane does not complete.
        """
        raise _needs_lane("spawn")

    async def ask(self, question: str, *, key: str | None = None) -> str:
        """Make the lane wait for a person's answer. The tool then runs again from its top."""
        raise _needs_lane("ask")

    async def wait_until(self, time: datetime, *, key: str | None = None) -> None:
        """Make the lane wait until a time. The tool then runs again from its top."""
        raise _needs_lane("wait_until")

    def name_for(self, key: str | None, *asked: Any) -> str | None:
        """The name of an inner call: its `key`, or else its place in a task of a workflow."""
        return self.branches.next_key(*asked) if self.branches and key is None else key


def _needs_lane(name: str) -> OlaneError:
    return OlaneError(f"call.{name} works only in a lane.", ErrorCode.INVALID_STATE)
