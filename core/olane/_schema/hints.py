"""From a type hint to a JSON Schema, and to a function that makes the type from valid JSON."""

import collections
import dataclasses
import datetime
import decimal
import inspect
import types
import typing
import uuid
from collections import abc
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import cache
from pathlib import PurePath
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import attrs

from olane._schema import validators
from olane._schema.json import to_json, to_jsonable
from olane._values.files import File, as_file

JsonSchema: TypeAlias = dict[str, Any]
Compiled: TypeAlias = tuple[JsonSchema, Callable[[Any], Any]]

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean"}
_TEXTUAL = (
    *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta),
    *(decimal.Decimal, uuid.UUID, bytes),
)
_COLLECTIONS: dict[Any, Any] = {
    **{cls: cls for cls in (list, tuple, set, frozenset, collections.deque)},
    **dict.fromkeys((abc.Iterable, abc.Collection, abc.Sequence, abc.MutableSequence), list),
    **dict.fromkeys((abc.Set, abc.MutableSet), set),
}
_MARKS = {"Required", "NotRequired", "ReadOnly", "Final"}
EMPTY = inspect.Parameter.empty


class Field(NamedTuple):
    name: str
    hint: Any
    required: bool
    default: Any = EMPTY


class FieldError(ValueError):
    def __init__(self, path: str, cause: object) -> None:
        super().__init__(f"{path!r} is not valid: {cause}")
        self.path, self.cause = path, cause


def validator(schema: JsonSchema, *, formats: bool = False) -> Any:
    import jsonschema_rs

    # Offline, so that a `$ref` in a stranger's schema cannot make us fetch anything.
    return jsonschema_rs.validator_for(schema, offline=True, validate_formats=formats or None)


def read_docstring(text: str | None) -> tuple[str, dict[str, str]]:
    """A docstring's prose, and what it says of each parameter."""
    text = inspect.cleandoc(text or "")
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    described = {p.arg_name: p.description for p in parsed.params if p.description}
    return (parsed.description or "").strip(), described


def _same(value: Any) -> Any:
    return value


