"""Processes are killed at the worst moments. Nothing happens twice, and nothing is lost."""

import asyncio
import itertools
from collections import Counter
from unittest import mock

import pytest
from victims import KILLED, Site, die

from olane import Call, tool
from olane.kit import Runner
from olane.plugins.archive import verify
from olane.plugins.stores.sqlite import _worker
from olane.plugins.stores.sqlite.store import SqliteStore
from olane.records import Reply
from olane.testing import FunctionModel

TURNS = {
    "Refund it.": [
        [("look", {}), ("look", {})],
        [("mail", {})],
        [("look", {}), ("refund", {}), ("mail", {})],
        [("delegate", {})],
        "Done.",
    ],
    "Tell the warehouse.": [[("mail", {})], "Told."],
}
EFFECTS = {"Refund it.": ["2.1", "3.2", "3.3"], "Tell the warehouse.": ["1.1"]}


def next_turn(conversation):
    (turns,) = (turns for intent, turns in TURNS.items() if intent in conversation.messages[0].text)
    return turns[sum(isinstance(message, Reply) for message in conversation.messages)]


def shop_tools(site, tick):
    async def act(call):
        tick()
        await asyncio.sleep(0)
        site.note("effect", call.lane.id, call.key)
        await asyncio.sleep(0)
        tick()
        return "done"

    @tool(read_only=True)
    async def look() -> str:
        tick()
        return "a teapot"

    @tool
    async def mail(call: Call) -> str:
        return await act(call)

    @tool(requires_approval=True)
    async def refund(call: Call) -> str:
        assert call.lane.id in site.noted("approving")
        return await act(call)

    @tool(idempotent=True)
    async def delegate(call: Call) -> str:
        return (await call.spawn("Tell the warehouse.")).result

    return [look, mail, refund, delegate]


async def answer(site, lane):
    """Approve, and settle an unknown outcome as a person would: by looking at what happened."""
    for owner, wait in await lane.open_waits():
        if wait.kind == "approval":
            site.note("approving", owner.id)
            await owner.approve(wait.id)
            site.note("approved", owner.id)
        elif f"{owner.id} {wait.key}" in site.noted("effect"):
            await owner.resolve(wait.id, result="done")
            site.note("resolved", "worked")
        else:
            await owner.resolve(wait.id, retry=True)
            site.note("resolved", "retry")


class TickingStore(SqliteStore):
    """Ticks before each write, inside its transaction, and after its commit."""

    def __init__(self, path, tick):
        super().__init__(path)
        self._tick = tick

    def _ticking(self, work):
        def ticking(*arguments):
            outcome = work(*arguments)
            self._tick()
            return outcome

        return ticking

    async def open(self):
        names = "append_all", "append_rows"
        ticking = {name: self._ticking(getattr(_worker, name)) for name in names}
        self._patch = mock.patch.multiple(_worker, **ticking)
        self._patch.start()
        await super().open()

    async def close(self):
        await super().close()
        self._patch.stop()

    def _write(self, work, *mode):
        self._tick()
        written = super()._write(self._ticking(work) if callable(work) else work, *mode)
        written.add_done_callback(lambda _: self._tick())
        return written


async def see_it_through(site, fatal_tick=None, write_before_call=True):
    ticks = itertools.count(1)

    def tick():
        if next(ticks) == fatal_tick:
            die()

    if not write_before_call:
        commit = Runner.commit
        Runner.commit = lambda self, sync=False: asyncio.sleep(0) if sync else commit(self)
    store, model = TickingStore(site.path, tick), FunctionModel(next_turn)
    async with site.host(tools=shop_tools(site, tick), store=store, model=model) as host:
        lane = await host.lanes.submit("Refund it.", "o://shop", id="refund")
        site.note("started", lane.id)
        while not (await lane.wait()).status.ended:
            await answer(site, lane)
        site.note("finished", lane.id, lane.cid)


async def check_nothing_acknowledged_is_lost(site):
    async with site.host() as host:
        stored = {info.id: info for info in await host.lanes.list(limit=None)}
        assert set(site.noted("started")) <= set(stored)
        assert set(site.noted("finished")) <= {f"{info.id} {info.cid}" for info in stored.values()}
        for lane in set(site.noted("approved")):
            rows = await host.store._rows(
                "SELECT signals.id FROM signals JOIN lanes ON lane = number WHERE lanes.id = ?",
                lane,
            )
            assert any(signal.startswith("approval:") for (signal,) in rows)


async def check_each_effect_happened_once(site):
    effects = Counter(site.noted("effect"))
    assert [effect for effect, count in effects.items() if count > 1] == [], "an effect repeated"
    assert site.noted("logged") == site.noted("raised") == []
    async with site.host() as host:
        for info in await host.lanes.list(limit=None):
            await verify(host, info.id)
            lane = await host.lanes.load(info.id)
            assert lane.result == TURNS[lane.intent][-1]
            assert [
                call.result.error for call in lane.state.calls.values() if call.result.error
            ] == []
            assert all(effects[f"{lane.id} {call}"] for call in EFFECTS[lane.intent])


async def kill_at_every_tick(folder, **options):
    """Returns how many ticks there were, and how the unknown outcomes were settled."""
    resolved = set()
    for tick in itertools.count(1):
        with Site(folder / str(tick)) as site:
            status = await site.run(see_it_through, tick, *options.values())
            await check_nothing_acknowledged_is_lost(site)
            await see_it_through(site)
            await check_each_effect_happened_once(site)
            assert len(site.noted("effect")) == 4
            resolved.update(site.noted("resolved"))
        if status != KILLED:
            assert status == 0
            return tick - 1, resolved
    return None


@pytest.mark.outside
async def test_a_kill_at_any_write_repeats_no_effect_and_loses_nothing(tmp_path):
    ticks, resolved = await kill_at_every_tick(tmp_path)
    assert ticks > 60
    assert resolved == {"worked", "retry"}


@pytest.mark.outside
async def test_the_kills_find_a_repeat_if_the_write_before_the_call_is_taken_out(tmp_path):
    with pytest.raises(AssertionError, match="an effect repeated"):
        await kill_at_every_tick(tmp_path, write_before_call=False)


async def die_after_each_step_of_a_sub_lane(site):
    @tool(idempotent=True)
    async def step(number: int) -> None:
        if str(number) not in site.noted("step"):
            site.note("step", number)
            die()

    @tool(idempotent=True)
    async def delegate(call: Call) -> str:
        return (await call.spawn("Step.")).result

    def next_turn(conversation):
        turn = len(conversation.messages) // 2
        if "Step." in conversation.messages[0].text:
            return [("step", {"number": turn})] if turn < 6 else "Stepped."
        return "Done." if turn else [("delegate", {})]

    async with site.host(tools=[step, delegate], model=FunctionModel(next_turn)) as host:
        await host.lanes.run("Delegate.", "o://shop", id="parent")


@pytest.mark.outside
async def test_a_parent_is_not_given_up_while_its_sub_lane_gets_somewhere(site):
    statuses = [await site.run(die_after_each_step_of_a_sub_lane) for _ in range(7)]
    assert statuses == [KILLED] * 6 + [0]
