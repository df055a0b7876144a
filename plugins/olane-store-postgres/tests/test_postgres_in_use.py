"""The README, the commands and the refund example, on PostgreSQL."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from olane import Host, LaneNode, tool
from olane.testing import ScriptedModel

HERE = Path(__file__).parents[1]
globals().update(
    (name, test)
    for name, test in runpy.run_path(HERE / "../../tests/durability/test_refund_service.py").items()
    if name.startswith("test_")
)


@pytest.fixture
def store_url(url):
    """The one thing that the refund example's tests need changed."""
    return url


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def olane(*arguments):
    return json.loads(run("-m", "olane.plugins.cli", *arguments, "--json"))


def test_the_readme_runs(url, monkeypatch):
    monkeypatch.setenv("OLANE_STORE", url)
    (example,) = re.findall(r"```python\n(.*?)```", (HERE / "README.md").read_text(), re.S)
    assert run("-c", example) == "It is 3.\n"
    assert len(olane("lanes")) == 1


def test_a_host_on_another_store_does_not_import_psycopg():
    run("-c", "import olane, sys; olane.Host(); assert 'psycopg' not in sys.modules")


async def test_a_waiting_lane_moves_from_sqlite_and_goes_on(url):
    paid, model = [], ScriptedModel([[("pay", {})], "Paid."])
    pay = tool(lambda: paid.append(1), name="pay", requires_approval=True)
    async with Host(store="sqlite:///old.db", model=model) as host:
        old = await (await host.start(LaneNode("o://shop", tools=[pay]))).run("Pay.")
    olane("export", old.id, "lane.car", "--store", "sqlite:///old.db")
    olane("import", "lane.car", "--store", url)
    assert olane("show", old.id, "--store", url)["cid"] == old.cid
    async with Host(store=url, model=model) as host:
        await host.start(LaneNode("o://shop", tools=[pay]))
        await (await host.lanes.load(old.id)).approve()
        assert ((await host.lanes.resume(old.id)).result, paid) == ("Paid.", [1])
    olane("verify", old.id, "--store", url)
