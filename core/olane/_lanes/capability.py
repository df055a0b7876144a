"""Capabilities: the steps that a lane's loop runs."""

import uuid
from enum import StrEnum
from functools import cached_property
from typing import Any

from attrs import Factory, define, field

from olane._nodes.call import Call
from olane._nodes.tool import Tool
from olane._schema.schema import Schema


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
        self._id = self._id or str(uuid.uuid4())
        return self._id


@define
class Draft:
    """A lane's prompt before it is rendered, which each capability may shape.

    `tools` are the nodes' tools within reach, by address and name. If `list_all` is off, only those
    `at_hand` are listed, and the rest are called through `use`. `notes` go before the intent.
    """

    tools: dict[tuple[str, str], Tool]
    list_all: bool = True
    at_hand: set[tuple[str, str]] = Factory(set)
    notes: list[str] = Factory(list)


class Capability:
    """One instance serves every lane, so it keeps no lane's state.

    With a `description` and `parameters` (a class or a JSON Schema) it is offered to the model.
    The flags are a tool's. One that `orchestrates` acts only through its `call`, so it has no
    effects of its own, and is simply run again after a crash or a wait.
    """

    type: str
    description: str = ""
    parameters: Any = None
    read_only: bool = False
    idempotent: bool = False
    requires_approval: bool = False
    timeout: float | None = None
    orchestrates: bool = False

    async def run(self, call: Call) -> CapabilityResult:
        raise NotImplementedError(f"{type(self).__name__} has no run()")

    async def prepare(self, call: Call, draft: Draft) -> bool:
        """Runs before a lane's prompt is rendered. False means: with nothing to do, not offered."""
        return True

    @cached_property
    def _only_drives(self) -> bool:
        """Then it needs no policy, and no record of its start."""
        return self.orchestrates and not (
            self.description or self.requires_approval or self.timeout
        )

    @cached_property
    def tool(self) -> Tool:
        """The capability as the call path sees it."""
        shape = Schema.of(Any if self.parameters is None else self.parameters)

        async def run(config: Any, call: Call) -> CapabilityResult:
            call.config = config
            return await self.run(call)

        return Tool(
            function=run,
            name=str(self.type),
            description=self.description,
            schema=Schema(shape.schema, lambda value: {"config": shape.convert(value)}),
            read_only=self.read_only,
            idempotent=self.idempotent or self.orchestrates,
            requires_approval=self.requires_approval,
            timeout=self.timeout,
        )
