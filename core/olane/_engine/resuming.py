"""Whether this host can go on with a lane under the rules that it started with."""

from pathlib import Path

from msgspec.structs import replace

from olane._engine.equipment import (
    Equipment,
    MissingError,
    Objects,
    find_equipment,
    model_settings,
)
from olane._engine.services import Services
from olane._journal.codec import JOURNAL_VERSION
from olane._journal.keys import outer_keys
from olane._journal.state import LaneState
from olane._nodes.arguments import bind
from olane._nodes.node import Node
from olane._nodes.program import file_of
from olane._nodes.registry import Target
from olane._nodes.router import Router
from olane._schema.json import load_payload
from olane._values.address import CAPABILITIES
from olane._values.errors import OlaneError
from olane._values.model import Model
from olane.records import Attempt, Change, ToolSpec, Wait

_OLD_CODE = "Start a host with the code that it had, or cancel the lane."


class OtherProgramError(MissingError):
    pass


def programs_of(node: Node, services: Services) -> list[str]:
    """The programs whose lanes are this node's own. Its new lanes record the first.

    Whoever names a store has said who shares it, and there a lane records none.
    """
    if not services.is_default_store:
        return [""]
    derived = services.router.registry.derived
    if ("programs", node.address) not in derived:
        files = [node.olane_program, *(file_of(t.function) for t in node.olane_tools.values())]
        found = list(dict.fromkeys(filter(None, files)))
        derived["programs", node.address] = found or [str(Path.cwd())]
    return derived["programs", node.address]  # type: ignore[no-any-return]


def is_own_program(program: str, node: Node, services: Services) -> bool:
    return not (program and services.is_default_store) or program in programs_of(node, services)


async def check_resumable(
    state: LaneState, supplied: Objects, services: Services, *, any_program: bool
) -> Equipment:
    """What the lane is to run with. Raises `MissingError`."""
    start = state.start
    try:
        node = services.router.registry.find(start.node)[0]
    except OlaneError as error:
        raise _node_is_gone(start.node, error) from error
    program = state.definition.program
    if not (any_program or is_own_program(program, node, services)):
        raise OtherProgramError(
            f"It belongs to the program {program}. Run that, or resume the lane by its id with "
            "olane resume or host.lanes.resume. Programs that name a store share its lanes."
        )
    if start.has_deps and services.deps is None:
        raise MissingError("It needs the function that built its deps. Give it as Host(deps=...).")
    missing = set(start.policies) - {policy.name for policy in services.policies}
    if missing:
        raise MissingError(f"The policy {min(missing)!r} is missing. Give it to the host.")
    equipment = find_equipment(state, supplied, services)
    if start.cost_budget and equipment.model:
        try:
            services.prices.check_known(equipment.model)
        except OlaneError as error:
            raise MissingError(error.message) from error
    if start.params is not None:
        _check_workflow(state, node)
    await _check_nodes(state, services.router)
    _check_pending_calls(state, equipment, services.router)
    return equipment


def _check_workflow(state: LaneState, node: Node) -> None:
    start = state.start
    tool = node.olane_tools.get(start.workflow)
    if tool is None or not tool.workflow:
        message = f"{start.node} has no workflow {start.workflow!r}. {_OLD_CODE}"
        raise MissingError(message, address=start.node)
    try:
        bind(Target(start.node, tool), load_payload(start.params))
    except OlaneError as error:
        message = f"Its workflow no longer takes its params. {error} {_OLD_CODE}"
        raise MissingError(message, address=start.node) from error


async def _check_nodes(state: LaneState, router: Router) -> None:
    specs = [spec for spec in state.tools.values() if spec.address not in ("", CAPABILITIES)]
    for address in sorted({spec.address for spec in specs}):
        tools = (await _node_at(address, router)).olane_tools
        if not any(spec.address == address and spec.method in tools for spec in specs):
            message = f"{address} has none of the tools that it had. {_OLD_CODE}"
            raise MissingError(message, address=address)
    # A call through `use`, or from inside a tool, is in no list.
    started = [call.attempt for call in state.calls.values() if call.attempt and not call.result]
    waits = [wait for wait in state.waits.values() if not _is_over(state, wait.key)]
    pending: list[Wait | Attempt] = [*waits, *started]
    for each in pending:
        if each.address in ("", CAPABILITIES):
            continue
        node = await _node_at(each.address, router)
        if each.method and each.method not in node.olane_tools:
            raise tool_is_gone(each.address, each.method)


