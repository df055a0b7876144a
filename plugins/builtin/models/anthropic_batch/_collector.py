"""The node that sends a host's batches, and watches the store for those of its lanes."""

import asyncio
from contextlib import aclosing, suppress

from attrs import evolve

from olane import Host, LaneStatus, Node
from olane.kit import logger, now_ms, redacted_message
from olane.plugins.models.anthropic_batch._api import ApiError
from olane.plugins.models.anthropic_batch._polling import Poller
from olane.plugins.models.anthropic_batch._sending import Sender
from olane.plugins.models.anthropic_batch._storage import Stage, Storage, StoredBatch

COLLECTOR = "o://anthropic-batches"
_FIRST_LOOK_SECONDS = 0.5
_LOOK_SECONDS = 5
_STORE_TROUBLE_MS = 5000


class Collector(Node):
    """Sends the turns of this host's lanes to Anthropic in batches, and collects the replies."""

    system_node = True

    def __init__(self, host: Host) -> None:
        super().__init__(COLLECTOR)
        self._host = host
        self._next_looks: dict[str, int] = {}
        self._is_failing = False

    async def on_start(self) -> None:
        self.storage = Storage(self._host.store)
        self.poller = Poller(self.storage)
        self.sender = Sender(self.storage, self.poller)
        self._task = asyncio.create_task(self._watch())

    async def on_stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        await self.sender.send_all()

    async def _watch(self) -> None:
        pause = _FIRST_LOOK_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self.poller.has_news.wait()
            self.poller.has_news.clear()
            self.poller.drop_unused_results()
            await self._look_at_all()
            pauses = [(at - now_ms()) / 1000 for at in self._next_looks.values()]
            pause = min([_LOOK_SECONDS, *pauses])

    async def _look_at_all(self) -> None:
        try:
            names = await self.storage.names()
        except Exception as error:
            self._note_failure(error)
            self._next_looks = dict.fromkeys(self._next_looks, now_ms() + _STORE_TROUBLE_MS)
            return
        for name in self._next_looks.keys() - set(names):
            self.poller.forget(name)
        self._next_looks = {name: self._next_looks.get(name, 0) for name in names}
        for name in names:
            if self._next_looks[name] <= now_ms():
                try:
                    pause_ms = await self._look_at(name)
                    self._is_failing = False
                except Exception as error:
                    self._note_failure(error)
                    pause_ms = _STORE_TROUBLE_MS
                self._next_looks[name] = now_ms() + pause_ms

    def _note_failure(self, error: Exception) -> None:
        if not self._is_failing:
            logger.warning("The batches could not be watched: %s", redacted_message(error))
        self._is_failing = True

    async def _look_at(self, name: str) -> int:
        """Returns how many ms to leave it alone for."""
        batch = await self.poller.advance(name)
        if batch is None:
            return _STORE_TROUBLE_MS
        if now_ms() < batch.deadline:
            return batch.poll_ms
        if not batch.stage.is_final:
            await self._attend_to_an_open_batch(batch)
        elif not batch.has_woken_its_lanes:
            await self.poller.finish(batch, batch.stage)
        elif await self.storage.drop_finished_members(name):
            await self.storage.remove(name)
        return batch.poll_ms

    async def _attend_to_an_open_batch(self, batch: StoredBatch) -> None:
        async with aclosing(self.storage.waiting_lanes(batch.name)) as lanes:
            is_wanted = await anext(lanes, None) is not None
        can_poll = self.poller.api_of(batch.name) is not None
        if not is_wanted:
            await self._cancel(batch)
        elif not can_poll and await self._unattended_ms(batch) > 2 * batch.poll_ms:
            await self._wake_one_lane(batch)

    async def _unattended_ms(self, batch: StoredBatch) -> int:
        last = await self.storage.last_poll(batch.name)
        return abs(now_ms() - (last.at or batch.sent_at))

    async def _wake_one_lane(self, batch: StoredBatch) -> None:
        """No host polls this batch. The one that resumes the lane has its model, and then will."""
        async with aclosing(self.storage.waiting_lanes(batch.name)) as lanes:
            async for info in lanes:
                if info.node in self._host.nodes and not (info.blocked or info.held):
                    if info.status is LaneStatus.WAITING and not info.signalled:
                        await self.storage.wake(info.id)
                    return

    async def _cancel(self, batch: StoredBatch) -> None:
        """No lane wants its reply any more."""
        api = self.poller.api_of(batch.name)
        if api is None:
            # Only once it is clear that no other host can cancel it.
            if await self._unattended_ms(batch) > 10 * batch.poll_ms:
                await self.poller.finish(batch, Stage.LOST)
        elif batch.id and not batch.is_cancelled:
            with suppress(ApiError):  # the next look tries again, and a poll logs an outage
                await api.cancel(batch.id)
                await self.storage.save(evolve(batch, is_cancelled=True))
