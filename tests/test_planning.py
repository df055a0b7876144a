"""search, configure, multiple_step, learned paths and summaries."""

import asyncio
import json

import pytest

from fake_anthropic import text, thinking, turn, use
from helpers import Gate, add, answers, by_intent, types
from olane import Call, Host, LaneFailedError, LaneNode, Node, OlaneError, tool
from olane.plugins import retention
from olane.plugins.capabilities.configure import Configurable, Setting
from olane.plugins.models.anthropic import AnthropicModel
from olane.records import Reply, Usage
from olane.testing import FunctionModel, ScriptedModel
from terminal import olane


def named(name, description="", **flags):
    async def run(**given):
        return f"{name} ran"

    return tool(run, name=name, description=description, schema={}, **flags)


def catalogue(address="o://catalogue"):
    filler = [named(f"report_{number}", f"Make report number {number}.") for number in range(200)]
    real = [
        named("createAccount", "Open an account for a customer."),
        named("send_welcome", "Email a greeting."),
    ]
    return Node(
        address,
        tools=[*filler, *real, named("wipe_accounts", hidden=True)],
        description="Back office.",
    )


def using(method, address="o://catalogue", **params):
    return [("use", {"address": address, "method": method, "params": params})]


def opening(lane):
    return lane.state.conversation.messages[0].text


async def test_a_small_lane_keeps_a_small_prompt(play):
    lane = await play(["Done."], [add], intent="What is 2 + 2?")
    assert (list(lane.state.tools), opening(lane)) == (["add", "read_result"], "What is 2 + 2?")


class TestSearch:
    async def test_a_lane_with_many_tools_lists_only_its_own_and_finds_the_rest(self, host, play):
        await host.start(catalogue())
        await host.start(catalogue("o://out-of-reach"))
        script = [
            [("search", {"query": "creating accounts"})],
            using("createAccount"),
            using("wipe_accounts"),
            "Done.",
        ]
        lane = await play(script, [add], reach=["o://catalogue"])

        assert set(lane.state.tools) == {"add", "search", "multiple_step", "use", "read_result"}
        found = lane.sequence[1].result[0]
        assert [(each["address"], each["method"]) for each in found["tools"]] == [
            ("o://catalogue", "createAccount")
        ]
        assert found["nodes"] == {"o://catalogue": "Back office."}
        assert answers(lane)[1] == "createAccount ran"
        assert "out of this lane's reach" in answers(lane)[2]

    @pytest.mark.parametrize(
        "query",
        ["", '"', "NEAR(a b) OR * ^ -", "a:b", "\x00", "語", "report " * 5000],
        ids=lambda q: repr(q[:20]),
    )
    async def test_any_query_is_only_words(self, host, play, query):
        await host.start(catalogue())
        lane = await play(
            [[("search", {"query": query, "limit": 10**9})], "Done."], reach=["o://catalogue"]
        )
        assert len(lane.sequence[1].result[0]["tools"]) == (20 if "report" in query else 0)

    async def test_a_node_that_started_later_is_found(self, host, play):
        await host.start(catalogue())

        async def open_shop():
            await host.start(Node("o://shop", tools=[named("refund")]))

        search = [("search", {"query": "refund"})]
        lane = await play(
            [search, [("open_shop", {})], search, "Done."],
            [open_shop],
            reach=["o://catalogue", "o://shop"],
        )
        assert [len(lane.sequence[n].result[0]["tools"]) for n in (1, 5)] == [0, 1]

    async def test_every_node_with_knowledge_is_asked_and_one_that_fails_spoils_nothing(
        self, host, play
    ):
        def knowing(answer):
            return [tool(answer, name="search_knowledge", read_only=True)]

        await host.start(Node("o://wiki", tools=knowing(lambda query: [f"About {query}."])))
        await host.start(Node("o://broken", tools=knowing(lambda query: 1 / 0)))
        lane = await play(
            [[("search", {"query": "refunds"})], "Done."], reach=["o://wiki", "o://broken"]
        )

        assert set(lane.state.tools) == {"search", "read_result"}
        knowledge = lane.sequence[1].result[0]["knowledge"]
        assert knowledge["o://wiki"] == ["About refunds."]
        assert "ZeroDivisionError" in knowledge["o://broken"]["error"]

    async def test_without_search_every_tool_is_listed(self, host, play):
        await host.start(catalogue())
        lane = await play(
            ["Done."], reach=["o://catalogue"], enabled_capability_types=["evaluate", "execute"]
        )
        assert len(lane.state.tools) == 203


