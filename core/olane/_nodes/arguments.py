"""A call's arguments: as they were sent, and as its tool will get them."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from typing import Any

import attrs
from msgspec import Struct

from olane._nodes.registry import Target
from olane._nodes.tool import Tool
from olane._schema.json import to_jsonable
from olane._values.secrets import without_secrets

_ABSENT: Any = object()


class BoundCall(Struct):
    """A tool with arguments that it accepts. `values` are JSON data, `keywords` Python's."""

    address: str
    tool: Tool
    values: Any
    keywords: dict[str, Any]


def bind(target: Target, values: Any) -> BoundCall:
    """Raises an error that a model can act on if the arguments do not fit."""
    tool = target.tool
    if target.path_params:
        values = target.complete(values)
    return BoundCall(
        target.address, tool, values, tool.signature.parameters.parse(values, tool.name)
    )


async def final_values(call: BoundCall) -> Any:
    """What the tool will get, as JSON data: with its defaults, and as its types converted it."""
    signature = call.tool.signature
    if call.tool.preview:
        return await call.tool.preview(call.values)
    if signature.whole_parameter:
        converted = call.keywords[signature.whole_parameter]
    else:
        converted = call.keywords | {
            name: default
            for name, default in signature.defaults.items()
            if name not in call.keywords
        }
    return _with_schema_defaults(_as_data(converted, call.values), signature.parameters.schema)


def without_secret_defaults(final: Any, sent: Any, name: str = "") -> Any:
    """Final values for a journal. What was sent is there already, but a default may be a key."""
    if sent is _ABSENT:
        return without_secrets(final, name)
    if isinstance(final, dict) and isinstance(sent, dict) and final is not sent:
        return {
            key: without_secret_defaults(item, sent.get(key, _ABSENT), key)
            for key, item in final.items()
        }
    if isinstance(final, list) and isinstance(sent, list) and len(final) == len(sent):
        return list(map(without_secret_defaults, final, sent))
    return final


def _as_data(value: Any, sent: Any) -> Any:
    """A type's own serialisers are passed by, since they may hide or change what the tool reads."""
    if value is sent:
        return sent
    if getattr(value, "__pydantic_root_model__", False):
        return _as_data(value.root, sent)
    if (fields := _fields(value)) is not None:
        sent_fields = sent if isinstance(sent, dict) else {}
        data = {}
        for name, item in fields.items():
            data[name] = _as_data(item, sent_fields.get(name, _ABSENT))
        return {name: item for name, item in data.items() if item is not _ABSENT}
    if isinstance(value, (list, tuple, deque)):
        in_step = isinstance(sent, list) and len(sent) == len(value)
        items = map(_as_data, value, sent if in_step else [_ABSENT] * len(value))
        return [item for item in items if item is not _ABSENT]
    try:
        return to_jsonable(value)
    except (TypeError, ValueError):
        is_text_type = isinstance(sent, str) and not hasattr(value, "get_secret_value")
        return str(value) if is_text_type else sent  # such as a URL; or a client, as a default


def _fields(value: Any) -> dict[str, Any] | None:
    """An object's fields, under the names that a caller gives them."""
    kind = type(value)
    if isinstance(value, Mapping):
        return {str(to_jsonable(key)): item for key, item in value.items()}
    if hasattr(kind, "__pydantic_fields__"):
        fields = {
            _alias(field.validation_alias, name): getattr(value, name)
            for name, field in kind.__pydantic_fields__.items()
        }
        return fields | (getattr(value, "__pydantic_extra__", None) or {})
    if isinstance(value, Struct):
        names = zip(value.__struct_encode_fields__, value.__struct_fields__, strict=True)
        return {alias: getattr(value, name) for alias, name in names}
    if attrs.has(kind):
        return {f.alias: getattr(value, f.name) for f in attrs.fields(kind) if f.init}
    if dataclasses.is_dataclass(kind):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(kind) if f.init}
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value, strict=True))
    return None


def _alias(alias: Any, name: str) -> str:
    return alias if isinstance(alias, str) else name


def _with_schema_defaults(data: Any, schema: Any) -> Any:
    """For a tool that has only a schema, such as an MCP server's."""
    if not (isinstance(data, dict) and isinstance(schema, dict)):
        return data
    filled = dict(data)
    for name, part in schema.get("properties", {}).items():
        if name in data:
            filled[name] = _with_schema_defaults(data[name], part)
        elif isinstance(part, dict) and "default" in part:
            filled[name] = part["default"]
    return filled
