"""The manual's commands for a backup and a restore of SQLite work as they are typed."""

import asyncio
import json
import re
import shlex
import shutil
import stat
from pathlib import Path

import pytest

from olane import Host, LaneNode, OwnershipError, tool
from olane.plugins.restore import held, hold
from olane.testing import ScriptedModel
from terminal import COMMAND, olane

PAGE = Path(__file__).parents[2] / "docs" / "production.md"
MODEL = ScriptedModel([[("refund", {})], "Done."])
RESTORED = "sqlite:///restored.db"


@tool(requires_approval=True)
def refund() -> None:
    pass


async def type_the_block_with(words):
    blocks = re.findall(r"^```sh\n(.*?)^```", PAGE.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    (block,) = (each for each in blocks if words in each)
    script = f'umask 022; olane() {{ {shlex.join(COMMAND)} "$@"; }}\n{block}'
    shell = await asyncio.create_subprocess_exec("sh", "-ec", script)
    assert await shell.wait() == 0


def type_the_row_with(words, ref=""):
    rows = re.findall(r"^\| `olane ([^`]*)`", PAGE.read_text("utf-8"), re.MULTILINE)
    (row,) = (each for each in rows if each.startswith(words))
    return olane(*row.replace("REF", ref).replace("URL", RESTORED).split()).stdout


@pytest.mark.skipif(not shutil.which("sqlite3"), reason="It needs the sqlite3 command.")
async def test_the_recipe_gives_a_private_and_held_copy_of_a_busy_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Host(store="sqlite:///lanes.db", model=MODEL) as host:
        shop = await host.start(LaneNode("o://shop", tools=[refund]))
        for lane_id in ("first", "second", "third"):
            await shop.run("Refund.", id=lane_id)
        backing_up = asyncio.create_task(type_the_block_with("sqlite3 "))
        while not backing_up.done():
            await host.store.put("null", "busy", "1")
        await backing_up
    await type_the_block_with(RESTORED)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.glob("*.db*")} == {0}

    assert type_the_row_with("lanes --held").count("(blocked)") == 3
    type_the_row_with("cancel REF", "first")
    assert type_the_row_with("release REF", "second") == "Released 1 lane.\n"
    assert type_the_row_with("release --all") == "Released 1 lane.\n"
    assert re.search("It was held .*\nIt was released ", type_the_row_with("show REF", "third"))
    async with Host(store=RESTORED, model=MODEL) as host:
        await host.start(LaneNode("o://shop", tools=[refund]))
        lane = await host.lanes.load("third")
        await lane.approve()
        assert (await lane.wait()).result == "Done."


async def test_a_hold_fails_beside_a_living_host_and_show_says_who_held_and_released(site):
    async with Host(store=site.url, adopt=False) as operator:
        async with Host(store=site.url, model=MODEL) as host:
            await (await host.start(LaneNode("o://shop", tools=[refund]))).run("Refund.", id="A17")
            with pytest.raises(OwnershipError, match="already run"):
                await hold(operator, by="ops")
            assert len(await held(operator)) == 1
        assert await hold(operator, by="ops") == ["A17"]
    olane("release", "A17", "--by", "finance", "--store", site.url)
    holds = json.loads(olane("show", "A17", "--json", "--store", site.url).stdout)["holds"]
    assert [(each["action"], each["by"]) for each in holds] == [
        ("held", "ops"),
        ("released", "finance"),
    ]
