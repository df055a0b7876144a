"""SQLite's log, and file systems that lack something."""

import asyncio
import errno
import os
import sqlite3
import stat
import sys
from contextlib import closing, suppress
from pathlib import Path
from sqlite3 import connect

import pytest

from olane import ErrorCode, StoreError
from olane.plugins.stores.sqlite import _log, _worker
from olane.plugins.stores.sqlite._schema import LOG_BYTES


async def write(host, megabytes):
    for number in range(10 * megabytes):
        await host.store.put("null", f"{id(host)} {number % 5}", os.urandom(50_000).hex())
        await asyncio.sleep(0.001)


async def test_the_log_stays_short_and_only_the_host_with_the_turn_copies_it(site):
    log = site.path.with_name("lanes.db-wal")
    async with site.host() as host:
        with _log.turn_to_checkpoint(site.path):
            before = site.path.stat().st_size
            await write(host, 5)
            assert site.path.stat().st_size == before
            assert log.stat().st_size > 2 * LOG_BYTES
        await write(host, 5)
        assert site.path.stat().st_size > before
        assert log.stat().st_size <= 2 * LOG_BYTES


def can_write(path):
    with suppress(sqlite3.OperationalError), closing(connect(path, timeout=0)) as db:
        db.execute("BEGIN IMMEDIATE")
        return True
    return False


async def test_no_checkpoint_starts_while_a_writer_could_start_the_log_afresh(site, monkeypatch):
    """That race corrupts a file in SQLite before 3.51.3. It needs a log that is wholly copied."""
    shm = []
    checkpoints = []

    def trace(statement):
        if "wal_checkpoint" in statement:
            index = os.pread(shm[0], 100, 0)  # as in sqlite.org/walformat.html
            frames, copied = (int.from_bytes(index[at : at + 4], sys.byteorder) for at in (16, 96))
            checkpoints.append("safe" if copied < frames or not can_write(site.path) else statement)

    def connect_and_trace(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(trace)
        return db

    monkeypatch.setattr(sqlite3, "connect", connect_and_trace)
    async with site.host() as one, site.host() as two:
        await one.store.put("null", "first", "1")
        shm.append(os.open(f"{site.path}-shm", os.O_RDONLY))
        await asyncio.gather(write(one, 3), write(two, 3))
        routine = len(checkpoints)
        await asyncio.gather(write(one, 1), two.store.purge())
        await one.store.purge()
    os.close(shm[0])  # only now, since it drops the process's locks on the file
    assert 0 < routine < len(checkpoints)
    assert set(checkpoints) == {"safe"}


async def test_a_place_where_sqlite_grants_no_write_ahead_log_is_refused(site, monkeypatch):
    def without_shared_memory(path, **options):
        return connect(f"{path.as_uri()}?vfs=unix-dotfile", uri=True, **options)

    monkeypatch.setattr(sqlite3, "connect", without_shared_memory)
    with pytest.raises(StoreError, match=r"cannot keep a write-ahead log.*local disk") as refused:
        async with site.host():
            pass
    assert refused.value.code is ErrorCode.NOT_CONFIGURED


async def test_a_store_needs_no_hard_links_and_is_still_its_owner_s_alone(site, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    async with site.host(tools=[]) as host:
        assert (await host.lanes.run("Go.", "o://shop")).result == "Done."
        await host.store.purge()
        files = [path for path in site.folder.glob("*lane*") if path.is_file()]
        assert len(files) == 4
        assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}


@pytest.mark.skipif(os.name != "posix", reason="This system has no such modes.")
@pytest.mark.parametrize(("mode", "folder_mode"), [(0o600, 0o700), (0o660, 0o770)])
async def test_side_files_take_the_store_s_owner_and_mode(site, mode, folder_mode):
    owner = (65534, 65534) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    site.path.touch()
    site.path.chmod(mode)
    os.chown(site.path, *owner)
    async with site.host(tools=[]) as host:
        await host.lanes.run("Go.", "o://shop")
        await host.store.purge()
        folder = site.path.with_name("lanes.db-owners")
        made = [path.stat() for path in (folder, *folder.iterdir(), Path(f"{site.path}-lock"))]
    assert [stat.S_IMODE(each.st_mode) for each in made] == [folder_mode, mode, mode]
    assert {(each.st_uid, each.st_gid) for each in made} == {owner}


async def test_a_lock_file_that_cannot_be_used_is_logged_once(site, caplog):
    lock = site.path.with_name("lanes.db-lock")
    lock.mkdir()  # which not even root can lock
    async with site.host() as host:
        await write(host, 5)
        assert caplog.text.count("lanes.db-wal keeps growing") == 1
        lock.rmdir()
        await write(host, 5)
        assert site.path.with_name("lanes.db-wal").stat().st_size <= 2 * LOG_BYTES


async def test_another_host_s_turn_to_checkpoint_is_logged_only_if_it_lasts(
    site, caplog, monkeypatch
):
    async with site.host() as host:
        with _log.turn_to_checkpoint(site.path):
            await write(host, 4)
            assert "keeps growing" not in caplog.text
            monkeypatch.setattr(_worker, "PATIENCE_SECONDS", 0)
            await write(host, 3)
    assert caplog.text.count("keeps growing") == 1
