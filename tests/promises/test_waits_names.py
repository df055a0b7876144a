"""A wait's names mean one wait in a whole family, and a bare answer only one that was shown."""

import pytest
from calls_support import (
    agree_to_all,
    asking,
    calling,
    delegate,
    only_wait,
    open_waits,
    refunding,
    stalling,
)
from calls_support import site as site

from helpers import by_intent
from olane import ErrorCode, LaneNode, OlaneError
from olane.plugins.retention import delete
from olane.plugins.transports.zeromq.leader import Leader

REFUND = calling("refund", cents=5)
TWO_REFUNDS = [REFUND, calling("refund", cents=7), "Done."]


def side_by_side(*names, **step):
    return calling(
        "multiple_step", steps=[{"id": name, "intent": "leaf", **step} for name in names]
    )


async def test_equal_calls_all_over_a_family_have_names_of_their_own(site):
    refunds = []
    model = by_intent(
        root=[[*REFUND, *calling("delegate", intents=["leaf", "branch"])]],
        branch=[calling("delegate", intents=["leaf", "leaf"]), REFUND],
        leaf=[REFUND],
    )
    async with site.host(tools=[refunding(refunds), delegate], model=model) as host:
        lane = await host.lanes.run("root", "o://shop")
        waits = await agree_to_all(lane)
    assert [wait.call for wait in waits] == [
        "1.1",
        "1.2.1/1.1",
        "1.2.2/1.1.1/1.1",
        "1.2.2/1.1.2/1.1",
        "1.2.2/2.1",
    ]
    assert len({wait.id for wait in waits}) == 5
    assert refunds == [5] * 5


@pytest.mark.parametrize("asked", ["parent", "sub-lane"])
@pytest.mark.parametrize("name", ["call", "id"])
async def test_a_name_picks_one_of_two_equal_waits_also_after_a_restart(site, name, asked):
    refunds = []
    options = {
        "tools": [refunding(refunds)],
        "model": by_intent(root=[side_by_side("a", "b")], leaf=[REFUND]),
    }
    async with site.host(**options) as host:
        lane = await host.lanes.run("root", "o://shop", offer=["multiple_step"])
        by_name = {wait.call: (owner.id, wait) for owner, wait in await lane.open_waits()}
    assert by_name.keys() == {"1.1.[a]/1.1", "1.1.[b]/1.1"}
    owner_id, second = by_name["1.1.[b]/1.1"]
    async with site.host(**options) as host:
        handle = await host.lanes.load(lane.id if asked == "parent" else owner_id)
        await handle.approve(getattr(second, name))
        lane = await host.lanes.resume(lane.id)
        assert await only_wait(lane) == by_name["1.1.[a]/1.1"][1]
    assert refunds == [5]


async def test_a_key_that_two_sub_lanes_have_is_refused_with_their_full_names(site):
    model = by_intent(root=[side_by_side("a", "b")], leaf=[REFUND])
    async with site.host(tools=[refunding([])], model=model) as host:
        lane = await host.lanes.run("root", "o://shop", offer=["multiple_step"])
        with pytest.raises(OlaneError, match="Name one of") as refused:
            await lane.approve("1.1")
        assert "1.1.[a]/1.1" in refused.value.message
        assert "1.1.[b]/1.1" in refused.value.message
        assert len(await open_waits(lane)) == 2


async def test_a_short_key_that_is_sent_again_does_not_reach_the_next_sub_lane(site):
    refunds = []
    model = by_intent(root=[calling("delegate", intents=["leaf", "leaf"])], leaf=[REFUND])
    async with site.host(tools=[refunding(refunds), delegate], model=model) as host:
        lane = await host.lanes.run("root", "o://shop")
        await lane.approve("1.1")
        await lane.wait()
        with pytest.raises(OlaneError, match="Name one of"):
            await lane.approve("1.1")
    assert refunds == [5]


async def test_the_waits_of_sub_lanes_on_another_host_have_names_of_their_own(site, monkeypatch):
    monkeypatch.setattr("olane.plugins.transports.zeromq.leader._SETTLING_SECONDS", 0)
    refunds = []
    model = by_intent(root=[side_by_side("a", "b", node="o://depot")], leaf=[REFUND])
    options = {"model": model, "transport": "ipc"}
    async with (
        Leader(),
        site.host(tools=[], **options) as here,
        site.host(**options, adopt=True) as there,
    ):
        await there.start(LaneNode("o://depot", tools=[refunding(refunds)]))
        lane = await here.lanes.run(
            "root", "o://shop", reach=["o://depot"], offer=["multiple_step"]
        )
        waits = await agree_to_all(lane)
        assert lane.result == "Done."
    assert sorted(wait.call for wait in waits) == ["1.1.[a]/1.1", "1.1.[b]/1.1"]
    assert refunds == [5, 5]


