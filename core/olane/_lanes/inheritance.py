"""What a lane takes over from its parent, and from the lane that it follows."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from olane._journal.state import load_payload
from olane._lanes.options import LaneOptions
from olane._lanes.reach import Reach
from olane._lanes.services import Services
from olane._nodes.call import Origin
from olane._values.errors import BudgetError, ErrorCode, OlaneError
from olane.records import Start

if TYPE_CHECKING:
    from olane._lanes.lane import Lane

# The options that are objects, and so are not in a journal.
_CARRIED_OVER = frozenset({"model", "prompt_loader", "capabilities", "output", "use_stream"})


def check_only_live(options: LaneOptions) -> None:
    for name in sorted(options.keys() - _CARRIED_OVER - {"on_chunk", "scope"}):
        raise TypeError(f"A lane keeps the {name} that it started with; resume cannot change it.")


def rules_of(start: Start) -> LaneOptions:
    """The options that put another lane under this one's rules."""
    return {
        "model": start.model,
        "extra_instructions": start.extra_instructions,
        "reach": start.reach,
        "scope": load_payload(start.scope),
        "max_cycles": start.max_cycles,
        "token_budget": start.token_budget,
        "time_budget": start.time_budget_ms and start.time_budget_ms / 1000,
        "enabled_capability_types": start.capabilities if start.chosen else None,
    }


def options_after(previous: "Lane", options: LaneOptions) -> LaneOptions:
    """A follow-up keeps its predecessor's rules, unless it is given its own."""
    start = previous.state.start
    if not previous.status.ended:
        message = (
            f"Lane {previous.id} is {previous.status}. Only a lane that ended can be followed."
        )
        raise OlaneError(message, ErrorCode.INVALID_STATE)
    kept: Any = rules_of(start) | {"caller": start.caller, "output": load_payload(start.output)}
    live = {
        name: value
        for name, value in previous._options.items()
        if name in _CARRIED_OVER and value is not None
    }
    return kept | live | options  # type: ignore[no-any-return]


def start_after(previous: "Lane", start: Start) -> Start:
    before = previous.state.start
    if start.scope != before.scope:
        raise OlaneError(f"No lane {previous.id!r}.", ErrorCode.NOT_FOUND)
    for name in sorted(set(before.policies) - set(start.policies)):
        raise OlaneError(
            f"Lane {previous.id} cannot be followed without its policy {name!r}.",
            ErrorCode.NOT_CONFIGURED,
        )
    return replace(start, previous=previous._journal.head, earlier_turns=previous.state.turns)


def origin_of(lane: "Lane") -> Origin:
    start = lane.state.start
    spent = (lane._runner.budgets if lane._runner else lane.state).running_ms
    return Origin(
        lane=start.id,
        node=start.node,
        scope=start.scope,
        reach=start.reach,
        capabilities=start.capabilities,
        depth=start.depth,
        max_cycles=start.max_cycles,
        tokens=start.token_budget and start.token_budget - lane.usage.total_tokens,
        milliseconds=start.time_budget_ms and start.time_budget_ms - spent,
    )


def objects_of(parent: "Lane", node: str) -> LaneOptions:
    """What a sub-lane in the same process shares with its parent."""
    start, own = parent.state.start, parent._options
    shared: LaneOptions = {"model": own.get("model") or start.model}
    if node == start.node and (loader := own.get("prompt_loader")) is not None:
        shared["prompt_loader"] = loader
    return shared


def options_under(parent: Origin, options: LaneOptions) -> LaneOptions:
    kept: Any = {"caller": parent.node, "reach": parent.reach, "max_cycles": parent.max_cycles}
    given = {name: value for name, value in options.items() if value is not None}
    return kept | given | {"scope": load_payload(parent.scope)}  # type: ignore[no-any-return]


def start_under(above: Origin, start: Start, services: Services) -> Start:
    """A sub-lane has no more reach or budget than its parent."""
    limits = services.router.limits
    if above.depth >= limits.lane_depth:
        raise OlaneError(f"Sub-lanes go at most {limits.lane_depth} deep (Limits.lane_depth).")
    for address, method in ((start.node, "intent"), (start.stream_to, "receive_stream")):
        if address and not Reach(above.reach, above.node, services.router).covers(address, method):
            raise OlaneError(f"{address} is out of this lane's reach.", ErrorCode.NOT_AUTHORIZED)
    node_at = services.router.registry.get
    shared = [
        start.node,
        *(entry for entry in start.reach if entry in above.reach),
        # One tool of a node that the other lane has whole.
        *(
            entry
            for narrow, wide in ((start.reach, above.reach), (above.reach, start.reach))
            for entry in narrow
            if entry.rpartition("/")[0] in wide and not node_at(entry)
        ),
    ]
    # What the parent's model could not be offered, the child's is not offered either.
    offerable = {name for name, found in services.capabilities.items() if found.description}
    barred = offerable.difference(above.capabilities)
    return replace(
        start,
        capabilities=tuple(name for name in start.capabilities if name not in barred),
        parent=above.lane,
        depth=above.depth + 1,
        reach=tuple(dict.fromkeys(shared)),
        max_cycles=min(start.max_cycles, above.max_cycles),
        token_budget=_left(start.token_budget, above.tokens),
        time_budget_ms=_left(start.time_budget_ms, above.milliseconds),
    )


def _left(own: int | None, parents: int | None) -> int | None:
    if parents is None:
        return own
    if parents <= 0:
        raise BudgetError("The lane has no budget left for a sub-lane.")
    return min(own or parents, parents)
