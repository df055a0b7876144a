"""A nearly full disk takes small records and no large ones. With more room the lane goes on."""

import os
import resource
import signal
from contextlib import contextmanager, suppress

import pytest
from calls_support import calling
from calls_support import site as site

from olane import OlaneError, StoreError, tool

ROOM = 1_500_000
RETRIES = 7  # more than the crashes after which a lane is given up


@contextmanager
def little_room():
    """For this whole process, so only for one that a test has started."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def shop(site, **flags):
    @tool(**flags)
    async def export() -> str:
        site.note("exported", "once")
        return os.urandom(ROOM).hex()

    return site.host([calling("export"), "Done."], [export])


async def start_and_retry(host, retries):
    with pytest.raises(StoreError):
        await host.lanes.run("Export.", "o://shop", id="job")
    for _ in range(retries):
        await retry(host)


async def retry(host):
    with suppress(OlaneError):
        await host.lanes.resume("job")


async def retry_in_one_host(site, flags):
    async with shop(site, **flags) as host:
        with little_room():
            await start_and_retry(host, RETRIES)
        await retry(host)


async def retry_in_new_hosts(site):
    with little_room():
        async with shop(site, read_only=True) as host:
            await start_and_retry(host, 0)
        for _ in range(RETRIES):
            async with shop(site, read_only=True) as host:
                await retry(host)
    async with shop(site, read_only=True) as host:
        await retry(host)


async def outcome(site):
    async with site.host() as host:
        lane = await host.lanes.load("job")
    return lane.status, lane.error


@pytest.mark.parametrize("flag", ["read_only", "idempotent"])
async def test_retries_on_a_nearly_full_disk_are_not_counted_as_crashes(site, flag):
    assert await site.run(retry_in_one_host, {flag: True}) == 0
    assert await outcome(site) == ("completed", None)


async def test_restarts_on_a_nearly_full_disk_are_not_counted_as_crashes(site):
    assert await site.run(retry_in_new_hosts) == 0
    assert await outcome(site) == ("completed", None)


async def test_the_result_of_a_side_effect_is_stored_once_there_is_room_for_it(site):
    assert await site.run(retry_in_one_host, {}) == 0
    assert await outcome(site) == ("completed", None)
    assert site.noted("exported") == ["once"]