class Compiler:
    """Compiles the hints of one root. A class is written in place once, and referred to after."""

    def __init__(self) -> None:
        self.definitions: dict[str, JsonSchema] = {}
        self.validators: set[str] = set()
        self.has_files = False
        self._seen: dict[Any, tuple[str, list[Compiled]]] = {}

    def rooted(self, schema: JsonSchema) -> JsonSchema:
        return schema | {"$defs": self.definitions} if self.definitions else schema

    def compile(self, hint: Any) -> Compiled:
        origin, args = typing.get_origin(hint), typing.get_args(hint)
        if hint in (Any, object, EMPTY):
            return {}, _same
        if isinstance(hint, typing.TypeVar):
            choices = hint.__constraints__ or (hint.__bound__ or Any,)
            return self.compile(typing.Union[choices])  # noqa: UP007
        if isinstance(hint, dataclasses.InitVar):
            return self.compile(hint.type)
        if hint is typing.LiteralString:
            return self.compile(str)
        if hint is None or hint is type(None):
            return {"type": "null"}, _same
        if origin is Annotated:
            return self._annotated(hint, args[0], args[1:])
        if getattr(origin, "__name__", None) in _MARKS and not isinstance(origin, type):
            return self.compile(args[0])
        if origin is Literal:
            return self._choice(args)
        if origin in (typing.Union, types.UnionType):
            # As a float, a large integer would lose digits.
            ordered = sorted(args, key=lambda arg: arg is float) if int in args else args
            return self._union([self.compile(arg) for arg in ordered])
        if isinstance(hint, typing.NewType):
            return self.compile(hint.__supertype__)
        if type(alias := origin or hint).__name__ == "TypeAliasType":
            given = dict(zip(alias.__type_params__, args, strict=False))
            return self._named(hint, lambda: self.compile(_filled(alias.__value__, given)))
        if isinstance(origin or hint, type):
            return self._class(hint, origin or hint, args)
        raise TypeError(f"{hint!r} has no JSON form")

    def _class(self, hint: Any, cls: type[Any], args: tuple[Any, ...]) -> Compiled:
        if issubclass(cls, Enum):
            return self._choice(tuple(cls))
        if cls is File:
            self.has_files = True
            return {"type": "object", "required": ["file", "cid"]}, as_file
        if issubclass(cls, PurePath):
            return {"type": "string"}, cls
        if hasattr(cls, "__get_pydantic_core_schema__"):
            return self._pydantic(cls)
        self.validators.update(validators.of_class(cls))
        if cls in _TEXTUAL or hasattr(cls, "__struct_fields__"):
            return self._msgspec(hint)
        if scalar := next((base for base in cls.__mro__ if base in _SCALARS), None):
            return {"type": _SCALARS[scalar]}, cls
        if (fields := _fields_of(cls)) is not None:
            given = _type_arguments(cls, args)
            typed = [field._replace(hint=_filled(field.hint, given)) for field in fields]
            return self._named(hint, lambda: self._instance(cls, typed))
        if cls is tuple and args and args[-1] is not ...:
            return self._tuple([self.compile(arg) for arg in args])
        if cls in (dict, abc.Mapping, abc.MutableMapping):
            return self._mapping(dict, *(args or (str, Any)))
        if cls in (collections.OrderedDict, collections.Counter):
            return self._mapping(cls, *(args or (str, Any)))
        if make := _COLLECTIONS.get(cls):
            schema, convert = self.compile(args[0] if args else Any)
            return {"type": "array", "items": schema}, lambda items: make(map(convert, items))
        raise TypeError(f"{cls.__name__} has no JSON form")

    def fields(self, fields: list[Field], descriptions: dict[str, str]) -> Compiled:
        """An object with exactly these fields, converted to a dict."""
        properties, converters = {}, {}
        for name, hint, _, default in fields:
            try:
                schema, converters[name] = self.compile(hint)
            except TypeError as error:
                raise TypeError(f"{name!r}: {error}") from error
            properties[name] = schema = dict(schema)
            if name in descriptions:
                schema["description"] = descriptions[name]
            # A default string may be a key or a password, so only a named choice is shown.
            if isinstance(default, (int, float)) or (default is not EMPTY and "enum" in schema):
                schema["default"] = to_jsonable(default)

        def convert(values: dict[str, Any]) -> dict[str, Any]:
            converted = {}
            try:
                for name, value in values.items():
                    converted[name] = converters[name](value)
            except FieldError as error:
                raise FieldError(f"{name}.{error.path}", error.cause) from error
            except Exception as error:  # a user's validator may raise anything
                raise FieldError(name, error) from error
            return converted

        required = [field.name for field in fields if field.required]
        closed = {"required": required, "additionalProperties": False}
        return {"type": "object", "properties": properties} | closed, convert

    def _instance(self, cls: type[Any], fields: list[Field]) -> Compiled:
        # A dataclass without a docstring is given its signature as one.
        written = cls.__doc__ if not (cls.__doc__ or "").startswith(f"{cls.__name__}(") else ""
        prose, descriptions = read_docstring(written)
        schema, convert = self.fields(fields, descriptions)
        return schema | ({"description": prose} if prose else {}), lambda v: cls(**convert(v))

    def _named(self, hint: Any, build: Callable[[], Compiled]) -> Compiled:
        if hint in self._seen:
            name, built = self._seen[hint]
            self.definitions[name] = built[0][0] if built else {}
            return {"$ref": f"#/$defs/{name}"}, lambda value: built[0][1](value)
        taken = {name for name, _ in self._seen.values()} | set(self.definitions)
        name = hint.__name__ + (str(len(taken)) if hint.__name__ in taken else "")
        _, built = self._seen[hint] = name, []
        built.append(build())
        if name in self.definitions:
            self.definitions[name] = built[0][0]
        return built[0]

    def _annotated(self, hint: Any, base: Any, notes: tuple[Any, ...]) -> Compiled:
        libraries = {type(note).__module__.partition(".")[0] for note in notes}
        if libraries & {"pydantic", "annotated_types"}:
            schema, convert = self._pydantic(hint)
        else:
            schema, convert = self._msgspec(hint) if "msgspec" in libraries else self.compile(base)
        text = " ".join(note for note in notes if isinstance(note, str))
        return schema | ({"description": text} if text else {}), convert

    def _choice(self, options: tuple[Any, ...]) -> Compiled:
        values = to_jsonable(options)
        kinds = {_SCALARS.get(type(value)) for value in values}
        typed = {"type": kinds.pop()} if len(kinds) == 1 and None not in kinds else {}
        # To Python `False == 0`, and to JSON they differ.
        keys = [(value, isinstance(value, bool)) for value in values]
        return typed | {"enum": values}, lambda v: options[keys.index((v, isinstance(v, bool)))]

    def _union(self, branches: list[Compiled]) -> Compiled:
        validators = cache(lambda: [validator(self.rooted(schema)) for schema, _ in branches])

        def convert(value: Any) -> Any:
            *first, last = (
                c for v, (_, c) in zip(validators(), branches, strict=True) if v.is_valid(value)
            )
            for attempt in first:
                with suppress(ValueError):
                    return attempt(value)
            return last(value)

        return {"anyOf": [schema for schema, _ in branches]}, convert

    def _tuple(self, items: list[Compiled]) -> Compiled:
        size = {"minItems": len(items), "maxItems": len(items)}
        schema = {"type": "array", "prefixItems": [schema for schema, _ in items]} | size
        return schema, lambda values: tuple(c(v) for (_, c), v in zip(items, values, strict=True))

    def _mapping(self, make: Any, key: Any, value: Any = int) -> Compiled:
        (names, to_key), (schema, convert) = self.compile(key), self.compile(value)
        if names == {"type": "integer"}:
            names = {"pattern": "^(0|-?[1-9][0-9]*)$"}
        elif names.get("type", "string") != "string":
            raise TypeError(f"a key must be text or an integer, not {key!r}")
        keys = {"propertyNames": names} if set(names) - {"type"} else {}
        whole = {"type": "object", "additionalProperties": schema or True} | keys
        return whole, lambda values: make({to_key(k): convert(v) for k, v in values.items()})

    def _msgspec(self, hint: Any) -> Compiled:
        import msgspec

        self.validators.update(validators.of_msgspec(hint))
        prefix = self._prefix()
        schema = msgspec.json.schema(hint, ref_template=f"#/$defs/{prefix}{{name}}")
        if hint in (datetime.datetime, datetime.time):
            schema["format"] = "time" if hint is datetime.time else "date-time"
        return self._adopt(schema, prefix), lambda value: msgspec.convert(value, hint)

    def _pydantic(self, hint: Any) -> Compiled:
        import pydantic

        adapter, prefix = pydantic.TypeAdapter(hint), self._prefix()
        self.validators.update(validators.of_pydantic(adapter.core_schema))

        def convert(value: Any) -> Any:
            try:
                return adapter.validate_json(to_json(value), strict=True)
            except pydantic.ValidationError as error:
                problems = (" ".join([*map(str, e["loc"]), e["msg"]]) for e in error.errors())
                raise ValueError("; ".join(problems)) from None

        schema = adapter.json_schema(ref_template=f"#/$defs/{prefix}{{model}}")
        return self._adopt(schema, prefix), convert

    def _prefix(self) -> str:
        return f"{len(self.definitions)}." if self.definitions else ""

    def _adopt(self, schema: JsonSchema, prefix: str) -> JsonSchema:
        """Move a library's definitions to our root, and close its objects as ours are closed."""
        inner = {prefix + name: part for name, part in schema.pop("$defs", {}).items()}
        for part in (schema, *inner.values()):
            if "properties" in part:
                part.setdefault("additionalProperties", False)
        self.definitions |= inner
        return inner[schema["$ref"].rpartition("/")[2]] if set(schema) == {"$ref"} else schema


