"""Finding plugins, and each hook."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from helpers import add, answers
from olane import (
    Capability,
    CapabilityResult,
    Host,
    LaneNode,
    Middleware,
    Node,
    Observer,
    OlaneError,
    Policy,
    Price,
    hookimpl,
)
from olane.kit import Default, Tracer
from olane.plugins.prompts import JinjaPromptLoader
from olane.plugins.stores.memory import MemoryStore
from olane.plugins.transports.zeromq.transport import ZeroMQTransport
from olane.records import Reply, Usage
from olane.testing import ScriptedModel
from terminal import olane

GOOD = """
from olane import Node, hookimpl

@hookimpl
def olane_nodes():
    return [Node("o://extra")]
"""
COMMAND = """
import click
from olane import hookimpl

@hookimpl
def olane_commands():
    return {"sms": f"{__name__}:main"}

main = click.Command("sms", help="Send a text.")
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay a distribution out as pip would."""
    monkeypatch.syspath_prepend(tmp_path)
    modules = []

    def install(name, source):
        modules.append(module := f"plugin_{len(modules)}")
        (tmp_path / f"{module}.py").write_text(source)
        (info := tmp_path / f"{module}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[olane]\n{name} = {module}\n")

    yield install
    for module in modules:
        sys.modules.pop(module, None)


async def test_installing_a_plugin_adds_it_and_disable_and_only_narrow(install):
    install("extra", GOOD)
    async with Host(store="memory:") as host:
        assert {"o://extra", "o://lane"} <= set(host.nodes)
    async with Host(store="memory:", disable=["extra"]) as host:
        assert "o://extra" not in host.nodes
    async with Host(store="memory:", only=["extra", "store.memory"]) as host:
        assert list(host.nodes) == ["o://extra"]
        assert [plugin.name for plugin in host.plugins] == [
            "extra",
            "policy.patterns",
            "store.memory",
        ]
    with pytest.raises(OlaneError, match="Did you mean extra"):
        Host(disable=["extr"])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("raise SystemExit(1)", "SystemExit"),
        (GOOD.replace("olane_nodes", "olane_node"), "Did you mean olane_nodes"),
        (GOOD.replace("def ", "async def "), "must not be async"),
        (GOOD.replace("nodes()", "nodes(hots)"), "hots"),
        (GOOD.replace("@hookimpl", ""), "no hook"),
        (GOOD.replace('[Node("o://extra")]', "1 / 0"), "ZeroDivisionError"),
        (GOOD + "olane_api = 2", "plugin API 2"),
    ],
)
async def test_a_broken_plugin_is_named_and_stops_only_a_host_that_asked_for_it(
    install, source, cause, caplog
):
    install("broken", source)
    async with Host(store="memory:") as host:
        assert cause in {plugin.name: plugin.error for plugin in host.plugins}["broken"]
        assert "The plugin 'broken' failed to load" in caplog.text
    with pytest.raises(OlaneError, match="'broken' failed to load"):
        async with Host(store="memory:", only=["broken", "store.memory"]):
            pass


async def test_a_broken_policy_stops_the_host_and_only_disable_removes_it(install):
    install("policy.audit", "import not_installed")
    for options in ({}, {"only": ["store.memory"]}):
        with pytest.raises(OlaneError, match=r"'policy\.audit' failed to load"):
            async with Host(store="memory:", **options):
                pass
    async with Host(store="memory:", disable=["policy.audit"]) as host:
        assert not host.policies


@pytest.mark.parametrize("fault", ["def olane_nodes(): 1 / 0", "def olane_nodse(): pass"])
async def test_a_plugin_with_a_policy_stops_the_host_if_any_of_it_fails(install, fault):
    hooks = f"@hookimpl\ndef olane_policy(): pass\n@hookimpl\n{fault}"
    install("guard", f"from olane import hookimpl\n{hooks}")
    with pytest.raises(OlaneError, match="'guard' failed to load"):
        async with Host(store="memory:"):
            pass


@pytest.mark.parametrize(
    ("body", "given", "cause"),
    [
        ("pass", "Coin", "is not an instance of Capability"),
        ("type = None", "Coin()", "Coin needs a string as its attribute 'type'"),
        ("def run(self, call): pass", "Coin()", "Coin.run must be async"),
        ("description, parameters = 'Toss.', Node", "Coin()", "'coin': Node has no JSON form"),
    ],
)
async def test_a_faulty_capability_is_its_plugins_failure_and_fails_no_lane(
    install, body, given, cause
):
    source = f"from olane import *\nclass Coin(Capability):\n  type = 'coin'\n  {body}\n"
    install("coin", f"{source}@hookimpl\ndef olane_capabilities(): return [{given}]")
    async with Host(store="memory:", model=ScriptedModel(["Hi."])) as host:
        assert cause in next(each.error for each in host.plugins if each.name == "coin")
        assert (await (await host.start(LaneNode("o://agent"))).run("Hi.")).result == "Hi."


def test_a_command_that_two_claim_fails_alone_and_the_listing_has_hints(
    install, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    install("sms", COMMAND.replace('{"sms"', '{"show"') + "@hookimpl\ndef olane_policy(): pass")
    install("lost", GOOD)
    (tmp_path / "plugin_1-1.dist-info" / "entry_points.txt").write_text("[olane.plugins]\nlost = x")
    assert "claimed by both cli and sms" in olane("show", "abc", status=1).stderr
    assert olane("lanes").stdout == "No lanes.\n"
    listed = olane("plugins")
    assert "claimed by both" in listed.stdout
    assert "Its group is 'olane.plugins'" in listed.stdout


def test_the_command_lists_a_broken_policy_and_a_broken_command(install, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    install("policy.audit", "import not_installed")
    install("sms", COMMAND.replace("main", "mian", 1))
    found = json.loads(olane("plugins", "--json").stdout)
    errors = {each["name"]: each["error"] for each in found if each["error"]}
    assert errors.keys() == {"policy.audit", "olane sms"}
    assert "mian" in errors["olane sms"]
    assert "'policy.audit' failed to load" in olane("lanes", status=1).stderr


def test_help_is_remembered_until_a_plugin_comes_or_changes(install, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("OLANE_HOME", str(tmp_path / "deep" / "home"))
    (tmp_path / "deep").mkdir()
    first = olane("--help").stdout
    with monkeypatch.context() as timed:
        timed.setenv("PYTHONPROFILEIMPORTTIME", "1")
        again = olane("--help")
    assert again.stdout == first
    assert "click" in again.stderr
    assert "asyncio" not in again.stderr
    install("sms", COMMAND)
    assert "Send a text." in olane("--help").stdout
    (tmp_path / "plugin_0.py").write_text(COMMAND.replace("Send a text.", "Send two."))
    assert "Send two." in olane("--help").stdout


async def test_two_owners_of_one_name_are_both_named(install):
    install("one", GOOD)
    install("two", GOOD)
    with pytest.raises(OlaneError, match=r"o://extra.* both one and two"):
        async with Host(store="memory:"):
            pass


async def test_an_object_can_supply_and_replace_every_kind_of_thing():
    store, seen = MemoryStore(), []

    class Noting(Policy):
        name = "noting"

        async def check(self, call):
            seen.append((call.address, call.method, call.arguments))

    class Everything:
        @hookimpl
        def olane_stores(self):
            return {"sqlite": lambda url: seen.append(url) or store}

        @hookimpl
        def olane_models(self):
            return {
                "scripted": lambda rest: ScriptedModel(
                    [[("add", {"a": 1, "b": 2})], rest or "Done."]
                )
            }

        @hookimpl
        def olane_nodes(self, host):
            return [Node("o://maths", tools=[add])]

        @hookimpl
        def olane_policy(self):
            return Noting()

    async with Host(
        model="scripted:Hello.", store="SQLite:x", plugins=[Everything()], disable=["store.sqlite"]
    ) as host:
        lane = await (await host.start(LaneNode("o://agent"))).run("Go.")
        assert (host.store, lane.result, answers(lane)) == (store, "Hello.", ["3"])
    assert seen == ["SQLite:x", ("o://maths", "add", {"a": 1, "b": 2})]


async def test_an_object_can_supply_what_shapes_and_watches_a_lane():
    seen = []

    class Pass(Capability):
        type, description = "pass", "Do nothing."

        async def run(self, call):
            return CapabilityResult(result="passed")

    class Watching(Observer):
        async def on_node_started(self, node):
            seen.append(node.address)

        def as_html(self, lane):
            return "<p>A lane</p>"

    class Timing(Tracer):
        @contextmanager
        def _span(self, name):
            seen.append(f"<{name}>")
            yield lambda outcome: None
            seen.append(f"</{name}>")

        lane, model = (lambda self, *_, name=name: self._span(name) for name in ("lane", "model"))
        headers = serving = None

        def call(self, address, tool, arguments, call):
            return self._span(tool.name)

    class Everything:
        @hookimpl
        def olane_capabilities(self):
            return [Pass()]

        @hookimpl
        def olane_prompt_loader(self):
            return JinjaPromptLoader()

        @hookimpl
        def olane_observer(self):
            return Watching()

        @hookimpl
        def olane_tracer(self):
            return Timing()

        @hookimpl
        def olane_transports(self):
            return {"near": lambda url: seen.append(url) or ZeroMQTransport()}

        @hookimpl
        def olane_commands(self):
            return {"hello": "module:name"}

    only = ["capability.evaluate", "capability.execute", "store.memory"]
    model = ScriptedModel([[("pass", {})], "Done."])
    async with Host(
        model=model, store="memory:", transport="near:x", plugins=[Everything()], only=only
    ) as host:
        lane = await (await host.start(LaneNode("o://agent"))).run("Go.")
        assert host.commands() == {"hello": "module:name"}
    assert (answers(lane), lane._repr_html_()) == (["passed"], "<p>A lane</p>")
    assert (
        " ".join(seen)
        == "near:x o://agent <lane> <model> </model> <pass> </pass> <model> </model> </lane>"
    )


async def test_a_plugins_middleware_wraps_the_calls_of_every_lane():
    class Doubling(Middleware):
        async def tool(self, call, proceed):
            return 2 * await proceed()

    class Plugin:
        @hookimpl
        def olane_middleware(self):
            return [Doubling()]

    model = ScriptedModel([[("add", {"a": 1, "b": 2})], "Done."])
    async with Host(model=model, store="memory:", plugins=[Plugin()]) as host:
        lane = await (await host.start(LaneNode("o://agent", tools=[add]))).run("Go.")
        assert [each.name for each in host.middleware] == ["Doubling"]
    assert answers(lane) == ["6"]


@pytest.mark.parametrize("fault", ["import not_installed", ""], ids=["import", "hook"])
async def test_a_plugin_whose_middleware_fails_stops_the_host(install, fault):
    hook = "@hookimpl\ndef olane_middleware(): return [object()]"
    install("scrub", f"{fault}\nfrom olane import hookimpl\n{hook}")
    with pytest.raises(OlaneError, match="'scrub' failed to load"):
        async with Host(store="memory:"):
            pass


async def test_a_plugin_can_supply_prices():
    class Charging:
        @hookimpl
        def olane_prices(self):
            return lambda name, _identity: Price(input=2, output=0) if name == "scripted" else None

    model = ScriptedModel([Reply("Done.", usage=Usage(10**6, 0))])
    model.price = None
    async with Host(store="memory:", model=model, plugins=[Charging()]) as host:
        assert (await (await host.start(LaneNode("o://agent"))).run("Go.")).cost == 2


class Proposing:
    def __init__(self, *proposals):
        self._proposals = proposals

    @hookimpl
    def olane_defaults(self):
        return self._proposals

    @hookimpl
    def olane_models(self):
        return {"says": lambda words: ScriptedModel([words])}


async def test_a_host_takes_the_best_proposal_that_lacks_nothing_unless_it_is_told(monkeypatch):
    async def answer(**options):
        async with Host(plugins=[plugin], **options) as host:
            assert isinstance(host.store, MemoryStore)
            return (await (await host.start(LaneNode("o://agent"))).run("Go.")).result

    plugin = Proposing(
        Default("model", "says:third", rank=3),
        Default("model", "says:first", rank=1, lacks="Set its key."),
        Default("model", "says:second", rank=2),
        Default("store", "memory:"),
    )
    assert await answer() == "second"
    monkeypatch.setenv("OLANE_MODEL", "says:environment")
    assert await answer() == "environment"
    assert await answer(model="says:argument") == "argument"


async def test_a_host_with_no_usable_proposal_says_what_each_lacks():
    plugin = Proposing(Default("model", "says:hello", lacks="For a greeting, set its key."))
    async with Host(store="memory:", plugins=[plugin], only=["store.memory"]) as host:
        with pytest.raises(OlaneError, match=r"There is no model\. For a greeting, set its key\."):
            host.model()
    with pytest.raises(OlaneError, match=r"There is no store\. Give one as store="):
        async with Host(only=["store.memory"]):
            pass


def test_a_host_in_memory_imports_nothing_heavy_and_writes_nothing(olane_home):
    script = """
import asyncio, sys, olane
async def main():
    async with olane.Host(store="memory:"):
        pass
asyncio.run(main())
print(*sys.modules)
"""
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    heavy = {
        "anthropic",
        "click",
        "dag_cbor",
        "jinja2",
        "mcp",
        "numpy",
        "openai",
        "pydantic_ai",
        "pydantic",
        "sqlite3",
        "zmq",
    }
    assert not heavy & set(loaded.stdout.split())
    assert (loaded.stderr, olane_home.exists()) == ("", False)
