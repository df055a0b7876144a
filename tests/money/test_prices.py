"""The plugin `prices`: the published table, and the user's own file."""

import socket
from decimal import Decimal
from types import SimpleNamespace

import pytest
from money_support import Vendor, running

from olane import LaneNode, OlaneError, Price, hookimpl
from olane.plugins.prices import _published
from olane.records import Reply, Usage

SONNET = "anthropic:claude-sonnet-5-6"
CACHED = Usage(100_000, 1000, cache_read_tokens=60_000, cache_write_tokens=30_000)
AN_HOUR = Usage(100_000, 0, cache_write_tokens=100_000, cache_write_1h_tokens=50_000)
SEARCHED = Usage(100_000, 0, web_searches=3)
PLAIN = Usage(100_000, 0)


async def cost_of(name, usage=PLAIN, identity=None, plugins=(), **options):
    model = Vendor(name, None)
    model.trouble = Reply("Hi.", usage=usage)
    model.identity = lambda: identity or {}
    node = LaneNode("o://shop", model=model)
    async with running(node, plugins=plugins):
        return (await node.run("Hi.", **options)).cost


@pytest.mark.parametrize(
    ("name", "usage", "identity", "dollars"),
    [
        (SONNET, CACHED, {}, "0.111"),  # 0.02 + 0.01 + 0.006 + 0.075
        (SONNET, AN_HOUR, {}, "0.325"),
        (SONNET, SEARCHED, {}, "0.23"),
        (SONNET, PLAIN, {"endpoint": "https://gateway.example.com"}, "0.2"),
        ("anthropic-batch:claude-sonnet-5-6", CACHED, {}, "0.0555"),
        ("anthropic-batch:claude-sonnet-5-6", SEARCHED, {}, "0.13"),
        ("anthropic:claude-sonnet-4-5", Usage(200_000, 0), {}, "0.6"),
        ("anthropic:claude-sonnet-4-5", Usage(300_000, 0), {}, "1.8"),
        ("anthropic:us.anthropic.claude-sonnet-5-6", PLAIN, {}, "0.22"),
        ("anthropic:us.anthropic.claude-sonnet-5-6", SEARCHED, {}, None),
        ("anthropic-bedrock:us.anthropic.claude-sonnet-5-6", PLAIN, {}, "0.22"),
        ("anthropic-vertex:claude-sonnet-4-5@20250929", PLAIN, {}, "0.3"),
        ("anthropic-foundry:claude-sonnet-5-6", PLAIN, {}, "0.2"),
        ("anthropic-foundry:our-deployment", PLAIN, {}, None),
        ("pydantic-ai:google:gemini-2.5-pro", PLAIN, {"endpoint": None}, "0.15"),
        ("pydantic-ai:google-cloud:gemini-2.5-pro", PLAIN, {}, "0.15"),
        ("pydantic-ai:bedrock:us.amazon.nova-pro-v1:0", PLAIN, {}, "0.08"),
        ("pydantic-ai:openai-chat:gpt-6-luna", PLAIN, {"endpoint": "http://localhost:4000"}, None),
        ("openai:gpt-6-luna", PLAIN, {}, "0.01"),
        ("openai:gpt-6-luna", PLAIN, {"service_tier": "flex"}, "0.005"),
        ("openai:gpt-6-luna", Usage(100_000, 0, file_searches=2), {}, "0.015"),
        ("openai:gpt-6-luna@http://localhost:4000/v1", PLAIN, {}, None),
        ("pydantic-ai:google-gla:gemini-2.5-pro", PLAIN, {}, "0.15"),
        ("pydantic-ai:github-copilot:gpt-4o", PLAIN, {}, None),  # listed, with no rates
        ("anthropic:claude-of-next-year", PLAIN, {}, None),
    ],
)
async def test_published_prices(name, usage, identity, dollars, clock, monkeypatch):
    pytest.importorskip("genai_prices")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It used the network."))
    assert await cost_of(name, usage, identity) == (dollars and Decimal(dollars))


async def test_without_the_extra_a_cost_is_unknown_and_a_budget_says_what_to_install(monkeypatch):
    monkeypatch.setattr(_published, "is_installed", lambda: False)
    assert await cost_of(SONNET) is None
    with pytest.raises(OlaneError, match=r'pip install "\.\[prices\]"'):
        await cost_of(SONNET, cost_budget=1)


async def test_the_users_file_comes_before_the_table_and_a_plugin_before_both(olane_home):
    olane_home.mkdir()
    (olane_home / "prices.toml").write_text(
        '["anthropic:*"]\ninput = 7\noutput = 0\n'
        f'["{SONNET}"]\ninput = 1.5\noutput = 0\n'
        '["openai:*@http://localhost:*"]\ninput = 0\noutput = 0\n'
    )
    assert await cost_of(SONNET) == Decimal("0.15")
    assert await cost_of("anthropic:claude-sonnet-4-5") == Decimal("0.7")
    assert await cost_of("openai:qwen@http://localhost:11434/v1", Usage(), cost_budget=1) == 0
    plugin = SimpleNamespace(olane_prices=hookimpl(lambda: lambda *_: Price(input=10, output=0)))
    assert await cost_of(SONNET, plugins=[plugin]) == 1


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (None, "No such file"),
        ("[anthropic:x]", "line 1"),
        ('["a"]\ninput = 1', "needs an input and an output"),
        ('["a"]\ninput = 1\noutput = 1\ncache_reads = 1', "Did you mean cache_read"),
        ('["a"]\ninput = -1\noutput = 1', "A price's input"),
    ],
)
async def test_no_published_price_stands_in_for_a_file_that_is_broken(
    text, why, tmp_path, monkeypatch
):
    monkeypatch.setenv("OLANE_PRICES", str(tmp_path / "own.toml"))
    if text:
        (tmp_path / "own.toml").write_text(text)
    assert await cost_of(SONNET) is None
    with pytest.raises(OlaneError, match=rf"own\.toml cannot be read.*{why}"):
        await cost_of(SONNET, cost_budget=1)


async def test_a_batch_costs_half_of_the_users_own_price_unless_it_has_one(olane_home):
    olane_home.mkdir()
    (olane_home / "prices.toml").write_text(
        '["anthropic*"]\ninput = 8\noutput = 0\n["anthropic-batch:*opus*"]\ninput = 3\noutput = 0\n'
    )
    assert await cost_of("anthropic-batch:claude-sonnet-5-6") == Decimal("0.4")
    assert await cost_of("anthropic-batch:claude-opus-5-6") == Decimal("0.3")
