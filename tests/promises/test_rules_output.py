"""After a restart the validators of a lane's output class run, or the lane stays as it is."""

from dataclasses import dataclass
from typing import Annotated

import attrs
import msgspec
import pydantic
import pytest
from rules_support import ASK, Shop, Watched, refusal, running, say_yes

from helpers import until

DROP = "DROP TABLE t"
SELECT = "SELECT 1"


def only_reads(sql):
    if not sql.startswith("SELECT"):
        raise ValueError("only SELECT is allowed")
    return sql


class FieldChecked(pydantic.BaseModel):
    sql: str

    @pydantic.field_validator("sql")
    @classmethod
    def check(cls, sql):
        return only_reads(sql)


class ModelChecked(pydantic.BaseModel):
    sql: str

    @pydantic.model_validator(mode="after")
    def check(self):
        only_reads(self.sql)
        return self


class AnnotationChecked(pydantic.BaseModel):
    sql: Annotated[str, pydantic.AfterValidator(only_reads)]


@dataclass
class Query:
    sql: str

    def __post_init__(self):
        only_reads(self.sql)


@attrs.define
class AttrsChecked:
    sql: str = attrs.field(validator=lambda _self, _field, sql: only_reads(sql))


class StructChecked(msgspec.Struct):
    sql: str

    def __post_init__(self):
        only_reads(self.sql)


@dataclass
class Report:
    queries: list[Query]


@dataclass
class Unchecked:
    sql: str


def answering(*answers):
    return [[("final_answer", answer)] for answer in answers]


@pytest.fixture
def model():
    drop_then_select = answering({"sql": DROP}, {"sql": SELECT})
    return Watched(
        job=[ASK, *drop_then_select],
        again=drop_then_select,
        safe=answering({"sql": SELECT}),
        nested=[ASK, *answering({"queries": [{"sql": DROP}]}, {"queries": [{"sql": SELECT}]})],
    )


async def leave_an_answered_lane(model, output, intent="job"):
    async with running(Shop().node(), model=model) as host:
        await host.lanes.run(intent, "o://shop", id="job", output=output)
    await say_yes("job")


async def stored_result(host, lane_id):
    return (await host.lanes.replay(lane_id)).as_json()["result"]


@pytest.mark.parametrize(
    "output", [FieldChecked, ModelChecked, AnnotationChecked, Query, AttrsChecked, StructChecked]
)
async def test_a_lane_goes_on_only_with_the_class_whose_validators_refuse_an_answer(model, output):
    await leave_an_answered_lane(model, output)

    async with running(Shop().node(), model=model) as host:
        message = await refusal(host.lanes.resume("job"))
        assert await stored_result(host, "job") is None
        assert "output class is missing" in message

        lane = await host.lanes.resume("job", output=output)
    assert lane.result == output(sql=SELECT)
    assert "only SELECT is allowed" in model.last.text


async def test_a_validator_deep_inside_the_output_counts_too(model):
    await leave_an_answered_lane(model, Report, "nested")

    async with running(Shop().node(), model=model) as host:
        await refusal(host.lanes.resume("job"))
        assert await stored_result(host, "job") is None
        lane = await host.lanes.resume("job", output=Report)
    assert lane.result == Report([Query(SELECT)])


async def test_a_class_with_the_same_fields_and_no_validators_does_not_stand_in(model):
    await leave_an_answered_lane(model, Query)

    async with running(Shop().node(), model=model) as host:
        message = await refusal(host.lanes.resume("job", output=Unchecked))
        assert await stored_result(host, "job") is None
    assert "Query.__post_init__" in message


async def test_a_host_does_not_adopt_a_queued_lane_whose_class_it_lacks(model, caplog):
    async with running(Shop().node(), model=model) as host:
        await host.lanes.enqueue("again", "o://shop", id="job", output=Query)

    async with running(Shop().node(), model=model, adopt=True) as host:
        await until(lambda: model.requests or "output class" in caplog.text)
        assert model.requests == []
        assert "output=" in (await host.lanes.info("job")).blocked


async def test_a_follow_up_after_a_restart_does_not_skip_the_validators(model):
    async with running(Shop().node(), model=model) as host:
        await host.lanes.run("safe", "o://shop", id="first", output=Query)

    async with running(Shop().node(), model=model) as host:
        lane = await host.lanes.load("first")
        message = await refusal(lane.follow_up("again"))
        assert [request.intent for request in model.requests] == ["safe"]
        assert "output class is missing" in message

        lane = await host.lanes.load("first", output=Query)
        later = await lane.follow_up("again")
    assert later.result == Query(SELECT)


async def test_a_class_without_validators_is_not_needed_after_a_restart(model):
    await leave_an_answered_lane(model, Unchecked)

    async with running(Shop().node(), model=model) as host:
        lane = await host.lanes.resume("job")
    assert lane.result == {"sql": DROP}
