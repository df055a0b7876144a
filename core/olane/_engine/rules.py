"""From options, a node's defaults, a parent and a predecessor to a lane's first record."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from attrs import frozen
from msgspec.structs import replace

from olane._engine import flags, inheritance, request
from olane._engine.budgets import DOLLARS
from olane._engine.capability import CapabilityType
from olane._engine.capability_set import CapabilitySet, class_name
from olane._engine.equipment import Equipment, all_middleware, function_name, model_settings
from olane._engine.inheritance import FOR_A_MODEL, Relative
from olane._engine.options import (
    OBJECT_OPTIONS,
    NodeDefaults,
    context_text,
    output_schema,
    scope_text,
)
from olane._engine.reach import Reach, shared_services
from olane._engine.resuming import programs_of
from olane._engine.services import Services
from olane._journal.codec import JOURNAL_VERSION
from olane._journal.state import FIRST_CAPABILITY
from olane._nodes.call import Origin
from olane._nodes.node import Node
from olane._schema.json import escape_surrogates
from olane._values import world
from olane._values.address import HOST, Address
from olane._values.errors import ErrorCode, OlaneError, did_you_mean, invalid_parameters, logger
from olane._values.fallback import ModelChoice
from olane._values.files import File
from olane._values.model import Model
from olane._values.money import dollars_text, to_nanodollars
from olane.records import Definition, Record, Start

_NO_CAPABILITIES = (CapabilityType.STOP, CapabilityType.HANDSHAKE, CapabilityType.UNKNOWN)
_KEPT_BY_FOLLOW_UPS = NodeDefaults.__optional_keys__ - {"on_chunk", "use_stream", "stream_to"}
_Options = Mapping[str, Any]


@frozen
class Plan:
    """`objects` are the options that no journal, node or host can supply again.

    `records` follow the start, and are stored with it. So are the bytes of `files`.
    """

    start: Start
    equipment: Equipment
    objects: dict[str, Any]
    records: Sequence[Record] = ()
    files: Sequence[File] = ()


def plan_lane(
    intent: str,
    node: Node,
    options: _Options,
    services: Services,
    *,
    previous: Relative | None = None,
    origin: Origin | None = None,
    parent: Relative | None = None,
) -> Plan:
    """An option is what the caller named, or else inherited, or else the node's, or the host's."""
    if not isinstance(intent, str) or not intent or intent.isspace():
        raise invalid_parameters(
            f"The intent must be text that says what to do, got {intent!r:.80}."
        )
    address = str(node.address)
    # None means "not given", but for `output`, where it means prose.
    named = {name: v for name, v in options.items() if v is not None or name == "output"}
    inherited: dict[str, Any] = {}
    if previous:
        anew: Collection[str] = ()
        if origin and "fork" in named:
            anew = inheritance.child_defaults(origin, parent, address, named, services).keys()
        named, inherited = inheritance.follow_up_options(previous, address, named, services, anew)
    if origin:
        of_parent = inheritance.child_defaults(origin, parent, address, named, services)
        # A fork does the same part of the same task, so it gets what a new sub-lane would.
        inherited = inherited | of_parent if "fork" in named else of_parent | inherited
        named |= inheritance.added_up(origin, node, inherited, named)
    own = inherited | named
    chosen = {**node.olane_defaults, **own}
    if "workflow" in own:
        # Only a model that its caller names is kept, for its sub-lanes.
        chosen = {name: v for name, v in chosen.items() if name in named or name not in FOR_A_MODEL}
    if "enabled_capability_types" in own and "capabilities" not in own:
        chosen["capabilities"] = _narrowed(node, own["enabled_capability_types"], services)
    equipment = _equip(node, own, chosen, origin, services)
    reach = _reach(address, chosen, origin, services)
    # A sub-lane passes on what it was passed, as if its caller had named it.
    passed = inherited.keys() - {"model", "reach", "max_cycles", "output"} if parent else set()
    given = _KEPT_BY_FOLLOW_UPS.intersection(named.keys() | passed)
    if "workflow" in own:
        given &= chosen.keys()
    if not named.get("middleware", True):
        given -= {"middleware"}
    definition = _definition(node, chosen, equipment, reach, given, origin, services)
    start = _first_record(intent, address, chosen, equipment, reach, definition, services)
    if previous:
        before = previous.state.start
        start = replace(
            start,
            previous=previous.head,
            earlier_turns=previous.state.turns,
            first_lane=before.id if before.fork_of else before.first_lane or before.id,
        )
    if origin:
        receiver = start.stream_to if "stream_to" in own else None  # its node's own is no leak
        inheritance.check_child(origin, address, receiver, services)
        start = _restrict_to_parent(start, origin)
    if start.cost_budget and equipment.model:
        services.prices.check_known(equipment.model)
    objects = objects_to_keep(own, node.olane_defaults, services)
    if request.OPTIONS.isdisjoint(own):
        return Plan(start, equipment, objects)
    asked = request.read_request(own, node, start, equipment, services)
    return Plan(replace(start, **asked.fields), equipment, objects, asked.records, asked.files)


def objects_to_keep(own: _Options, defaults: _Options, services: Services) -> dict[str, Any]:
    objects = {}
    for name in OBJECT_OPTIONS.intersection(own):
        value = own[name]
        is_data = value is None or isinstance(value, str)
        is_at_hand = value is defaults.get(name) and name not in ("capabilities", "middleware")
        if not (is_data or is_at_hand or (name == "model" and services.models.has(value))):
            objects[name] = value
    return objects


def _narrowed(node: Node, enabled: Any, services: Services) -> Any:
    """A lane's own filter picks from its node's set, if that has one."""
    of_node = node.olane_defaults.get("capabilities")
    if of_node is None:
        return None
    available = CapabilitySet.of(of_node)
    _check_names(enabled, available)
    return list(available.only(map(str, enabled)).by_name.values())


def model_named(wanted: ModelChoice | None, defaults: _Options, services: Services) -> Model:
    return services.models.get(wanted, defaults.get("model"))


def _equip(
    node: Node, own: _Options, chosen: _Options, origin: Origin | None, services: Services
) -> Equipment:
    instructions = chosen.get("instructions")
    needs_a_model = "model" in chosen or "workflow" not in chosen
    return Equipment(
        model_named(chosen.get("model"), node.olane_defaults, services) if needs_a_model else None,
        capabilities_for(chosen, services, origin),
        all_middleware(own, node.olane_defaults, services),
        output_schema(chosen.get("output")),
        chosen.get("prompt_loader"),
        instructions if callable(instructions) else None,
        chosen.get("use_stream", True),
    )


def capabilities_for(
    chosen: _Options, services: Services, origin: Origin | None = None
) -> CapabilitySet:
    offer = chosen.get("offer", ())
    if chosen.get("capabilities") is not None:
        found = CapabilitySet.of(chosen["capabilities"])
    elif "enabled_capability_types" in chosen:
        enabled = [*map(str, chosen["enabled_capability_types"]), *offer]
        _check_names(enabled, services.capabilities)
        found = services.capabilities.only(enabled)
    else:
        found = services.capabilities
    _check_names(offer, found)
    if origin:
        # What the parent's model could not be offered, the child's is not offered either.
        offerable = services.capabilities.by_name.values()
        barred = {each.type for each in offerable if each.description} - set(origin.capabilities)
        found = found.only(name for name in found.names if name not in barred)
    if FIRST_CAPABILITY not in found.by_name and "workflow" not in chosen:
        message = f"A lane starts with the capability {FIRST_CAPABILITY!r}, which this one lacks."
        raise OlaneError(message, ErrorCode.INVALID_CAPABILITY)
    return found


def _check_names(names: Any, known: CapabilitySet) -> None:
    for name in map(str, names):
        if name not in known.by_name and name not in _NO_CAPABILITIES:
            message = f"Unknown capability {name!r}.{did_you_mean(name, known.names)}"
            raise OlaneError(message, ErrorCode.INVALID_CAPABILITY)


def _reach(
    node: str, chosen: _Options, origin: Origin | None, services: Services
) -> tuple[str, ...]:
    if "reach" in chosen:
        entries: Any = [str(Address(address)) for address in chosen["reach"]]
    else:
        entries = shared_services(services.router.registry)
    if origin:
        entries = inheritance.common_reach(entries, origin.reach, services)
    return tuple(dict.fromkeys((node, *entries)))


def _definition(
    node: Node,
    chosen: _Options,
    equipment: Equipment,
    reach: tuple[str, ...],
    given: frozenset[str],
    origin: Origin | None,
    services: Services,
) -> Definition:
    capabilities = equipment.capabilities
    catalog = Reach(reach, reach[0], services.router).catalog
    if catalog.absent and not services.router.transport:
        nowhere = ", ".join(catalog.absent[:5])
        logger.warning("The reach of a lane of %s names no node with: %s", node.address, nowhere)
    recorded_flags = flags.stricter(catalog.flags, capabilities.flags)
    function = equipment.instructions
    return Definition(
        model_settings=model_settings(equipment.model),
        instructions="" if function else chosen.get("instructions", ""),
        instructions_function=function_name(function) if function else "",
        prompt_loader=class_name(equipment.prompt_loader) if equipment.prompt_loader else "",
        capability_classes=capabilities.classes,
        own_capabilities=capabilities.configured_apart_from(services.capabilities),
        offer=tuple(sorted(map(str, chosen.get("offer", ())))),
        middleware=tuple(each.name for each in equipment.middleware),
        validators=equipment.output.validators if equipment.output else (),
        flags=flags.stricter(recorded_flags, origin.flags) if origin else recorded_flags,
        given=tuple(sorted(given)),
        program=programs_of(node, services)[0],
    )


def _first_record(
    intent: str,
    node: str,
    chosen: _Options,
    equipment: Equipment,
    reach: tuple[str, ...],
    definition: Definition,
    services: Services,
) -> Start:
    context = context_text(chosen)
    history = chosen.get("chat_history", "")
    history = history if isinstance(history, str) else ""  # messages are a record of their own
    extra = chosen.get("extra_instructions", "")
    whole = intent + context + history + extra + definition.instructions
    services.router.limits.check_size("The intent with its context", whole, "input_bytes")
    seconds = chosen.get("time_budget")
    dollars = chosen.get("cost_budget")
    stream_to = chosen.get("stream_to")
    request_id = chosen.get("request_id")
    if isinstance(request_id, int) and abs(request_id) >= 2**53:
        request_id = str(request_id)
    return Start(
        version=JOURNAL_VERSION,
        id=chosen.get("id") or world.current.new_id(),
        # An id can be used again after a delete, and that lane needs idempotency keys of its own.
        nonce=world.current.new_id() if "id" in chosen else "",
        node=node,
        caller=str(Address(chosen["caller"])) if chosen.get("caller", HOST) != HOST else HOST,
        intent=escape_surrogates(str(intent)),
        model=equipment.model.name if equipment.model else "",
        capabilities=equipment.capabilities.names,
        reach=reach,
        max_cycles=chosen.get("max_cycles") or _default_max_cycles(),
        token_budget=chosen.get("token_budget"),
        cost_budget=dollars_text(to_nanodollars(dollars)) if dollars else None,
        time_budget_ms=math.ceil(seconds * 1000) if seconds else None,
        context=escape_surrogates(context),
        chat_history=history,
        extra_instructions=extra,
        output=equipment.output.text if equipment.output else None,
        scope=scope_text(chosen.get("scope")),
        policies=tuple(policy.name for policy in services.policies),
        has_deps=services.deps is not None,
        stream_to=stream_to and str(Address(stream_to)),
        request_id=request_id,
        chosen=bool(chosen.get("capabilities") or chosen.get("enabled_capability_types")),
        rerun_on_start=bool(chosen.get("rerun_on_start")),
        definition=definition,
    )


def _default_max_cycles() -> int:
    text = os.environ.get("MAX_CYCLES", "").strip() or "20"
    if not (text.isdecimal() and len(text) < 12 and int(text)):
        raise invalid_parameters(f"MAX_CYCLES must be a whole number above 0, got {text!r:.80}.")
    return int(text)


def _restrict_to_parent(start: Start, origin: Origin) -> Start:
    """A sub-lane has its parent's scope, and no more budget than its parent has left."""
    nanodollars = _smaller(DOLLARS.limit(start), origin.nanodollars)
    return replace(
        start,
        parent=origin.lane,
        path=origin.path,
        # A spawned lane's id follows from its parent's nonce, so it needs none of its own.
        nonce="" if origin.path else start.nonce,
        scope=origin.scope,
        depth=origin.depth + 1,
        max_cycles=min(start.max_cycles, origin.max_cycles),
        token_budget=_smaller(start.token_budget, origin.tokens),
        cost_budget=None if nanodollars is None else dollars_text(nanodollars),
        time_budget_ms=_smaller(start.time_budget_ms, origin.milliseconds),
    )


def _smaller(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
