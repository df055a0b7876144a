"""A tool's schema, as each provider takes it.

An API refuses a whole request for one schema that it dislikes. So what it would refuse is said
another way, or left out. The lane still checks each call against the original.
"""

import json
import logging
import math
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias
from urllib.parse import unquote

import jsonschema_rs

from olane.records import ToolSpec

Schema: TypeAlias = dict[str, Any]

_logger = logging.getLogger("olane")
_HOLDS_ONE = {
    "additionalProperties",
    "contains",
    "contentSchema",
    "else",
    "if",
    "items",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
}
_HOLDS_A_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_HOLDS_BY_NAME = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}
# Without these, every reference that remains is a plain pointer from the root.
_IDENTIFIERS = {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$dynamicRef", "$recursiveRef"}
_REFUSED_AT_THE_TOP = ("anyOf", "oneOf", "allOf", "not", "enum", "const")
_TO_A_DEFINITION = re.compile(r"#/(\$defs|definitions)/[\w.-]+", re.ASCII)
_MOST_INLINED_CHARACTERS = 30_000
_ANTHROPIC_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def portable_schema(tool: ToolSpec) -> Schema:
    """Valid draft 2020-12, with a plain object at the top and no reference that leads nowhere."""
    return _fresh(tool, None)


def schema_for_anthropic(tool: ToolSpec) -> Schema:
    return _fresh(tool, _adapt_to_anthropic)


def schema_for_openai(tool: ToolSpec) -> Schema:
    return _fresh(tool, _adapt_to_openai)


def schema_for_gemini(tool: ToolSpec) -> Schema:
    return _fresh(tool, _adapt_to_gemini)


def _fresh(tool: ToolSpec, adapt: Callable[[Schema], None] | None) -> Schema:
    schema: Schema = json.loads(_converted(tool, adapt))
    return schema


@lru_cache(maxsize=2048)
def _converted(tool: ToolSpec, adapt: Callable[[Schema], None] | None) -> str:
    try:
        schema = _Upgrade(json.loads(tool.schema)).whole()
        _make_the_top_an_object(schema)
        if adapt:
            adapt(schema)
        jsonschema_rs.meta.validate(schema)
        return json.dumps(schema, allow_nan=False)
    except (ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        _logger.warning("The model gets no schema for the tool %r: %.200s", tool.name, cause)
        return '{"type": "object", "properties": {}}'


class _Upgrade:
    """From any draft to 2020-12."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self._moved_names: dict[str, str] = {}
        self._moved: dict[str, Any] = {}

    def whole(self) -> Schema:
        schema = self._schema(self._original)
        if not isinstance(schema, dict):
            return {}
        if self._moved:
            schema["$defs"] = schema.get("$defs", {}) | self._moved
        return schema

    def _schema(self, original: Any) -> Schema | bool:
        if not isinstance(original, dict):
            return original if isinstance(original, bool) else {}
        schema: Schema = {}
        for keyword, value in _with_current_keywords(original).items():
            if keyword in _HOLDS_ONE:
                schema[keyword] = self._schema(value)
            elif keyword in _HOLDS_A_LIST:
                if value and isinstance(value, list):
                    schema[keyword] = [self._schema(each) for each in value]
            elif keyword in _HOLDS_BY_NAME:
                if isinstance(value, dict):
                    schema[keyword] = {name: self._schema(each) for name, each in value.items()}
            elif keyword == "$ref":
                if reference := self._reference(value):
                    schema[keyword] = reference
            elif keyword not in _IDENTIFIERS and _is_valid(keyword, value):
                schema[keyword] = value
        return schema

    def _reference(self, pointer: Any) -> str | None:
        """A target outside the definitions is copied into them, since its path may change."""
        target = _resolve(self._original, pointer)
        if target is None:
            return None
        if pointer == "#" or _TO_A_DEFINITION.fullmatch(pointer):
            return str(pointer)
        if pointer not in self._moved_names:
            name = self._moved_names[pointer] = f"olane_{len(self._moved_names)}"
            self._moved[name] = self._schema(target)
        return f"#/$defs/{self._moved_names[pointer]}"


def _with_current_keywords(original: Schema) -> Schema:
    schema = dict(original)
    additional_items = schema.pop("additionalItems", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if additional_items is not None:
            schema["items"] = additional_items
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if schema.get(exclusive) is True and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(dependencies := schema.pop("dependencies", None), dict):
        lists = {name: each for name, each in dependencies.items() if isinstance(each, list)}
        others = {name: each for name, each in dependencies.items() if name not in lists}
        schema |= {"dependentRequired": lists} if lists else {}
        schema |= {"dependentSchemas": others} if others else {}
    if isinstance(required := schema.get("required"), list):
        schema["required"] = list(dict.fromkeys(name for name in required if isinstance(name, str)))
    return schema


def _is_valid(keyword: str, value: Any) -> bool:
    if isinstance(value, float) and not math.isfinite(value):
        return False
    return jsonschema_rs.meta.is_valid({keyword: value})


def _resolve(root: Any, pointer: Any) -> Schema | bool | None:
    if not (isinstance(pointer, str) and (pointer == "#" or pointer.startswith("#/"))):
        return None
    target = root
    for escaped in unquote(pointer).split("/")[1:]:
        step = escaped.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and step.isdecimal() and int(step) < len(target):
            target = target[int(step)]
        elif isinstance(target, dict) and step in target:
            target = target[step]
        else:
            return None
    return target if isinstance(target, dict | bool) else None


def _make_the_top_an_object(schema: Schema) -> None:
    followed = set()
    while (pointer := schema.pop("$ref", None)) and pointer not in followed:
        followed.add(pointer)
        if isinstance(target := _resolve(schema, pointer), dict):
            for keyword, value in json.loads(json.dumps(target)).items():
                schema.setdefault(keyword, value)
    schema["type"] = "object"
    refused = {keyword: schema.pop(keyword) for keyword in _REFUSED_AT_THE_TOP if keyword in schema}
    if not refused:
        return
    if "if" in schema:
        refused |= {word: schema.pop(word) for word in ("if", "then", "else") if word in schema}
    schema |= {"if": True, "then": refused}


def _adapt_to_anthropic(schema: Schema) -> None:
    properties = schema.get("properties", {})
    for name in [name for name in properties if not _ANTHROPIC_KEY.fullmatch(name)]:
        pattern = re.sub(r"[\\^$.*+?()[\]{}|/]", r"\\\g<0>", name)
        schema.setdefault("patternProperties", {})[f"^{pattern}$"] = properties.pop(name)


def _adapt_to_openai(top: Schema) -> None:
    top.setdefault("properties", {})
    for schema in _all_parts(top):
        types = schema.get("type", [])
        if "array" in types or "prefixItems" in schema:
            _give_items(schema)
        for name, each in schema.get("properties", {}).items():
            if isinstance(each, bool):
                schema["properties"][name] = {} if each else {"not": {}}
        if "pattern" in schema and not _is_python_pattern(schema["pattern"]):
            rule = f"It must match the pattern {schema.pop('pattern')}"
            schema["description"] = f"{schema.get('description', '')} {rule}".lstrip()
        by_pattern = schema.get("patternProperties", {})
        for pattern in [each for each in by_pattern if not _is_python_pattern(each)]:
            schema["additionalProperties"] = by_pattern.pop(pattern)


def _adapt_to_gemini(top: Schema) -> None:
    """It refuses some references: in a loop, beside other keywords, or outside `$defs`."""
    original = json.dumps(top)
    root = json.loads(original)
    room = len(original) + _MOST_INLINED_CHARACTERS
    # Level by level, so that what is left out for lack of room is the deepest.
    waiting = deque([(top, frozenset("#"))])
    while waiting:
        schema, followed = waiting.popleft()
        while (pointer := schema.pop("$ref", None)) and pointer not in followed:
            followed |= {pointer}
            target = _resolve(root, pointer)
            if isinstance(target, dict) and len(text := json.dumps(target)) <= room:
                room -= len(text)
                schema.update(json.loads(text) | schema)
        if pointer and isinstance(target := _resolve(root, pointer), dict) and "type" in target:
            schema.setdefault("type", target["type"])
        schema.pop("$defs", None)
        schema.pop("definitions", None)
        waiting.extend((part, followed) for part in _parts_in(schema))
    _adapt_to_openai(top)


def _give_items(schema: Schema) -> None:
    """OpenAI wants `items` in every array, and as an object."""
    if schema.get("items") is False:
        length = len(schema.get("prefixItems", ()))
        schema["maxItems"] = min(length, schema.get("maxItems", length))
    if not isinstance(schema.get("items"), dict):
        schema["items"] = {}


def _is_python_pattern(pattern: str) -> bool:
    r"""OpenAI checks a pattern with Python's `re`, which lacks JavaScript's `\p{L}`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def _all_parts(schema: Any) -> Iterator[Schema]:
    """The caller may change each part before its own parts are visited."""
    if not isinstance(schema, dict):
        return
    yield schema
    for part in _parts_in(schema):
        yield from _all_parts(part)


def _parts_in(schema: Schema) -> list[Schema]:
    parts = []
    for keyword, value in schema.items():
        if keyword in _HOLDS_ONE:
            parts.append(value)
        elif keyword in _HOLDS_A_LIST or keyword in _HOLDS_BY_NAME:
            parts += value.values() if isinstance(value, dict) else value
    return [part for part in parts if isinstance(part, dict)]
