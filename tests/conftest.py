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


@pytest.fixture(autouse=True)
def olane_home(tmp_path, monkeypatch):
    """No test sees the settings, keys or state of the person who runs it."""
    for name in list(os.environ):
        if (
            name.startswith(("OLANE_", "ANTHROPIC_", "OPENAI_", "CLAUDE", "CODEX_"))
            or name == "MAX_CYCLES"
        ):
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
