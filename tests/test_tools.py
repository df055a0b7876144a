"""From functions to schemas, and from JSON to arguments."""

import dataclasses
import datetime
import enum
import functools
import uuid
from collections import Counter
from collections.abc import Sequence, Set
from decimal import Decimal
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from olane import Call, ErrorCode, Limits, Node, OlaneError, tool
from olane.kit import Schema, from_json, to_json


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclasses.dataclass
class Point:
    """A place.

    Attributes:
        x: Metres east.
    """

    x: int
    tags: list[str] = dataclasses.field(default_factory=list)


@attrs.frozen
class Box:
    corner: Point
    _size: int = attrs.field(default=1, validator=attrs.validators.gt(0))


@dataclasses.dataclass
class Tree:
    children: "list[Tree]"


class Row(TypedDict):
    day: datetime.date
    note: "NotRequired[str]"


class Pair(NamedTuple):
    left: int
    right: str = ""


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: Cat | None = None
    age: int = pydantic.Field(default=1, ge=0)


class Struct(msgspec.Struct):
    count: int


class Sku(str):
    __slots__ = ()


T = TypeVar("T")


@dataclasses.dataclass
class Page(Generic[T]):
    items: list[T]


class Points(Page[Point]):
    pass


DAY = datetime.date(2027, 1, 2)
CAT = {"kind": "cat", "born": "2027-01-02"}


@pytest.mark.parametrize(
    ("hint", "given", "made"),
    [
        (int, 2**70, 2**70),
        (int, 2.0, 2),
        (float, 1, 1.0),
        (int | None, None, None),
        (Any, {"a": [1]}, {"a": [1]}),
        (Colour, "red", Colour.RED),
        (Literal["a", "b"], "b", "b"),
        (datetime.date, "2027-01-02", DAY),
        (datetime.datetime, "2027-01-02T03:04:05", datetime.datetime(2027, 1, 2, 3, 4, 5)),
        (datetime.timedelta, "PT90S", datetime.timedelta(seconds=90)),
        (Decimal, "1.10", Decimal("1.10")),
        (uuid.UUID, str(uuid.UUID(int=1)), uuid.UUID(int=1)),
        (bytes, "AP8=", b"\x00\xff"),
        (Path, "a/b", Path("a/b")),
        (str | Path, "a", "a"),
        (datetime.date | str, "soon", "soon"),
        (NewType("Id", int), 1, 1),
        (set[int], [1, 2], {1, 2}),
        (Set[int], [1, 1], {1}),
        (Counter[str], {"a": 2}, Counter(a=2)),
        (Sku, "A1", Sku("A1")),
        (float | int, 2**60 + 1, 2**60 + 1),
        (Literal[0, False], False, False),
        (Page[Point], {"items": [{"x": 1}]}, Page([Point(1)])),
        (Points, {"items": [{"x": 1}]}, Points([Point(1)])),
        (TypeVar("P", bound=Point), {"x": 1}, Point(1)),
        (tuple[Point, Point], [{"x": 1}, {"x": 2}], (Point(1), Point(2))),
        (Sequence[Colour], ["red"], [Colour.RED]),
        (tuple[int, str], [1, "a"], (1, "a")),
        (tuple[int, ...], [1, 2], (1, 2)),
        (dict[int, Colour], {"-1": "red"}, {-1: Colour.RED}),
        (dict, {"a": 1}, {"a": 1}),
        (Box, {"corner": {"x": 1}, "size": 2}, Box(Point(1), 2)),
        (Point | Box, {"corner": {"x": 1}}, Box(Point(1))),
        (Tree, {"children": [{"children": []}]}, Tree([Tree([])])),
        (Row, {"day": "2027-01-02"}, {"day": DAY}),
        (Pair, {"left": 1}, Pair(1)),
        (Struct, {"count": 1}, Struct(1)),
        (
            list[Cat | Dog],
            [{"kind": "dog", "friend": CAT}],
            [Dog(kind="dog", friend=Cat(kind="cat", born=DAY))],
        ),
        (
            tuple[Dog, Dog, Tree],
            [{"kind": "dog"}, {"kind": "dog"}, {"children": []}],
            (Dog(kind="dog"), Dog(kind="dog"), Tree([])),
        ),
    ],
    ids=str,
)
def test_json_becomes_the_hinted_type(hint, given, made):
    found = Schema.of(hint).parse(given, "f")
    assert (found, type(found)) == (made, type(made))


