"""Nodes that take intents."""

import inspect
from typing import Any, Protocol, Unpack, cast

from olane._engine.options import LaneOptions, NodeDefaults, Output, check_options, output_schema
from olane._lanes.errors import LaneFailedError
from olane._lanes.finding import ANY_SCOPE
from olane._lanes.lane import Lane
from olane._lanes.manager import LaneManager
from olane._nodes.call import Call
from olane._nodes.lane_view import LaneView
from olane._nodes.node import Node
from olane._nodes.tool import Tool, tool
from olane._values.errors import ErrorCode, OlaneError, did_you_mean, logger
from olane._values.prompt_loader import PromptLoader

_DEFAULTS = NodeDefaults.__optional_keys__


class _LaneHost(Protocol):
    @property
    def lanes(self) -> LaneManager: ...


class LaneNode(Node):
    """An agent: it runs lanes over its own tools and those within reach. It works as a mixin too.

    Each option of `docs/lanes.md` that is not particular to one request, such as `instructions`,
    `model`, `output` or `reach`, can be its lanes' default: as a keyword, or a class attribute.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        given = {name: options.pop(name) for name in _DEFAULTS.intersection(options)}
        _check_keywords(type(self), options)
        super().__init__(*arguments, **options)
        check_options(given)
        # None means "not given", but for `output`, where it means prose.
        self._olane_given = {
            name: value for name, value in given.items() if value is not None or name == "output"
        }

    def olane_read_defaults(self) -> dict[str, Any]:
        defaults = {name: _attribute(self, name) for name in _DEFAULTS if _is_a_default(self, name)}
        defaults |= getattr(self, "_olane_given", {})
        _warn_of_plain_attributes(self, defaults)
        try:
            check_options(defaults)
            output_schema(defaults.get("output"))
        except OlaneError as error:
            raise OlaneError(f"A default of {self.address}: {error}", error.code) from error
        return {name: value for name, value in defaults.items() if value is not None}

    async def run(self, intent: str, **options: Unpack[LaneOptions[Output]]) -> Lane[Output]:
        """Run a lane until it ends or waits. Raises `LaneFailedError` if it fails."""
        return await _lanes_of(self).run(intent, self, **options)

    async def submit(self, intent: str, **options: Unpack[LaneOptions[Output]]) -> Lane[Output]:
        """Start a lane and return it at once, to stream or to `wait` for."""
        return await _lanes_of(self).submit(intent, self, **options)

    def get_prompt_loader(self) -> PromptLoader | None:
        """Override it to give this node's lanes other prompts than the host's."""
        return None

    @tool(idempotent=True)
    async def intent(
        self,
        intent: str,
        call: Call,
        context: str | list[str] | None = None,
        streamTo: str | None = None,
        stream_to: str | None = None,
    ) -> dict[str, Any]:
        """Hand a task to this node, which works on it with its own tools."""
        options: LaneOptions = {"context": context, "stream_to": streamTo or stream_to}
        if call.origin:
            child = await call.spawn(intent, self.address, **options)
            if child.error:
                message = f"The sub-lane is {child.status}. {child.error}"
                raise OlaneError(message, ErrorCode.UNKNOWN)
            # The steps are in the sub-lane's own journal, and would only crowd the parent's model.
            return _outcome(child) | {"sequence": [step.type for step in child.sequence]}
        options["caller"] = call.caller
        try:
            return _outcome(await _lanes_of(self).run(intent, self, **options))
        except LaneFailedError as error:
            return _outcome(error.lane)

    @tool(read_only=True, hidden=True)  # or a model could read lanes that had more reach
    async def replay(self, cid: str, call: Call) -> dict[str, Any]:
        """What a stored lane recorded. Nothing runs again."""
        scope = call.scope if call.origin else ANY_SCOPE
        return _outcome(await _lanes_of(self).replay(cid, scope=scope))


def _check_keywords(kind: type, options: dict[str, Any]) -> None:
    """Or `object.__init__` would refuse a mistyped one without naming it."""
    others = kind.__mro__[kind.__mro__.index(LaneNode) + 1 : -1]
    if any("__init__" in vars(base) for base in others if base is not Node):
        return  # as a mixin it cannot know what its other bases take
    known = {"address", "tools", "description", *_DEFAULTS}
    for name in options.keys() - known:
        if name in LaneOptions.__optional_keys__:
            raise TypeError(
                f"{name} belongs to one request. Give it to run(), and not to the node."
            )
        raise TypeError(f"A LaneNode has no option {name!r}.{did_you_mean(name, known)}")


def _is_a_default(node: LaneNode, name: str) -> bool:
    """A tool or a method may have the name of an option, such as `offer`."""
    if not hasattr(type(node), name):
        return False
    member = inspect.getattr_static(type(node), name)
    member = getattr(member, "__func__", member)
    if isinstance(member, Tool) or name in node.olane_tools:
        return False
    return name in ("instructions", "on_chunk") or not inspect.isfunction(member)


def _warn_of_plain_attributes(node: LaneNode, defaults: dict[str, Any]) -> None:
    """A node may have a `self.model` for its own ends, so such an attribute is no default."""
    for name in sorted(_DEFAULTS.intersection(vars(node)) - defaults.keys()):
        if vars(node)[name] is not None and not hasattr(type(node), name):
            logger.warning(
                "self.%s is not a default of the lanes of %s. To make it one, pass %s= to "
                "LaneNode.__init__, or set it in the class body.",
                name,
                node.address,
                name,
            )


def _attribute(node: LaneNode, name: str) -> Any:
    """A function that was assigned in the class body, and takes no `self`, stays unbound."""
    value = getattr(node, name)
    if inspect.ismethod(value) and len(inspect.signature(value.__func__).parameters) == 1:
        return value.__func__
    return value


def _lanes_of(node: LaneNode) -> LaneManager:
    return cast("_LaneHost", node.olane_running_host()).lanes


def _outcome(lane: LaneView) -> dict[str, Any]:
    last = lane.state.reply
    return lane.as_json() | {"summary": lane.error or (last.text if last else "")}
