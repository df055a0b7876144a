"""A lane goes on with the same endpoint and settings, or it stays as it is."""

from contextlib import AsyncExitStack

import pytest
from rules_support import Shop, command, refusal, running, say_yes

import fake_anthropic
from ecosystem import fake_openai
from helpers import until
from olane.plugins.models.anthropic import AnthropicModel
from olane.plugins.models.openai import OpenAIModel


class Anthropic:
    name = "anthropic:claude-sonnet-5-6"
    server = fake_anthropic.FakeAnthropic
    variables = "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"
    key = fake_anthropic.KEY

    def client(self, url):
        import anthropic

        return anthropic.AsyncAnthropic(api_key=self.key, base_url=url)

    def model(self, **settings):
        return AnthropicModel("claude-sonnet-5-6", **settings)

    def calls(self, name, arguments):
        return fake_anthropic.turn(fake_anthropic.use(name, arguments))

    def says(self, words):
        return fake_anthropic.turn(fake_anthropic.text(words))


class OpenAI:
    name = "openai:small"
    server = fake_openai.FakeOpenAI
    variables = "OPENAI_BASE_URL", "OPENAI_API_KEY"
    key = fake_openai.KEY

    def client(self, url):
        return pytest.importorskip("openai").AsyncOpenAI(api_key=self.key, base_url=url)

    def model(self, **settings):
        pytest.importorskip("openai")
        return OpenAIModel("small", **settings)

    def calls(self, name, arguments):
        return fake_openai.calls((name, arguments))

    def says(self, words):
        return fake_openai.says(words)


class Endpoints:
    """A vendor's usual endpoint, which the environment names, and a private gateway."""

    def __init__(self, vendor, usual, gateway, client):
        self.vendor = vendor
        self.name = vendor.name
        self.usual = usual
        self.gateway = gateway
        self._client = client
        usual.script = [vendor.says("From the usual one.")] * 2
        gateway.script = [vendor.says("From the gateway.")] * 2

    def private_model(self, **settings):
        return self.vendor.model(client=self._client, **settings)

    def ask_for_a_refund(self, server):
        server.script.insert(0, self.vendor.calls("refund", {"cents": 5}))


@pytest.fixture(params=[Anthropic, OpenAI])
async def ends(request, monkeypatch):
    vendor = request.param()
    async with AsyncExitStack() as stack:
        usual = stack.enter_context(vendor.server())
        gateway = stack.enter_context(vendor.server())
        client = await stack.enter_async_context(vendor.client(gateway.url))
        for name, value in zip(vendor.variables, (usual.url, vendor.key), strict=True):
            monkeypatch.setenv(name, value)
        yield Endpoints(vendor, usual, gateway, client)
    assert (usual.refusals, gateway.refusals) == ([], [])


async def leave_an_approved_refund(shop, model):
    async with running(shop.node(), model=model) as host:
        await host.lanes.run("Refund it.", "o://shop", id="job")
    await say_yes("job")


async def test_a_lane_on_a_gateway_resumes_only_there_and_with_its_settings(ends):
    shop = Shop()
    ends.ask_for_a_refund(ends.gateway)
    await leave_an_approved_refund(shop, ends.private_model(max_tokens=99))

    async with running(shop.node(), model=ends.name) as host:
        before = await host.lanes.info("job")
        message = await refusal(host.lanes.resume("job"))
        assert (len(ends.usual.requests), len(ends.gateway.requests), shop.done) == (0, 1, [])
        assert ends.gateway.url in message
        assert (await host.lanes.info("job")).cid == before.cid

    async with running(shop.node(), model=ends.private_model(max_tokens=99)) as host:
        lane = await host.lanes.resume("job")
    assert (lane.result, shop.done) == ("From the gateway.", ["refund 5"])
    assert [request["max_tokens"] for request in ends.gateway.requests] == [99, 99]


async def test_a_host_does_not_adopt_a_lane_whose_gateway_it_lacks(ends, caplog):
    shop = Shop()
    ends.ask_for_a_refund(ends.gateway)
    await leave_an_approved_refund(shop, ends.private_model(max_tokens=99))

    async with running(shop.node(), model=ends.name, adopt=True) as host:
        await until(lambda: shop.done or "needs the model" in caplog.text)
        assert shop.done == []
        assert "needs the model" in (await host.lanes.info("job")).blocked


