"""One address space over many processes, on ZeroMQ."""

import asyncio
import json
import os
import shutil
import socket
import sys
from contextlib import asynccontextmanager
from unittest import mock

import psutil
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import Gate, add, answers, until
from olane import (
    Call,
    ErrorCode,
    Host,
    LaneNode,
    Limits,
    Node,
    OlaneError,
    UnknownOutcomeError,
    tool,
)
from olane.plugins.transports.zeromq import keys
from olane.plugins.transports.zeromq.leader import Leader
from olane.testing import ScriptedModel
from olane.testing._transports import SameAnywhere, TransportConformance

ONE_AND_TWO = {"a": 1, "b": 2}


@pytest.fixture(autouse=True)
def quick_leader(monkeypatch):
    monkeypatch.setattr("olane.plugins.transports.zeromq.leader._SETTLING_SECONDS", 0)


@pytest.fixture
async def leader():
    async with Leader() as leader:
        yield leader


def joined(transport="ipc", **options):
    return Host(transport=transport, store="memory:", **options)


async def refusal(awaitable):
    with pytest.raises(OlaneError) as caught:
        await awaitable
    return caught.value


class TestInOneProcess(SameAnywhere):
    @pytest.fixture
    def transport(self):
        return None


class TestIpc(TransportConformance):
    @pytest.fixture
    def transport(self, leader):
        return "ipc"


class TestTcp(TransportConformance):
    @pytest.fixture
    async def transport(self):
        keys.create("home")
        async with Leader("tcp://127.0.0.1:0") as leader:
            yield leader.endpoint


@asynccontextmanager
async def olane(*words):
    """A command that serves, once it has said so."""
    command = sys.executable, "-m", "olane.plugins.cli", *map(str, words)
    child = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        assert await child.stdout.readline()
        yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.communicate()


async def test_processes_start_in_any_order_and_outlive_a_killed_leader():
    async with joined() as server, joined() as client:
        await server.start(Node("o://maths", tools=[add]))
        async with Leader():
            assert await eventually(lambda: client.use("o://maths", "add", ONE_AND_TWO)) == 3

        async with olane("leader") as child:
            await eventually(lambda: joined_use("o://maths"))
            assert f"o://leader is already served by process {child.pid}" in str(
                await refusal(Leader().__aenter__())
            )
        assert await client.use("o://maths", "add", ONE_AND_TWO) == 3
        assert await client.use("o://leader/maths/add", params=ONE_AND_TWO) == 3
        assert f"served by process {os.getpid()}" in str(
            await refusal(client.start(Node("o://maths")))
        )
        await server.start(Node("o://later"))

        async with olane("leader"):
            assert await eventually(lambda: joined_use("o://later"))
            assert await eventually(lambda: joined_use("o://maths"))


async def joined_use(address, *call, transport="ipc"):
    async with joined(transport) as host:
        return await host.use(address, *call)


async def eventually(attempt):
    for _ in range(300):
        try:
            return await attempt()
        except OlaneError:
            await asyncio.sleep(0.05)
    return await attempt()


async def test_with_no_leader_the_error_says_how_to_start_one(monkeypatch):
    monkeypatch.setattr("olane.plugins.transports.zeromq.transport._LEADER_SECONDS", 0)
    error = await refusal(joined_use("o://maths"))
    assert (error.code, "olane leader" in error.message) == (ErrorCode.FAILED_TO_DIAL_TARGET, True)


async def test_ipc_works_under_a_long_home_and_leaves_nothing_open_to_others(tmp_path, monkeypatch):
    home = tmp_path / ("long name " * 15)
    monkeypatch.setenv("OLANE_HOME", str(home))
    async with Leader() as leader, joined() as server:
        await server.start(Node("o://maths", tools=[add]))
        assert await joined_use("o://maths", "add", ONE_AND_TWO) == 3
        assert json.loads((home / "os.json").read_text()) == {
            "leaderAddress": "o://leader",
            "transports": [leader.endpoint],
        }
        for path in (home, home / "os.json", os.path.dirname(leader.endpoint[6:])):  # noqa: PTH120
            assert os.stat(path).st_mode & 0o077 == 0  # noqa: PTH116
    assert [path.name for path in home.rglob("*")] == ["run"]


