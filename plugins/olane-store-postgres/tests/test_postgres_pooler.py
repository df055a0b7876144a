"""Behind the real PgBouncer."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from olane import ErrorCode, Host, LaneNode, StoreError
from olane.testing import ScriptedModel

CONFIGURATION = """
[databases]
* = host=127.0.0.1 port={server.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
"""


@contextmanager
def pooler(server, url, **settings):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        lines = "".join(f"{name} = {value}\n" for name, value in settings.items())
        Path(folder, "ini").write_text(CONFIGURATION.format(server=server, port=port) + lines)
        Path(folder, "users").write_text(f'"olane" "{server.password}"\n')
        user = {}
        if os.geteuid() == 0:  # which PgBouncer refuses
            user = {"user": "nobody", "extra_groups": []}
            for path in (folder, *Path(folder).iterdir()):
                shutil.chown(path, "nobody")
        with subprocess.Popen(["pgbouncer", "--quiet", "ini"], cwd=folder, **user) as process:
            try:
                pooled = url.replace(f":{server.port}/", f":{port}/")
                wait_until_it_listens(process, pooled)
                yield pooled
            finally:
                process.kill()


def wait_until_it_listens(process, url):
    deadline = time.monotonic() + 30
    while True:
        try:
            return psycopg.connect(url).close()
        except psycopg.OperationalError:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def settings_of_backends(url, count):
    """Holding them all at once also makes the pooler open so many."""
    connections = [psycopg.connect(url) for _ in range(count)]
    found = [db.execute("SHOW synchronous_commit").fetchone()[0] for db in connections]
    for db in connections:
        db.rollback()
        db.close()
    return found


@pytest.mark.parametrize("backends", [1, 2, 3])
@pytest.mark.parametrize("in_turn", [0, 1])
async def test_a_pooler_in_transaction_mode_is_refused_and_its_backends_are_unchanged(
    server, url, backends, in_turn
):
    settings = {"default_pool_size": backends, "server_round_robin": in_turn}
    with pooler(server, url, pool_mode="transaction", **settings) as pooled:
        settings_of_backends(pooled, backends)
        with pytest.raises(StoreError, match=r"in transaction .* session mode") as refused:
            async with Host(store=pooled):
                pass
        assert refused.value.code is ErrorCode.NOT_CONFIGURED
        assert settings_of_backends(pooled, backends) == ["on"] * backends


async def test_a_pooler_in_session_mode_needs_no_more_than_three_connections_a_host(server, url):
    model = ScriptedModel(["Done."])
    with pooler(server, url, pool_mode="session", default_pool_size=6) as pooled:
        async with (
            asyncio.timeout(30),
            Host(store=pooled, model=model, adopt=False) as one,
            Host(store=pooled, adopt=False) as two,
        ):
            await one.start(LaneNode("o://shop"))
            lane = await one.lanes.create_lane("Go.", "o://shop")
            assert not await two.store.claim(lane.id)
            await lane.execute()
            assert (await two.lanes.load(lane.id)).result == "Done."
