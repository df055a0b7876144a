import pytest
from applications_support import Bank, Parrot, running

from olane import Call, LaneFailedError, LaneNode, OlaneError, tool, workflow
from olane.testing import ScriptedModel

TWO_PAYMENTS = [[("pay", {"cents": 1})], [("pay", {"cents": 2})]]


def shop(model, *tools):
    return LaneNode("o://shop", tools=tools, model=model)


async def test_a_fork_from_a_step_has_other_rules_and_is_told_of_later_effects(store_url):
    bank = Bank()
    other = Parrot("other")
    async with running(store_url, shop(Parrot(go=TWO_PAYMENTS), bank.pay)) as host:
        lane = await host.lanes.run("go", "o://shop")
        fork = await lane.fork(step=2, model=other, instructions="Be brief.")
        assert other.seen[:3] == ["go", "pay", "paid 1"]
        assert 'pay {"cents":2}' in other.seen[3]
        assert "Be brief." in other.systems[-1]
        assert (fork.status, lane.result, bank.paid) == ("completed", "parrot: go", [1, 2])
        with pytest.raises(OlaneError, match="continues"):
            await host.lanes.erase([lane.id])


async def test_a_fork_is_the_way_on_from_a_lane_that_ran_out_of_cycles(store_url):
    bank = Bank()
    async with running(store_url, shop(Parrot(go=TWO_PAYMENTS), bank.pay)) as host:
        with pytest.raises(LaneFailedError) as failed:
            await host.lanes.run("go", "o://shop", max_cycles=3)
    async with running(store_url, shop(Parrot(go=TWO_PAYMENTS), bank.pay)) as host:
        lane = await host.lanes.load(failed.value.lane.id)
        fork = await lane.fork(max_cycles=10, id="again")
        assert (fork.result, bank.paid) == ("parrot: go", [1, 2])
        assert await lane.fork(max_cycles=10, id="again") == fork


async def test_an_approval_does_not_go_with_a_fork(store_url):
    bank = Bank()
    async with running(
        store_url, shop(Parrot(go=[[("refund", {"cents": 5})]]), bank.refund)
    ) as host:
        lane = await host.lanes.run("go", "o://shop")
        fork = await lane.fork()
        await lane.approve()
        await lane.wait()
        assert (fork.status, bank.paid) == ("waiting", [5])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"step": 9}, "no step 9"), ({"step": 0}, "count from 1"), ({"context": "x"}, "follow_up")],
)
async def test_a_bad_fork_says_why(store_url, options, message):
    async with running(store_url, shop(Parrot())) as host:
        lane = await host.lanes.run("go", "o://shop")
        with pytest.raises(OlaneError, match=message):
            await lane.fork(**options)


async def test_a_fork_of_a_failed_workflow_makes_only_the_calls_that_are_left(store_url):
    bank = Bank()
    keys = []

    @tool(idempotent=True)
    async def ship(call: Call) -> str:
        keys.append(call.idempotency_key)
        if len(keys) == 1:
            raise OlaneError("The depot is shut.")
        return "shipped"

    @workflow
    async def fulfil(call: Call) -> list[str]:
        label = await call.spawn("Write a label.")
        return [label.result, await call.tool(bank.pay, cents=9), await call.tool(ship)]

    async with running(
        store_url, shop(ScriptedModel(["A label."]), bank.pay, ship, fulfil)
    ) as host:
        with pytest.raises(LaneFailedError, match="shut") as failed:
            await host.lanes.run_workflow("o://shop", "fulfil")
        fork = await failed.value.lane.fork()
        assert fork.result == ["A label.", "paid 9", "shipped"]
        assert (bank.paid, len(set(keys)), len(await host.lanes.list())) == ([9], 1, 3)


async def test_a_fork_of_a_workflow_carries_its_failed_sub_lane_on(store_url):
    bank = Bank()

    @workflow
    async def delegate(call: Call) -> str:
        return (await call.spawn("go", context="For A17.")).result

    broken = Parrot(go=[TWO_PAYMENTS[0], ValueError("The model broke.")])
    async with running(store_url, shop(broken, bank.pay, delegate)) as host:
        with pytest.raises(LaneFailedError, match="broke") as failed:
            await host.lanes.run_workflow("o://shop", "delegate")
    async with running(store_url, shop(Parrot(go=TWO_PAYMENTS), bank.pay, delegate)) as host:
        fork = await (await host.lanes.load(failed.value.lane.id)).fork()
        assert (fork.result, bank.paid) == ("parrot: go", [1, 2])


async def test_an_edited_message_takes_the_place_of_a_turn_even_the_first(store_url):
    model = Parrot()
    async with running(store_url, shop(model)) as host:

        async def say(text, **options):
            return await host.lanes.run(text, "o://shop", thread="t", scope="ours", **options)

        first = await say("one", chat_history=[{"role": "user", "content": "before"}])
        second = await say("two")
        regenerated = await second.fork(thread="t")
        await say("three")
        await say("deux", replaces=regenerated.id)
        assert model.seen == ["before", "one", "parrot: one", "deux"]
        await say("un", replaces=first.id)
        await say("more")
        assert model.seen == ["before", "un", "parrot: un", "more"]
        messages = await host.lanes.messages("t", scope="ours")
        assert [each["content"] for each in messages] == [*model.seen, "parrot: more"]

        with pytest.raises(OlaneError, match="No lane"):
            await host.lanes.run("x", "o://shop", scope="theirs", replaces=first.id)
        with pytest.raises(OlaneError, match="cannot go with previous"):
            await say("x", replaces=first.id, previous=first)


@pytest.mark.parametrize("node", ["o://shop", "o://helper"])
async def test_the_model_and_cycles_of_a_workflows_fork_reach_its_failed_sub_lane(store_url, node):
    bank = Bank()

    @workflow
    async def delegate(call: Call) -> str:
        return (await call.spawn("go", node)).result

    def nodes():
        shop = LaneNode("o://shop", tools=[bank.pay, delegate], reach=["o://helper/intent"])
        return shop, LaneNode("o://helper", tools=[bank.pay], max_cycles=2)

    async with running(store_url, *nodes(), model=Parrot(go=[ValueError("Retired.")])) as host:
        with pytest.raises(LaneFailedError, match="Retired") as failed:
            await host.lanes.run_workflow("o://shop", "delegate")
    async with running(store_url, *nodes(), model=Parrot("unused")) as host:
        lane = await host.lanes.load(failed.value.lane.id)
        fork = await lane.fork(model=Parrot("good", go=TWO_PAYMENTS), max_cycles=10)
        assert (fork.result, bank.paid) == ("good: go", [1, 2])
