"""Tools: plain functions, with flags and a schema."""

import functools
import inspect
import types
import typing
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypedDict, TypeVar, Unpack, overload

from attrs import field, frozen
from attrs.validators import and_, gt, instance_of, min_len, optional

from olane._nodes.branches import in_a_workflow
from olane._nodes.call import Call
from olane._schema.hints import EMPTY, Compiler, Field, read_docstring
from olane._schema.schema import Schema

F = TypeVar("F", bound=Callable[..., Any])
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    schema: Mapping[str, Any] | Schema
    read_only: bool
    idempotent: bool
    requires_approval: bool
    timeout: float | None
    hidden: bool
    workflow: bool


@frozen
class Signature:
    """What a function's hints and docstring say."""

    description: str
    parameters: Schema
    call_parameter: str | None
    defaults: Mapping[str, Any]
    whole_parameter: str | None
    """With a ready `Schema`, the one parameter that gets all the arguments."""


@frozen(kw_only=True, eq=False, slots=False)
class Tool:
    """What `@tool` makes. It can still be called as the function that it wraps."""

    function: Callable[..., Any]
    name: str = field(validator=and_(instance_of(str), min_len(1)))
    description: str | None = None
    schema: Mapping[str, Any] | Schema | None = None
    read_only: bool = False
    idempotent: bool = False
    requires_approval: bool = False
    timeout: float | None = field(default=None, validator=optional(gt(0)))
    hidden: bool = False
    workflow: bool = False
    given: Mapping[str, Any] = field(factory=dict, repr=False)  # the options that were spelt out
    orchestrates: bool = False
    """Whether it acts only through its `Call`, so that the journal knows all that it did."""
    before: Callable[[Call], Awaitable[None]] | None = None
    """Runs on the event loop before each call."""
    preview: Callable[[Any], Awaitable[Any]] | None = None
    """For a tool in another process: from arguments to the values that it would get."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        needs_a_record = self.requires_approval or not (self.read_only or self.workflow)
        if needs_a_record and in_a_workflow.get():
            raise TypeError(
                f"A workflow called {self.name}() directly, which would skip its approval and run "
                f"again after each wait. Write await call.tool({self.name}, ...)."
            )
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property
    def options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ToolOptions.__annotations__}

    @functools.cached_property
    def repeatable(self) -> bool:
        return self.read_only or self.idempotent

    @functools.cached_property
    def has_own_effects(self) -> bool:
        return not (self.read_only or self.orchestrates or self.workflow or self.name == "intent")

    @functools.cached_property
    def guards(self) -> frozenset[str]:
        """Its flags, each named for the care that it calls for."""
        needs = {
            "effect": not self.read_only,
            "once": not self.repeatable,
            "approval": self.requires_approval,
            "hidden": self.hidden,
        }
        return frozenset(name for name, needed in needs.items() if needed)

    @functools.cached_property
    def is_async(self) -> bool:
        call = type(self.function).__call__
        return inspect.iscoroutinefunction(self.function) or inspect.iscoroutinefunction(call)

    @functools.cached_property
    def signature(self) -> Signature:
        try:
            return self._read_signature()
        except NameError as error:
            hint = "A type that is named in a string must be defined at the top of its module."
            raise TypeError(f"{self.name}() cannot be a tool: {error}. {hint}") from error
        except (TypeError, ValueError) as error:
            raise TypeError(f"{self.name}() cannot be a tool: {error}.") from error

    @functools.cached_property
    def return_type(self) -> Any:
        """None if it has no hint for its result, or one that has no JSON form."""
        source = self.function
        source = source.func if isinstance(source, functools.partial) else source
        try:
            hint = inspect.signature(source).return_annotation
            as_parameter = inspect.Parameter("result", _VARIADIC[0], annotation=hint)
            resolved = _resolve_hints(source, [as_parameter])["result"]
            Schema.of(resolved)
        except (NameError, TypeError, ValueError):
            return None
        return None if resolved in (EMPTY, Any) else resolved

    @functools.cached_property
    def returns(self) -> Schema | None:
        return None if self.return_type is None else Schema.of(self.return_type)

    def _read_signature(self) -> Signature:
        source = self.function
        parameters = list(inspect.signature(source).parameters.values())
        if isinstance(source, functools.partial):
            # What a partial has fixed (a tenant, a key) is not the model's to change.
            parameters = [p for p in parameters if p.name not in source.keywords]
            source = source.func
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise TypeError("it is a generator; return a list instead")
        named = [p for p in parameters if p.kind not in _VARIADIC]
        hints = _resolve_hints(source, named)
        call = next((name for name, hint in hints.items() if _is_a_call(hint)), None)
        prose, descriptions = read_docstring(source.__doc__)
        whole = None
        if isinstance(self.schema, Schema):
            checked = self.schema
            whole = next(p.name for p in named if p.name != call)
        elif self.schema is not None:
            checked = _given_schema(self.schema, [p for p in parameters if p.name != call])
        else:
            if any(p.kind is p.VAR_KEYWORD and "Unpack" in str(p.annotation) for p in parameters):
                raise TypeError("take the TypedDict as one parameter, and not with Unpack")
            compiler = Compiler()
            fields = [_field(p, hints[p.name]) for p in named if p.name != call]
            schema, convert = compiler.fields(fields, descriptions)
            if compiler.has_files:
                raise TypeError("it takes a File; get the lane's files from call.files() instead")
            checked = Schema(compiler.rooted(schema), convert)
        defaults = {p.name: p.default for p in named if p.default is not EMPTY and p.name != call}
        description = prose if self.description is None else self.description
        return Signature(description, checked, call, defaults, whole)

    def describe(self) -> dict[str, Any]:
        """The tool as `handshake` gives it."""
        return {
            "description": self.signature.description,
            "parameters": self.signature.parameters.schema,
            "readOnly": self.read_only,
            "idempotent": self.idempotent,
            "requiresApproval": self.requires_approval,
            "timeout": self.timeout,
            "hidden": self.hidden,
        } | ({"workflow": True} if self.workflow else {})


def _is_a_call(hint: Any) -> bool:
    """`Call` or `Call[Deps]`, which may be optional."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        choices = [each for each in typing.get_args(hint) if each is not type(None)]
        return len(choices) == 1 and _is_a_call(choices[0])
    return (typing.get_origin(hint) or hint) is Call


