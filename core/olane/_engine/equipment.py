"""The objects that a lane runs with, and finding the same ones again after a restart.

They are looked for among those that were supplied for the lane, then on its node, then on its host.
Nothing is ever put in the place of something else.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from attrs import frozen

from olane._engine.capability import Capability
from olane._engine.capability_set import CapabilitySet, class_name
from olane._engine.middleware import Middleware
from olane._engine.options import Instructions, output_schema
from olane._engine.services import Services
from olane._journal.state import FIRST_CAPABILITY, LaneState
from olane._schema.json import canonical, load_payload, to_json
from olane._schema.schema import Schema
from olane._values.address import CAPABILITIES
from olane._values.errors import ErrorCode, OlaneError
from olane._values.fallback import FallbackModel, model_names, objects_in
from olane._values.model import Model
from olane._values.model_text import with_settings
from olane._values.prompt_loader import PromptLoader
from olane._values.secrets import without_secrets
from olane.records import Json

Objects = Mapping[str, Any]  # options, by name


@frozen
class Equipment:
    model: Model | None  # a workflow needs none
    capabilities: CapabilitySet
    middleware: tuple[Middleware, ...]
    output: Schema | None
    prompt_loader: PromptLoader | None
    instructions: Instructions | None
    use_stream: bool


class MissingError(OlaneError):
    """This host lacks something that a lane needs. The message says what, and how to go on."""

    code = ErrorCode.NOT_CONFIGURED

    def __init__(self, message: str, *, address: str | None = None) -> None:
        """`address` is of a node that is gone or changed. Another process may bring it back."""
        super().__init__(message)
        self.address = address


def model_settings(model: Model | None) -> Json:
    identity = model and _identity(model)
    return _without_secrets(to_json(identity)) if identity else "{}"


def _identity(model: Model) -> Mapping[str, Any]:
    if isinstance(model, FallbackModel):
        return {"models": [_identity(each) for each in model.models]}
    if model.given_settings:
        return {**model.identity(), "given_settings": model.given_settings}
    return model.identity()


@lru_cache(maxsize=64)
def _without_secrets(identity: Json) -> Json:
    return canonical(without_secrets(load_payload(identity))).decode()


def function_name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def node_defaults(address: str, services: Services) -> Objects:
    node = services.router.registry.nodes.get(address)
    return node.olane_defaults if node else {}


def find_equipment(state: LaneState, supplied: Objects, services: Services) -> Equipment:
    """Raises `MissingError`."""
    defaults = node_defaults(state.start.node, services)
    # These two make the first prompt, which is then recorded.
    needs_words = state.setup is None
    return Equipment(
        find_model(state, supplied, services) if state.model else None,
        find_capabilities(state, supplied, services),
        _find_middleware(state, supplied, services),
        output_schema(find_output(state, supplied, services)),
        find_prompt_loader(state, supplied, defaults, needed=needs_words),
        find_instructions(state, supplied, defaults) if needs_words else None,
        supplied.get("use_stream", defaults.get("use_stream", True)),
    )


def is_its_model(state: LaneState, model: Model) -> bool:
    has_settings = state.version == 1 or model_settings(model) == state.definition.model_settings
    return model.name == state.model and has_settings


def find_model(state: LaneState, supplied: Objects, services: Services) -> Model:
    settings = None if state.version == 1 else state.definition.model_settings
    names = model_names(state.model)
    of_each = load_payload(settings).get("models") if settings and len(names) > 1 else None
    if not (isinstance(of_each, list) and len(of_each) == len(names)):
        return _find_one(state.model, settings, _models(state, supplied, services), services)
    found: list[Model] = []
    for name, identity in zip(names, of_each, strict=True):
        candidates = _models(state, supplied, services)
        # Two that differ only in their keys are recorded alike.
        unused_first = sorted(candidates, key=lambda each: any(each is one for one in found))
        found.append(_find_one(name, canonical(identity).decode(), unused_first, services))
    return services.models.get(found)


def _find_one(
    name: str, settings: Json | None, candidates: Iterable[Model], services: Services
) -> Model:
    def fits(model: Model) -> bool:
        return model.name == name and (settings is None or settings == model_settings(model))

    namesakes = [model for model in candidates if model.name == name]
    if found := next(filter(fits, namesakes), None):
        return found
    given = load_payload(settings or "{}").get("given_settings")
    why_not_made = ""
    try:
        made = services.models.get(with_settings(name, given if isinstance(given, dict) else {}))
    except OlaneError as error:
        why_not_made = f" It cannot be made from its name: {error}"
    else:
        if fits(made):
            return made
        namesakes.append(made)
    namesake = next((model for model in namesakes if model.name == name), None)
    lack = "which is not here"
    if namesake:
        lack = f"with {settings}; here it has {model_settings(namesake)}"
    raise MissingError(
        f"It needs the model {name!r}, {lack}. Give that model to its node or its host, "
        f"or choose one with model= (--model) as you resume or follow it.{why_not_made}"
    )


def _models(state: LaneState, supplied: Objects, services: Services) -> Iterator[Model]:
    nodes = services.router.registry.nodes
    # A sub-lane or a follow-up may have its model from another node.
    sources = [supplied, node_defaults(state.start.node, services)]
    for source in (*sources, *(node.olane_defaults for node in nodes.values())):
        yield from objects_in(source.get("model"))
    yield from services.models.all()


def find_capabilities(state: LaneState, supplied: Objects, services: Services) -> CapabilitySet:
    """One that the lane has no need of yet is left out if it is missing."""
    start = state.start
    classes = dict(zip(start.capabilities, state.definition.capability_classes, strict=False))
    offered = [spec.method for spec in state.tools.values() if spec.address == CAPABILITIES]
    needed = {FIRST_CAPABILITY, "execute", state.next, *offered, *state.definition.offer}
    if start.workflow:
        needed = {state.next}
    found = {}
    for name in start.capabilities:
        candidates = _capabilities_named(name, state, supplied, services)
        fitting = [each for each in candidates if classes.get(name, "") in ("", class_name(each))]
        if fitting:
            found[name] = fitting[0]
        elif start.chosen or name in needed:
            raise missing_capability(state, name)
    return CapabilitySet(found)


def _capabilities_named(
    name: str, state: LaneState, supplied: Objects, services: Services
) -> list[Capability]:
    """One that has settings must come from where the lane had it: its caller, or its node."""
    has_settings = name in state.definition.own_capabilities
    found = list(supplied.get("capabilities") or ())
    if not (has_settings and "capabilities" in state.definition.given):
        found += node_defaults(state.start.node, services).get("capabilities") or ()
    if not has_settings:
        found += services.capabilities.by_name.values()
    return [each for each in found if each.type == name]


def missing_capability(state: LaneState, name: str) -> MissingError:
    classes = dict(zip(state.start.capabilities, state.definition.capability_classes, strict=False))
    kind = f" ({classes[name]})" if classes.get(name) else ""
    if name not in state.definition.own_capabilities:
        way = "Install its plugin, or give it to the node or"
    else:
        way = "Give it" if "capabilities" in state.definition.given else "Give it to the node or"
    return MissingError(
        f"The capability {name!r}{kind} is missing. {way} to host.lanes.resume as capabilities=."
    )


def all_middleware(own: Objects, defaults: Objects, services: Services) -> tuple[Middleware, ...]:
    """The host's is outermost. A lane's own adds to the rest, and cannot take their place."""
    added = [*(defaults.get("middleware") or ()), *(own.get("middleware") or ())]
    if not added:
        return services.middleware
    return tuple({id(each): each for each in (*services.middleware, *added)}.values())


def _find_middleware(
    state: LaneState, supplied: Objects, services: Services
) -> tuple[Middleware, ...]:
    found = all_middleware(supplied, node_defaults(state.start.node, services), services)
    missing = Counter(state.definition.middleware) - Counter(each.name for each in found)
    if missing:
        raise MissingError(
            f"The middleware {min(missing)!r} is missing. Give it to the host, to the node or to "
            "host.lanes.resume as middleware=."
        )
    return found


def output_type(state: LaneState, supplied: Objects, services: Services) -> Any:
    """The type that the lane's result has, if it is at hand."""
    if state.start.output is None:
        return _workflow_type(state, services) if state.start.workflow else None
    for source in (supplied, node_defaults(state.start.node, services)):
        schema = output_schema(source.get("output"))
        fits = schema and schema.checks_the_same_as(state.start.output)
        if schema and fits and set(state.definition.validators) <= set(schema.validators):
            return source["output"]
    return None


