"""Tools that the caller of one lane carries out. The lane waits for each result."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from olane._engine.capability import Capability, CapabilityResult
from olane._engine.waits import last_wait, new_wait
from olane._schema.json import escape_surrogates, load_payload
from olane._schema.schema import Schema
from olane._values.address import CAPABILITIES
from olane._values.errors import invalid_parameters
from olane._values.files import with_files
from olane.records import Start, ToolSpec

if TYPE_CHECKING:
    from olane._engine.lane_call import LaneCall

_MOST = 128
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_NO_PARAMETERS = {"type": "object", "properties": {}}


class ClientTool(Capability):
    read_only = True  # here, so all those of one turn are put to the client together

    def __init__(self, spec: ToolSpec) -> None:
        self.type = spec.name
        self.description = spec.description
        self.parameters = load_payload(spec.schema)

    async def run(self, call: "LaneCall") -> CapabilityResult:
        runner = call.runner
        state = runner.state
        arguments = state.calls[call.key].arguments
        wait = last_wait(state, "result", call.key)
        wait = wait or new_wait(state, "result", call.key, method=self.type, arguments=arguments)
        if wait.id not in runner.signals:
            runner.calls.suspend(wait, call.may_suspend)
        answer = load_payload(runner.signals[wait.id].value)
        return CapabilityResult(result=with_files(answer.get("result")), error=answer.get("failed"))


def checked_specs(given: Sequence[Any], taken: Collection[str]) -> tuple[ToolSpec, ...]:
    """`taken` are the names of the lane's own tools, none of which a client may stand in for."""
    if len(given) > _MOST:
        raise invalid_parameters(f"A lane takes up to {_MOST} client_tools, got {len(given)}.")
    specs: dict[str, ToolSpec] = {}
    for each in given:
        spec = _spec(each)
        if spec.name in taken or spec.name in specs:
            raise invalid_parameters(f"The lane already has a tool {spec.name!r}. Rename yours.")
        specs[spec.name] = spec
    return tuple(specs.values())


def client_tools_of(start: Start) -> list[dict[str, Any]]:
    """The option as it was given, for another lane of the same request."""
    return [
        {
            "name": spec.name,
            "description": spec.description,
            "parameters": load_payload(spec.schema),
        }
        for spec in start.client_tools
    ]


def _spec(given: Any) -> ToolSpec:
    name = given.get("name") if isinstance(given, Mapping) else None
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise invalid_parameters(
            'A client tool is like {"name": ..., "description": ..., "parameters": {...}}, with a '
            f"name of up to 64 of A-Z a-z 0-9 _ -. Got {given!r:.80}."
        )
    if unknown := given.keys() - {"name", "description", "parameters"}:
        raise invalid_parameters(f"The client tool {name!r} has no field {min(unknown)!r:.80}.")
    parameters = given.get("parameters") or _NO_PARAMETERS
    try:
        schema = Schema.of(parameters)
    except (TypeError, ValueError) as error:
        raise invalid_parameters(f"The parameters of the client tool {name!r}: {error}.") from error
    if schema.schema.get("type") != "object":
        raise invalid_parameters(f'The parameters of {name!r} must have "type": "object".')
    description = escape_surrogates(str(given.get("description") or name))
    return ToolSpec(name, description, schema.text, CAPABILITIES, name)
