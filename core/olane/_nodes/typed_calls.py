"""`call.tool`: from a Python function to its tool, and from the tool's JSON back to its type."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from olane._nodes.registry import Registry, Target
from olane._nodes.tool import plain_function
from olane._schema.json import to_jsonable
from olane._values.errors import ErrorCode, OlaneError, invalid_parameters
from olane._values.files import FilesAside


def find_tool(registry: Registry, function: Callable[..., Any], own_node: str) -> Target:
    """A function that several nodes have means the one of the caller's own node."""
    if "functions" not in registry.derived:
        registry.derived["functions"] = _by_function(registry)
    found: list[Target] = registry.derived["functions"].get(_identity(function), [])
    if len(found) > 1:
        found = [each for each in found if each.address == own_node] or found
    if len(found) == 1:
        return found[0]
    name = getattr(function, "__name__", None) or f"{function!r:.80}"
    if found:
        places = " and ".join(f"{each.address}/{each.tool.name}" for each in found[:5])
        raise invalid_parameters(f"{name} is the tool {places}. Name one with call.use.")
    raise OlaneError(
        f"{name} is not a tool of a node that runs in this host. Mark a method with @tool, or "
        "give a function to a node as tools=[...]. For an address, use call.use.",
        ErrorCode.NOT_FOUND,
    )


def _by_function(registry: Registry) -> dict[tuple[int, int], list[Target]]:
    found: dict[tuple[int, int], list[Target]] = {}
    for address, node in registry.nodes.items():
        for each in node.olane_tools.values():
            found.setdefault(_identity(each.function), []).append(Target(address, each))
    return found


def _identity(function: Any) -> tuple[int, int]:
    """A method is a new object each time that it is looked up."""
    plain = plain_function(function)
    if inspect.ismethod(plain):
        return id(plain.__func__), id(plain.__self__)
    return id(plain), 0


def named_arguments(
    target: Target, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """The tool gets a `Call` of its own, so one that was passed along is left out."""
    named = dict(keywords)
    if arguments:
        try:
            signature = inspect.signature(target.tool.function)
            signature.bind_partial(*arguments, **keywords)
        except TypeError as error:
            raise invalid_parameters(f"{target.tool.name}(): {error}.") from error
        named |= zip(signature.parameters, arguments, strict=False)
    named.pop(target.tool.signature.call_parameter or "", None)
    return named


def as_its_type(target: Target, result: Any) -> Any:
    """Made from the JSON on the first run too, so that a later run gets just the same."""
    tool = target.tool
    if tool.returns is None:
        return result
    try:
        with FilesAside():
            return tool.returns.parse(to_jsonable(result), tool.name)
    except OlaneError as error:
        message = f"{tool.name}() ran, but did not return what its type hint says. {error}"
        raise OlaneError(message, ErrorCode.INVALID_RESPONSE) from error
