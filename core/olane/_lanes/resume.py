"""Whether this host can go on with a lane under the rules that it started with."""

from typing import TYPE_CHECKING, Any

from olane._journal.state import FIRST_CAPABILITY, load_payload
from olane._lanes.options import capabilities_of
from olane._lanes.services import Services
from olane._nodes.node import Node
from olane._nodes.router import Router
from olane._values.address import CAPABILITIES
from olane._values.errors import ErrorCode, OlaneError
from olane.records import Attempt, ToolSpec, Wait

if TYPE_CHECKING:
    from olane._lanes.lane import Lane


async def check_resumable(lane: "Lane", services: Services) -> None:
    try:
        await _check(lane, services)
    except OlaneError as error:
        message = f"Lane {lane.id} cannot resume here, and is unchanged. {error}"
        raise OlaneError(message, ErrorCode.NOT_CONFIGURED) from error


async def _check(lane: "Lane", services: Services) -> None:
    state, start, registry = lane.state, lane.state.start, services.router.registry
    capabilities = capabilities_of(lane._options, services)
    registry.find(start.node)
    if (model := services.model(lane._options.get("model") or start.model)).name != start.model:
        raise OlaneError(f"Its model is {start.model!r}, not {model.name!r}.")
    if start.has_deps and services.deps is None:
        raise OlaneError("It needs the factory that it had as Host(deps=...).")
    for name in sorted(set(start.policies) - {policy.name for policy in services.policies}):
        raise OlaneError(f"The policy {name!r} is missing.")
    offered = [spec.method for spec in state.tools.values() if spec.address == CAPABILITIES]
    needed = {*(start.capabilities if start.chosen else offered), FIRST_CAPABILITY, state.next}
    for name in sorted(needed.intersection(start.capabilities) - capabilities.keys()):
        raise OlaneError(f"The capability {name!r} is missing.")
    for address in sorted({spec.address for spec in state.tools.values()} - {"", CAPABILITIES}):
        tools = (await _node_at(address, services.router)).olane_tools
        if not any(
            spec.address == address and spec.method in tools for spec in state.tools.values()
        ):
            raise OlaneError(f"{address} has none of the tools that it had.")
    # A call through `use`, or from inside a tool, is in no list.
    started = [call.attempt for call in state.calls.values() if call.attempt and not call.result]
    pending: list[Wait | Attempt] = [*state.last_status.waits, *started]
    for each in pending:
        if each.address not in ("", CAPABILITIES):
            await _node_at(each.address, services.router)
            registry.resolve(each.address, each.method)
    for call in state.turn:
        if (spec := state.tools.get(call.name)) and spec.address and not call.result:
            if spec.address == CAPABILITIES:
                tool = capabilities[spec.method].tool
            else:
                tool = registry.resolve(spec.address, spec.method).tool
            _check_schema(spec, tool.signature.parameters.schema)


async def _node_at(address: str, router: Router) -> Node:
    try:
        await router.locate(address)
        return router.registry.find(address)[0]
    except OlaneError as error:
        raise OlaneError(f"It needs {address}. {error}", ErrorCode.NOT_FOUND) from error


def _check_schema(spec: ToolSpec, schema: Any) -> None:
    if _without_prose(load_payload(spec.schema)) != _without_prose(schema):
        raise OlaneError(
            f"The parameters of {spec.method}() at {spec.address} changed while a call to it was "
            "pending. Resume with the old signature, or cancel the lane."
        )


def _without_prose(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_prose(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    prose = isinstance(schema.get("description"), str)
    return {k: _without_prose(v) for k, v in schema.items() if not (prose and k == "description")}
