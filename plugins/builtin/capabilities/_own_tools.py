"""The tools that belong to the lane itself."""

from typing import Any, NotRequired, TypedDict

from olane.kit import LaneState, Schema

READ_RESULT, USE, FINAL_ANSWER = "read_result", "use", "final_answer"


class ReadResult(TypedDict):
    call: str
    offset: NotRequired[int]


class Use(TypedDict):
    address: str
    method: str
    params: NotRequired[dict[str, Any]]


def answer_schema(output: Schema) -> Schema:
    """The arguments of `final_answer`, which convert to the lane's result as JSON.

    A tool takes an object, so any other output goes under the key `value`.
    """
    schema = dict(output.schema)
    if schema.get("type") == "object":
        return Schema(schema, lambda value: _checked(output, value), output.formats)
    definitions = {key: schema.pop(key) for key in ("$defs", "definitions") if key in schema}
    wrapper = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
    closed = wrapper | {"additionalProperties": False} | definitions
    return Schema(closed, lambda arguments: _checked(output, arguments["value"]), output.formats)


def _checked(output: Schema, value: Any) -> Any:
    output.convert(value)
    return value


def name_of(state: LaneState, own_tool: str) -> str | None:
    """The name under which one of these is offered, if it is."""
    spec = state.tools.get(own_tool)
    return spec.name if spec and not spec.address else None
