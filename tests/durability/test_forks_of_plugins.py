"""Forks, and what the built-in plugins hold: SQLite connections, sockets and lock files."""

import asyncio
import os
import socket
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from test_forks import in_a_folder_of_its_own, lines, pytestmark, run, running  # noqa: F401

from helpers import add, until
from olane import Host, Limits, Node, UnknownOutcomeError
from olane.plugins.agents import Broker
from olane.plugins.transports.zeromq import keys
from olane.plugins.transports.zeromq.leader import Leader


def test_mail_from_a_child_is_kept_whichever_broker_it_uses():
    run("outlive_the_parents_broker", "")
    with Broker() as broker:
        texts = [mail.text for mail in broker.inbox("reader")]
    assert texts == ["parent", "child-1", "child-2", "stranger-1", "stranger-2", "child-3"]


def test_a_fork_that_waits_for_one_connection_does_not_hold_up_the_others(store_url):
    run("fork_during_a_long_job", store_url)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
async def test_a_fork_leaves_the_settings_of_a_stores_connection_as_they_were(store_url):
    names = "secure_delete", "fullfsync", "journal_size_limit", "wal_autocheckpoint", "synchronous"

    def settings(db):
        return {name: db.execute(f"PRAGMA {name}").fetchall() for name in names}

    async with Host(store=store_url) as host:
        before = await host.store._write(settings)
        if (child := os.fork()) == 0:
            os._exit(0)
        await asyncio.to_thread(os.waitpid, child, 0)
        assert await host.store._write(settings) == before


@pytest.fixture(params=["ipc", "tcp"])
def transport(request):
    if request.param == "ipc":
        return "ipc"
    keys.create("own")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.parametrize("was_the_leader", [False, True], ids=["a peer", "the leader"])
async def test_an_orphan_does_not_keep_its_dead_parents_addresses(transport, was_the_leader):
    # So patient that only a closed socket can tell it that the peer is gone.
    host = Host(store="memory:", transport=transport, limits=Limits(silence_seconds=600))
    async with AsyncExitStack() as stack, asyncio.timeout(20):
        if was_the_leader:
            await asyncio.to_thread(Path("lead").touch)
        else:
            await stack.enter_async_context(Leader(transport))
        program = stack.enter_context(running("die_while_serving", transport))
        await until(lambda: lines("serving"))
        await stack.enter_async_context(host)
        with pytest.raises(UnknownOutcomeError):
            await host.use("o://till", "fork_and_die")
        await asyncio.to_thread(program.wait)
        if was_the_leader:
            await stack.enter_async_context(Leader(transport))
        await host.start(Node("o://till", tools=[add]))
        os.killpg(program.pid, 0)  # the orphan still lives
