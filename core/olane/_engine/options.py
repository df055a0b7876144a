"""A lane's options, and their checks."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence, ValuesView
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Generic, TypedDict, cast

from olane._engine.capability import Capability
from olane._engine.middleware import Middleware
from olane._journal.events import Event
from olane._nodes.call import Call
from olane._nodes.lane_view import LaneView
from olane._schema.json import to_jsonable
from olane._schema.schema import Schema
from olane._values.errors import did_you_mean, invalid_parameters
from olane._values.fallback import SEPARATOR, ModelChoice, model_names
from olane._values.files import File
from olane._values.model import Model
from olane._values.model_text import split_settings
from olane._values.money import to_nanodollars
from olane._values.prompt_loader import PromptLoader
from olane._values.type_variables import Output as Output
from olane.records import Json

if TYPE_CHECKING:
    from olane._values.type_variables import OutputForm

Instructions = Callable[[Call], str | Awaitable[str]]


class LaneContext:
    """Background for an intent, gathered piece by piece."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._entries: list[str] = []
        self.add_all(entries)

    def add(self, entry: str) -> None:
        self._entries.append(entry)

    def add_all(self, entries: Iterable[str]) -> None:
        self._entries += [entries] if isinstance(entries, str) else entries

    def __str__(self) -> str:
        return "\n".join(map(str, self._entries))

    def as_json(self) -> str:
        return str(self)


class NodeDefaults(TypedDict, Generic[Output], total=False):
    """The options that a `LaneNode` can set for all its lanes."""

    instructions: str | Instructions | None
    extra_instructions: str | None
    output: "OutputForm[Output]"
    model: ModelChoice | None
    prompt_loader: PromptLoader | None
    capabilities: Collection[Capability] | None
    enabled_capability_types: Sequence[str] | None
    offer: Sequence[str] | None
    middleware: Sequence[Middleware] | None
    reach: Sequence[str] | None
    max_cycles: int | None
    token_budget: int | None
    cost_budget: Decimal | float | str | None
    time_budget: float | None
    on_chunk: Callable[[Event], Any] | None
    use_stream: bool
    stream_to: str | None


class RequestOptions(NodeDefaults[Output], total=False):
    """All a lane's options, but for the two that `run_workflow` has as parameters."""

    id: str | None
    caller: str | None
    context: str | Sequence[str] | LaneContext | None
    files: Sequence[File] | None
    chat_history: str | Sequence[Mapping[str, Any]] | None
    thread: str | None
    previous: LaneView | str | None
    fork: bool | int | None
    replaces: str | None
    handoff: bool
    client_tools: Sequence[Mapping[str, Any]] | None
    scope: Any
    request_id: str | int | None
    parent_lane_id: str | None
    rerun_on_start: bool


class LaneOptions(RequestOptions[Output], total=False):
    """`docs/lanes.md` describes each."""

    workflow: str | None
    params: Mapping[str, Any] | None


# These can be objects, which no journal holds.
OBJECT_OPTIONS = frozenset(
    {
        "capabilities",
        "instructions",
        "middleware",
        "model",
        "on_chunk",
        "output",
        "prompt_loader",
        "use_stream",
    }
)
LANE_ID = re.compile(r"(?!bafyrei)[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")

_LIST = (list, tuple, set, frozenset, ValuesView)
_TYPES: dict[str, tuple[type, ...]] = {
    "id": (str,),
    "caller": (str,),
    "chat_history": (str, list, tuple),
    "files": (list, tuple),
    "thread": (str,),
    "fork": (int,),
    "replaces": (str,),
    "handoff": (bool,),
    "client_tools": (list, tuple),
    "workflow": (str,),
    "params": (Mapping,),
    "extra_instructions": (str,),
    "stream_to": (str,),
    "parent_lane_id": (str,),
    "context": (str, LaneContext, list, tuple),
    "request_id": (str, int),
    "model": (str, Model, list, tuple),
    "prompt_loader": (PromptLoader,),
    "capabilities": _LIST,
    "enabled_capability_types": _LIST,
    "offer": _LIST,
    "reach": _LIST,
    "middleware": (list, tuple),
    "max_cycles": (int,),
    "token_budget": (int,),
    "time_budget": (int, float),
    "use_stream": (bool,),
    "rerun_on_start": (bool,),
}
_AMOUNTS = ("max_cycles", "token_budget", "time_budget")


def check_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in LaneOptions.__optional_keys__:
            near = did_you_mean(name, LaneOptions.__optional_keys__)
            raise TypeError(f"A lane has no option {name!r}.{near}")
        if value is not None and (problem := _problem(name, value)):
            raise invalid_parameters(problem)