def _is_over(state: LaneState, key: str) -> bool:
    calls = (state.calls.get(each) for each in (key, *outer_keys(key)))
    is_an_ended_spawn = key not in state.open_spawns and bool(state.waits_of(key, "lane"))
    return is_an_ended_spawn or any(call and call.result for call in calls)


async def _node_at(address: str, router: Router) -> Node:
    try:
        await router.locate(address)
        return router.registry.find(address)[0]
    except OlaneError as error:
        raise _node_is_gone(address, error) from error


def _check_pending_calls(state: LaneState, equipment: Equipment, router: Router) -> None:
    for call in state.turn:
        spec = state.tools.get(call.name)
        if call.result or not (spec and spec.address) or _is_the_clients(state, spec):
            continue
        if spec.address == CAPABILITIES:
            tool = equipment.capabilities.by_name[spec.method].tool
        elif found := router.registry.find(spec.address)[0].olane_tools.get(spec.method):
            tool = found
        else:
            raise tool_is_gone(spec.address, spec.method)
        if not tool.signature.parameters.checks_the_same_as(spec.schema):
            raise MissingError(
                f"The parameters of {spec.method}() at {spec.address} changed while a call to it "
                f"was pending. {_OLD_CODE}",
                address=spec.address,
            )


def _is_the_clients(state: LaneState, spec: ToolSpec) -> bool:
    names = (each.name for each in state.start.client_tools)
    return spec.address == CAPABILITIES and spec.method in names


def _node_is_gone(address: str, cause: OlaneError) -> MissingError:
    way = "Start that node, or give olane resume the --tools and --mcp that the lane ran with."
    return MissingError(f"It needs {address}. {cause} {way}", address=address)


def tool_is_gone(address: str, method: str) -> MissingError:
    message = f"{address} has no tool {method!r}, and a call to it is pending. {_OLD_CODE}"
    return MissingError(message, address=address)


def change_of_model(state: LaneState, model: Model) -> Change:
    """A deliberate one, which follow-ups keep."""
    given = tuple(sorted({*options_given(state), "model"}))
    definition = replace(state.definition, model_settings=model_settings(model), given=given)
    return Change(JOURNAL_VERSION, model.name, definition)


def upgrade(state: LaneState, equipment: Equipment, services: Services) -> Change | None:
    """Version 1 recorded only names. What such a lane now resumes with is recorded from here on."""
    if state.start.version > 1 or state.definition.capability_classes:
        return None
    capabilities = equipment.capabilities
    classes = dict(zip(capabilities.names, capabilities.classes, strict=True))
    definition = replace(
        state.definition,
        model_settings=model_settings(equipment.model),
        capability_classes=tuple(classes.get(name, "") for name in state.start.capabilities),
        own_capabilities=capabilities.configured_apart_from(services.capabilities),
        middleware=tuple(each.name for each in equipment.middleware),
        validators=equipment.output.validators if equipment.output else (),
        given=options_given(state),
    )
    return Change(JOURNAL_VERSION, state.model, definition)


def options_given(state: LaneState) -> tuple[str, ...]:
    """The options that the lane's caller named, and that its follow-ups therefore keep."""
    if state.version > 1:
        return state.definition.given
    start = state.start
    named = {
        "enabled_capability_types": start.chosen,
        "extra_instructions": start.extra_instructions,
        "max_cycles": start.max_cycles != 20,
        "output": start.output,
        "reach": True,
        "time_budget": start.time_budget_ms,
        "token_budget": start.token_budget,
    }
    return tuple(name for name, was_named in named.items() if was_named)