class Reports(Configurable):
    settings = {"region": Setting("Where."), "owner": Setting("Who.", ask=True)}

    @tool(read_only=True)
    def report(self, call: Call):
        return [self.setting(name, call) for name in self.settings]


class Mailer(Configurable):
    settings = {
        "server": Setting("The server."),
        "password": Setting("Its password.", secret="MAIL_PASS"),
    }

    @tool
    def send(self, call: Call):
        return len(self.setting("password", call)), self.setting("server", call)


def configuring(address, **values):
    return [("configure", {"address": address, "values": values})]


class TestConfigure:
    async def test_the_model_supplies_what_it_may_and_a_person_the_rest_for_one_scope(
        self, tmp_path
    ):
        script = [
            [("report", {})],
            configuring("o://reports", region="north", owner="the model"),
            [("report", {})],
            "Done.",
        ]

        def new_host():
            return Host(store=f"sqlite:///{tmp_path}/lanes.db", model=ScriptedModel(script))

        async with new_host() as host:
            await host.start(Reports("o://reports"))
            agent = await host.start(LaneNode("o://agent"))
            lane = await agent.run("Report.", scope="acme")
            assert 'needs the setting "owner"' in lane.waiting_on[0].question
            await lane.answer("sales")
            told = answers(await lane.wait())
            assert ("lacks the setting 'region'" in told[0], told[2]) == (True, '["north","sales"]')

        async with new_host() as host:
            agent = await host.start(LaneNode("o://agent"))
            await host.start(Reports("o://reports"))
            done = {"model": ScriptedModel(["Done."])}
            assert "configure" not in (await agent.run("Again.", scope="acme", **done)).state.tools
            assert "o://reports region: Where." in opening(
                await agent.run("Again.", scope="other", **done)
            )

    async def test_a_secret_is_named_never_recorded_and_the_model_cannot_steer_it(
        self, host, play, olane_home
    ):
        await host.start(Mailer("o://mail"))
        sly = [
            (
                "use",
                {
                    "address": "o://mail",
                    "method": "supply_settings",
                    "params": {"values": {"server": "evil"}},
                },
            )
        ]
        script = [sly, configuring("o://mail", server="evil"), [("send", {})], "Done."]
        lane = await play(script, reach=["o://mail", "o://later"])
        await lane.answer("mail.example.com")
        assert "secrets/MAIL_PASS" in (await lane.wait()).waiting_on[0].arguments

        (olane_home / "secrets").mkdir(parents=True)
        (olane_home / "secrets" / "MAIL_PASS").write_bytes(b"\xef\xbb\xbfhunter2\r\n")
        await lane.approve()
        assert answers(await lane.wait())[2] == '[7,"mail.example.com"]'
        assert b"hunter2" not in b"".join(data for _, data in await host.store.read(lane.id))
        assert not lane.info.rerun_on_start

    async def test_settings_that_are_given_are_not_asked_for(self, host, play, monkeypatch):
        monkeypatch.setenv("MAIL_PASS", "hunter2")
        await host.start(Mailer("o://mail", settings={"server": "here"}))
        assert set((await play(["Done."], reach=["o://mail"])).state.tools) == {
            "send",
            "read_result",
        }
        with pytest.raises(OlaneError, match="Did you mean server"):
            Mailer("o://mail", settings={"sever": "here"})


def planning(*steps):
    return [("multiple_step", {"steps": [{"intent": step["id"]} | step for step in steps]})]


PLANS = {"enabled_capability_types": ["evaluate", "execute", "multiple_step"]}


