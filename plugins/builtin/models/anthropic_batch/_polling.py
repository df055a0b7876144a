"""Taking a stored batch to its end. Any host can, and each step is safe to repeat."""

import asyncio
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from attrs import define, evolve

from olane.kit import logger, now_ms
from olane.plugins.models.anthropic_batch._api import Api, ApiError, Results
from olane.plugins.models.anthropic_batch._outcomes import usage_of
from olane.plugins.models.anthropic_batch._storage import Stage, Storage, StoredBatch
from olane.records import NO_USAGE

_KEEP_RESULTS_MS = 60_000  # after their last use
_OTHER_KEY_MS = 2 * 24 * 3600 * 1000
_OTHER_KEY = "It was sent with another API key, and this one does not find it."


@define
class _Download:
    outcome: Results | ApiError
    keep_until: int


class Poller:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._apis: dict[str, Api] = {}
        self._downloads: dict[str, _Download] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.has_news = asyncio.Event()

    def use(self, name: str, api: Api) -> None:
        """Only a lane knows its model, so this host polls the batches whose lanes it has run."""
        if name not in self._apis:
            self.has_news.set()
        self._apis[name] = api

    def api_of(self, name: str) -> Api | None:
        return self._apis.get(name)

    def forget(self, name: str) -> None:
        self._apis.pop(name, None)
        self._downloads.pop(name, None)

    def drop_unused_results(self) -> None:
        now = now_ms()
        self._downloads = {
            name: each for name, each in self._downloads.items() if each.keep_until > now
        }

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    async def advance(self, name: str) -> StoredBatch | None:
        """Take the next step if one is due. Returns the batch as it then is."""
        batch = await self._storage.batch(name)
        if batch is None or batch.stage.is_final or now_ms() < batch.deadline:
            return batch
        async with self._lock(name):
            batch = await self._storage.batch(name)
            if batch is None or batch.stage.is_final or now_ms() < batch.deadline:
                return batch
            if batch.stage is Stage.GATHERING:
                await self._give_up_its_sender(name)
            elif (api := self._apis.get(name)) and await self._is_due(batch):
                await self._poll(batch, api)
            return await self._storage.batch(name)

    async def _give_up_its_sender(self, name: str) -> None:
        await self._storage.take_permit(name)
        batch = await self._storage.batch(name)
        if batch and batch.stage is Stage.GATHERING:
            await self.finish(batch, Stage.ABANDONED)

    async def _is_due(self, batch: StoredBatch) -> bool:
        since = now_ms() - (await self._storage.last_poll(batch.name)).at
        return abs(since) >= batch.poll_ms  # a clock may have been set back

    async def _poll(self, batch: StoredBatch, api: Api) -> None:
        earlier_trouble = (await self._storage.last_poll(batch.name)).trouble
        await self._storage.note_poll(batch.name)
        try:
            if batch.stage is Stage.SENDING:
                await self._look_for(batch, api)
            else:
                await self._collect(batch, api)
        except ApiError as error:
            if not earlier_trouble:
                logger.warning("A batch could not be polled, and is tried again. %s", error)
            await self._storage.note_poll(batch.name, str(error))

    async def _collect(self, batch: StoredBatch, api: Api) -> None:
        try:
            results = await api.results(batch.id)
        except ApiError as error:
            if not error.is_not_found:
                raise
            _check_that_it_would_be_seen(batch, api)
            await self.finish(batch, Stage.LOST)
            return
        if results is not None:
            await self._end(batch, results)

    async def _look_for(self, batch: StoredBatch, api: Api) -> None:
        """The API shows a batch's requests only once it has ended. Until then, only its size."""
        if batch.candidates is None:
            found = await api.find(batch.not_before, batch.count)
        else:
            found = list(batch.candidates)
        others = [await self._storage.batch(name) for name in await self._storage.names()]
        known = {other.id for other in others if other and other.name != batch.name}
        undecided = []
        for batch_id in found:
            try:
                results = {} if batch_id in known else await api.results(batch_id)
            except ApiError as error:
                if not error.is_not_found:
                    raise
                results = {}
            if results is None:
                undecided.append(batch_id)
            elif batch.sample in results:
                await self._end(evolve(batch, id=batch_id), results)
                return
        if not undecided:
            _check_that_it_would_be_seen(batch, api)
            await self.finish(batch, Stage.LOST)
        elif batch.candidates is None and api.key_digest == batch.key_digest:
            # Or a steady flow of later batches of that size would keep it waiting for good.
            await self._storage.save(evolve(batch, candidates=tuple(undecided)))

    async def _end(self, batch: StoredBatch, results: Results) -> None:
        self._downloads[batch.name] = _Download(results, now_ms() + _KEEP_RESULTS_MS)
        # Before any lane can go on, since it would then look like one that never wanted its reply.
        _report_unused(
            batch, [results.get(each) for each in await self._storage.unwanted(batch.name)]
        )
        await self.finish(batch, Stage.ENDED)

    async def finish(self, batch: StoredBatch, stage: Stage) -> None:
        batch = evolve(batch, stage=stage, deadline=now_ms() + batch.poll_ms)
        await self._storage.save(batch)
        await self._storage.wake_lanes(batch.name)
        await self._storage.save(evolve(batch, has_woken_its_lanes=True))

    async def results(self, batch: StoredBatch, api: Api) -> Results:
        """Those of a batch that has ended, or none if they are gone. One download serves a host."""
        if batch.name not in self._downloads:
            async with self._lock(batch.name):
                if batch.name not in self._downloads:
                    self._downloads[batch.name] = await _download(batch, api)
        download = self._downloads[batch.name]
        if isinstance(download.outcome, ApiError):
            if download.keep_until <= now_ms():
                del self._downloads[batch.name]
                return await self.results(batch, api)
            raise ApiError(str(download.outcome))
        download.keep_until = now_ms() + _KEEP_RESULTS_MS
        return download.outcome


def _report_unused(batch: StoredBatch, results: list[Mapping[str, Any] | None]) -> None:
    """A lane that has ended takes no more records, so only the log can tell what these cost."""
    paid = [usage_of(each) for each in results if each and each["type"] == "succeeded"]
    if paid:
        usage = sum(paid, NO_USAGE)
        logger.warning(
            "Batch %s was billed for %s input and %s output tokens that no lane waits for.",
            batch.id,
            usage.input_tokens,
            usage.output_tokens,
        )


async def _download(batch: StoredBatch, api: Api) -> _Download:
    try:
        try:
            results = await api.results(batch.id)
        except ApiError as error:
            if not error.is_not_found:
                raise
            _check_that_it_would_be_seen(batch, api)
            results = {}
        if results is None:
            raise ApiError("Anthropic says that it has not ended after all.")
    except ApiError as error:
        return _Download(error, now_ms() + batch.poll_ms + 1)
    return _Download(results, now_ms() + _KEEP_RESULTS_MS)


def _check_that_it_would_be_seen(batch: StoredBatch, api: Api) -> None:
    """A host with the right key gets two days to come, before the batch is paid for again."""
    if api.key_digest != batch.key_digest and now_ms() < batch.sent_at + _OTHER_KEY_MS:
        raise ApiError(_OTHER_KEY)
