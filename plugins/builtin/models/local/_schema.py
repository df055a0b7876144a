"""A tool's JSON Schema, as a grammar needs it and as a small model reads it."""

import json
from typing import Any

_KEPT = ("type", "$ref", "required")
# Larger bounds, such as those of a 64-bit integer, are more than LLGuidance can compile.
_BOUNDS = {"minimum": 10**9, "maximum": 10**9, "minItems": 100, "maxItems": 100}
_FORMATS = ("date", "date-time", "time", "uuid")


def enforceable(schema: Any) -> dict[str, Any]:
    """The part of a schema that a grammar can hold. The lane checks the rest on each call."""
    if not isinstance(schema, dict):
        return {}
    kept = {key: schema[key] for key in _KEPT if key in schema}
    for key, largest in _BOUNDS.items():
        if key in schema and abs(schema[key]) <= largest:
            kept[key] = schema[key]
    if values := _values(schema):
        kept = {"enum": values}
    if schema.get("format") in _FORMATS:
        kept["format"] = schema["format"]
    for key in ("$defs", "definitions"):
        if key in schema:
            kept[key] = {name: enforceable(each) for name, each in schema[key].items()}
    if options := _options(schema):
        kept["anyOf"] = [enforceable(option) for option in options]
    if "prefixItems" in schema:
        kept["prefixItems"] = [enforceable(item) for item in schema["prefixItems"]]
    if "items" in schema:
        kept["items"] = enforceable(schema["items"])
    if "properties" in schema:
        fields = dict.fromkeys(schema.get("required", ())) | schema["properties"]
        kept["properties"] = {name: enforceable(each) for name, each in fields.items()}
    if extra := schema.get("additionalProperties"):
        kept["additionalProperties"] = enforceable(extra)
    elif "properties" in schema and not options and "patternProperties" not in schema:
        # Left open, an object invites keys that the model makes up.
        kept["additionalProperties"] = False
    return kept


def parameters(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Each parameter in brief, in the grammar's order: the required ones first."""
    required = schema.get("required", ())
    return [
        {
            "name": name,
            "type": _type(field, schema, ()),
            "required": name in required,
            "description": field.get("description", "") if isinstance(field, dict) else "",
        }
        for name, field in (dict.fromkeys(required) | schema.get("properties", {})).items()
    ]


def _type(schema: Any, root: dict[str, Any], inside: tuple[str, ...]) -> str:
    """A type in TypeScript's manner, which takes a fraction of the schema's tokens."""
    if not isinstance(schema, dict):
        return "any"
    if reference := schema.get("$ref"):
        name = str(reference).rpartition("/")[2]
        known = root.get("$defs", root.get("definitions", {}))
        # The depth limit keeps a web of references from growing exponentially.
        if name in inside or name not in known or len(inside) > 3:
            return name
        return _type(known[name], root, (*inside, name))
    if values := _values(schema):
        return " | ".join(json.dumps(value, ensure_ascii=False) for value in values)
    if options := _options(schema):
        return " | ".join(_type(option, root, inside) for option in options)
    if fields := schema.get("properties"):
        required = schema.get("required", ())
        listed = (
            f"{name}{'' if name in required else '?'}: {_type(field, root, inside)}"
            for name, field in (dict.fromkeys(required) | fields).items()
        )
        return f"{{{', '.join(listed)}}}"
    if items := schema.get("prefixItems"):
        return f"[{', '.join(_type(item, root, inside) for item in items)}]"
    if "items" in schema:
        return f"array<{_type(schema['items'], root, inside)}>"
    kind = schema.get("format") if schema.get("format") in _FORMATS else schema.get("type", "any")
    return " | ".join(kind) if isinstance(kind, list) else str(kind)


def _values(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _options(schema: dict[str, Any]) -> list[Any]:
    return list(schema.get("anyOf") or schema.get("oneOf") or ())
