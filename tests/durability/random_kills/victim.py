"""One process: a host with a shop's tools, and clients that start its lanes and answer them."""

import asyncio
import ctypes
import json
import random
import time
from contextlib import contextmanager

from ledger import job_of
from plans import SIDE_EFFECTS, intent_of

from olane import Call, Host, LaneNode, OlaneError, StoreError, tool

CLIENTS = 3


class Activity(ctypes.Structure):
    """What a victim is in the middle of. It is in memory that the killer shares."""

    _fields_ = [
        ("steps", ctypes.c_int),  # tool calls, model calls and writes that it has begun
        ("tools", ctypes.c_int),
        ("writes", ctypes.c_int),
        ("model_calls", ctypes.c_int),
        ("is_spared", ctypes.c_bool),
    ]


def receipt(name):
    return f"[{name}]"


class Victim:
    """It is made once, and works in each forked child, so that a kill costs little."""

    def __init__(self, store, ledger, plans):
        self._ledger = ledger
        self._plans = plans
        self._host = Host(store=store, model=plans.model(self._think))
        self._shop = LaneNode("o://shop", tools=self._tools())
        self._near_the_limit = set()

    async def work(self, next_job, activity, seed):
        """Until `next_job` gives None."""
        self._activity = activity
        self._chance = random.Random(seed)
        async with self._host as host:
            self._count_writes(host.store)
            await host.start(self._shop)
            await asyncio.gather(*(self._be_a_client(next_job) for _ in range(CLIENTS)))

    # What the killer sees

    def _begin(self, kind):
        activity = self._activity
        # Olane gives a lane up after five crashes at one step, as chance alone would bring about.
        # So the host of a lane that has had three lives until that lane ends or waits.
        owned = self._host.lanes.active_lanes
        self._near_the_limit |= {lane.id for lane in owned if lane.state.crashes >= 3}
        activity.is_spared = bool(self._near_the_limit)
        activity.steps += 1
        setattr(activity, kind, getattr(activity, kind) + 1)

    def _end(self, kind):
        setattr(self._activity, kind, getattr(self._activity, kind) - 1)

    @contextmanager
    def _busy_with(self, kind):
        self._begin(kind)
        try:
            yield
        finally:
            self._end(kind)

    def _count_writes(self, store):
        append = store.append

        def counted(batch):
            self._begin("writes")
            written = asyncio.ensure_future(append(batch) or asyncio.sleep(0))
            written.add_done_callback(lambda _: self._end("writes"))
            if batch.release:
                written.add_done_callback(lambda _: self._near_the_limit.discard(batch.lane))
            return written

        store.append = counted

    # The application

    def _moment(self):
        return self._chance.choice([0, 0.001, 0.005])

    async def _think(self):
        with self._busy_with("model_calls"):
            await asyncio.sleep(self._moment())

    async def _act(self, name, call):
        with self._busy_with("tools"):
            await asyncio.sleep(self._moment())
            self._ledger.note("effect", name, call.idempotency_key)
            await asyncio.sleep(self._moment())
        return receipt(name)

    def _tools(self):
        @tool(read_only=True)
        async def look(name: str) -> str:
            with self._busy_with("tools"):
                await asyncio.sleep(self._moment())
            return "Seen."

        @tool
        async def mail(name: str, call: Call) -> str:
            return await self._act(name, call)

        @tool
        def label(name: str, call: Call) -> str:
            self._ledger.note("effect", name, call.idempotency_key)
            time.sleep(self._moment())
            return receipt(name)

        @tool(requires_approval=True)
        async def refund(name: str, call: Call) -> str:
            return await self._act(name, call)

        @tool(idempotent=True)
        async def charge(name: str, call: Call) -> str:
            return await self._act(name, call)

        @tool(read_only=True)
        async def confirm(name: str, call: Call) -> str:
            return await call.ask(name)

        @tool(idempotent=True)
        async def checkout(name: str, call: Call) -> str:
            receipts = []
            for method, inner_name in self._plans.inner_calls(name):
                try:
                    receipts.append(await call.use("o://shop", method, {"name": inner_name}))
                except OlaneError:
                    if method != "refund" or self._plans.is_approved(inner_name):
                        raise
            return " ".join(receipts)

        @tool(idempotent=True)
        async def delegate(name: str, call: Call) -> str:
            return (await call.spawn(intent_of(name))).result

        return [look, mail, label, refund, charge, confirm, checkout, delegate]

    # Its clients. They share the open jobs with those of the other victims, and race for them.

    async def _be_a_client(self, next_job):
        while job := next_job(self._chance):
            previous = None
            for name in self._plans.conversation(job):
                lane = await self._start(name, previous)
                if not await self._see_through(name, lane):
                    break
                previous = lane.id
            else:
                self._ledger.close_job(job)

    async def _start(self, name, previous):
        """What was acknowledged is never sent again, which would hide its loss."""
        lanes = self._host.lanes
        if acknowledged := self._ledger.details("started", name):
            return await lanes.load(acknowledged[0])
        start = self._chance.choice([lanes.submit, lanes.submit, lanes.enqueue])
        lane = await start(intent_of(name), "o://shop", id=id_of(name), previous=previous)
        self._ledger.note("started", name, lane.id)
        return lane

    async def _see_through(self, name, lane):
        """False if the client tires of it first, and leaves it to others and to adoption."""
        while not lane.status.ended:
            try:
                await asyncio.wait_for(lane.wait(), 0.3)
            except TimeoutError:
                return False
            if not lane.status.ended and not await self._answer_waits(name, lane):
                await asyncio.sleep(0.01)
                return False
        await lane.wait()
        self._ledger.note("ended", name, lane.cid)
        return True

    async def _answer_waits(self, name, lane):
        entries = self._ledger.entries(job_of(name))
        acknowledged = {detail for kind, _, detail in entries if kind == "answered"}
        waits = await (await self._host.lanes.load(lane.id)).open_waits()
        for owner, wait in waits:
            answered = f"{owner.id} {wait.id}"
            if answered in acknowledged:
                self._ledger.report(f"An acknowledged answer was lost: {answered}")
            with _unless_another_was_first():
                await self._answer(owner, wait)
                self._ledger.note("answered", name, answered)
        return bool(waits)

    async def _answer(self, lane, wait):
        if wait.kind == "answer":
            await lane.answer("Yes.", wait.id)
            return
        name = json.loads(wait.arguments)["name"]
        if wait.kind == "approval" and self._plans.is_approved(name):
            self._ledger.note("approving", name)
            await lane.approve(wait.id)
        elif wait.kind == "approval":
            await lane.deny(wait.id)
        elif wait.kind != "outcome" or wait.method not in SIDE_EFFECTS:
            self._ledger.report(f"A person was asked needlessly: {wait}")
        elif self._ledger.details("effect", name):  # as a person would, it looks at the world
            await lane.resolve(wait.id, result=receipt(name))
            self._ledger.note("had worked", name, wait.id)
        else:
            await lane.resolve(wait.id, retry=True)
            self._ledger.note("had not run", name, wait.id)


def id_of(name):
    return name.replace("/", ".")


@contextmanager
def _unless_another_was_first():
    try:
        yield
    except OlaneError as error:
        if isinstance(error, StoreError) or "already has another answer" not in error.message:
            raise
