"""The refund service under real gunicorn, with clients that send and resend all through a deploy.

The judge is the file of payments, with what the clients were told.
"""

import asyncio
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from helpers import until
from olane import Host

httpx = pytest.importorskip("httpx2")
pytestmark = pytest.mark.outside

SERVICE = Path(__file__).parents[2] / "docs" / "examples" / "refund_service.py"
WORKERS = 2
CLIENTS = 12
MODEL = """
import asyncio
import os
import re
from pathlib import Path

from olane import hookimpl
from olane.testing import FunctionModel

async def next_turn(conversation):
    await asyncio.sleep(0.02)
    order = {"order_id": "A17"}
    cents = int(re.search(r"Refund (\\d+) cents", conversation.messages[0].text)[1])
    if not cents:
        await asyncio.Event().wait()
    turn = len(conversation.messages) // 2
    if turn < 2:
        return [[("order", order)], [("refund", order | {"cents": cents})]][turn]
    return conversation.messages[-1][0].text

@hookimpl
def olane_models():
    return {"function": lambda _: FunctionModel(next_turn)}

@hookimpl
def olane_nodes():
    Path(f"worker-{os.getpid()}").touch()
"""
# The example pays in an instant. With a bank that takes its time, deploys meet running refunds.
SLOW_BANK = {
    '        return f"Refunded': """\
        import time
        time.sleep(0.15)
        with Path("banked").open("a") as file:
            print(cents, os.getpid(), VERSION, file=file)
        return f"Refunded""",
    "ORDERS = ": "VERSION = 1\nORDERS = ",
}
CHANGED_CODE = {
    "VERSION = 1": "VERSION = 2",
    "Pay money back for an order.": "Return money to the customer.",
    "Refunded {cents} cents.": "Refunded {cents} cents, with our apologies.",
    "    @tool(requires_approval=True)": '''\
    @tool(read_only=True)
    def opening_hours(self) -> str:
        """When the shop is open."""
        return "9 to 5"

    @tool(requires_approval=True)''',
}

CHANGED_PARAMETERS = {
    "VERSION = 1": "VERSION = 2",
    "cents: int, call: Call)": 'cents: int, call: Call, reason: str = "goodwill")',
}


