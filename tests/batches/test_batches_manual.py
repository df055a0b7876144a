"""The manual's example, as two programs."""

import re
import subprocess
import sys
from pathlib import Path

from batches_support import answer_at_once

from olane import Host, LaneNode
from olane.testing import ScriptedModel

PAGE = Path(__file__).parents[2] / "docs" / "batches.md"
STORE = "sqlite:///back-office.db"


def run_as_a_program(name, call):
    example = re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    example = example.replace(
        "claude-sonnet-5-6", "claude-sonnet-5-6 gather_seconds=0.1 poll_seconds=0.1"
    )
    Path(name).write_text(f"{example}\nimport asyncio\nasyncio.run({call})\n", encoding="utf-8")
    done = subprocess.run(
        [sys.executable, name], capture_output=True, text=True, timeout=60, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


async def test_collect_finishes_waiting_and_pending_lanes_past_one_that_is_blocked(
    server, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    server.script = answer_at_once
    run_as_a_program("hand_in.py", "hand_in(['waiting'])")
    async with Host(store=STORE, adopt=False) as host:
        node = await host.start(LaneNode("o://back-office"))
        await host.lanes.enqueue(
            "pending", node, model="anthropic-batch gather_seconds=0.1 poll_seconds=0.1"
        )
        blocked = await host.lanes.enqueue("blocked", node, model=ScriptedModel(["Never."]))
    assert blocked.id in run_as_a_program("collect.py", "collect()")
    async with Host(store=STORE, adopt=False) as host:
        completed = await host.lanes.list(status="completed")
    assert {info.intent for info in completed} == {"waiting", "pending"}