def _resolve_hints(source: Any, parameters: list[inspect.Parameter]) -> dict[str, Any]:
    # The return hint is left out: it may name a type that is imported only for checkers.
    holder = types.SimpleNamespace(__annotations__={p.name: p.annotation for p in parameters})
    owner = type(getattr(source, "__self__", None))
    source = inspect.unwrap(source)
    local = {each.__name__: each for each in getattr(source, "__type_params__", ())}
    local |= {k: v for base in owner.__mro__ for k, v in vars(base).items() if isinstance(v, type)}
    names = getattr(source, "__globals__", None) or vars(inspect.getmodule(source) or typing)
    return typing.get_type_hints(holder, names, local, include_extras=True)


def _field(parameter: inspect.Parameter, hint: Any) -> Field:
    if parameter.kind is parameter.POSITIONAL_ONLY:
        raise TypeError(f"{parameter.name!r} is positional-only, and tools are called by name")
    if type(parameter.default).__name__ == "FieldInfo":
        raise TypeError(f"write {parameter.name}: Annotated[type, Field(...)], not = Field(...)")
    return Field(parameter.name, hint, parameter.default is EMPTY, parameter.default)


def _given_schema(schema: Mapping[str, Any], parameters: list[inspect.Parameter]) -> Schema:
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise TypeError('its schema must be a mapping with "type": "object"')
    checked = Schema.of({"type": "object", **schema})
    signature = inspect.Signature(parameters)

    def convert(arguments: dict[str, Any]) -> dict[str, Any]:
        signature.bind(**arguments)
        return arguments

    checked.convert = convert
    return checked


@overload
def tool(function: F, /, **options: Unpack[ToolOptions]) -> F: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Mark a function or a node's method as a tool.

    A tool counts as a side effect unless it is `read_only`. After a crash it is called again
    only if it is `read_only` or `idempotent`. `schema` takes the place of its type hints.
    A `hidden` tool is for code: no model is offered it, or can call it.
    """
    if function is None:
        return functools.partial(tool, **options)
    if not callable(function):
        raise TypeError(f"A tool must be a function, got {function!r:.80}.")
    function, settings = _unmarked(function)
    source = function.func if isinstance(function, functools.partial) else function
    settings.setdefault("name", getattr(source, "__name__", type(source).__name__))
    settings.update(options)
    made = Tool(function=function, given=options, **settings)
    made.__dict__.update(__wrapped__=function, __name__=made.name, __doc__=source.__doc__)
    return made


def is_tool(value: object) -> bool:
    return isinstance(value, Tool)


def plain_function(function: Any) -> Any:
    """The callable that a tool runs."""
    return function.function if type(function) is Tool else _unmarked(function)[0]


def _unmarked(function: Any) -> tuple[Any, dict[str, Any]]:
    """The plain callable, and the options of a tool inside it: binding one keeps its flags."""
    if isinstance(function, Tool):
        return function.function, function.options
    if isinstance(function, types.MethodType):
        inner, settings = _unmarked(function.__func__)
        return types.MethodType(inner, function.__self__), settings
    if isinstance(function, functools.partial):
        inner, settings = _unmarked(function.func)
        return functools.partial(inner, *function.args, **function.keywords), settings
    if isinstance(inner := inspect.unwrap(function, stop=is_tool), Tool):
        return function, inner.options
    return function, {}