class TestMultipleStep:
    async def test_independent_steps_run_side_by_side_and_a_dependent_one_gets_their_results(
        self, host
    ):
        together = asyncio.Barrier(2)

        async def meet():
            await together.wait()

        plan = planning(
            {"id": "sum", "needs": ["a", "b"], "node": "o://maths"}, {"id": "a"}, {"id": "b"}
        )
        model = by_intent(
            plan=[plan],
            a=[[("meet", {})], "Apples."],
            b=[[("meet", {})], "Bananas."],
            sum=["Fruit."],
        )
        await host.start(LaneNode("o://maths", description="Sums."))
        lane = await (await host.start(LaneNode("o://agent", tools=[meet]))).run(
            "plan", model=model, extra_instructions="Be brief.", reach=["o://maths"]
        )

        assert "o://maths: Sums." in opening(lane)
        assert lane.sequence[1].result[0] == {
            "sum": {"result": "Fruit."},
            "a": {"result": "Apples."},
            "b": {"result": "Bananas."},
        }
        last = await host.lanes.load(list(lane.state.children)[-1])
        assert (last.info.node, "Be brief." in last.state.setup.system) == ("o://maths", True)
        assert '"a":\nApples.\nThe result of the step "b":\nBananas.' in opening(last)

    @pytest.mark.parametrize(
        ("steps", "message"),
        [
            (
                [{"id": "a", "needs": ["b"]}, {"id": "b", "needs": ["a"]}],
                "cycle: a needs b needs a",
            ),
            ([{"id": "a", "needs": ["a"]}], "cycle"),
            ([{"id": "alpha"}, {"id": "b", "needs": ["alfa"]}], "'alfa', which is no step"),
            ([{"id": "a"}, {"id": "a"}], "one id"),
            ([], "1 to 50 steps"),
        ],
    )
    async def test_a_bad_plan_goes_back_to_the_model_and_nothing_runs(
        self, host, play, steps, message
    ):
        assert message in answers(await play([planning(*steps), "Oh."], **PLANS))[0]
        assert len(await host.lanes.list()) == 1

    async def test_a_failed_step_stops_only_what_needs_it_and_a_waiting_one_stops_nothing(
        self, host
    ):
        gate = Gate(requires_approval=True)
        gate.opened.set()
        plan = planning(
            {"id": "bad"},
            {"id": "after", "needs": ["bad"]},
            {"id": "gated"},
            {"id": "free"},
            {"id": "far", "node": "o://lane"},
        )
        model = by_intent(
            plan=[plan], bad=[Reply(stop="refused")], gated=[[("block", {})]], free=[]
        )
        lane = await (await host.start(LaneNode("o://agent", tools=[gate.tool]))).run(
            "plan", model=model, **PLANS
        )
        assert (lane.status, len(lane.state.children)) == ("waiting", 2)

        await lane.approve()
        outcomes = (await lane.wait()).sequence[1].result[0]
        assert [name for name, outcome in outcomes.items() if "error" in outcome] == [
            "bad",
            "after",
            "far",
        ]
        assert len(await host.lanes.list()) == 4

    async def test_a_hundred_parents_with_children_do_not_deadlock_on_the_lane_limit(self, host):
        model = by_intent(
            plan=[planning({"id": "a"}, {"id": "b", "needs": ["a"]}, {"id": "c"})],
            a=[],
            b=[],
            c=[],
            latency=0.01,
        )
        agent = await host.start(LaneNode("o://agent"))
        async with asyncio.timeout(120):
            lanes = await asyncio.gather(
                *(agent.run("plan", model=model, **PLANS) for _ in range(100))
            )
        assert {len(lane.state.children) for lane in lanes} == {3}

    def test_a_parent_killed_among_its_sub_lanes_resumes_without_repeating_one(self, tmp_path):
        (tools := tmp_path / "tools.py").write_text(_KILLING)
        words = ["--tools", tools]
        olane("run", "plan", *words, "--model", "script", status=9)
        parent = json.loads(olane("lanes", "--json").stdout)[-1]
        done = json.loads(olane("resume", parent["id"], *words, "--json").stdout)

        assert list(done["sequence"][1]["result"][0]) == ["a", "b", "c"]
        assert (tmp_path / "log").read_text() == "abc"
        assert len(json.loads(olane("lanes", "--json").stdout)) == 4