async def test_each_wait_of_one_call_has_a_name_of_its_own(site):
    async with site.host([calling("stall"), "Done."], [stalling([])]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        names = []
        for _ in range(3):
            names.append((await lane.resolve(retry=True)).call)
            await lane.wait()
    assert names == ["1.1", "1.1~2", "1.1~3"]


async def test_the_id_of_a_deleted_lanes_wait_does_not_fit_a_new_lane_of_the_same_id(site):
    async with site.host(TWO_REFUNDS, [refunding([])]) as host:
        old = await host.lanes.run("Go.", "o://shop", id="job")
        stale = await only_wait(old)
        await old.cancel()
        await delete(host, "job")
        new = await host.lanes.run("Go.", "o://shop", id="job")
        with pytest.raises(OlaneError, match="no call"):
            await new.approve(stale.id)
        assert len(new.waiting_on) == 1


async def test_a_late_repeat_of_an_answer_does_nothing_and_a_late_other_answer_raises(site):
    refunds = []
    async with site.host(TWO_REFUNDS, [refunding(refunds)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        first, _ = await agree_to_all(lane)
        late = await host.lanes.load(lane.id)
        assert await late.approve(first.call) == first
        with pytest.raises(OlaneError, match="already has another answer"):
            await late.deny(first.call)
    assert refunds == [5, 7]


async def at_its_second_wait(host):
    """The lane's id, and no handle that has shown that wait."""
    lane = await host.lanes.run("Go.", "o://shop")
    await lane.approve()
    await lane.wait()
    return lane.id


async def test_a_bare_answer_on_a_fresh_handle_fits_only_a_lanes_first_wait(site):
    refunds = []
    async with site.host(TWO_REFUNDS, [refunding(refunds)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        assert (await (await host.lanes.load(lane.id)).approve()).call == "1.1"
        await lane.wait()
        with pytest.raises(OlaneError, match=r"Call 2\.1 waits: refund\(\)") as refused:
            await (await host.lanes.load(lane.id)).approve()
    assert refused.value.code is ErrorCode.MISSING_PARAMETERS
    assert refunds == [5]


@pytest.mark.parametrize("shown_by", ["waiting_on", "open_waits"])
async def test_a_bare_answer_fits_a_later_wait_once_the_handle_has_shown_it(site, shown_by):
    async with site.host(TWO_REFUNDS, [refunding([])]) as host:
        lane = await host.lanes.load(await at_its_second_wait(host))
        (shown,) = lane.waiting_on if shown_by == "waiting_on" else await open_waits(lane)
        assert await lane.approve() == shown
        assert (await lane.wait()).result == "Done."


async def test_what_one_handle_has_shown_does_not_count_for_another(site):
    async with site.host(TWO_REFUNDS, [refunding([])]) as host:
        lane_id = await at_its_second_wait(host)
        assert (await host.lanes.load(lane_id)).waiting_on
        with pytest.raises(OlaneError, match="must name its call"):
            await (await (await host.lanes.load(lane_id)).wait()).approve()


async def test_a_bare_answer_does_not_fit_the_wait_after_the_one_that_was_shown(site):
    refunds = []
    async with site.host(TWO_REFUNDS, [refunding(refunds)]) as host:
        slow = await host.lanes.run("Go.", "o://shop")
        assert slow.waiting_on[0].arguments == '{"cents":5}'
        quick = await host.lanes.load(slow.id)
        await quick.approve()
        await quick.wait()
        with pytest.raises(OlaneError, match="must name its call"):
            await slow.approve()
    assert refunds == [5]


async def test_the_caller_who_runs_a_lane_can_answer_each_wait_in_turn_without_names(site):
    effects = []
    turns = [calling("ask", question="Which?"), *TWO_REFUNDS]
    async with site.host(turns, [asking(effects), refunding(effects)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.answer("A17")
        await (await lane.wait()).deny()
        await (await lane.wait()).approve()
        assert (await lane.wait()).result == "Done."
    assert effects == [("Which?", "A17"), 7]


async def test_a_bare_answer_is_refused_for_two_waits_even_when_one_is_answered(site):
    turns = [[*REFUND, *calling("refund", cents=7)], "Done."]
    async with site.host(turns, [refunding([])]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.approve("1.1")
        with pytest.raises(OlaneError, match=r"Name one of: 1\.1, 1\.2"):
            await lane.approve()
        assert [wait.call for wait in lane.waiting_on] == ["1.2"]


async def test_an_answer_of_the_wrong_type_is_refused_and_runs_nothing(play):
    stalls = []
    lane = await play([calling("stall"), "Done."], [stalling(stalls)])
    (wait,) = lane.waiting_on
    with pytest.raises(OlaneError, match="retry must be True or False"):
        await lane.resolve(retry="false")
    with pytest.raises(OlaneError, match=r"by wait\.call or wait\.id"):
        await lane.resolve(wait, retry=True)
    assert ((await lane.wait()).waiting_on, stalls) == ([wait], ["stall"])
