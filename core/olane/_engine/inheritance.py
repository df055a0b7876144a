"""What a lane takes over from the lane that it follows, and from its parent."""

from collections.abc import Collection
from typing import Any

from attrs import frozen

from olane._engine import equipment
from olane._engine.equipment import MissingError, Objects
from olane._engine.reach import Reach, shared_services, takes_intents
from olane._engine.resuming import options_given
from olane._engine.services import Services
from olane._journal.state import LaneState
from olane._nodes.call import Origin
from olane._nodes.node import Node
from olane._schema.json import load_payload
from olane._values.address import Address
from olane._values.errors import ErrorCode, OlaneError

# The rest of a lane's options say what its own node is, and do not go with it to another.
_KEPT_ON_ANY_NODE = frozenset(
    {"model", "middleware", "max_cycles", "token_budget", "cost_budget", "time_budget"}
)
# These are nothing to a lane in which code decides.
FOR_A_MODEL = frozenset(
    {"model", "instructions", "extra_instructions", "output", "prompt_loader", "offer"}
)
_CHOICE_OF_CAPABILITIES = frozenset({"capabilities", "enabled_capability_types"})


@frozen
class Relative:
    """Another lane, with the objects that were supplied for it in this process."""

    state: LaneState
    head: bytes
    objects: Objects


def kept_options(
    lane: Relative, services: Services, *, leaving_out: Collection[str] = ()
) -> dict[str, Any]:
    """Those that its caller named. Raises `MissingError` if one was an object that is not here."""
    names = set(options_given(lane.state)).difference(leaving_out)
    return {name: _option(name, lane, services) for name in names}


def _option(name: str, lane: Relative, services: Services) -> Any:
    state = lane.state
    start = state.start
    match name:
        case "model":
            return equipment.find_model(state, lane.objects, services)
        case "output":
            return equipment.find_output(state, lane.objects, services)
        case "capabilities":
            found = equipment.find_capabilities(state, lane.objects, services)
            return list(found.by_name.values())
        case "instructions":
            function = equipment.find_instructions(state, lane.objects, {})
            return function or state.definition.instructions
        case "prompt_loader":
            return equipment.find_prompt_loader(state, lane.objects, {}, needed=True)
        case "middleware" if name not in lane.objects:
            raise MissingError("It was given middleware of its own. Give middleware= again.")
        case "middleware":
            return lane.objects[name]
        case "enabled_capability_types":
            return start.capabilities
        case "offer":
            return state.definition.offer
        case "time_budget":
            return start.time_budget_ms and start.time_budget_ms / 1000
    return getattr(start, name)


