"""The settings that a scope supplies last, and nothing is run again to bring them back."""

import pytest
from rules_support import Watched, delegate, delegating, running, say_yes

from helpers import answers
from olane import Call, LaneNode, tool
from olane.plugins.capabilities.configure import Configurable, Setting

CONFIGURE = [("configure", {"address": "o://billing", "values": {"currency": "EUR"}})]
QUOTE = [("quote", {})]


class Billing(Configurable):
    settings = {"currency": Setting("The currency of all prices.")}

    def __init__(self, books):
        super().__init__("o://billing")
        self._books = books

    @tool(idempotent=True)
    async def charge(self, call: Call) -> None:
        self._books.charge_keys.append(call.idempotency_key)

    @tool(idempotent=True)
    async def set_price(self, cents: int) -> None:
        self._books.price = cents

    @tool(read_only=True)
    async def quote(self, call: Call) -> str:
        return self.setting("currency", call)

    @tool(requires_approval=True)
    async def pay_out(self, call: Call) -> None:
        self._books.paid_in.append(self.setting("currency", call))


class RememberingBilling(Billing):
    remember_settings = True  # once needed, and harmless to leave in


class Books:
    def __init__(self):
        self.charge_keys = []
        self.paid_in = []
        self.price = None
        self.model = Watched(
            configure=[CONFIGURE],
            sell=[CONFIGURE, [("charge", {}), ("set_price", {"cents": 10})]],
            reprice=[[("set_price", {"cents": 20})]],
            quote=[QUOTE],
            pay=[CONFIGURE, [("pay_out", {})]],
            parent=[delegating("pay")],
        )

    def host(self, kind=Billing):
        return running(kind(self), LaneNode("o://agent", tools=[delegate]), model=self.model)


@pytest.fixture
def books():
    return Books()


async def quote(host, **options):
    return answers(await host.lanes.run("quote", "o://agent", **options))[-1]


@pytest.mark.parametrize("kind", [RememberingBilling, Billing])
async def test_restarts_keep_the_settings_and_repeat_no_effect(books, kind):
    async with books.host(kind) as host:
        await host.lanes.run("sell", "o://agent")
        await host.lanes.run("reprice", "o://agent")

    for _ in range(3):
        async with books.host(kind) as host:
            currency = await quote(host)
    assert (len(books.charge_keys), books.price) == (1, 20)
    assert currency == "EUR"


@pytest.mark.parametrize("intent", ["pay", "parent"], ids=["a lane", "a sub-lane"])
async def test_a_lane_that_waits_through_a_restart_keeps_its_settings(books, intent):
    async with books.host() as host:
        await host.lanes.run(intent, "o://agent", id="job")
    await say_yes("job")

    async with books.host() as host:
        await host.lanes.resume("job")
    assert books.paid_in == ["EUR"]


async def test_a_follow_up_after_a_restart_has_its_conversations_settings(books):
    async with books.host() as host:
        await host.lanes.run("configure", "o://agent", id="chat", scope="north")

    async with books.host() as host:
        assert await quote(host, previous="chat") == "EUR"


async def test_another_running_host_has_the_settings_at_once_and_only_for_their_scope(books):
    async with books.host() as one, books.host() as other:
        await one.lanes.run("configure", "o://agent", scope="north")
        assert await quote(other, scope="north") == "EUR"
        assert "lacks the setting 'currency'" in await quote(other, scope="south")