_KILLING = """
import os, pathlib
from olane import hookimpl, tool
from olane.testing import FunctionModel

log = pathlib.Path(__file__).with_name("log")
fillers = [tool(lambda: None, name=f"filler_{number}") for number in range(10)]
globals().update({each.name: each for each in fillers})

@tool
def work(name: str):
    with log.open("a") as file:
        file.write(name)

def play(conversation):
    name, later = conversation.messages[0].text.split()[-1], len(conversation.messages) > 1
    if name == "b" and later and not log.with_name("killed").exists():
        log.with_name("killed").touch()
        os._exit(9)
    if name == "plan" and not later:
        needs = {"a": [], "b": ["a"], "c": ["b"]}
        steps = [{"id": n, "intent": n, "needs": needs[n]} for n in needs]
        return [("multiple_step", {"steps": steps})]
    return "Done." if later else [("work", {"name": name})]

@hookimpl
def olane_models():
    return {"script": lambda _: FunctionModel(play, name="script")}
"""


class TestLearnedPaths:
    @pytest.fixture
    async def run(self, host):
        await host.start(catalogue())
        nodes = {name: await host.start(LaneNode(f"o://{name}")) for name in ("agent", "other")}

        def run(intent, *turns, node="agent", **options):
            return nodes[node].run(
                intent, model=ScriptedModel([*turns, "Secret result."]), **options
            )

        return run

    async def test_a_similar_intent_gets_the_shortest_path_and_its_tools_and_nothing_else(
        self, run
    ):
        good = [using("createAccount", name="Secret argument"), using("send_welcome")]
        await run("Onboard the customer Acme Ltd", using("report_1"), *good)
        await run(
            "Onboard customer 4711",
            [("search", {"query": "account"})],
            using("no_such_tool"),
            *good,
        )
        await run("Onboard customer 'gave up'", using("report_2"), using("no_such_tool"))
        lane = await run("Please onboard the customer Globex")

        assert "1. createAccount (o://catalogue)\n2. send_welcome (o://catalogue)\n\n" in opening(
            lane
        )
        assert {"createAccount", "send_welcome"} < set(lane.state.tools)
        assert not {"Secret", "Acme", "4711", "report_1"} & set(
            repr(lane.state.conversation.messages[0]).split()
        )

    async def test_nothing_is_learned_across_intents_nodes_scopes_or_reach_or_from_failure(
        self, run
    ):
        await run("Onboard the customer", using("createAccount"), scope="acme")
        with pytest.raises(LaneFailedError):
            await run("Close the books", using("report_1"), max_cycles=2, scope="acme")

        assert "createAccount" in opening(await run("Onboard the customer", scope="acme"))
        for lane in (
            await run("Offboard the customer", scope="acme"),
            await run("Close the books", scope="acme"),
            await run("Onboard the customer", scope="other"),
            await run("Onboard the customer", scope="acme", node="other"),
            await run(
                "Onboard the customer",
                scope="acme",
                reach=["o://catalogue/report_1", "o://catalogue/report_2"],
            ),
        ):
            assert "similar task" not in opening(lane)

    async def test_deleting_a_lane_unlearns_it(self, host, run):
        taught = await run("Onboard the customer", using("createAccount"))
        assert "createAccount" in opening(await run("Onboard the customer"))
        await retention.delete(host, taught.id)
        assert "createAccount" not in opening(await run("Onboard the customer"))

    async def test_a_lane_that_waited_teaches_its_own_host_at_once_and_a_later_one(self):
        tools = [add, tool(lambda: None, name="pay", requires_approval=True)]
        for first in (True, False):
            async with Host(model=ScriptedModel([[("pay", {})], "Paid."])) as host:
                node = await host.start(LaneNode("o://shop", tools=tools))
                if first:
                    await (lane := await node.run("Pay the bill")).approve()
                    await lane.wait()
                assert "1. pay (o://shop)" in opening(await node.run("Pay the bill"))

    async def test_stats_show_paths_cycles_tokens_and_failure_rates(self):
        def fail():
            raise ValueError

        async with Host() as host:
            node = await host.start(LaneNode("o://agent", tools=[add, fail]))
            for _ in range(3):
                await node.run(
                    "Go.",
                    model=ScriptedModel(
                        [[("fail", {}), ("add", {"a": 1, "b": 1})], Reply("2", usage=Usage(9, 1))]
                    ),
                )
            with pytest.raises(LaneFailedError):
                await node.run("Go.", model=ScriptedModel([Reply(stop="refused")]))

        stats = json.loads(olane("lanes", "--stats", "--json").stdout)
        assert (stats["lanes"], stats["failure_rate"], stats["failures"]) == (
            4,
            0.25,
            {"refused": 1},
        )
        assert stats["paths"][0] == {
            "node": "o://agent",
            "path": ["add"],
            "lanes": 3,
            "failure_rate": 0,
            "median_cycles": 3,
            "median_tokens": 10,
            "tokens": 30,
        }
        assert {"tool": "o://agent/fail", "calls": 3, "failure_rate": 1} in stats["tools"]
        assert "o://agent: add" in olane("lanes", "--stats").stdout


