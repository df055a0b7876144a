"""Gathering requests in memory, and sending them as one batch at most once."""

import asyncio
import contextvars
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress

from attrs import evolve, frozen

from olane import StoreError
from olane.kit import logger, now_ms, redacted_message, to_json
from olane.plugins.models.anthropic_batch._api import Api, ApiError
from olane.plugins.models.anthropic_batch._polling import Poller
from olane.plugins.models.anthropic_batch._storage import Member, Stage, Storage, StoredBatch

# Anthropic takes 100,000 and 256 MB. These bound what a host holds in memory.
MOST_REQUESTS = 10_000
MOST_BYTES = 64_000_000
LONGEST_GATHERING = 12  # times `gather_seconds`
UPLOAD_SECONDS = 60.0
_SLOWEST_BYTES_A_SECOND = 100_000
# After a sender's time is up, others wait this long for its last request to land, and for clocks.
MARGIN_SECONDS = 120.0


@frozen
class Pace:
    gather_seconds: float
    poll_seconds: float


@frozen
class Request:
    member: Member
    custom_id: str
    line: bytes


class Gathering:
    """The requests of one batch to be. It is sent when it is full, or when no more come."""

    def __init__(
        self,
        storage: Storage,
        poller: Poller,
        api: Api,
        pace: Pace,
        most_requests: int,
        sender_name: str,
    ) -> None:
        self._sender_name = sender_name
        self._storage = storage
        self._poller = poller
        self._api = api
        self._pace = pace
        self._most_requests = most_requests
        self._loop = asyncio.get_running_loop()
        seconds = LONGEST_GATHERING * pace.gather_seconds
        self._closes_at = self._loop.time() + seconds
        self._last_joined = self._loop.time()
        self._batch = StoredBatch(
            name=uuid.uuid4().hex,
            stage=Stage.GATHERING,
            deadline=_after(seconds + UPLOAD_SECONDS + MARGIN_SECONDS),
            poll_ms=int(pace.poll_seconds * 1000),
        )
        self._requests: list[Request] = []
        self._joining: list[asyncio.Event] = []
        self._bytes = 0
        self._must_go = asyncio.Event()
        self.is_closed = False
        # It serves many lanes, so it belongs to the context of none.
        self._stored = self._loop.create_task(self._store(), context=contextvars.Context())
        self.task = self._loop.create_task(self._run(), context=contextvars.Context())

    def has_room_for(self, request: Request) -> bool:
        if not self._joining:
            return True
        is_full = len(self._joining) >= self._most_requests
        return not is_full and self._bytes + len(request.line) <= MOST_BYTES

    def send_now(self) -> None:
        self._must_go.set()

    async def add(self, request: Request, save_ticket: Callable[[str], Awaitable[None]]) -> None:
        """Nothing is sent for a lane before its ticket says where to look for the reply."""
        joined = asyncio.Event()
        self._joining.append(joined)
        self._bytes += len(request.line)
        if len(self._joining) >= self._most_requests:
            self.send_now()
        try:
            await asyncio.shield(self._stored)
            await self._storage.add_member(self._batch.name, request.custom_id, request.member)
            await save_ticket(self._batch.name)
            self._requests.append(request)
        finally:
            self._last_joined = self._loop.time()
            joined.set()

    async def _store(self) -> None:
        await self._storage.give_permit(self._batch.name)
        await self._storage.save(self._batch)
        self._poller.use(self._batch.name, self._api)

    async def _run(self) -> None:
        try:
            try:
                await self._stored
                await self._until_no_more_come()
            finally:
                self.is_closed = True
            for joined in self._joining:
                await joined.wait()
            await self._send()
        except StoreError as error:  # after its deadline, any host takes it from here
            logger.warning("A batch was left for later: %s", redacted_message(error))
        finally:
            self._requests = []

    async def _until_no_more_come(self) -> None:
        while not self._must_go.is_set():
            at = min(self._last_joined + self._pace.gather_seconds, self._closes_at)
            if self._loop.time() >= at:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout_at(at):
                    await self._must_go.wait()

    async def _send(self) -> None:
        try:
            not_before = await self._api.newest_time()
        except ApiError as error:
            await self._tell_of_a_refusal(self._batch, error)
            return
        unwanted = await self._storage.unwanted(self._batch.name)
        requests = [each for each in self._requests if each.custom_id not in unwanted]
        if not requests:
            await self._poller.finish(self._batch, Stage.ABANDONED)
            return
        seconds = UPLOAD_SECONDS + self._bytes / _SLOWEST_BYTES_A_SECOND
        upload_ends = _after(seconds)
        batch = evolve(
            self._batch,
            stage=Stage.SENDING,
            deadline=_after(seconds + MARGIN_SECONDS),
            count=len(requests),
            sample=requests[0].custom_id,
            key_digest=self._api.key_digest,
            sent_at=now_ms(),
            not_before=not_before,
        )
        await self._storage.save(batch)
        if await self._storage.has_permit(batch.name) and now_ms() < upload_ends:
            await self._upload(batch, requests, upload_ends)
        else:
            await self._poller.finish(batch, Stage.ABANDONED)

    async def _upload(self, batch: StoredBatch, requests: list[Request], ends: int) -> None:
        try:
            async with asyncio.timeout((ends - now_ms()) / 1000):
                batch_id = await self._api.create([request.line for request in requests])
        except (ApiError, TimeoutError) as error:
            if isinstance(error, ApiError) and _was_not_taken(error):
                await self._tell_of_a_refusal(batch, error)
            else:
                why = str(error) or "It took too long."
                logger.warning("A batch may not have arrived, and will be looked for. %s", why)
        else:
            await self._storage.save(evolve(batch, stage=Stage.SENT, id=batch_id, deadline=0))

    async def _tell_of_a_refusal(self, batch: StoredBatch, error: ApiError) -> None:
        logger.warning("A batch was not sent, so its lanes are not at Anthropic. %s", error)
        # The API's words may quote a request, so they are kept with the lanes.
        note = {
            "batch": batch.name,
            "sender": self._sender_name,
            "message": str(error),
            "refusal": error.refusal,
        }
        await self._storage.wake_lanes(batch.name, to_json(note))
        await self._poller.finish(batch, Stage.REFUSED)