@pytest.mark.parametrize(
    ("hint", "given", "message"),
    [
        (int, "12.50", "'v' must be an integer, got \"12.50\"."),
        (int, True, "'v' must be an integer, got true."),
        (int, 1.9, "'v' must be an integer, got 1.9."),
        (bool, "false", "'v' must be a boolean"),
        (bool, 0, "'v' must be a boolean"),
        (str, None, "'v' must be a string, got null."),
        (str | None, 1, "'v' must be a string or null, got 1."),
        (Colour, "RED", '\'v\' must be one of ["red","blue"], got "RED".'),
        (Literal[1, 2], True, "'v' must be"),
        (datetime.date, "2027-02-30", "'v' is not valid"),
        (list[int], [1, "2"], "'v.1' must be an integer"),
        (list[int], "12", "'v' must be an array"),
        (tuple[int, int], [1], "'v' is not valid"),
        (dict[int, int], {"01": 1}, "'v' is not valid"),
        (Point | None, {"x": "1"}, "'v.x' must be an integer"),
        (Point, {"x": 1, "tag": []}, "'v.tag' is not expected. Did you mean tags?"),
        (Box, {"corner": {}}, "'v.corner.x' is missing."),
        (Box, {"corner": {"x": 1}, "size": 0}, "'v' is not valid"),
        (Row, {"day": "soon"}, "'v.day' is not valid"),
        (Dog, {"kind": "dog", "age": "1"}, "'v.age' must be an integer"),
        (Dog, {"kind": "dog", "age": -1}, "'v.age' is not valid"),
        (Dog, {"kind": "dog", "friend": CAT | {"x": 1}}, "'v.friend.x' is not expected."),
        (Annotated[int, pydantic.Field(le=5)], 6, "'v' is not valid"),
        (Annotated[str, msgspec.Meta(max_length=1)], "ab", "'v' is not valid"),
    ],
    ids=str,
)
def test_nothing_is_coerced_and_the_error_names_the_place(hint, given, message):
    def f(v): ...

    f.__annotations__["v"] = hint
    with pytest.raises(OlaneError) as caught:
        tool(f).signature.parameters.parse({"v": given}, "f")
    assert f"f(): {message}" in str(caught.value)


@pytest.mark.parametrize(
    "parameters",
    [
        "Args:\n        word: What to find.",
        ":param word: What to find.",
        "Parameters\n    ----------\n    word : str\n        What to find.",
    ],
)
def test_a_docstring_in_any_usual_style_describes_the_tool(parameters):
    def find(
        word: str, call: Call, limit: Annotated[int, "How many."] = 5, key: str = "hunter2"
    ): ...

    find.__doc__ = f"Find a word.\n\n    It is slow.\n\n    {parameters}\n    "
    described = tool(find).describe()

    assert described["description"] == "Find a word.\n\nIt is slow."
    assert described["parameters"] == {
        "type": "object",
        "properties": {
            "word": {"type": "string", "description": "What to find."},
            "limit": {"type": "integer", "description": "How many.", "default": 5},
            "key": {"type": "string"},
        },
        "required": ["word"],
        "additionalProperties": False,
    }


def test_a_class_s_docstring_describes_its_fields():
    schema = Schema.of(Point).schema
    assert (schema["description"], schema["properties"]["x"]["description"]) == (
        "A place.",
        "Metres east.",
    )
    assert "description" not in Schema.of(Tree).schema


def _takes_a_socket(connection: type): ...
def _generates():
    yield


