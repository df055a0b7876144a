"""Knowing a lane's id or CID is not permission to read it. And the node `o://lane`."""

from datetime import timedelta

import pytest

from olane import Call, ErrorCode, OlaneError, tool
from olane.plugins.archive import export_lane, import_lanes, verify
from olane.plugins.rerun import rerun
from olane.plugins.retention import delete, prune

MINE, THEIRS = {"tenant": 1, "user": 2}, {"tenant": 2}


@pytest.fixture
def use_in_scope(play):
    async def use(scope, method, reach=("o://lane",), **params):
        @tool
        async def relay(call: Call) -> object:
            try:
                return await call.use("o://lane", method, params)
            except OlaneError as error:
                return error.code.name

        lane = await play([[("relay", {})], "Done."], [relay], scope=scope, reach=reach)
        return lane.state.calls["1.1"].as_json()["result"]

    return use


@pytest.mark.parametrize("scope", [THEIRS, None, {"tenant": "1", "user": 2}])
async def test_a_lane_of_another_scope_looks_like_no_lane(host, play, tmp_path, scope):
    lane, lanes, path = await play(["Secret."], scope=MINE), host.lanes, tmp_path / "lane.car"
    for ref in (lane.id, lane.cid):
        for attempt in (
            lanes.load(ref, scope=scope),
            lanes.info(ref, scope=scope),
            lanes.replay(ref, scope=scope),
            lanes.resume(ref, scope=scope),
            verify(host, ref, scope=scope),
            export_lane(host, ref, path, scope=scope),
            rerun(host, ref, scope=scope),
            delete(host, ref, scope=scope),
        ):
            with pytest.raises(OlaneError, match=f"^No lane '{ref}'.$"):
                await attempt
    assert await lanes.list(scope=scope) == await prune(host, timedelta(0), scope=scope) == []
    await export_lane(host, lane.id, path, scope={"user": 2, "tenant": 1})
    with pytest.raises(OlaneError, match="another scope"):
        await import_lanes(host, path, scope=scope)


async def test_the_application_keeps_values_and_reads_any_lane(host, play):
    lane, value = (
        await play(["Done."], intent="Say done.", scope=MINE),
        {"b": [None, 2**70], "a": "é"},
    )

    def use(method, **params):
        return host.use("o://lane", method, params)

    assert await use("ping") == {"message": "pong"}
    for key, each in (("note", "old"), ("note", value), ("nothing", None)):
        await use("put", key=key, value=each)
    assert [await use("get", key=key) for key in ("note", "nothing")] == [value, None]
    found = await use("get", key=lane.cid)
    assert (found["result"], found["config"]["intent"]) == ("Done.", "Say done.")
    assert [await use("has", key=key) for key in ("nothing", lane.id, "no")] == [True, True, False]
    assert await use("list") == ["note", "nothing", lane.cid]
    assert await use("list", prefix="bafy") == [lane.cid]
    assert await use("list", prefix="note") == ["note"]
    usage = await use("usage")
    assert (usage["lanes"], usage["values"], usage["bytes"] > 500) == (1, 2, True)
    with pytest.raises(OlaneError, match="Nothing is stored") as missing:
        await use("get", key="no")
    assert missing.value.code is ErrorCode.NOT_FOUND
    for key in (lane.cid, lane.id):
        with pytest.raises(OlaneError, match="cannot be overwritten"):
            await use("put", key=key, value=1)
    for key in ("", "a\nb", "k" * 1025):
        with pytest.raises(OlaneError, match="A key must be"):
            await use("put", key=key, value=1)


async def test_a_lane_sees_only_its_own_scope_at_o_lane(play, use_in_scope):
    lane = await play(["Secret."], scope=MINE)
    await use_in_scope(MINE, "put", key="note", value="mine")
    assert await use_in_scope(MINE, "get", key="note") == "mine"
    assert (await use_in_scope(MINE, "get", key=lane.cid))["result"] == "Secret."
    assert await use_in_scope(THEIRS, "usage") == {"lanes": 1, "values": 0}
    for scope in (THEIRS, None):
        assert not {"note", lane.cid} & set(await use_in_scope(scope, "list"))
        for key in ("note", lane.cid, lane.id):
            assert await use_in_scope(scope, "get", key=key) == "NOT_FOUND"
            assert await use_in_scope(scope, "has", key=key) is False


async def test_o_lane_is_out_of_reach_unless_it_is_given(use_in_scope):
    assert await use_in_scope(MINE, "list", reach=None) == "NOT_AUTHORIZED"
