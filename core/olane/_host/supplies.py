"""Checking what each hook returns as it loads, since a faulty part would fail every lane."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from olane._engine.capability import Capability
from olane._engine.middleware import Middleware
from olane._engine.options import middleware_problem
from olane._host.defaults import Default
from olane._host.hooks import hookimpl
from olane._lanes.listeners import Observer
from olane._nodes.node import Node
from olane._nodes.policy import Policy
from olane._nodes.tracer import Tracer
from olane._values.errors import OlaneError
from olane._values.prompt_loader import PromptLoader

Named = Iterable[tuple[str, Any]]


def _checked(given: Any, kind: type, *async_methods: str) -> Any:
    if not isinstance(given, kind):
        raise OlaneError(f"{given!r:.80} is not an instance of {kind.__name__}.")
    for method in async_methods:
        if not inspect.iscoroutinefunction(inspect.unwrap(getattr(given, method))):
            raise OlaneError(f"{type(given).__name__}.{method} must be async.")
    return given


def _name(given: Any, attribute: str) -> str:
    name = getattr(given, attribute, None)
    if not isinstance(name, str):
        raise OlaneError(f"{type(given).__name__} needs a string as its attribute {attribute!r}.")
    return str(name)


def _capabilities(given: Iterable[Any]) -> Iterator[tuple[str, Capability]]:
    for capability in given:
        name = _name(_checked(capability, Capability), "type")
        _checked(capability, Capability, "run", "prepare")
        try:
            if not capability.is_part_of_the_loop:
                capability.tool  # noqa: B018
        except (NameError, TypeError) as error:
            hint = "Give a dataclass, a TypedDict or the like, or a JSON Schema."
            raise OlaneError(f"The parameters of {name!r}: {error}. {hint}") from error
        yield name, capability


def _middleware(given: Iterable[Any]) -> Iterator[tuple[str, Middleware]]:
    for middleware in given:
        if problem := middleware_problem(middleware):
            raise OlaneError(problem)
        yield middleware.name, middleware


def _policy(given: Any) -> Named:
    return [(_name(_checked(given, Policy, "check"), "name"), given)]


def _observer(given: Any) -> Named:
    return [(str(id(given)), _checked(given, Observer, "on_event", "on_node_started"))]


def _prompt_loader(given: Any) -> Named:
    return [("default", _checked(given, PromptLoader, "load_prompt_for_type", "load_message"))]


def _prices(given: Any) -> Named:
    if not callable(given):
        raise TypeError("it is not a function")
    return [(str(id(given)), given)]


def _by_name(given: Any) -> Named:
    return list(given.items())


# By hook, a function from what it returned to the things in it, each under a name.
BY_NAME: dict[str, Callable[[Any], Named]] = {
    "olane_capabilities": _capabilities,
    "olane_commands": _by_name,
    "olane_defaults": lambda given: [
        (f"{_checked(each, Default).kind} {each.name}", each) for each in given
    ],
    "olane_middleware": _middleware,
    "olane_models": _by_name,
    "olane_nodes": lambda given: [(_checked(node, Node).address, node) for node in given],
    "olane_observer": _observer,
    "olane_policy": _policy,
    "olane_prices": _prices,
    "olane_prompt_loader": _prompt_loader,
    "olane_stores": _by_name,
    "olane_tracer": lambda given: [("tracer", _checked(given, Tracer))],
    "olane_transports": _by_name,
}


def as_plugin(given: object) -> object:
    """A capability, middleware, a policy or an observer stands for a plugin that supplies it."""
    for kind, hook in ((Capability, "olane_capabilities"), (Middleware, "olane_middleware")):
        if isinstance(given, kind):
            return SimpleNamespace(**{hook: hookimpl(lambda: [given])})
    for one, hook in ((Policy, "olane_policy"), (Observer, "olane_observer")):
        if isinstance(given, one):
            return SimpleNamespace(**{hook: hookimpl(lambda: given)})
    return given