def _positional(a: int, /): ...
def _unknown_name(a: "Missing"): ...  # noqa: F821
def _field_default(a: int = pydantic.Field(1)): ...


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (_takes_a_socket, "'connection': type has no JSON form"),
        (_generates, "generator"),
        (_positional, "positional-only"),
        (_unknown_name, "'Missing' is not defined"),
        (_field_default, "Annotated"),
        (tool(_positional, schema={"type": "array"}), '"type": "object"'),
        (tool(_positional, schema={"properties": {"a": {"type": "int"}}}), "schema is not valid"),
        (tool(_positional, schema={"$ref": "file:///no/such/schema.json"}), "schema is not valid"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused_when_its_node_is_made(function, cause):
    with pytest.raises(TypeError, match=r"\(\) cannot be a tool") as caught:
        Node("o://n", tools=[function])
    assert cause in str(caught.value)


async def test_a_json_schema_takes_the_place_of_hints(host):
    schema = {"properties": {"city": {"type": "string", "minLength": 2}}, "required": ["city"]}
    await host.start(Node("o://n", tools=[tool(lambda city: city, name="weather", schema=schema)]))

    assert await host.use("o://n", "weather", {"city": "Oslo"}) == "Oslo"
    for params, code in (
        ({}, "MISSING"),
        ({"city": "O"}, "INVALID"),
        ({"city": "Oslo", "x": 1}, "INVALID"),
    ):
        with pytest.raises(OlaneError) as caught:
            await host.use("o://n", "weather", params)
        assert caught.value.code == ErrorCode[f"{code}_PARAMETERS"]


async def test_wrapping_a_tool_keeps_its_flags_and_hides_what_a_partial_fixed(host):
    @tool(requires_approval=True)
    def pay(cents: int, tenant: str):
        return [cents, tenant]

    @functools.wraps(pay)
    def logged(**given):
        return pay(**given)

    await host.start(
        Node("o://n", tools=[functools.partial(pay, tenant="acme"), tool(logged, name="logged")])
    )
    methods = (await host.use("o://n", "handshake"))["methods"]

    assert methods["pay"]["requiresApproval"] is methods["logged"]["requiresApproval"] is True
    assert await host.use("o://n", "pay", {"cents": 1}) == pay(1, "acme")
    with pytest.raises(OlaneError, match="'tenant' is not expected"):
        await host.use("o://n", "pay", {"cents": 1, "tenant": "other"})


class Secretive(pydantic.BaseModel):
    password: pydantic.SecretStr
    ratio: float


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Box(Point(1)), '{"corner":{"x":1,"tags":[]}}'),
        (Pair(1), '{"left":1,"right":""}'),
        ({Colour.RED: Path("a"), DAY: None, None: 1.5}, '{"red":"a","2027-01-02":null,"null":1.5}'),
        ({"b": 1, "a": 2}, '{"b":1,"a":2}'),
        ({"b", "a"}, '["a","b"]'),
        ([float("inf"), float("-inf")], '["Infinity","-Infinity"]'),
        (
            Secretive(password="hunter2", ratio=float("nan")),
            '{"password":"**********","ratio":"NaN"}',
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_results_have_one_documented_json_form(value, text):
    assert to_json(value) == text


def test_keys_that_would_merge_are_refused():
    with pytest.raises(ValueError, match="same as text"):
        to_json({1: "a", "1": "b"})


def test_nesting_is_allowed_up_to_the_limit_in_both_directions():
    limit = Limits().nesting
    deepest = "[" * limit + "]" * limit
    assert to_json(from_json(deepest, limit), limit) == deepest
    for depth in (limit + 1, 100_000):
        with pytest.raises(ValueError, match=r"Limits\.nesting"):
            from_json("[" * depth + "]" * depth, limit)


@pytest.mark.parametrize("text", ["NaN", "[Infinity]", "1e999"])
def test_what_is_not_a_json_number_is_refused(text):
    with pytest.raises(ValueError, match=r"malformed|out of range"):
        from_json(text)


_scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)
_json = st.recursive(
    _scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=10
)


@given(_json)
def test_any_json_value_survives_the_round_trip_and_never_crashes_a_check(value):
    assert from_json(to_json(value)) == value
    try:
        Schema.of(Box | list[Dog] | dict[int, Row]).parse(value, "f")
    except OlaneError as error:
        assert error.message.startswith("f(): ")  # noqa: PT017


def test_a_schema_grows_with_the_classes_and_not_with_the_ways_to_reach_them():
    hint = int
    for level in range(16):
        hint = dataclasses.make_dataclass(f"Level{level}", [("left", hint), ("right", hint)])
    assert len(Schema.of(hint).text) < 30_000
