"""What is particular to NATS: no leader, a size limit, dropped frames and a server in between."""

import asyncio
import re
import subprocess
import sys
import traceback
from pathlib import Path

import nats
import pytest

from olane import Call, ErrorCode, Host, Node, OlaneError, UnknownOutcomeError, tool
from olane.kit import NotSentError


class SessionClient(Node):
    def __init__(self, address="o://desk"):
        super().__init__(address)
        self.log, self.busy = [], asyncio.Event()

    @tool
    async def note(self, text: str, times: int = 1) -> str:
        self.log.append(text)
        return text * times

    @tool
    async def hang(self) -> None:
        self.log.append("hang")
        self.busy.set()
        await asyncio.Event().wait()

    @tool(read_only=True)
    async def who(self, call: Call) -> str:
        return call.caller


def host_on(url):
    return Host(transport=url, store="memory:")


async def refusal(awaitable):
    with pytest.raises(OlaneError) as caught:
        await awaitable
    return caught.value


async def eventually(attempt):
    async with asyncio.timeout(60):
        while True:
            try:
                return await attempt()
            except OlaneError:
                await asyncio.sleep(0.05)


@pytest.fixture
async def desk(server):
    async with host_on(server.url) as host:
        yield await host.start(SessionClient())


@pytest.fixture
async def caller(server):
    async with host_on(server.url) as host:
        yield host


def test_the_readme_runs(server):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.S)
    command = [
        sys.executable,
        "-Werror",
        "-c",
        example.replace("nats://localhost:4222", server.url),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("3\n", "")


async def test_the_size_limit_is_the_server_s_and_the_error_says_whether_the_call_ran(desk, caller):
    large = await refusal(caller.use("o://desk", "note", {"text": "x" * 2**20}))
    assert ("1,048,576" in large.message, "max_payload" in large.message) == (True, True)
    assert desk.log == []
    answer = await refusal(caller.use("o://desk", "note", {"text": "x", "times": 2**20}))
    assert ("The call ran" in answer.message, "max_payload" in answer.message) == (True, True)
    assert len(await caller.use("o://desk", "note", {"text": "x" * 1_048_000})) == 1_048_000


async def test_the_limit_rises_with_the_server_s(start_server):
    url = start_server("max_payload: 8MB").url
    async with host_on(url) as serving, host_on(url) as caller:
        await serving.start(SessionClient())
        assert len(await caller.use("o://desk", "note", {"text": "x" * 8_000_000})) == 8_000_000


async def test_of_hosts_that_start_one_address_together_exactly_one_gets_it(server):
    async with host_on(server.url) as a, host_on(server.url) as b, host_on(server.url) as c:
        for number in range(5):
            starts = (host.start(Node(f"o://é.{number}")) for host in (a, b, c))
            outcomes = await asyncio.gather(*starts, return_exceptions=True)
            refused = [each.code for each in outcomes if not isinstance(each, Node)]
            assert refused == [ErrorCode.INVALID_STATE] * 2


async def test_an_address_that_moves_is_followed(server, caller):
    async with host_on(server.url) as first, host_on(server.url) as second:
        old = await first.start(SessionClient())
        await caller.use("o://desk", "note", {"text": "one"})
        await first.stop(old)
        new = await second.start(SessionClient())
        await caller.use("o://desk", "note", {"text": "two"})
    assert (old.log, new.log, await caller.addresses()) == (["one"], ["two"], sorted(caller.nodes))


async def test_a_restart_of_the_server_repeats_no_call_and_hosts_come_back(server, desk, caller):
    hanging = asyncio.create_task(caller.use("o://desk", "hang"))
    await desk.busy.wait()
    server.stop()
    assert isinstance(await refusal(hanging), UnknownOutcomeError)
    unsent = await refusal(caller.use("o://desk", "note", {"text": "while down"}))
    assert (type(unsent), unsent.code) == (NotSentError, ErrorCode.FAILED_TO_DIAL_TARGET)
    server.start()
    await eventually(lambda: caller.use("o://desk", "note", {"text": "after"}))
    assert desk.log == ["hang", "after"]
    assert "o://desk" in await caller.addresses()


async def test_a_dropped_frame_ends_the_link_and_leaves_no_call_hanging(desk, caller, monkeypatch):
    await caller.use("o://desk", "ping")
    publish = nats.NATS.publish

    async def lossy(self, subject, payload=b"", *more, **options):
        if b"dropped" not in payload:
            await publish(self, subject, payload, *more, **options)

    monkeypatch.setattr(nats.NATS, "publish", lossy)
    lost = await refusal(caller.use("o://desk", "note", {"text": "dropped"}))
    assert isinstance(lost, UnknownOutcomeError)
    await caller.use("o://desk", "note", {"text": "next"})
    assert desk.log == ["next"]


async def test_calls_and_discovery_cross_a_cluster(start_server):
    first = start_server('cluster { name: c, listen: "127.0.0.1:-1" }')
    route = first.ports["cluster"][0]
    second = start_server(f'cluster {{ name: c, listen: "127.0.0.1:-1", routes: ["{route}"] }}')
    async with host_on(first.url) as serving, host_on(second.url) as caller:
        await serving.start(SessionClient())
        assert await eventually(lambda: caller.use("o://desk", "who")) == "o://peer/nats"
        assert "already served" in (await refusal(caller.start(SessionClient()))).message


async def test_the_server_decides_who_gets_in_and_a_password_is_never_shown(start_server, caplog):
    rights = 'permissions: {publish: "olane.>", subscribe: "olane.>"}'
    user = f'{{user: app, password: "p@ss/word", {rights}}}'
    url = start_server(f"authorization {{ users: [{user}] }}").url
    right, secret = url.replace("//", "//app:p%40ss%2Fword@"), "hunter" + "two"
    async with host_on(right) as serving, host_on(right) as caller:
        await serving.start(SessionClient())
        assert await caller.use("o://desk", "who") == "o://peer/nats"
    for wrong, words in (
        (url, "refused the login"),
        (url.replace("//", f"//app:{secret}@"), "refused the login"),
        (url.replace("//", f"//{secret}@"), "refused the login"),
        (f"{url}?token={secret}", "not of the form"),
    ):
        error = await refusal(host_on(wrong).__aenter__())
        assert words in error.message
        assert secret not in "".join(traceback.format_exception(error)) + caplog.text


async def test_a_server_that_is_not_there_is_named(server):
    server.stop()
    error = await refusal(host_on(server.url).__aenter__())
    assert (error.code, server.url in error.message) == (ErrorCode.FAILED_TO_DIAL_TARGET, True)