class Sender:
    """A host's gatherings: one for each client, and each limit on the size of a batch."""

    def __init__(self, storage: Storage, poller: Poller) -> None:
        self._storage = storage
        self._poller = poller
        self._newest: dict[object, Gathering] = {}
        self._unsent: set[Gathering] = set()
        self._id = uuid.uuid4().hex

    def name_with(self, api: Api) -> str:
        """Names this host, for as long as it is open, together with a key."""
        return f"{self._id}:{api.key_digest}"

    async def add(
        self,
        request: Request,
        api: Api,
        pace: Pace,
        largest_batch: int | None,
        save_ticket: Callable[[str], Awaitable[None]],
    ) -> None:
        key = (api.client, tuple(api.headers.items()), pace, largest_batch)
        while True:
            gathering = self._newest.get(key)
            if gathering is None or (gathering.is_closed and not self._is_behind()):
                gathering = self._open(key, api, pace, largest_batch or MOST_REQUESTS)
            if not gathering.is_closed and gathering.has_room_for(request):
                await gathering.add(request, save_ticket)
                return
            # Lanes that are quicker than the upload would otherwise fill the memory.
            gathering.send_now()
            await asyncio.wait([gathering.task])

    def _is_behind(self) -> bool:
        return sum(each.is_closed for each in self._unsent) > 1

    def _open(self, key: object, api: Api, pace: Pace, most_requests: int) -> Gathering:
        name = self.name_with(api)
        gathering = Gathering(self._storage, self._poller, api, pace, most_requests, name)
        self._newest[key] = gathering
        self._unsent.add(gathering)

        def forget(_: object) -> None:
            self._unsent.discard(gathering)
            if self._newest.get(key) is gathering:
                del self._newest[key]

        gathering.task.add_done_callback(forget)
        return gathering

    async def send_all(self) -> None:
        for gathering in self._unsent:
            gathering.send_now()
        if self._unsent:
            await asyncio.wait([gathering.task for gathering in self._unsent])


def _was_not_taken(error: ApiError) -> bool:
    """After a server's error or a broken connection, the batch may be there all the same."""
    return error.refusal is not None and error.refusal.status < 500 and error.refusal.status != 408


def _after(seconds: float) -> int:
    return now_ms() + int(seconds * 1000)
