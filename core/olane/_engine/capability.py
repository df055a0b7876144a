"""Capabilities: the steps that a lane's loop runs."""

from enum import StrEnum
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from attrs import Factory, define, field

from olane._nodes.call import Call
from olane._nodes.router import Router
from olane._nodes.tool import Tool
from olane._schema.schema import Schema
from olane._values import world
from olane._values.errors import ErrorCode, OlaneError
from olane._values.secrets import redacted_message
from olane.records import Cycle, Result

if TYPE_CHECKING:
    from olane._engine.lane_call import LaneCall


class CapabilityType(StrEnum):
    """The built-in names. A plugin's capability may have any other."""

    EVALUATE = "evaluate"
    EXECUTE = "execute"
    SEARCH = "search"
    CONFIGURE = "configure"
    MULTIPLE_STEP = "multiple_step"
    HANDSHAKE = "handshake"
    STOP = "stop"
    UNKNOWN = "unknown"


@define
class CapabilityResult:
    """`type` is what runs next, and `config` is its input.

    `stop` with an `error` fails the lane; `config={"reason": WORD}` then names the failure.
    """

    type: str = CapabilityType.EVALUATE
    result: Any = None
    config: Any = None
    error: str | None = None
    rerun_on_start: bool = False
    _id: str = field(default="", init=False, repr=False, eq=False)

    @property
    def id(self) -> str:
        self._id = self._id or world.current.new_id()
        return self._id


@define
class Draft:
    """A lane's prompt before it is rendered, which each capability may shape.

    `tools` are the nodes' tools within reach, by address and name. If `list_all` is off, only those
    `at_hand` are listed, and the rest are called through `use`. `notes` go before the intent, and
    `instructions` into the system text, so they must not change from one turn to the next.
    """

    tools: dict[tuple[str, str], Tool]
    list_all: bool = True
    at_hand: set[tuple[str, str]] = Factory(set)
    notes: list[str] = Factory(list)
    instructions: list[str] = Factory(list)


class Capability:
    """One instance serves every lane, so it keeps no lane's state.

    With a `description` and `parameters` (a class or a JSON Schema) it is offered to the model.
    The flags are a tool's. One that `orchestrates` acts only through its `call`, so it has no
    effects of its own, and is simply run again after a crash or a wait.

    A `control_step`, such as `evaluate`, only steers the loop. It is not itself a call, so policies
    and middleware see only the calls that it makes.
    """

    type: str
    description: str = ""
    parameters: Any = None
    read_only: bool = False
    idempotent: bool = False
    requires_approval: bool = False
    timeout: float | None = None
    orchestrates: bool = False
    control_step: bool = False

    async def run(self, call: "LaneCall") -> CapabilityResult:
        raise NotImplementedError(f"{type(self).__name__} has no run()")

    async def prepare(self, call: "LaneCall", draft: Draft) -> bool:
        """Runs before a lane's prompt is rendered. False means: with nothing to do, not offered."""
        return True

    @cached_property
    def is_part_of_the_loop(self) -> bool:
        """A control step that is offered, gated, timed or given parameters is a call after all."""
        is_guarded = self.requires_approval or self.timeout or self.parameters is not None
        return self.control_step and not (self.description or is_guarded)

    @cached_property
    def tool(self) -> Tool:
        """The capability as the call path sees it."""
        parameters = Schema.of(Any if self.parameters is None else self.parameters)

        async def run(config: Any, call: Call) -> CapabilityResult:
            call.config = config
            return await self.run(call)  # type: ignore[arg-type]  # only a lane runs it

        return Tool(
            function=run,
            name=str(self.type),
            description=self.description,
            schema=Schema(parameters.schema, lambda value: {"config": parameters.convert(value)}),
            read_only=self.read_only,
            idempotent=self.idempotent or self.orchestrates,
            requires_approval=self.requires_approval,
            timeout=self.timeout,
            orchestrates=self.orchestrates,
        )


def cycle_of(name: str, outcome: CapabilityResult, router: Router, deps: Any = None) -> Cycle:
    if not isinstance(outcome, CapabilityResult):
        message = f"The capability {name!r} returned {outcome!r:.80}, not a CapabilityResult."
        raise OlaneError(message, ErrorCode.INVALID_RESPONSE)
    if outcome.result is outcome.error is outcome.config is None and not outcome.rerun_on_start:
        return _bare_cycle(name, outcome.type)
    return Cycle(
        name,
        str(outcome.type),
        None if outcome.result is None else router.encode(name, outcome.result),
        None if outcome.error is None else redacted_message(outcome.error, deps) or "It failed.",
        None if outcome.config is None else router.encode(name, outcome.config),
        bool(outcome.rerun_on_start),
    )


@lru_cache(maxsize=64)  # nearly every cycle is one of two
def _bare_cycle(name: str, following: str) -> Cycle:
    return Cycle(name, str(following))


def result_of(key: str, name: str, outcome: CapabilityResult, router: Router, deps: Any) -> Result:
    cycle = cycle_of(name, outcome, router, deps)
    return Result(
        key,
        cycle.value,
        cycle.error,
        next=cycle.next,
        config=cycle.config,
        rerun_on_start=cycle.rerun_on_start,
    )
