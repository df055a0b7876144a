"""A lane's policies and budgets hold wherever its work is done, or nothing runs."""

import asyncio
import sys
from contextlib import asynccontextmanager, suppress

import pytest
from rules_support import (
    WIPE,
    Shop,
    Watched,
    command,
    delegate,
    delegating,
    lay_out_plugin,
    refusal,
    running,
    say_yes,
)

from helpers import add, answers
from olane import BudgetError, Call, Host, LaneNode, tool
from olane.plugins.policy import PatternPolicy
from olane.plugins.transports.zeromq.leader import Leader
from olane.records import Reply, ToolCall, Usage
from olane.testing import FunctionModel

BROKEN_POLICY = """
import a_library_that_is_not_installed
from olane import hookimpl

@hookimpl
def olane_policy(): ...
"""
LAYOUTS = {
    "a module": {"acme_plugin.py": BROKEN_POLICY},
    "a syntax error": {"acme_plugin.py": BROKEN_POLICY.replace("import a_", "import 1")},
    "a package": {
        "acme_plugin/__init__.py": "from acme_plugin.rules import *",
        "acme_plugin/rules.py": BROKEN_POLICY,
    },
    "a module that is gone": {},
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A distribution whose entry point does not say that it is a policy."""
    site = tmp_path / "site"

    def install(files):
        lay_out_plugin(site, files)
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site))

    yield install
    sys.modules.pop("acme_plugin", None)


async def wipe_in_a_host(shop, **options):
    async with running(shop.node(), model=Watched(job=[WIPE]), store="memory:", **options) as host:
        await host.lanes.run("job", "o://shop")


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_nothing_runs_without_a_policy_that_cannot_be_imported(install, layout):
    install(LAYOUTS[layout])
    shop = Shop()
    message = await refusal(wipe_in_a_host(shop))
    assert shop.done == []
    assert "'acme' failed to load" in message

    await wipe_in_a_host(shop, disable=["acme"])
    assert shop.done == ["wipe"]


async def test_only_does_not_leave_out_a_policy_whatever_its_name(install):
    policy = "from olane.plugins.policy import PatternPolicy\nfrom olane import hookimpl\n"
    policy += "@hookimpl\ndef olane_policy(): return PatternPolicy(deny=['o://shop'], name='acme')"
    install({"acme_plugin.py": policy})
    shop = Shop()
    only = ["capability.evaluate", "capability.execute", "prompts.jinja", "store.memory"]
    await wipe_in_a_host(shop, only=only)
    assert shop.done == []


def test_the_command_stops_for_a_policy_that_cannot_be_imported(install):
    install(LAYOUTS["a module"])
    done = command("lanes")
    assert (done.returncode, done.stdout) == (1, "")
    assert "'acme' failed to load" in done.stderr


async def test_a_conversation_goes_on_after_its_policy_is_retired():
    shop = Shop()
    model = Watched(job=[WIPE])
    retired = PatternPolicy(deny=["o://shop/wipe"], name="freeze")
    async with running(shop.node(), model=model, plugins=[retired]) as host:
        await host.lanes.run("job", "o://shop", id="chat")
    assert shop.done == []

    async with running(shop.node(), model=model) as host:
        later = await (await host.lanes.load("chat")).follow_up("job")
    assert (later.status, shop.done) == ("completed", ["wipe"])


async def test_a_follow_up_meets_the_policy_that_replaced_its_conversations():
    shop = Shop()
    model = Watched(job=[WIPE])
    async with running(shop.node(), model=model, plugins=[PatternPolicy(name="first")]) as host:
        await host.lanes.run("Hello.", "o://shop", id="chat")

    second = PatternPolicy(deny=["o://shop/wipe"], name="second")
    async with running(shop.node(), model=model, plugins=[second]) as host:
        later = await host.lanes.run("job", "o://shop", previous="chat")
    assert shop.done == []
    assert "The policy 'second' denies" in answers(later)[-1]


async def test_a_lane_that_has_not_ended_still_needs_its_policy():
    shop = Shop()
    model = Watched(job=[WIPE])
    asking = PatternPolicy(ask=["o://shop/wipe"], name="careful")
    async with running(shop.node(), model=model, plugins=[asking]) as host:
        await host.lanes.run("job", "o://shop", id="job")
    await say_yes("job")

    async with running(shop.node(), model=model) as host:
        assert "'careful'" in await refusal(host.lanes.resume("job"))
    assert shop.done == []


@pytest.fixture
async def leader(monkeypatch):
    monkeypatch.setattr("olane.plugins.transports.zeromq.leader._SETTLING_SECONDS", 0)
    async with Leader():
        yield


@asynccontextmanager
async def two_hosts(model, far_node, *, here=(), there=()):
    """`o://near` is in the host that it gives, and the other node is across a socket."""
    shared = {"model": model, "transport": "ipc", "store": "memory:"}
    async with (
        running(far_node, plugins=there, **shared),
        running(LaneNode("o://near", tools=[delegate]), plugins=here, **shared) as near,
    ):
        yield near


def no_wiping():
    return PatternPolicy(deny=["o://far/wipe"], name="careful")


ROUTES = {
    "spawn": delegating("job", "o://far"),
    "intent": [("intent", {"intent": "job"})],
    "plan": [("multiple_step", {"steps": [{"id": "a", "intent": "job", "node": "o://far"}]})],
}


@pytest.mark.usefixtures("leader")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "there", [[], [PatternPolicy(name="careful")]], ids=["no policy", "a laxer one of its name"]
)
async def test_no_sub_lane_starts_on_a_host_that_lacks_its_parents_policy(route, there):
    shop = Shop()
    model = Watched(job=[WIPE], parent=[ROUTES[route]])
    far = shop.node("o://far", description="Keeps the disks.")
    async with two_hosts(model, far, here=[no_wiping()], there=there) as near:
        lane = await near.lanes.run("parent", "o://near", reach=["o://far/intent"])
    assert shop.done == []
    assert "lacks this lane's policy 'careful'" in answers(lane)[0]


@pytest.mark.usefixtures("leader")
async def test_a_child_named_by_its_parents_id_needs_that_policy_too():
    shop = Shop()
    async with two_hosts(Watched(job=[WIPE]), shop.node("o://far"), here=[no_wiping()]) as near:
        parent = await near.lanes.create_lane("Hello.", "o://near", reach=["o://far"])
        message = await refusal(near.lanes.run("job", "o://far", parent_lane_id=parent.id))
    assert shop.done == []
    assert "lacks this lane's policy 'careful'" in message


@pytest.mark.usefixtures("leader")
async def test_a_remote_sub_lane_runs_under_the_policy_that_both_hosts_have():
    shop = Shop()
    model = Watched(job=[WIPE], parent=[ROUTES["spawn"]])
    far = shop.node("o://far")
    async with two_hosts(model, far, here=[no_wiping()], there=[no_wiping()]) as near:
        await near.lanes.run("parent", "o://near", reach=["o://far/intent"])
    assert shop.done == []
    assert "The policy 'careful' denies wipe()" in model.asked("job").text


BUDGET = 1000
REPLY = 100
STEPS = 4


class Spender(FunctionModel):
    """A parent makes one call. Each of its steps then works until something stops it."""

    def __init__(self, first_call):
        super().__init__(self._turn)
        self._first_call = first_call
        self.spent = 0

    async def _turn(self, conversation):
        await asyncio.sleep(0)
        number = len(conversation.messages)
        if conversation.messages[0].text.endswith("parent"):
            return [self._first_call] if number == 1 else "Done."
        self.spent += REPLY
        call = ToolCall(f"call_{number}", "add", f'{{"a": {number}, "b": 1}}')
        return Reply("", (call,), usage=Usage(REPLY))


@tool(idempotent=True)
async def fan_out(node: str, call: Call) -> None:
    await asyncio.gather(*(call.spawn("step", node, key=str(n)) for n in range(STEPS)))


def plan(node):
    steps = [{"id": str(n), "intent": "step", "node": node} for n in range(STEPS)]
    return "multiple_step", {"steps": steps}


def fan(node):
    return "fan_out", {"node": node}


@pytest.mark.usefixtures("leader")
@pytest.mark.parametrize("first_call", [plan, fan])
@pytest.mark.parametrize("is_remote", [False, True], ids=["here", "remote"])
async def test_steps_side_by_side_share_their_parents_tokens(first_call, is_remote):
    model = Spender(first_call("o://worker"))
    options = {"model": model, "transport": "ipc", "store": "memory:"}
    async with Host(**options) as here, Host(**options) as there:
        worker = LaneNode("o://worker", tools=[add], description="Works.")
        await (there if is_remote else here).start(worker)
        boss = await here.start(LaneNode("o://boss", tools=[fan_out]))
        with suppress(BudgetError):
            await boss.run("parent", reach=["o://worker"], token_budget=BUDGET)
    # A budget is checked between cycles, so each step's last reply can pass it.
    assert BUDGET <= model.spent <= BUDGET + STEPS * REPLY