def _filled(hint: Any, given: dict[Any, Any]) -> Any:
    """A hint with its type variables replaced."""
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if typing.get_origin(hint) else ()
    return hint[tuple(given.get(v, v) for v in variables)] if variables else hint


def _type_arguments(cls: type[Any], args: tuple[Any, ...]) -> dict[Any, Any]:
    """What each type variable of a generic class, and of its bases, stands for."""
    given = dict(zip(getattr(cls, "__parameters__", ()), args, strict=False))
    for base in getattr(cls, "__orig_bases__", ()):
        if isinstance(origin := typing.get_origin(base), type):
            filled = tuple(_filled(arg, given) for arg in typing.get_args(base))
            given = _type_arguments(origin, filled) | given
    return given


def _fields_of(cls: type[Any]) -> list[Field] | None:
    """What a dataclass, an attrs class, a TypedDict or a NamedTuple is built from."""
    typed_dict = issubclass(cls, dict) and hasattr(cls, "__required_keys__")
    if not (
        typed_dict or dataclasses.is_dataclass(cls) or attrs.has(cls) or hasattr(cls, "_fields")
    ):
        return None
    hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    if typed_dict:
        # Under postponed annotations, `__required_keys__` misses these two marks.
        marks = {typing.Required: True, typing.NotRequired: False}
        return [
            Field(name, hint, marks.get(typing.get_origin(hint), name in cls.__required_keys__))
            for name, hint in hints.items()
        ]
    return [
        Field(
            name,
            hints.get(name, hints.get(f"_{name}", p.annotation)),
            p.default is EMPTY,
            _default(p),
        )
        for name, p in inspect.signature(cls).parameters.items()
    ]


def _default(parameter: inspect.Parameter) -> Any:
    """A field's default, unless a factory makes it."""
    default = parameter.default
    simple = isinstance(default, (str, int, float, Enum)) and default is not attrs.NOTHING
    return default if simple else EMPTY