def _workflow_type(state: LaneState, services: Services) -> Any:
    node = services.router.registry.nodes.get(state.start.node)
    tool = node.olane_tools.get(state.start.workflow) if node else None
    return tool.return_type if tool and tool.workflow else None


def find_output(state: LaneState, supplied: Objects, services: Services) -> Any:
    """That type, or else the recorded schema if it checks as much."""
    found = output_type(state, supplied, services)
    if found is None and state.definition.validators:
        raise MissingError(
            f"Its output class is missing, with the validators "
            f"{', '.join(state.definition.validators)}. Give that class, with the fields that it "
            "had, to the node or to host.lanes.resume as output=."
        )
    return load_payload(state.start.output) if found is None else found


def find_prompt_loader(
    state: LaneState, supplied: Objects, defaults: Objects, *, needed: bool
) -> PromptLoader | None:
    name = state.definition.prompt_loader
    for source in (supplied, defaults):
        loader: PromptLoader | None = source.get("prompt_loader")
        if loader and (class_name(loader) == name or (source is supplied and not name)):
            return loader
    if name and needed:
        raise MissingError(
            f"Its prompt loader ({name}) is missing. Give it to the node, or as prompt_loader=."
        )
    return None


def find_instructions(
    state: LaneState, supplied: Objects, defaults: Objects
) -> Instructions | None:
    name = state.definition.instructions_function
    if not name:
        return None
    was_given = "instructions" in state.definition.given
    for source in (supplied,) if was_given else (supplied, defaults):
        function: Instructions | None = source.get("instructions")
        if callable(function) and function_name(function) == name:
            return function
    place = "as instructions=" if was_given else "to the node"
    raise MissingError(f"The function {name}() for its instructions is missing. Give it {place}.")