def follow_up_options(
    previous: Relative, node: str, given: dict[str, Any], services: Services, anew: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What counts as named for a follow-up, and the defaults that stand above its node's.

    It is a new request, so all else is today's definition of its node. The options in `anew` are
    those that its parent gives it.
    """
    start = previous.state.start
    defaults = equipment.node_defaults(node, services)
    left_out = {*given, *anew}
    if not _CHOICE_OF_CAPABILITIES.isdisjoint(given):
        left_out |= _CHOICE_OF_CAPABILITIES
    if node != start.node:
        left_out |= set(options_given(previous.state)) - _KEPT_ON_ANY_NODE
    inherited: dict[str, Any] = {"scope": load_payload(start.scope), "caller": start.caller}
    if start.workflow and not given.get("fork"):
        left_out |= {"output", *_CHOICE_OF_CAPABILITIES}  # which were those of its code
    if given.get("workflow") and not given.get("fork"):
        left_out |= FOR_A_MODEL
    try:
        named = kept_options(previous, services, leaving_out=left_out) | given
        needs_a_model = not (given.get("workflow") or "model" in {*named, *anew, *defaults})
        if needs_a_model and previous.state.model:
            inherited["model"] = _option("model", previous, services)
    except MissingError as error:
        raise MissingError(f"Lane {start.id} cannot be followed here. {error}") from error
    if "use_stream" in previous.objects:
        inherited["use_stream"] = previous.objects["use_stream"]
    if "reach" not in named and not (node != start.node and "reach" in defaults):
        today = defaults.get("reach", shared_services(services.router.registry))
        inherited["reach"] = common_reach(today, start.reach, services)
    return named, inherited


def child_defaults(
    origin: Origin, parent: Relative | None, node: str, given: Objects, services: Services
) -> dict[str, Any]:
    """The defaults that stand above the node's. `parent` is there if it is in this process."""
    defaults = equipment.node_defaults(node, services)
    is_own_node = node == origin.node
    inherited: dict[str, Any] = {"caller": origin.node, "scope": load_payload(origin.scope)}
    if is_own_node:
        # It does a part of the task, and the node's output is that of the whole.
        inherited |= {"reach": origin.reach, "max_cycles": origin.max_cycles, "output": None}
    else:
        reach = [entry for entry in origin.reach if _is_shared_service(entry, origin, services)]
        unset = {"reach": reach, "max_cycles": origin.max_cycles}
        inherited |= {name: value for name, value in unset.items() if name not in defaults}
    if parent is None:
        return inherited
    names: list[str] = []
    if is_own_node:
        names = [
            name
            for name in ("instructions", "prompt_loader", "middleware", "offer")
            if name in options_given(parent.state)
        ]
    if parent.state.model and (is_own_node or "model" not in defaults):
        names.append("model")
    names = [name for name in names if name == "middleware" or name not in given]
    return inherited | {name: _option(name, parent, services) for name in names}


def added_up(origin: Origin, node: Node, inherited: Objects, given: Objects) -> dict[str, Any]:
    """What a parent gives here adds to the sub-lane's own rules, and cannot take their place."""
    added: dict[str, Any] = {}
    if "middleware" in inherited and "middleware" in given:
        added["middleware"] = [*inherited["middleware"], *given["middleware"]]
    of_node = node.olane_defaults.get("extra_instructions")
    if of_node and "extra_instructions" in given and node.address != origin.node:
        added["extra_instructions"] = f"{of_node}\n\n{given['extra_instructions']}".rstrip()
    return added


def _is_shared_service(entry: str, origin: Origin, services: Services) -> bool:
    """A specialist is not handed the tools of its parent's node, or of other lane nodes."""
    registry = services.router.registry
    node = registry.get(entry) or registry.get(entry.rpartition("/")[0])
    return entry != origin.node and not takes_intents(node)


def common_reach(one: Collection[str], other: Collection[str], services: Services) -> list[str]:
    one = [str(Address(entry)) for entry in one]
    shared = [entry for entry in one if entry in other]
    for narrow, wide in ((one, other), (other, one)):
        for entry in narrow:
            # One tool of a node that the other side has whole.
            if entry.rpartition("/")[0] in wide and not services.router.registry.get(entry):
                shared.append(entry)
    return shared


def check_child(origin: Origin, node: str, stream_to: str | None, services: Services) -> None:
    """A sub-lane starts only within its parent's bounds, and where its parent's rules hold."""
    depth = services.router.limits.lane_depth
    if origin.depth >= depth:
        raise OlaneError(f"Sub-lanes go at most {depth} deep (Limits.lane_depth).")
    reach = Reach(origin.reach, origin.node, services.router)
    for address, method in ((node, "intent"), (stream_to, "receive_stream")):
        if address and not reach.covers(address, method):
            raise OlaneError(f"{address} is out of this lane's reach.", ErrorCode.NOT_AUTHORIZED)
    budgets = (origin.tokens, origin.nanodollars, origin.milliseconds)
    if any(left is not None and left <= 0 for left in budgets):
        raise OlaneError("The lane has no budget left for a sub-lane.", ErrorCode.INVALID_STATE)
    policies = set(origin.policies) - {(each.name, each.version) for each in services.policies}
    middleware = set(origin.middleware) - {each.name for each in services.middleware}
    if policies or middleware:
        what = f"policy {min(policies)[0]!r}" if policies else f"middleware {min(middleware)!r}"
        raise OlaneError(
            f"The host of {node} lacks this lane's {what}, so no sub-lane can run there. "
            "Give both hosts the same one.",
            ErrorCode.NOT_AUTHORIZED,
        )
