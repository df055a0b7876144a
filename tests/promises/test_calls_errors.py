"""A call's error tells the truth, keeps its details, and carries no credential."""

import asyncio
import threading
from contextlib import asynccontextmanager

import httpx2
import pytest
from calls_support import calling
from calls_support import site as site

from helpers import answers, until
from olane import Call, Capability, CapabilityResult, ErrorCode, OlaneError, Policy, tool

TOKEN = "tenant-token-4f9a1c77e2b04d58"
ORDERS = "https://shop.example/orders"
THREADS = 1024


def refused_request(url):
    """The error of a real HTTP library, for a request that never leaves this process."""
    with httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(403))) as client:
        client.get(url).raise_for_status()


def in_a_query(token):
    refused_request(f"{ORDERS}?page=2&access_token={token}")


def in_a_query_under_any_name(token):
    refused_request(f"{ORDERS}?t={token}")


def in_a_path(token):
    refused_request(f"{ORDERS}/{token}/list")


def as_a_user_name(token):
    raise ConnectionError(f"403 from https://{token}@shop.example/orders")


def in_a_bearer_header(token):
    raise ConnectionError(f"403 from {ORDERS}, with Authorization: Bearer {token}")


def in_a_dict_of_headers(token):
    raise ConnectionError(f"403 from {ORDERS}, with { {'X-Api-Key': token} }")


def in_an_error_of_ours(token):
    raise OlaneError(f"403 from {ORDERS}?key={token}", details={"url": f"{ORDERS}?key={token}"})


def stored_bytes(site):
    return b"".join(path.read_bytes() for path in site.folder.glob("lanes.db*") if path.is_file())


async def run_with_the_token(site, turns, tools, **options):
    async with site.host(turns, tools, deps=lambda _: {"tenant": TOKEN}, **options) as host:
        return await (await host.lanes.submit("Go.", "o://shop")).wait()


@pytest.mark.parametrize(
    "fail",
    [
        in_a_query,
        in_a_query_under_any_name,
        in_a_path,
        as_a_user_name,
        in_a_bearer_header,
        in_a_dict_of_headers,
        in_an_error_of_ours,
    ],
)
async def test_a_token_in_a_tools_error_reaches_neither_the_model_nor_the_store(site, fail):
    def orders(call: Call) -> None:
        fail(call.deps["tenant"])

    lane = await run_with_the_token(site, [calling("orders"), "Done."], [orders])
    (told,) = answers(lane)
    assert TOKEN not in told
    assert "403" in told
    assert "shop.example/orders" in told
    assert b"shop.example/orders" in stored_bytes(site)
    assert TOKEN.encode() not in stored_bytes(site)


@pytest.mark.parametrize("url", [ORDERS, "https://shop.example"], ids=["path", "no path"])
async def test_a_short_token_from_deps_is_taken_out_of_a_query(site, url):
    def orders(call: Call) -> None:
        refused_request(f"{url}?t={call.deps}")

    async with site.host(
        [calling("orders"), "Done."], [orders], deps=lambda _: "k4f9a1c77"
    ) as host:
        lane = await host.lanes.run("Go.", "o://shop")
    assert "403" in answers(lane)[0]
    assert "k4f9a1c77" not in answers(lane)[0]


async def test_a_token_that_is_not_from_deps_is_taken_out_of_an_inner_calls_error(site):
    async def orders() -> None:
        in_a_query(TOKEN)

    async def report(call: Call) -> str:
        try:
            return await call.use("o://shop", "orders")
        except OlaneError as error:
            return error.message

    async with site.host([calling("report"), "Done."], [orders, report]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
    assert "page=2" in answers(lane)[0]
    assert TOKEN.encode() not in stored_bytes(site)


async def test_a_token_in_the_error_that_a_capability_returns_is_not_stored(site):
    class Orders(Capability):
        type = "orders"
        description = "List the orders."

        async def run(self, call):
            return CapabilityResult(error=f"403 from {ORDERS}?token={call.deps['tenant']}")

    lane = await run_with_the_token(site, [calling("orders"), "Done."], [], plugins=[Orders()])
    assert "403" in answers(lane)[0]
    assert TOKEN.encode() not in stored_bytes(site)


async def test_a_token_in_a_policys_error_is_not_logged(site, caplog):
    class Remote(Policy):
        name = "remote"

        async def check(self, call):
            in_a_query(TOKEN)

    async def orders() -> None:
        pass

    await run_with_the_token(site, [calling("orders"), "Done."], [orders], plugins=[Remote()])
    assert "403" in caplog.text
    assert TOKEN not in caplog.text


async def test_an_inner_calls_error_keeps_its_details_also_after_a_restart(site):
    caught = []

    async def charge() -> None:
        raise OlaneError("Declined.", ErrorCode.INVALID_ACTION, {"retry_in": [3, "days"]})

    @tool(idempotent=True)
    async def checkout(call: Call) -> None:
        try:
            await call.use("o://shop", "charge")
        except OlaneError as error:
            caught.append((error.code, error.details))
        await call.ask("Try another card?")

    turns = [calling("checkout"), "Done."]
    async with site.host(turns, [charge, checkout]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.answer("no")
    async with site.host(turns, [charge, checkout]) as host:
        await host.lanes.resume(lane.id)
    assert caught == [(ErrorCode.INVALID_ACTION, {"retry_in": [3, "days"]})] * 2


@asynccontextmanager
async def with_every_thread_hung(site, payments, timeout):
    hung = []
    free = threading.Event()

    def hang() -> None:
        hung.append(None)
        free.wait(60)

    @tool(timeout=timeout)
    def pay() -> None:
        payments.append("paid")

    async with site.host([calling("pay"), "Done."], [hang, pay]) as host:
        hanging = asyncio.gather(*(host.use("o://shop", "hang") for _ in range(THREADS)))
        try:
            await until(lambda: len(hung) == THREADS)
            yield host
        finally:
            free.set()
            await hanging


async def test_a_call_that_timed_out_before_it_got_a_thread_is_said_not_to_have_run(site):
    payments = []
    async with with_every_thread_hung(site, payments, timeout=0.05) as host:
        lane = await host.lanes.run("Pay.", "o://shop")
    assert lane.waiting_on == []
    assert "pay() did not run" in answers(lane)[0]
    assert payments == []


async def test_a_call_that_was_cancelled_before_it_got_a_thread_is_said_not_to_have_run(site):
    payments = []
    async with with_every_thread_hung(site, payments, timeout=None) as host:
        lane = await host.lanes.submit("Pay.", "o://shop")
        await until(lambda: lane.state.calls)
        await lane.cancel()
    assert "It did not run." in lane.state.calls["1.1"].result.error
    assert payments == []
