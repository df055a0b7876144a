"""The example service under real workers, with a scripted model that is installed as a plugin."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

pytestmark = pytest.mark.outside
httpx = pytest.importorskip("httpx2")

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
WORKERS = 3
MODEL = """
import asyncio
import os
from pathlib import Path

from olane import hookimpl
from olane.testing import FunctionModel

async def next_turn(conversation):
    turn = len(conversation.messages) // 2
    while turn == 1 and not Path("go").exists():
        await asyncio.sleep(0.01)
    order = {"order_id": "A17"}
    return [[("order", order)], [("refund", order | {"cents": 2400})], "It is refunded."][turn]

@hookimpl
def olane_models():
    return {"function": lambda _: FunctionModel(next_turn)}

@hookimpl
def olane_nodes():
    Path(f"worker-{os.getpid()}").touch()
"""


@pytest.fixture
def store_url(tmp_path):
    """To test another store, import this module's tests beside a fixture of this name."""
    return f"sqlite:///{tmp_path}/lanes.db"


@contextmanager
def serving(folder, store_url, last_signal):
    plugin = folder / "scripted-1.dist-info"
    plugin.mkdir(exist_ok=True)
    (plugin / "METADATA").write_text("Name: scripted\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[olane]\nmodel.scripted = scripted\n")
    (folder / "scripted.py").write_text(MODEL)
    for worker in folder.glob("worker-*"):
        worker.unlink()
    settings = {"OLANE_STORE": store_url, "OLANE_MODEL": "function", "PYTHONPATH": str(folder)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--app-dir", EXAMPLES, "--workers", WORKERS, "--fd", listener.fileno()]
        options += ["--timeout-worker-healthcheck", 60, "--log-level", "warning"]
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "refund_service:app", *map(str, options)],
            cwd=folder,
            env=os.environ | settings,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/requests"
            os.killpg(server.pid, last_signal)
            server.wait(60)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


async def connect(folder, url):
    """Each request has a connection of its own, so any worker may get it."""
    async with asyncio.timeout(120):
        while len(list(folder.glob("worker-*"))) < WORKERS:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    headers = {"X-Tenant": "north", "Connection": "close"}
    return httpx.AsyncClient(base_url=url, headers=headers, timeout=120, trust_env=False)


async def read_on(client, seen, until=None):
    headers = {"Last-Event-ID": str(seen[-1]["position"])} if seen else {}
    async with client.stream("GET", "/r1/events", headers=headers) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: ") and (event := json.loads(line[6:]))["position"]:
                seen.append(event)
                if event["type"] == until:
                    return


@pytest.mark.parametrize("restart", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "stop"])
async def test_a_refund_happens_once_across_workers_reconnects_and_a_restart(
    tmp_path, store_url, restart
):
    seen, refunds = [], tmp_path / "refunds.jsonl"
    with serving(tmp_path, store_url, restart) as url:
        async with await connect(tmp_path, url) as client:
            starts = (client.put("/r1", json={"text": "Refund order A17"}) for _ in range(6))
            assert len({each.json()["id"] for each in await asyncio.gather(*starts)}) == 1
            assert (await client.put("/r1", json={"text": "Something else"})).status_code == 409
            await read_on(client, seen, until="result")
            assert (await client.get("/r1")).json()["status"] == "running"
            (tmp_path / "go").touch()
            await read_on(client, seen)
    (wait,) = seen[-1]["data"]["waits"]
    assert (wait["kind"], wait["method"], refunds.exists()) == ("approval", "refund", False)

    with serving(tmp_path, store_url, signal.SIGTERM) as url:
        async with await connect(tmp_path, url) as client:
            yes = {"call": wait["call"], "approved": True}
            stranger = await client.post("/r1/approval", json=yes, headers={"X-Tenant": "south"})
            assert stranger.status_code == 404
            answers = await asyncio.gather(
                *(client.post("/r1/approval", json=yes) for _ in range(6))
            )
            assert [each.status_code for each in answers] == [204] * 6
            await read_on(client, seen)
            late = await client.post("/r1/approval", json=yes | {"approved": False})
            assert late.status_code == 409
            assert (await client.get("/r1")).json()["result"] == "It is refunded."
            whole = []
            await read_on(client, whole)
    assert seen == whole
    assert seen[-1]["data"]["status"] == "completed"
    assert json.loads(refunds.read_text()) == {"tenant": "north", "order": "A17", "cents": 2400}