def _problem(name: str, value: Any) -> str | None:
    types = _TYPES.get(name, (object,))
    if not isinstance(value, types) or (name == "request_id" and isinstance(value, bool)):
        return f"{name} must be of type {types[0].__name__}, got {value!r:.80}."
    if name in _AMOUNTS and (value is True or not 0 < value < 2**40):  # type: ignore[operator]
        return f"{name} must be a number above 0 and below 2**40, got {value!r}."
    if name == "cost_budget":
        return _problem_of_a_cost_budget(value)
    if name == "model" and isinstance(value, (list, tuple)) and not _are_models(value):
        return f"A list as model needs one or more names or Models, got {value!r:.80}."
    if name == "on_chunk" and not callable(value):
        return f"on_chunk must be a function, got {value!r:.80}."
    if name == "instructions" and not (isinstance(value, str) or callable(value)):
        return f"instructions must be text, or a function of the Call, got {value!r:.80}."
    if name == "id" and not LANE_ID.fullmatch(str(value)):
        return f"{value!r:.80} cannot be a lane's id. Use up to 128 of A-Z a-z 0-9 _ . : -"
    if name == "thread" and not (len(text := str(value)) <= 200 and text.isprintable()):
        return f"A thread's name is up to 200 printable characters, got {value!r:.80}."
    if name == "thread" and not text.strip():
        return "A thread's name cannot be empty."
    if name == "middleware":
        return next(filter(None, map(middleware_problem, cast("Any", value))), None)
    return None


def _problem_of_a_cost_budget(value: Any) -> str | None:
    with suppress(ValueError):
        if to_nanodollars(value) > 0:
            return None
    return f"cost_budget must be US dollars above 0 and below a million, got {value!r:.80}."


def _are_models(given: Sequence[Any]) -> bool:
    return bool(given) and all(each and isinstance(each, (str, Model)) for each in given)


def middleware_problem(given: Any) -> str | None:
    if not isinstance(given, Middleware):
        return f"{given!r:.80} is not an instance of Middleware."
    own = type(given).__name__
    if not isinstance(given.name, str):
        return f"{own} needs a string as its attribute 'name'."
    for method in (given.model, given.tool):
        if not inspect.iscoroutinefunction(inspect.unwrap(method)):
            return f"{own}.model and {own}.tool must be async methods."
    return None


def context_text(options: Mapping[str, Any]) -> str:
    given = options.get("context") or ""
    return str(given if isinstance(given, (str, LaneContext)) else LaneContext(given))


def options_as_json(options: LaneOptions) -> dict[str, Any]:
    """Options that are to be sent or kept. Raises for one that exists only in this process."""
    check_options(options)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if "cost_budget" in given:
        given["cost_budget"] = str(given["cost_budget"])
    model = given.get("model")
    if isinstance(model, (list, tuple)) and all(isinstance(each, str) for each in model):
        given["model"] = SEPARATOR.join(model)
    if isinstance(given.get("model"), str):
        for text in model_names(given["model"]):
            split_settings(text)  # which refuses a secret, before it is sent or kept
    schema = output_schema(given.get("output"))
    for name in sorted(OBJECT_OPTIONS.intersection(given) - {"use_stream"}):
        is_data = not schema.validators if schema and name == "output" else given[name] in ([], ())
        if not (is_data or isinstance(given[name], str)):
            way = "Make it a default of the node"
            way += ", or give its name." if name == "model" else "."
            raise invalid_parameters(f"The object given as {name} cannot be stored or sent. {way}")
    if "output" in options:
        given["output"] = schema and schema.schema
    if previous := given.get("previous"):
        given["previous"] = getattr(previous, "id", previous)
    if "scope" in options:
        given["scope"] = json.loads(scope_text(options["scope"]))
    return dict(to_jsonable(given))


def with_output_as_schema(options: LaneOptions) -> LaneOptions:
    """For a lane in another process. The type's validators run here, when `result` is read."""
    schema = output_schema(options.get("output"))
    return {**options, "output": schema.schema} if schema else options


def scope_text(scope: Any) -> Json:
    """One spelling for equal scopes."""
    try:
        return "null" if scope is None else json.dumps(to_jsonable(scope), sort_keys=True)
    except (TypeError, ValueError) as error:
        raise invalid_parameters(f"scope must be JSON: {error}.") from error


def output_schema(output: Any) -> Schema | None:
    try:
        return None if output is None else Schema.of(output, formats=True)
    except (TypeError, NameError) as error:
        raise invalid_parameters(f"output cannot be {output!r:.80}: {error}.") from error
