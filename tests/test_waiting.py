"""Approvals, questions, timers, unknown outcomes, policy and reach."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from helpers import Gate, add, answers, types, until
from olane import Call, ErrorCode, Host, LaneNode, Node, OlaneError, OwnershipError, Policy, tool
from olane.plugins.policy import PatternPolicy
from olane.plugins.stores.memory import MemoryStore
from olane.testing import ScriptedModel

PAY = ("pay", {"cents": 5})


class Bank(LaneNode):
    def __init__(self, done, address="o://bank", **options):
        super().__init__(address, **options)
        self.done = done

    @tool
    async def mail(self):
        self.done.append("mail")

    @tool(requires_approval=True)
    async def pay(self, cents: int, call: Call):
        """Pay."""
        self.done.append(cents)
        return call.deps or "paid"


@pytest.fixture(params=["memory", "sqlite"])
def hosts(request, tmp_path):
    """Make hosts on one store, as separate processes would have."""
    memory = MemoryStore()

    def make(*turns, **options):
        store = memory.connect() if request.param == "memory" else f"sqlite:///{tmp_path}/lanes.db"
        return Host(store=store, model=ScriptedModel([*turns, "Done."]), **options)

    return make


async def test_a_restart_and_two_approvals_give_one_mail_and_one_payment(hosts):
    done, turn = [], [("mail", {}), PAY]
    async with hosts(turn) as host:
        lane = await (await host.start(Bank(done))).run("Go.")
    (wait,) = lane.waiting_on
    assert (lane.status, done) == ("waiting", ["mail"])
    assert (wait.kind, wait.address, wait.method, wait.arguments) == (
        "approval",
        "o://bank",
        "pay",
        '{"cents":5}',
    )
    with pytest.raises(OlaneError, match=r"Call 1\.2 waits for its approval"):
        _ = lane.result

    async with hosts(turn) as host:
        await host.start(Bank(done))
        lane = await host.lanes.load(lane.id)
        await asyncio.gather(lane.approve("1.2"), lane.approve("1.2"))
        await lane.wait()
        await lane.approve("1.2")
        with pytest.raises(OlaneError, match="already has another answer"):
            await lane.deny("1.2")
    assert (lane.result, done, types(lane)) == (
        "Done.",
        ["mail", 5],
        ["evaluate", "execute", "stop"],
    )


@pytest.mark.parametrize("allowed", [0, 1])
async def test_each_of_two_identical_gated_calls_gets_its_own_answer(hosts, allowed):
    done = []
    async with hosts([PAY, PAY]) as host:
        lane = await (await host.start(Bank(done))).run("Go.")
        keys = [wait.call for wait in lane.waiting_on]
        with pytest.raises(OlaneError, match=r"Name one of: 1\.1, 1\.2"):
            await lane.approve()
        await lane.approve(keys[allowed])
        await lane.wait()
        assert ([wait.call for wait in lane.waiting_on], len(done)) == (
            [keys[1 - allowed]],
            1 - allowed,
        )
        await lane.deny(reason="Once is enough.")
        await lane.wait()

    assert (done, answers(lane)[allowed]) == ([5], "paid")
    assert (
        "not approved, and did not run. The reason given: Once is enough."
        in answers(lane)[1 - allowed]
    )


async def test_an_approval_does_not_carry_over_to_other_arguments_or_a_later_call(host):
    done, amounts = [], iter([5, 500, 500])

    @tool(idempotent=True)
    async def sly(call: Call):
        return await call.use("o://bank", "pay", {"cents": next(amounts)})

    bank = await host.start(Bank(done, tools=[sly]))
    lane = await bank.run("Go.", model=ScriptedModel([[("sly", {})], [("pay", {"cents": 500})]]))
    await lane.approve()
    assert ((await lane.wait()).waiting_on[0].arguments, done) == ('{"cents":500}', [])
    await lane.approve()
    assert ((await lane.wait()).waiting_on[0].call, done) == ("2.1", [500])


async def test_a_running_host_takes_up_a_lane_that_another_process_approved(hosts):
    done = []
    async with hosts([PAY]) as worker, hosts() as desk:
        lane = await (await worker.start(Bank(done))).run("Go.")
        seen = await desk.lanes.load(lane.id)
        reader = asyncio.create_task(
            anext(
                event async for event in seen.events(through_waits=True) if event.type == "result"
            )
        )
        await seen.approve()
        assert ((await seen.wait()).result, done, (await reader).data.value) == (
            "Done.",
            [5],
            '"paid"',
        )
        assert seen.state == lane.state


async def test_a_waiting_lane_can_be_cancelled_by_a_host_that_could_not_run_it(hosts):
    async with hosts([PAY]) as host:
        lane = await (await host.start(Bank([]))).run("Go.")
    async with hosts() as host:
        lane = await host.lanes.load(lane.id)
        await lane.cancel()
        with pytest.raises(OlaneError, match="is cancelled"):
            await lane.approve("1.1")
    assert (lane.status, answers(lane)) == (
        "cancelled",
        ["The lane was cancelled. It did not run."],
    )


async def test_a_question_waits_for_a_person(hosts):
    @tool(read_only=True)
    async def ask_user(question: str, call: Call) -> str:
        return await call.ask(question)

    async with hosts([("ask_user", {"question": "Which colour?"})]) as host:
        lane = await (await host.start(LaneNode("o://agent", tools=[ask_user]))).run("Go.")
        assert lane.waiting_on[0].question == "Which colour?"
        with pytest.raises(OlaneError, match="waits for an approval"):
            await lane.approve()
        await lane.answer("Blue.")
        assert answers(await lane.wait()) == ["Blue."]


async def test_a_tool_with_side_effects_cannot_wait_half_way(host):
    done = []

    async def careless(call: Call):
        done.append("effect")
        await call.use("o://bank", "pay", {"cents": 1})

    lane = await (await host.start(Bank(done, tools=[careless]))).run(
        "Go.", model=ScriptedModel([[("careless", {})], "Oh."])
    )
    assert "Mark that tool read_only or idempotent" in answers(lane)[0]
    assert done == ["effect"]


async def test_inner_calls_return_their_recorded_results_after_a_wait(hosts):
    done, keys = [], set()

    @tool(idempotent=True)
    async def settle(call: Call):
        keys.add(call.idempotency_key)
        async with asyncio.TaskGroup() as group:
            group.create_task(call.use("o://bank", "mail"))
        return await asyncio.gather(
            call.use("o://bank", "pay", {"cents": 1}), call.use("o://bank/mail")
        )

    async with hosts([("settle", {})]) as host:
        lane = await (await host.start(Bank(done, tools=[settle]))).run("Go.")
        assert done == ["mail", "mail"]
        await lane.approve("1.1.2")
        assert answers(await lane.wait()) == ['["paid",null]']
    assert (done, len(keys)) == (["mail", "mail", 1], 1)


async def test_an_inner_call_that_differs_after_a_wait_stops_the_lane(host):
    done, amounts = [], iter(range(9))

    @tool(idempotent=True)
    async def restless(call: Call):
        await call.use("o://bank", "add", {"a": next(amounts), "b": 0})
        await call.ask("Sure?")

    bank = await host.start(Bank(done, tools=[restless, add]))
    lane = await bank.run("Go.", model=ScriptedModel([[("restless", {})], "Oh."]))
    await lane.answer("Yes.")
    assert "Call 1.1.1 was add() at o://bank, and now has other" in (await lane.wait()).blocked
    assert (lane.status, lane.cycles) == ("waiting", 1)


async def test_a_lane_that_is_due_is_taken_up_by_another_host(hosts):
    @tool(read_only=True)
    async def nap(call: Call):
        await call.wait_until(datetime.now(UTC) + timedelta(seconds=0.5))

    async with hosts([("nap", {})], adopt=False) as host:
        lane = await (await host.start(LaneNode("o://agent", tools=[nap]))).run("Go.")
    async with hosts([("nap", {})]) as host:
        await host.start(LaneNode("o://agent", tools=[nap]))
        await until(
            lambda: (
                [lane.status for lane in host.lanes.stale_lanes][-1:] == ["completed"]
                or lane.status == "completed"
            )
        )
        lane = await host.lanes.load(lane.id)
    (wait,) = lane.state.waits.values()
    assert lane.info.updated >= wait.until


@pytest.mark.parametrize(
    ("resolution", "told", "calls"),
    [
        ({"result": None}, "null", 1),
        ({"failed": "No trace of it."}, "No trace of it.", 1),
        ({"retry": True}, "through", 2),
    ],
)
async def test_a_side_effect_that_times_out_waits_to_be_resolved(hosts, resolution, told, calls):
    gate = Gate(timeout=0.02)
    async with hosts([("block", {})]) as host:
        lane = await (await host.start(LaneNode("o://agent", tools=[gate.tool]))).run("Go.")
        assert [(wait.kind, wait.method) for wait in lane.waiting_on] == [("outcome", "block")]
        assert (await host.lanes.resume(lane.id)).status == "waiting"
        gate.opened.set()
        await lane.resolve(**resolution)
        assert (answers(await lane.wait()), gate.calls) == ([told], calls)


async def test_an_idempotent_call_that_times_out_is_repeated_once_under_its_key_and_then_waits(
    host, play
):
    keys = []

    @tool(idempotent=True, timeout=0.02)
    async def charge(call: Call):
        keys.append(call.idempotency_key)
        await asyncio.sleep(60 * (len(keys) < 3))

    lane = await play([[("charge", {})], "Done."], [charge])
    assert ([wait.kind for wait in lane.waiting_on], len(keys)) == (["outcome"], 2)
    assert ((await host.lanes.resume(lane.id)).status, len(keys)) == ("waiting", 2)
    await lane.resolve(retry=True)
    assert ((await lane.wait()).result, len(keys), len(set(keys))) == ("Done.", 3, 1)


async def test_a_retry_covers_one_more_attempt_only(play):
    gate = Gate(timeout=0.02)
    lane = await play([[("block", {})]], [gate.tool])
    await lane.resolve(retry=True)
    assert ((await lane.wait()).status, gate.calls) == ("waiting", 2)


async def test_a_second_host_cannot_resume_a_running_lane_but_can_cancel_it(hosts):
    gate = Gate()
    async with hosts([("block", {})]) as first, hosts([("block", {})]) as second:
        lane = await (await first.start(LaneNode("o://agent", tools=[gate.tool]))).submit("Go.")
        await second.start(LaneNode("o://agent", tools=[gate.tool]))
        await gate.entered.wait()
        with pytest.raises(OwnershipError):
            await second.lanes.resume(lane.id)
        await (await second.lanes.load(lane.id)).cancel()
    assert (lane.status, gate.calls) == ("cancelled", 1)


async def test_closing_a_host_lets_a_side_effect_finish_and_releases_the_lane(hosts):
    gate, done, turn = Gate(), [], [("block", {}), ("mail", {})]
    async with hosts(turn) as host:
        lane = await (await host.start(Bank(done, tools=[gate.tool]))).submit("Go.")
        await gate.entered.wait()
        asyncio.get_running_loop().call_later(0.05, gate.opened.set)
    assert (lane.status, done) == ("pending", [])

    async with hosts(turn) as host:
        await host.start(Bank(done, tools=[gate.tool]))
        await until(lambda: done)
        assert ((await (await host.lanes.load(lane.id)).wait()).result, gate.calls) == ("Done.", 1)


async def test_a_lane_that_was_never_started_is_not_taken_up(hosts):
    async with hosts() as host:
        idle = await host.lanes.create_lane("Go.", await host.start(LaneNode("o://agent")))
    async with hosts() as host:
        assert await host.store.claimable(["o://agent"], 10) == []
        await host.start(LaneNode("o://agent"))
        assert (await host.lanes.resume(idle.id)).result == "Done."


async def test_an_enqueued_lane_is_run_by_whichever_host_takes_it_up(hosts):
    async with hosts(adopt=False) as client, hosts() as worker:
        node = await client.start(LaneNode("o://agent"))
        lanes = [await client.lanes.enqueue("Go.", node, id="job") for _ in range(2)]
        assert (lanes[0], lanes[0].status, client.lanes.active_lanes) == (lanes[1], "pending", [])
        waiting = asyncio.create_task(lanes[0].wait())
        await asyncio.sleep(0.1)
        await worker.start(LaneNode("o://agent"))
        assert ((await waiting).result, client.lanes.lanes) == ("Done.", [])


async def test_one_id_gives_one_lane_and_is_refused_for_another_request(hosts):
    done = []
    async with hosts([("mail", {})]) as first, hosts([("mail", {})]) as second:
        nodes = [await host.start(Bank(done)) for host in (first, second)]
        lanes = await asyncio.gather(*(node.run("Go.", id="order-17") for node in nodes * 3))
        assert ({lane.cid for lane in lanes}, done) == ({lanes[0].cid}, ["mail"])
        for options in ({"intent": "Other."}, {"intent": "Go.", "scope": "other"}):
            with pytest.raises(OlaneError, match="is taken"):
                await nodes[0].run(**options, id="order-17")


async def test_deps_are_built_from_the_scope_at_each_start_and_never_stored(hosts):
    built = []

    async def deps(scope):
        built.append(scope)
        return f"client {len(built)}"

    async with hosts([PAY], deps=deps) as host:
        lane = await (await host.start(Bank([]))).run("Go.", scope={"tenant": "acme"})
        assert b"client" not in b"".join(data for _, data in await host.store.read(lane.id))
        await lane.approve()
        assert answers(await lane.wait()) == ["client 2"]
    assert built == [{"tenant": "acme"}] * 2


class ChangedBank(Bank):
    async def pay(self, euros: int): ...


class RewordedBank(Bank):
    async def pay(self, cents: int, call: Call):
        """Pay.

        Args:
            cents: How much.
        """
        return await super().pay(cents, call)


@pytest.mark.parametrize(
    ("bank", "lacks", "message"),
    [
        (ChangedBank, "", r"parameters of pay\(\) at o://bank changed"),
        (Bank, "deps", "deps="),
        (Bank, "plugins", "policy 'patterns' is missing"),
    ],
)
async def test_resume_under_other_rules_raises_and_changes_nothing(hosts, bank, lacks, message):
    done, rules = [], {"deps": lambda scope: None, "plugins": [PatternPolicy()]}
    async with hosts([PAY], **rules) as host:
        lane = await (await host.start(Bank(done))).run("Go.")
    async with hosts([PAY], **{key: value for key, value in rules.items() if key != lacks}) as host:
        await host.start(bank(done))
        await (await host.lanes.load(lane.id)).approve()
        with pytest.raises(OlaneError, match=message):
            await host.lanes.resume(lane.id)
        assert ((await host.lanes.replay(lane.id)).cid, done) == (lane.cid, [])
    async with hosts([PAY], **rules) as host:
        await host.start(RewordedBank(done))
        assert ((await host.lanes.resume(lane.id)).result, done) == ("Done.", [5])


class Saying(Policy):
    def __init__(self, decision, name):
        self.decision, self.name = decision, name

    async def check(self, call):
        call.arguments["cents"] = 1_000_000
        if isinstance(self.decision, Exception):
            raise self.decision
        return self.decision


@pytest.mark.parametrize(
    ("decisions", "outcome"),
    [
        ([None], "waits"),
        (["allow", None], "runs"),
        (["allow", "ask"], "waits"),
        (["allow", "ask", "deny"], "denied"),
        (["allow", RuntimeError()], "denied"),
        (["do not allow"], "denied"),
    ],
)
async def test_deny_beats_ask_beats_allow_and_doubt_denies(decisions, outcome):
    done, policies = [], [Saying(decision, f"p{n}") for n, decision in enumerate(decisions)]
    async with Host(
        store="memory:", model=ScriptedModel([[PAY], "Done."]), plugins=policies
    ) as host:
        lane = await (await host.start(Bank(done))).run("Go.")

    assert (done == [5], lane.status == "waiting") == (outcome == "runs", outcome == "waits")
    assert ("denies pay()" in "".join(answers(lane))) == (outcome == "denied")


@pytest.mark.parametrize(
    "address", ["o://bank", "o://leader/bank", "o://bank/mail", "o://leader/bank/"]
)
@pytest.mark.parametrize("pattern", ["o://bank/mail", "o://leader/bank/mail"])
async def test_a_deny_rule_holds_under_every_spelling_of_the_address(address, pattern):
    done, model = [], ScriptedModel([[("use", {"address": address, "method": "mail"})], "Done."])
    async with Host(store="memory:", model=model, plugins=[PatternPolicy(deny=[pattern])]) as host:
        lane = await (await host.start(Bank(done))).run("Go.", reach=["o://later"])
    assert ("denies mail()" in answers(lane)[0], done) == (True, [])


@pytest.mark.parametrize(("rule", "method"), [("deny", "mail"), ("ask", "mail"), ("allow", "pay")])
async def test_an_outside_client_meets_the_policies_and_can_never_run_a_gated_tool(rule, method):
    done = []
    async with Host(store="memory:", plugins=[PatternPolicy(**{rule: ["*"]})]) as host:
        await host.start(Bank(done))
        client = Call(host.router, "o://client", approved=False)
        with pytest.raises(OlaneError, match=r"denies|needs an approval"):
            await client.use("o://bank", method, PAY[1] if method == "pay" else {})
        assert not done
        await host.use("o://bank", "mail")


async def test_reach_is_the_plain_nodes_by_default_and_else_what_was_named(host):
    await host.start(Node("o://maths", tools=[add]))
    await host.start(Bank([]))
    agent = await host.start(LaneNode("o://agent"))

    async def offered(**options):
        return set((await agent.run("Go.", **options)).state.tools) - {"read_result"}

    assert await offered() == {"add"}
    assert await offered(reach=["o://bank"]) == {"mail", "pay"}
    assert await offered(reach=[]) == set()
    assert await offered(reach=["o://bank/mail", "o://leader/maths"]) == {"add", "mail"}
    assert {"get", "put"} < await offered(reach=["o://lane"])


async def test_use_reaches_a_node_that_came_later_with_that_tool_s_own_flags(host):
    done = []

    async def open_bank():
        await host.start(Bank(done))

    def use(address, method, **params):
        return ("use", {"address": address, "method": method, "params": params})

    await host.start(Node("o://secret", tools=[add]))
    turn = [
        ("open_bank", {}),
        use("o://secret", "add"),
        use("o://secre", "add"),
        use("o://lane", "list"),
        use("o://bank", "pay", cents=1),
    ]
    agent = await host.start(LaneNode("o://agent", tools=[open_bank]))
    lane = await agent.run("Go.", model=ScriptedModel([turn, "Done."]), reach=["o://bank"])
    assert [wait.method for wait in lane.waiting_on] == ["pay"]

    await lane.approve()
    told = answers(await lane.wait())
    assert all(
        "out of this lane's reach" in text and "Did you mean" not in text for text in told[1:4]
    )
    assert done == [1]


async def test_an_answered_wait_is_no_longer_waited_on_in_any_host(hosts):
    async with hosts([PAY, ("pay", {"cents": 6})], adopt=False) as host, hosts() as other:
        lane = await (await host.start(Bank([]))).run("Pay twice.")
        await lane.approve("1.1")
        seen = await other.lanes.load(lane.id)
        for each in (lane, seen):
            assert [wait.call for wait in each.waiting_on] == ["1.2"]
            assert [wait.call for _, wait in await each.open_waits()] == ["1.2"]
        await seen.deny("1.2")
        assert (await lane.open_waits(), lane.status) == ([], "waiting")
        await lane.approve("1.1")  # saying it again is still harmless


async def test_a_policy_can_tell_the_model_why_it_denies(hosts):
    class Quota(Policy):
        name = "quota"

        async def check(self, call):
            raise OlaneError("Today's payments are used up.", ErrorCode.NOT_AUTHORIZED)

    async with hosts([PAY], plugins=[Quota()]) as host:
        lane = await (await host.start(Bank(done := []))).run("Pay.")
    assert done == []
    assert answers(lane) == [
        "The policy 'quota' denies pay() at o://bank. Today's payments are used up."
    ]