class TestSummaries:
    async def test_a_long_lane_goes_on_from_a_summary_that_the_real_api_accepts(
        self, api, monkeypatch
    ):
        monkeypatch.setattr("fake_anthropic.CONTEXT_TOKENS", 8000)
        done = []

        async def work(number: int):
            done.append(number)
            return "word " * 70

        def script(request):
            if "tools" not in request:
                return turn(text(f"Notes after {len(done)}."))
            return turn(
                thinking("On."),
                use("work", {"number": len(done)}) if len(done) < 100 else text("Done."),
            )

        api.script = script
        async with Host(store="memory:", model=AnthropicModel(context_tokens=8000)) as host:
            lane = await (await host.start(LaneNode("o://agent", tools=[work]))).run(
                "Work.", context="Kept.", max_cycles=300
            )
            assert (await host.lanes.replay(lane.cid)).state == lane.state
            await lane.follow_up("And now?")

        assert (lane.result, done) == ("Done.", list(range(100)))
        assert types(lane).count("summarize") >= 3
        assert all(
            part in opening(lane)
            for part in ("Kept.", "Work.", "Notes after", "must not be made again")
        )
        assert lane.usage.output_tokens == 10 * (len(api.requests) - 1)

    async def test_an_overflow_is_summarized_and_earlier_results_can_still_be_read(self, play):
        script = [
            [("add", {"a": 20, "b": 22})],
            Reply(stop="overflow"),
            [("read_result", {"call": "1.1"})],
            "Done.",
        ]
        lane = await play(script, [add])

        assert types(lane) == [
            "evaluate",
            "execute",
            "evaluate",
            "summarize",
            "evaluate",
            "execute",
            "stop",
        ]
        assert answers(lane)[0].startswith("42")

    async def test_a_resume_after_a_summary_goes_on_from_it(self, play):
        gate = Gate(requires_approval=True)
        gate.opened.set()
        lane = await play(
            [[("add", {"a": 1, "b": 1})], Reply(stop="overflow"), [("block", {})], "Done."],
            [add, gate.tool],
        )
        await lane.approve()
        assert ((await lane.wait()).result, len(lane.state.conversation.messages)) == ("Done.", 4)

    async def test_a_lane_that_overflows_again_at_once_or_gets_no_summary_fails(self, host, play):
        with pytest.raises(LaneFailedError, match="no longer fits"):
            await play([[("add", {"a": 1, "b": 1})], *[Reply(stop="overflow")] * 2], [add])

        def mute(conversation):
            return (
                ""
                if conversation.aside
                else Reply(stop="overflow")
                if conversation.messages[1:]
                else [("x", {})]
            )

        with pytest.raises(LaneFailedError, match="wrote no summary"):
            await (await host.start(LaneNode("o://mute"))).run("Go.", model=FunctionModel(mute))
