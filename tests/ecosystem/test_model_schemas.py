"""One tool's odd schema never fails a request."""

import json

import fake_openai
import jsonschema_rs
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fake_anthropic
from olane import Conversation, LaneNode, tool
from olane.plugins.models._schemas import portable_schema, schema_for_anthropic, schema_for_openai
from olane.plugins.models.anthropic import AnthropicModel
from olane.plugins.models.openai import OpenAIModel
from olane.records import Notice, ToolSpec

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
NUMBER, TEXT = {"type": "number"}, {"type": "string"}


def having(**properties):
    return {"type": "object", "properties": properties}


PAIR = {"type": "array", "items": [NUMBER, TEXT], "additionalItems": False}
# A schema, arguments that it takes, and arguments that it refuses.
SAME_MEANING = {
    "draft 7 tuple": (DRAFT_7 | having(a=PAIR), {"a": [1, "x"]}, {"a": [1, "x", 2]}),
    "bare array": (having(a={"type": ["array", "null"]}), {"a": [1]}, {"a": 1}),
    "draft 4 bound": (
        DRAFT_4 | having(a={"minimum": 0, "exclusiveMinimum": True}),
        {"a": 1},
        {"a": 0},
    ),
    "reference into a tuple": (
        DRAFT_7 | having(a=PAIR, b={"$ref": "#/properties/a/items/1"}),
        {"b": "x"},
        {"b": 1},
    ),
    "reference to an odd key": (
        having(**{"a b/c": TEXT}, b={"$ref": "#/properties/a%20b~1c"}),
        {"a b/c": "x", "b": "x"},
        {"b": 1},
    ),
    "reference at the top": (
        {"$ref": "#/$defs/T", "$defs": {"T": having(a=TEXT, next={"$ref": "#/$defs/T"})}},
        {"next": {"a": "x"}},
        {"next": {"a": 1}},
    ),
    "recursion outside the definitions": (
        having(a=having(n=NUMBER, a={"$ref": "#/properties/a"})),
        {"a": {"a": {"a": {"n": 1}}}},
        {"a": {"a": {"a": {"n": "x"}}}},
    ),
    "dependencies": (DRAFT_7 | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
    "combinator beside a condition": (
        {"anyOf": [{"required": ["a"]}], "if": {"required": ["b"]}, "then": {"required": ["c"]}},
        {"a": 1},
        {},
    ),
    "not at the top": ({"not": {"required": ["a"]}}, {}, {"a": 1}),
    "boolean property": (having(a=True, b=False), {"a": 1}, {"b": 1}),
    "properties named as keywords": (
        having(id=TEXT, items=PAIR | {"items": NUMBER}, dependencies=TEXT),
        {"id": "x", "items": [1]},
        {"id": 1},
    ),
}
BROKEN = [
    having(a={"type": "int", "required": True, "description": None}),
    having(a={"$ref": "#/$defs/gone"}, b={"$ref": "http://127.0.0.1:1/schema.json"}),
    having(a={"type": "string", "pattern": r"^\p{L}+(?<tail>x)$"}),
    having(a={"type": "number", "maximum": float("inf")}),
    having(a={"default": [float("nan")]}),
    {"properties": [], "required": ["a", "a", 1], "anyOf": []},
    {"$ref": "#"},
    True,
]


def spec(schema, name="odd"):
    return ToolSpec(name, "An odd tool.", json.dumps(schema))


@pytest.mark.parametrize("convert", [portable_schema, schema_for_anthropic, schema_for_openai])
@pytest.mark.parametrize("case", SAME_MEANING)
def test_a_converted_schema_means_the_same(case, convert):
    schema, good, bad = SAME_MEANING[case]
    original = jsonschema_rs.validator_for(schema)
    converted = jsonschema_rs.Draft202012Validator(convert(spec(schema)))
    for validator in (original, converted):
        assert (validator.is_valid(good), validator.is_valid(bad)) == (True, False)


async def test_both_apis_take_every_odd_schema(api, openai_api):
    schemas = [schema for schema, _, _ in SAME_MEANING.values()] + BROKEN
    tools = tuple(spec(schema, f"odd_{index}") for index, schema in enumerate(schemas))
    api.script = [fake_anthropic.turn(fake_anthropic.text("Hello."))]
    openai_api.script = [fake_openai.says("Hello.")]
    for model in (AnthropicModel(), OpenAIModel("m")):
        reply = await model.reply(Conversation("", tools, [Notice("Hello.")]), lambda _: None)
        await model.close()
        assert reply.text == "Hello."


async def test_a_tuple_parameter_works_on_openai(host, openai_api):
    @tool(read_only=True)
    def total(point: tuple[float, float]) -> float:
        return sum(point)

    openai_api.script = [fake_openai.calls(("total", {"point": [1, 2]})), fake_openai.says("3")]
    node = await host.start(LaneNode("o://maths", tools=[total]))
    lane = await node.run("Add them.", model="openai:m")
    assert lane.sequence[1].result == [3]


def test_only_the_broken_part_is_left_out():
    schema = having(a={"type": "int", "description": "Kept."}, b=TEXT | {"pattern": r"\p{L}"})
    assert schema_for_openai(spec(schema))["properties"] == {
        "a": {"description": "Kept."},
        "b": TEXT | {"description": r"It must match the pattern \p{L}"},
    }


_KEYWORDS = st.sampled_from(
    [
        *("type", "items", "prefixItems", "additionalItems", "properties", "patternProperties"),
        *("required", "$ref", "$defs", "a", "anyOf", "not", "if", "then", "enum", "pattern"),
        *("minimum", "exclusiveMinimum", "maxItems", "dependencies", "description"),
    ]
)
_LEAVES = st.sampled_from(
    [True, False, None, 1, "array", "object", "(", "#", "#/$defs/a", "#/properties/a", "#/items/0"]
)
_JSON = st.recursive(
    _LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYWORDS, inner),
    max_leaves=8,
)


@settings(deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(_KEYWORDS, _JSON, max_size=4))
def test_any_json_becomes_a_valid_schema(schema):
    for convert in (schema_for_anthropic, schema_for_openai):
        converted = convert(spec(schema))
        assert converted["type"] == "object"
        assert jsonschema_rs.meta.is_valid(converted)