class Deployment:
    """A folder with the service's code, and one listening socket that all its servers share."""

    def __init__(self, folder, store_url, stack):
        self._folder = folder
        self._stack = stack
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/requests"
        self._environment = os.environ | {
            "OLANE_STORE": store_url,
            "OLANE_MODEL": "function",
            "PYTHONPATH": str(folder),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        plugin = folder / "scripted-1.dist-info"
        plugin.mkdir()
        (plugin / "METADATA").write_text("Name: scripted\nVersion: 1\n")
        (plugin / "entry_points.txt").write_text("[olane]\nmodel.scripted = scripted\n")
        (folder / "scripted.py").write_text(MODEL)
        (folder / SERVICE.name).write_text(SERVICE.read_text())
        self.change_code(SLOW_BANK)

    def change_code(self, changes):
        text = (self._folder / SERVICE.name).read_text()
        for old, new in changes.items():
            assert text.count(old) == 1
            text = text.replace(old, new)
        (self._folder / SERVICE.name).write_text(text)

    def start(self, *options):
        descriptor = self._listener.fileno()
        command = [sys.executable, "-m", "gunicorn", "refund_service:app"]
        command += ["--worker-class=asgi", f"--workers={WORKERS}", f"--bind=fd://{descriptor}"]
        command += ["--no-control-socket", "--log-level=warning", *options]
        with (self._folder / "log").open("a") as log:
            server = subprocess.Popen(
                command,
                cwd=self._folder,
                env=self._environment,
                stderr=log,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        self._stack.callback(kill_group, server)
        return server

    def workers(self):
        """Those that have opened a host, the ones that have ended too."""
        return {int(file.name.partition("-")[2]) for file in self._folder.glob("worker-*")}

    def lines(self, name):
        path = self._folder / name
        return path.read_text().splitlines() if path.exists() else []

    async def until_paid_by(self, *, version=None, not_among=(), count=5):
        def is_wanted(line):
            _, pid, its_version = map(int, line.split())
            return version in (None, its_version) and pid not in not_among

        await until(lambda: sum(map(is_wanted, self.lines("banked"))) >= count)


def kill_group(server):
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()


async def stop(server):
    server.terminate()
    assert await asyncio.to_thread(server.wait, 40) == 0


class Customers:
    """Each refund is of an amount of its own. Every request is sent twice at once."""

    def __init__(self, deployment, *, may_be_blocked=False):
        self._may_be_blocked = may_be_blocked
        self._deployment = deployment
        self._amounts = itertools.count(1)
        self._chance = random.Random(1)
        self._is_closing = False
        self._approved = set()
        self._finished = {}

    async def __aenter__(self):
        # Each request has a connection of its own, so any worker may get it.
        headers = {"X-Tenant": "north", "Connection": "close"}
        self._client = httpx.AsyncClient(
            base_url=self._deployment.url, headers=headers, timeout=30, trust_env=False
        )
        self._group = await asyncio.TaskGroup().__aenter__()
        for _ in range(CLIENTS):
            self._group.create_task(self._keep_asking())
        return self

    async def __aexit__(self, *error):
        self._is_closing = True
        try:
            async with asyncio.timeout(40):
                await self._group.__aexit__(*error)
        finally:
            await self._client.aclose()

    async def _send(self, method, path, body=None):
        while True:
            with suppress(httpx.TransportError):  # its worker was going away
                response = await self._client.request(method, path, json=body)
                assert response.is_success, response.text
                return response

    async def _send_twice(self, *request):
        await asyncio.gather(self._send(*request), self._send(*request))

    async def _keep_asking(self):
        while not self._is_closing:
            cents = next(self._amounts)
            await self._send_twice("PUT", f"/{cents}", {"text": f"Refund {cents} cents."})
            (wait,) = (await self._until(cents, "waiting"))["waiting_on"]
            assert (wait["kind"], wait["arguments"]["cents"]) == ("approval", cents)
            await asyncio.sleep(self._chance.uniform(0, 0.3))
            assert cents not in self._payments(), "it was paid before its approval"
            answer = {"call": wait["call"], "approved": self._chance.random() < 0.8}
            await self._send_twice("POST", f"/{cents}/approval", answer)
            if answer["approved"]:
                self._approved.add(cents)
            self._finished[cents] = (await self._until(cents, "completed"))["result"]
            await self._send("PUT", f"/{cents}", {"text": f"Refund {cents} cents."})
            await self._send("POST", f"/{cents}/approval", answer)

    async def _until(self, cents, status):
        """Only a host can move the lane on: asking for its status does not."""
        while (lane := (await self._send("GET", f"/{cents}")).json())["status"] != status:
            assert lane["status"] not in ("failed", "cancelled", "completed"), lane
            assert not lane["waiting_on"], "it was left for a person, or its answer was lost"
            assert self._may_be_blocked or "blocked" not in lane, lane
            await asyncio.sleep(0.1)
        return lane

    def _payments(self):
        lines = self._deployment.lines("refunds.jsonl")
        return Counter(json.loads(line)["cents"] for line in lines)

    def check(self):
        assert self._payments() == Counter(self._approved)
        told_so = {cents for cents, result in self._finished.items() if "Refunded" in result}
        assert told_so == self._approved
        assert self._approved < self._finished.keys(), "some are to be denied"
        for line in self._deployment.lines("log"):
            assert self._may_be_blocked, line
            assert "The parameters of refund() at o://shop changed" in line
        print(f"{len(self._finished)} requests, {len(self._approved)} refunds")


@pytest.fixture
def deployment(tmp_path, store_url):
    pytest.importorskip("gunicorn")
    with ExitStack() as stack:
        yield Deployment(tmp_path, store_url, stack)


async def test_preloaded_workers_refund_once_while_they_are_replaced(deployment):
    server = deployment.start("--preload")
    async with Customers(deployment) as customers:
        await deployment.until_paid_by(count=10)
        for _ in range(2):
            old_workers = deployment.workers()
            server.send_signal(signal.SIGHUP)
            await deployment.until_paid_by(not_among=old_workers, count=30)
    await stop(server)
    assert len(deployment.workers()) == 3 * WORKERS
    customers.check()


async def test_a_rolling_deploy_of_changed_code_refunds_once(deployment):
    old = deployment.start("--preload")
    async with Customers(deployment) as customers:
        await deployment.until_paid_by(version=1, count=10)
        deployment.change_code(CHANGED_CODE)
        new = deployment.start("--preload")
        await deployment.until_paid_by(version=2, count=10)
        await stop(old)
        await deployment.until_paid_by(count=len(deployment.lines("banked")) + 10)
    await stop(new)
    customers.check()


async def test_versions_with_other_parameters_each_finish_their_own_refunds(deployment):
    old = deployment.start("--preload")
    async with Customers(deployment, may_be_blocked=True) as customers:
        await deployment.until_paid_by(version=1)
        deployment.change_code(CHANGED_PARAMETERS)
        new = deployment.start("--preload")
        await deployment.until_paid_by(version=2, count=25)
    await asyncio.gather(stop(old), stop(new))
    assert deployment.lines("log"), "no worker met a lane of the other version"
    customers.check()


async def test_a_reload_of_changed_code_refunds_once(deployment):
    server = deployment.start()
    async with Customers(deployment) as customers:
        await deployment.until_paid_by(version=1, count=10)
        deployment.change_code(CHANGED_CODE)
        server.send_signal(signal.SIGHUP)
        await deployment.until_paid_by(version=2, count=30)
    await stop(server)
    customers.check()


async def test_an_open_stream_does_not_cost_a_stopping_host_its_grace(deployment, store_url):
    deployment.change_code({"STREAM_SECONDS = 10": "STREAM_SECONDS = 3"})
    server = deployment.start("--preload", "--workers=1")
    options = {"headers": {"X-Tenant": "north"}, "timeout": 40, "trust_env": False}
    async with httpx.AsyncClient(base_url=deployment.url, **options) as client:
        endless = await client.put("/endless", json={"text": "Refund 0 cents."})
        async with client.stream("GET", "/endless/events") as stream:
            server.terminate()
            await stream.aread()
    assert await asyncio.to_thread(server.wait, 40) == 0
    async with Host(store=store_url, adopt=False) as host:
        lane = await host.lanes.load(endless.json()["id"])
    assert lane.state.last_status.reason == "released"
