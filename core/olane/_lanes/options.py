"""A lane's options, and the first record that they make."""

import json
import math
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, ValuesView
from typing import TYPE_CHECKING, Any, Generic, TypedDict

from olane._journal.codec import JOURNAL_VERSION
from olane._journal.state import FIRST_CAPABILITY
from olane._lanes.capability import Capability, CapabilityType
from olane._lanes.prompts import PromptLoader
from olane._lanes.services import Services
from olane._schema.json import escape_surrogates, to_jsonable
from olane._schema.schema import Schema
from olane._values.address import HOST, Address
from olane._values.errors import ErrorCode, OlaneError, did_you_mean
from olane._values.model import Model
from olane.records import Json, Start

if TYPE_CHECKING:
    from types import UnionType
    from typing import TypeAlias, _SpecialForm

    from typing_extensions import TypeVar

    from olane._lanes.events import Event
    from olane._lanes.lane import Lane

    Output = TypeVar("Output", default=Any)
    # A class, any other type hint, or a JSON Schema.
    OutputForm: TypeAlias = type[Output] | UnionType | _SpecialForm | Mapping[str, Any] | None
else:
    from typing import TypeVar

    Output = TypeVar("Output")  # a default needs Python 3.13


class LaneContext:
    """Background for an intent, gathered piece by piece."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._entries = [entries] if isinstance(entries, str) else list(entries)

    def add(self, entry: str) -> None:
        self._entries.append(entry)

    def add_all(self, entries: Iterable[str]) -> None:
        self._entries += LaneContext(entries)._entries

    def __str__(self) -> str:
        return "\n".join(map(str, self._entries))

    def as_json(self) -> str:
        return str(self)


class LaneOptions(TypedDict, Generic[Output], total=False):
    """`docs/lanes.md` describes each."""

    id: str | None
    caller: str | None
    context: str | Sequence[str] | LaneContext | None
    chat_history: str | None
    extra_instructions: str | None
    previous: "Lane | str | None"
    output: "OutputForm[Output]"
    model: str | Model | None
    prompt_loader: PromptLoader | None
    capabilities: Collection[Capability] | None
    enabled_capability_types: Sequence[str] | None
    reach: Sequence[str] | None
    scope: Any
    max_cycles: int | None
    token_budget: int | None
    time_budget: float | None
    on_chunk: "Callable[[Event], Any] | None"
    use_stream: bool
    stream_to: str | None
    request_id: str | int | None
    parent_lane_id: str | None
    rerun_on_start: bool


_TEXT = (str,)
_LIST = (list, tuple, set, frozenset, ValuesView)
_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("id", "caller", "chat_history", "extra_instructions"), _TEXT),
    **dict.fromkeys(("stream_to", "parent_lane_id"), _TEXT),
    **dict.fromkeys(("capabilities", "enabled_capability_types", "reach"), _LIST),
    **dict.fromkeys(("max_cycles", "token_budget"), (int,)),
    **dict.fromkeys(("use_stream", "rerun_on_start"), (bool,)),
    "context": (str, LaneContext, list, tuple),
    "model": (str, Model),
    "prompt_loader": (PromptLoader,),
    "time_budget": (int, float),
    "request_id": (str, int),
}
_NO_CAPABILITIES = (CapabilityType.STOP, CapabilityType.HANDSHAKE, CapabilityType.UNKNOWN)
_AMOUNTS = ("max_cycles", "token_budget", "time_budget")
LANE_ID = re.compile(r"(?!bafyrei)[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")


def _bad(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.INVALID_PARAMETERS)


def check_options(options: LaneOptions) -> None:
    for name, value in options.items():
        if name not in LaneOptions.__optional_keys__:
            near = did_you_mean(name, LaneOptions.__optional_keys__)
            raise TypeError(f"A lane has no option {name!r}.{near}")
        if value is None:
            continue
        kinds = _KINDS.get(name, (object,))
        if not isinstance(value, kinds) or (name == "request_id" and isinstance(value, bool)):
            raise _bad(f"{name} must be of type {kinds[0].__name__}, got {value!r:.80}.")
        if name in _AMOUNTS and (value is True or not 0 < value < 2**40):  # type: ignore[operator]
            raise _bad(f"{name} must be a number above 0 and below 2**40, got {value!r}.")
        if name == "on_chunk" and not callable(value):
            raise _bad(f"on_chunk must be a function, got {value!r:.80}.")
    if (lane_id := options.get("id")) is not None and not LANE_ID.fullmatch(lane_id):
        raise _bad(f"{lane_id!r:.80} cannot be a lane's id. Use up to 128 of A-Z a-z 0-9 _ . : -")


def options_as_json(options: LaneOptions) -> dict[str, Any]:
    """Options that are to be sent or kept. Raises for one that exists only in this process."""
    check_options(options)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for name in ("capabilities", "prompt_loader", "model", "on_chunk"):
        if not isinstance(given.get(name, ""), str):
            way = " Give its name, such as that of the host's model." * (name == "model")
            raise _bad(f"The object given as {name} cannot be stored or sent.{way}")
    if shape := output_schema(given.get("output")):
        given["output"] = shape.schema
    if previous := given.get("previous"):
        given["previous"] = getattr(previous, "id", previous)
    scope_text(given.get("scope"))
    return dict(to_jsonable(given))


def scope_text(scope: Any) -> Json:
    """One spelling for equal scopes."""
    try:
        return "null" if scope is None else json.dumps(to_jsonable(scope), sort_keys=True)
    except (TypeError, ValueError) as error:
        raise _bad(f"scope must be JSON: {error}.") from error


def output_schema(output: Any) -> Schema | None:
    try:
        return None if output is None else Schema.of(output, formats=True)
    except (TypeError, NameError) as error:
        raise _bad(f"output cannot be {output!r:.80}: {error}.") from error


def capabilities_of(options: LaneOptions, services: Services) -> Mapping[str, Capability]:
    given = options.get("capabilities")
    if given is None:
        return services.capabilities
    found: dict[str, Capability] = {}
    for capability in given:
        if not isinstance(capability, Capability) or not hasattr(capability, "type"):
            raise _bad(f"{capability!r:.80} is not an instance of a Capability with a type.")
        if (other := found.setdefault(str(capability.type), capability)) is not capability:
            both = f"{type(other).__name__} and {type(capability).__name__}"
            raise _bad(f"{both} both have the type {capability.type!r}.")
    return found


def _capability_names(options: LaneOptions, services: Services) -> tuple[str, ...]:
    names = list(capabilities_of(options, services))
    enabled = options.get("enabled_capability_types")
    if enabled is not None and options.get("capabilities") is None:
        for name in map(str, enabled):
            if name not in names and name not in _NO_CAPABILITIES:
                message = f"Unknown capability {name!r}.{did_you_mean(name, names)}"
                raise OlaneError(message, ErrorCode.INVALID_CAPABILITY)
        names = [name for name in names if name in enabled]
    if FIRST_CAPABILITY not in names:
        message = f"A lane starts with the capability {FIRST_CAPABILITY!r}, which this one lacks."
        raise OlaneError(message, ErrorCode.INVALID_CAPABILITY)
    return tuple(names)


def _default_max_cycles() -> int:
    text = os.environ.get("MAX_CYCLES", "").strip() or "20"
    if not (text.isdecimal() and len(text) < 12 and int(text)):
        raise _bad(f"MAX_CYCLES must be a whole number above 0, got {text!r:.80}.")
    return int(text)


def first_record(intent: str, node: str, options: LaneOptions, services: Services) -> Start:
    if not isinstance(intent, str) or not intent or intent.isspace():
        raise _bad(f"The intent must be text that says what to do, got {intent!r:.80}.")
    given = options.get("context") or ""
    context = str(given if isinstance(given, (str, LaneContext)) else LaneContext(given))
    history, extra = options.get("chat_history") or "", options.get("extra_instructions") or ""
    whole = intent + context + history + extra
    services.router.limits.check_size("The intent with its context", whole, "input_bytes")
    if (wanted := options.get("reach")) is None:
        nodes = services.router.registry.nodes
        reach = [address for address, found in nodes.items() if not found.system_node]
    else:
        reach = [str(Address(address)) for address in wanted]
    output, seconds = output_schema(options.get("output")), options.get("time_budget")
    stream_to, request_id = options.get("stream_to"), options.get("request_id")
    return Start(
        version=JOURNAL_VERSION,
        id=options.get("id") or str(uuid.uuid4()),
        node=node,
        caller=str(Address(caller)) if (caller := options.get("caller")) else HOST,
        intent=escape_surrogates(str(intent)),
        model=services.model(options.get("model")).name,
        capabilities=_capability_names(options, services),
        reach=tuple(dict.fromkeys((node, *reach))),
        max_cycles=options.get("max_cycles") or _default_max_cycles(),
        token_budget=options.get("token_budget"),
        time_budget_ms=math.ceil(seconds * 1000) if seconds else None,
        context=escape_surrogates(context),
        chat_history=history,
        extra_instructions=extra,
        output=output.text if output else None,
        scope=scope_text(options.get("scope")),
        policies=tuple(policy.name for policy in services.policies),
        has_deps=services.deps is not None,
        stream_to=stream_to and str(Address(stream_to)),
        request_id=str(request_id)
        if isinstance(request_id, int) and abs(request_id) >= 2**53
        else request_id,
        chosen=bool(options.get("capabilities") or options.get("enabled_capability_types")),
        rerun_on_start=bool(options.get("rerun_on_start")),
    )
