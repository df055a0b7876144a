import os

import pytest
from hypothesis import HealthCheck, settings

from olane import Host, LaneNode
from olane.testing import ScriptedModel

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_OF_THE_PERSON = ("OLANE_", "ANTHROPIC_", "OPENAI_", "CLAUDE", "CODEX_")
_OF_THE_PERSON += ("AWS_", "CLOUD_ML_", "GOOGLE_")


@pytest.fixture(autouse=True)
def olane_home(tmp_path, monkeypatch):
    """No test sees the settings, keys or state of the person who runs it."""
    for name in list(os.environ):
        if name.startswith(_OF_THE_PERSON) or name == "MAX_CYCLES":
            monkeypatch.delenv(name)
    monkeypatch.setenv("OLANE_HOME", str(tmp_path / "olane-home"))
    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(tmp_path / "no-anthropic-settings"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    return tmp_path / "olane-home"


@pytest.fixture
async def host():
    async with Host(store="memory:", model=ScriptedModel(["Done."])) as host:
        yield host


@pytest.fixture
def play(host):
    """Run a script over some tools on a fresh node, and return the lane."""

    async def play(turns, tools=(), intent="Do it.", **options):
        node = await host.start(LaneNode(f"o://node{len(host.nodes)}", tools=tools))
        options.setdefault("reach", [])
        return await node.run(intent, model=ScriptedModel(turns), **options)

    return play


@pytest.fixture
def api(monkeypatch):
    """A strict stand-in for Anthropic's API, at which the real SDK is pointed."""
    from fake_anthropic import FakeAnthropic

    with FakeAnthropic() as api:
        for name, value in api.environment.items():
            monkeypatch.setenv(name, value)
        yield api
    assert not api.refusals


@pytest.fixture(params=["api", "bedrock", "vertex", "foundry"])
def platform(request, monkeypatch, tmp_path):
    """The same for each place where Claude is served. Its `model` is the name to use."""
    from fake_claude_clouds import PLATFORMS

    fake, module = PLATFORMS[request.param]
    pytest.importorskip(module)
    with fake(tmp_path) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
    assert not server.refusals
