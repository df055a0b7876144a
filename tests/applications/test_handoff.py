from dataclasses import dataclass

import pytest
from applications_support import PNG, Bank, Parrot, running, said

from olane import File, LaneFailedError, LaneNode, Middleware, OlaneError
from olane.testing import ScriptedModel

TO_BILLING = [("handoff", {"to": "o://billing"})]


def team(triage, billing, bank):
    return (
        LaneNode("o://triage", model=triage, reach=["o://billing/intent"], offer=["handoff"]),
        LaneNode("o://billing", model=billing, tools=bank.tools, description="Refunds."),
    )


async def test_a_handoff_costs_no_extra_model_call_and_streams_the_answer(store_url):
    triage = Parrot("triage", money=[TO_BILLING])
    billing = Parrot("billing")
    async with running(store_url, *team(triage, billing, Bank())) as host:
        await host.lanes.run("hello", "o://triage", thread="t", files=[File(PNG, "a.png")])
        lane = await host.lanes.submit("money", "o://triage", thread="t")
        typed = [event.data.text async for event in lane if event.type == "delta"]
        assert "".join(typed) == lane.result == "billing: money"
        assert (len(triage.requests), len(billing.requests)) == (2, 1)
        assert billing.seen == ["hello", "triage: hello", "money"]
        assert billing.requests[0][0].files[0].name == "a.png"
        assert [spec.name for spec in lane.state.setup.tools] == ["handoff", "read_result"]
        assert "o://billing: Refunds." in triage.systems[0]
        last = (await host.lanes.messages("t"))[-1]
        assert (last["content"], last["node"]) == ("billing: money", "o://billing")


async def test_later_turns_see_what_the_specialist_did_through_an_approval_and_a_restart(store_url):
    bank = Bank()
    triage = Parrot("triage", money=[TO_BILLING])
    billing = Parrot("billing", money=[[("refund", {"cents": 5})]])
    async with running(store_url, *team(triage, billing, bank)) as host:
        lane = await host.lanes.run("money", "o://triage", thread="t")
    async with running(store_url, *team(triage, billing, bank)) as host:
        await (await host.lanes.load(lane.id)).approve()
        assert (await host.lanes.resume(lane.id)).result == "billing: money"
        await host.lanes.run("thanks", "o://triage", thread="t")
        assert triage.seen[3:] == ["refund", "refunded 5", "billing: money", "thanks"]
        assert (await said(host, "t"))[-3:] == ["billing: money", "thanks", "triage: thanks"]
    assert bank.paid == [5]


async def test_writing_past_the_specialists_approval_ends_it(store_url):
    bank = Bank()
    triage = Parrot("triage", money=[TO_BILLING])
    billing = Parrot("billing", money=[[("refund", {"cents": 5})]])
    async with running(store_url, *team(triage, billing, bank)) as host:
        await host.lanes.run("money", "o://triage", thread="t")
        await host.lanes.run("stop", "o://triage", thread="t")
        statuses = [info.status for info in await host.lanes.list()]
    assert (statuses, bank.paid) == (["completed", "cancelled", "cancelled"], [])
    assert "did not run" in triage.seen[-2]


async def test_a_node_that_is_out_of_reach_is_an_error_to_the_model(store_url):
    triage = Parrot("triage", money=[[("handoff", {"to": "o://bank"})]])
    async with running(store_url, *team(triage, Parrot(), Bank())) as host:
        assert (await host.lanes.run("money", "o://triage")).result == "triage: money"
    assert "cannot go to" in triage.seen[-1]


async def test_the_requests_output_type_and_middleware_go_with_it(store_url):
    @dataclass
    class Total:
        cents: int

    class NotBilling(Middleware):
        async def model(self, request, proceed):
            if request.lane.info.node == "o://billing":
                raise OlaneError("Not today.")
            return await proceed(request)

    billing = ScriptedModel([[("final_answer", {"cents": 5})]])
    async with running(store_url, *team(Parrot(money=[TO_BILLING]), billing, Bank())) as host:
        assert (await host.lanes.run("money", "o://triage", output=Total)).result == Total(5)
        with pytest.raises(LaneFailedError, match="Not today"):
            await host.lanes.run("money", "o://triage", middleware=[NotBilling()])


async def test_a_fork_goes_back_to_the_specialist_and_repeats_none_of_its_calls(store_url):
    bank = Bank()
    triage = Parrot("triage", money=[TO_BILLING])
    billing = Parrot("billing", money=[[("pay", {"cents": 5})]])
    other = Parrot("other")
    async with running(store_url, *team(triage, billing, bank)) as host:
        lane = await host.lanes.run("money", "o://triage", thread="t")
        again = await lane.fork(thread="t")
        assert (again.result, len(triage.requests)) == ("billing: money", 1)
        assert (await again.fork(thread="t", model=other)).result == "other: money"
        assert (other.seen[-1], bank.paid) == ("paid 5", [5])
        assert "billing: money" not in str(await host.lanes.messages("t"))
        await host.lanes.run("thanks", "o://triage", thread="t")
        assert triage.seen[3:] == ["pay", "paid 5", "other: money", "thanks"]


async def test_the_cycles_given_to_a_fork_reach_the_specialist_that_ran_out_of_them(store_url):
    bank = Bank()
    triage, _ = team(Parrot(money=[TO_BILLING]), None, bank)
    model = Parrot("billing", money=[[("pay", {"cents": cents})] for cents in range(5)])
    billing = LaneNode("o://billing", model=model, tools=bank.tools, max_cycles=2)
    async with running(store_url, triage, billing) as host:
        with pytest.raises(LaneFailedError, match="max_cycles") as failed:
            await host.lanes.run("money", "o://triage")
        assert (await failed.value.lane.fork(max_cycles=50)).result == "billing: money"
    assert bank.paid == sorted(set(bank.paid))