@pytest.mark.parametrize("today", [{}, {"max_tokens": 100}], ids=["none", "others"])
async def test_a_lane_does_not_resume_on_its_endpoint_without_its_settings(ends, today):
    shop = Shop()
    ends.ask_for_a_refund(ends.usual)
    await leave_an_approved_refund(shop, ends.vendor.model(max_tokens=99))

    async with running(shop.node(), model=ends.vendor.model(**today)) as host:
        message = await refusal(host.lanes.resume("job"))
    assert [request.get("max_tokens") for request in ends.usual.requests] == [99]
    assert '"max_tokens":99' in message


async def test_a_follow_up_does_not_move_to_the_hosts_new_endpoint(ends):
    async with running(Shop().node(), model=ends.private_model(max_tokens=99)) as host:
        await host.lanes.run("A private matter.", "o://shop", id="chat")

    async with running(Shop().node(), model=ends.name) as host:
        lane = await host.lanes.load("chat")
        message = await refusal(lane.follow_up("And then?"))
        assert (len(ends.usual.requests), len(ends.gateway.requests)) == (0, 1)
        assert "cannot be followed here" in message

        later = await lane.follow_up("And then?", model=ends.name)
    assert later.result == "From the usual one."


async def test_a_sub_lane_stays_on_its_parents_gateway_after_a_restart(ends):
    shop = Shop()
    ends.ask_for_a_refund(ends.gateway)
    ends.gateway.script.insert(0, ends.vendor.calls("delegate", {"intent": "Refund it."}))
    model = ends.private_model(max_tokens=99)
    async with running(shop.node(), model=ends.name) as host:
        parent = await host.lanes.run("Delegate it.", "o://shop", id="job", model=model)
        [(child, _)] = await parent.open_waits()
    await say_yes("job")

    async with running(shop.node(), model=ends.name) as host:
        await refusal(host.lanes.resume(child.id))
        assert (len(ends.usual.requests), len(ends.gateway.requests)) == (0, 2)
        parent = await host.lanes.resume("job", model=model)
    assert (parent.result, shop.done) == ("From the gateway.", ["refund 5"])
    assert [request["max_tokens"] for request in ends.gateway.requests] == [99] * 4


@pytest.mark.parametrize("ends", [OpenAI], indirect=True)
async def test_a_lane_resumes_with_a_new_key_and_no_key_is_stored(ends, olane_home):
    shop = Shop()
    ends.ask_for_a_refund(ends.gateway)
    await leave_an_approved_refund(shop, ends.private_model())
    stored = b"".join(path.read_bytes() for path in olane_home.glob("lanes.db*") if path.is_file())
    assert b"Refund it." in stored
    assert fake_openai.KEY.encode() not in stored

    ends.vendor.key = "the-next-key"
    async with (
        ends.vendor.client(ends.gateway.url) as client,
        running(shop.node(), model=ends.vendor.model(client=client)) as host,
    ):
        await host.lanes.resume("job")
    assert ends.gateway.keys == [fake_openai.KEY, "the-next-key"]


@pytest.mark.parametrize("ends", [Anthropic], indirect=True)
async def test_the_command_does_not_resume_a_gateways_lane_on_the_usual_endpoint(ends, tmp_path):
    ends.gateway.script.insert(0, ends.vendor.calls("ask", {}))
    async with running(Shop().node(), model=ends.private_model()) as host:
        await host.lanes.run("A private matter.", "o://shop", id="job")
    await say_yes("job")

    tools = tmp_path / "shop.py"
    tools.write_text("from rules_support import Shop\nshop = Shop().node()\n")
    done = command("resume", "job", "--tools", tools)
    assert ends.usual.requests == []
    assert done.returncode == 1
    assert ends.gateway.url in done.stderr
    assert "--model" in done.stderr


async def test_a_lane_keeps_its_route_through_a_gateway_and_only_a_digest_is_stored(ends):
    def routed(provider, key):
        headers = {"X-Provider": provider, "X-Gateway-Key": key}
        return ends.vendor.model(client=client.with_options(default_headers=headers))

    shop = Shop()
    ends.ask_for_a_refund(ends.gateway)
    async with ends.vendor.client(ends.gateway.url) as client:
        await leave_an_approved_refund(shop, routed("in-house", "first"))
        async with running(shop.node(), model=routed("outside", "first")) as host:
            message = await refusal(host.lanes.resume("job"))
        assert "x-provider" in message
        assert "in-house" not in message
        async with running(shop.node(), model=routed("in-house", "second")) as host:
            assert (await host.lanes.resume("job")).result == "From the gateway."
