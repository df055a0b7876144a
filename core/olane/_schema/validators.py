"""Finding the code in a type that can refuse a value, which no JSON Schema says.

The names leave out the module, which differs between a script and its import.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import attrs
import msgspec

_HOOKS = ("__new__", "__init__", "__post_init__", "__attrs_post_init__")


def of_class(cls: type) -> Iterator[str]:
    """Of a dataclass, an attrs class, a struct, or a subclass of a tuple or a scalar."""
    for name in _HOOKS:
        method = getattr(cls, name, None)
        # Python's own are not functions, and those that a library generates have no source file.
        if inspect.isfunction(method) and not _is_generated(cls, method):
            yield f"{cls.__name__}.{name}"
    for field in attrs.fields(cls) if attrs.has(cls) else ():
        if field.validator or field.converter:
            yield f"{cls.__name__}.{field.name}"


def _is_generated(cls: type, method: Any) -> bool:
    if method.__module__ == "typing":
        return True
    is_templated = hasattr(cls, "__dataclass_fields__") or hasattr(cls, "_fields") or attrs.has(cls)
    if not (is_templated and method.__name__ in ("__new__", "__init__")):
        return False
    return bool(method.__code__.co_filename.startswith(("<string>", "<attrs generated")))


def of_msgspec(hint: Any) -> Iterator[str]:
    pending: list[Any] = [msgspec.inspect.type_info(hint)]
    seen = set()
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, tuple):
            pending += part
        elif isinstance(part, (msgspec.inspect.Type, msgspec.inspect.Field)):
            pending += msgspec.structs.astuple(part)
            if isinstance(part, (msgspec.inspect.StructType, msgspec.inspect.DataclassType)):
                yield from of_class(part.cls)


def of_pydantic(core_schema: Any) -> Iterator[str]:
    if isinstance(core_schema, (list, tuple)):
        for part in core_schema:
            yield from of_pydantic(part)
    if not isinstance(core_schema, dict):
        return
    kind = core_schema.get("type")
    if isinstance(kind, str) and kind.startswith("function-"):
        function = core_schema["function"]["function"]
        owner = getattr(function, "__self__", None)
        name = getattr(function, "__name__", type(function).__name__)
        yield f"{owner.__name__}.{name}" if isinstance(owner, type) else name
    elif kind in ("model", "dataclass") and any(map(core_schema.get, ("post_init", "custom_init"))):
        yield f"{core_schema['cls'].__name__}.__init__"
    for key, part in core_schema.items():
        if not (isinstance(kind, str) and key in ("serialization", "metadata", "default")):
            yield from of_pydantic(part)
