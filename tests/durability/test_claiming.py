"""A store cannot tell one host's claims apart, so the host itself must run a lane only once."""

import asyncio

from helpers import Gate
from olane import Host, LaneNode
from olane.plugins.stores.memory import MemoryStore
from olane.testing import ScriptedModel


class SlowToAcknowledge(MemoryStore):
    def __init__(self):
        super().__init__()
        self.has_a_new_lane = asyncio.Event()
        self.may_acknowledge = asyncio.Event()

    def append(self, batch):
        super().append(batch)
        if batch.position:
            return None
        self.has_a_new_lane.set()
        return self.may_acknowledge.wait()


async def test_a_lane_that_is_loaded_while_its_start_is_being_stored_runs_once(caplog):
    store = SlowToAcknowledge()
    gate = Gate()
    async with Host(store=store, model=ScriptedModel([[("block", {})], "Done."])) as host:
        shop = await host.start(LaneNode("o://shop", tools=[gate.tool]))
        running = asyncio.create_task(shop.run("Go.", id="order"))
        await store.has_a_new_lane.wait()
        early = await host.lanes.load("order")
        store.may_acknowledge.set()
        await gate.entered.wait()
        following = asyncio.create_task(early.wait())
        await asyncio.sleep(0.1)  # time in which it could take the lane
        gate.opened.set()
        assert (await running).result == (await following).result == "Done."
    assert (gate.calls, caplog.text) == (1, "")