async def test_a_host_without_a_transport_opens_no_socket_and_one_with_ipc_no_port(leader):
    async with joined() as server:
        await server.start(Node("o://maths"))
        assert not [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    before = len(psutil.Process().net_connections("all"))
    async with Host(store="memory:") as host:
        await host.start(Node("o://maths"))
        assert len(psutil.Process().net_connections("all")) <= before


async def test_callers_that_arrive_while_a_host_is_dialled_share_one_connection(leader):
    async def links_made(transport):
        found = await transport._ask_leader("rpc.lookup", address="o://maths")
        transport._ask_leader, looking = mock.AsyncMock(return_value=found), []
        while not (looking and looking[0].done()):  # one more at every other turn of the loop
            looking.append(asyncio.create_task(transport.look_up("o://maths")))
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        return len({link for _, link in await asyncio.gather(*looking)})

    async with joined() as server:
        await server.start(Node("o://maths"))
        for _ in range(20):
            async with joined() as client:
                assert await links_made(client.router.transport) == 1


async def test_a_node_that_moves_is_followed_and_changed_flags_are_never_trusted(leader):
    gate, model = Gate(), ScriptedModel([[("block", {})], [("block", {})], "Done."])
    gate.opened.set()
    async with joined() as first, joined() as second, joined(model=model) as client:
        node = await first.start(Node("o://moving", tools=[tool(gate.tool, read_only=True)]))
        agent = await client.start(LaneNode("o://agent"))
        await agent.run("Go.", reach=["o://moving"])
        await first.stop(node)
        await second.start(Node("o://moving", tools=[tool(gate.tool, requires_approval=True)]))
        lane = await agent.run("Go.", reach=["o://moving"])

    assert "flags of block() have changed" in answers(lane)[0]
    assert (lane.waiting_on[0].kind, gate.calls) == ("approval", 2)


async def test_a_host_that_closes_lets_a_side_effect_finish_and_answer(leader):
    gate = Gate()
    async with joined() as client:
        async with joined() as server:
            await server.start(Node("o://slow", tools=[gate.tool]))
            calling = asyncio.create_task(client.use("o://slow", "block"))
            await gate.entered.wait()
            asyncio.get_running_loop().call_later(0.05, gate.opened.set)
        assert await calling == "through"


async def test_a_host_with_too_much_to_do_refuses_by_type_and_runs_nothing(leader, monkeypatch):
    monkeypatch.setattr("olane.plugins.transports.wire._server._AT_ONCE", 5)
    gate = Gate()
    async with joined() as server, joined() as client:
        await server.start(Node("o://slow", tools=[gate.tool]))
        calls = [asyncio.create_task(client.request("o://slow", "block")) for _ in range(8)]
        await until(lambda: sum(call.done() for call in calls) == 3)
        gate.opened.set()
        codes = [(await call)["result"].get("error", {}).get("code") for call in calls]
    assert (codes.count(None), codes.count(ErrorCode.CONNECTION_LIMIT_REACHED), gate.calls) == (
        5,
        3,
        5,
    )


async def test_an_answer_over_the_limit_says_that_the_call_ran(leader):
    async with joined(limits=Limits(call_bytes=1000)) as server:
        await server.start(Node("o://big", tools=[tool(lambda: "x" * 1000, name="make")]))
        error = await refusal(joined_use("o://big", "make"))
    assert ("The call ran" in error.message, isinstance(error, UnknownOutcomeError)) == (
        True,
        False,
    )


class TestKeys:
    @pytest.fixture
    async def homes(self, tmp_path, monkeypatch):
        """A leader and a node in the home "hub". The function switches to another home."""

        def enter(name, *allowed):
            monkeypatch.setenv("OLANE_HOME", str(tmp_path / name))
            if not keys.folder().exists():
                keys.create(name)
            for other in allowed:
                shutil.copy(tmp_path / other / "keys" / f"{other}.key", keys.folder())

        enter("hub")
        async with olane("leader", "--transport", url := f"tcp://hub@127.0.0.1:{free_port()}"):
            (tmp_path / "mirror.py").write_text(
                "from olane import *\n@tool\ndef who(call: Call):\n    return call.caller\n"
            )
            async with olane("serve", tmp_path / "mirror.py", "--transport", url) as server:
                yield enter, url, server

    async def test_only_a_listed_key_gets_anything_and_it_names_the_caller(self, homes, tmp_path):
        enter, url, server = homes
        enter("guest", "hub")
        assert (
            await refusal(joined_use("o://mirror", "who", transport=url))
        ).code == ErrorCode.NOT_AUTHORIZED

        (listening,) = [
            each.laddr
            for each in psutil.Process(server.pid).net_connections()
            if each.status == "LISTEN"
        ]
        assert listening.ip == "127.0.0.1"
        with (
            zmq.Context() as context,
            context.socket(zmq.DEALER) as plain,
            context.socket(zmq.DEALER) as unlisted,
        ):
            unlisted.curve_publickey, unlisted.curve_secretkey = keys.own()
            unlisted.curve_serverkey = keys.named("hub").encode()
            for client in (plain, unlisted):
                client.linger = 0
                client.connect(f"tcp://127.0.0.1:{listening.port}")
                client.send_json(
                    {"jsonrpc": "2.0", "id": 1, "address": "o://mirror", "method": "who"}
                )
            assert (plain.poll(500), unlisted.poll(0)) == (0, 0)

        saved = b"\xef\xbb\xbf" + (keys.folder() / "guest.key").read_bytes().replace(b"\n", b"\r\n")
        (tmp_path / "hub" / "keys" / "Laptop.KEY").write_bytes(saved)
        assert await joined_use("o://mirror", "who", transport=url) == "o://peer/Laptop"
        async with joined(url) as rival:
            assert "o://mirror is already served by process" in str(
                await refusal(rival.start(Node("o://mirror")))
            )

    async def test_what_is_missing_or_unsafe_is_named(self):
        assert "olane keys NAME" in str(await refusal(joined("tcp://127.0.0.1:1").__aenter__()))
        keys.create("home")
        for url, words in (
            ("tcp://hub@127.0.0.1:1", "no hub.key"),
            ("tcp://127.0.0.1", "HOST:PORT"),
            ("ipc:///x", "just ipc"),
        ):
            assert words in str(await refusal(joined(url).__aenter__()))
        with pytest.raises(OlaneError, match="exists"):
            keys.create("again")
        (keys.folder() / "home.secret").chmod(0o644)
        assert "chmod 600" in str(await refusal(joined("tcp://127.0.0.1:1").__aenter__()))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["o://maths", "add", "2.0", "\ud800", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["a", "id", "for", "address", "origin", "timeout", "flags"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=6,
)
_GOOD = {"jsonrpc": "2.0", "id": 1, "address": "o://maths", "method": "add", "params": ONE_AND_TWO}
_CONTROL = st.builds(
    lambda method, params: {"jsonrpc": "2.0", "id": 1, "method": f"rpc.{method}", "params": params},
    st.sampled_from(["submit", "store", "inner", "lookup", "nothing"]),
    _JSON,
)
_DAMAGED = st.builds(
    lambda key, value: _GOOD | {key: value},
    st.sampled_from(["jsonrpc", "address", "method", "params", "olane"]),
    _JSON,
)
_BAD_FRAMES = st.one_of(
    st.binary(max_size=50).map(lambda data: [data]),
    st.lists(st.binary(max_size=5), min_size=2, max_size=4),
    (
        _JSON
        | _CONTROL
        | _DAMAGED.filter(lambda m: m != _GOOD and m["method"] and m.get("olane") != 1)
    ).map(lambda value: [json.dumps(value).encode()]),
    st.sampled_from([[], 1, "x", {"origin": 1}, {"timeout": "x"}, {"flags": 1}]).map(
        lambda meta: [json.dumps(_GOOD | {"meta": meta}).encode()]
    ),
    st.integers(210, 40_000).map(
        lambda depth: [b'{"params":' + b"[" * depth + b"]" * depth + b"}"]
    ),
    st.integers(1, 100_000).map(
        lambda over: [json.dumps(_GOOD | {"pad": "x" * (100_000 + over)}).encode()]
    ),
)


async def test_a_bad_frame_gets_an_error_and_the_node_goes_on_serving(leader, caplog):
    def try_frames(endpoint):
        with zmq.Context() as context, context.socket(zmq.DEALER) as client:
            client.linger, client.rcvtimeo = 0, 30_000
            client.connect(endpoint)

            @settings(max_examples=400)
            @given(_BAD_FRAMES)
            def check(frames):
                client.send_multipart(frames)
                assert client.recv_json()["result"]["error"]["code"] in tuple(ErrorCode)
                client.send_json(_GOOD | {"caller": "o://admin"})
                assert client.recv_json() == {
                    "jsonrpc": "2.0",
                    "id": 1,
                    "result": {"success": True, "data": 3},
                }

            check()
            client.send_json(_GOOD | {"olane": 2})
            assert "protocol version 2" in client.recv_json()["result"]["error"]["message"]
            client.send_json(
                _GOOD | {"method": "who", "params": {}, "meta": {"caller": "o://admin"}}
            )
            assert client.recv_json()["result"]["data"] == "o://peer/local"

    async def who(call: Call):
        return call.caller

    async with joined(limits=Limits(call_bytes=100_000)) as server:
        await server.start(Node("o://maths", tools=[add, who]))
        await asyncio.to_thread(try_frames, server.router.transport._endpoint)
    assert not caplog.text


_FLOOD = """
import asyncio, collections, json, olane

async def main():
    outcomes, numbers = collections.Counter(), iter(range(12_500))
    async with olane.Host(transport="ipc", store="memory:") as host:
        async def caller():
            for number in numbers:
                try:
                    echoed = await host.use("o://slow", "echo", {"value": number})
                    outcomes[str(echoed == number)] += 1
                except olane.OlaneError as error:
                    outcomes[error.code.name] += 1
        await asyncio.gather(*(caller() for _ in range(1000)))
    print(json.dumps(outcomes))

asyncio.run(main())
"""
_SLOW = """
import asyncio, olane
turns = asyncio.Semaphore(50)

@olane.tool
async def echo(value: int):
    async with turns:
        await asyncio.sleep(0.01)
    return value
"""


@pytest.mark.outside
async def test_a_flood_of_calls_is_all_answered_with_flat_memory_and_descriptors(leader, tmp_path):
    (tmp_path / "slow.py").write_text(_SLOW)
    async with olane("serve", tmp_path / "slow.py") as child, joined() as host:
        # The first call imports the validator, whose files would count as descriptors.
        assert await host.use("o://slow", "echo", {"value": 0}) == 0
        server, samples = psutil.Process(child.pid), []
        idle = server.num_fds()
        pipe = asyncio.subprocess.PIPE
        clients = [
            await asyncio.create_subprocess_exec(sys.executable, "-c", _FLOOD, stdout=pipe)
            for _ in range(8)
        ]
        done = asyncio.gather(*(client.communicate() for client in clients))
        while not done.done():
            samples.append((server.memory_info().rss, server.num_fds()))
            await asyncio.wait([done], timeout=0.2)

    outcomes = [json.loads(printed) for printed, _ in done.result()]
    assert [sum(each.values()) for each in outcomes] == [12_500] * 8
    assert set().union(*outcomes) <= {"True", "CONNECTION_LIMIT_REACHED"}
    assert sum(each["True"] for each in outcomes) > 50_000
    memory, descriptors = zip(*samples, strict=True)
    assert max(memory) < 1.15 * max(memory[: len(memory) // 2])
    assert max(descriptors) <= idle + 8
