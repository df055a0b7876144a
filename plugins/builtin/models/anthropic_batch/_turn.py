"""A lane's side of a batch: it queues a request, waits, and finds the reply when it runs again."""

import asyncio
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from attrs import evolve, frozen
from msgspec.structs import replace

from olane import Delta, ErrorCode, ModelError
from olane.kit import ModelTurn, from_json, logger, now_ms, to_json
from olane.plugins.models.anthropic_batch._api import Api, ApiError, Refusal, request_line
from olane.plugins.models.anthropic_batch._collector import Collector
from olane.plugins.models.anthropic_batch._outcomes import reply_of, reply_to_refusal
from olane.plugins.models.anthropic_batch._sending import Pace, Request
from olane.plugins.models.anthropic_batch._storage import Member, Stage, StoredBatch, Ticket
from olane.records import NO_USAGE, Reply, Spent, Status

# A lane is woken when its batch ends. This is in case its store has lost that batch.
_LOOK_AGAIN_MS = 6 * 3600 * 1000
_MOST_EXPIRIES = 3
# Long enough that the lane records an outage, which then has its backoff and its end.
_SHORTEST_PAUSE_SECONDS = 2.5
_IN_A_BATCH = "Its turn is in a batch at Anthropic. Most end within an hour, and all within 24."
# The lane is stored before its batch is sent, so this must stay true if that fails.
_QUEUED = "Its turn was queued for a batch. If Anthropic takes that, it ends within 24 hours."
_CAN_BE_PUT_RIGHT = (ErrorCode.INVALID_CREDENTIALS, ErrorCode.NOT_AUTHORIZED, ErrorCode.NOT_FOUND)


def digest(*values: Any) -> str:
    return sha256(to_json(values).encode(errors="backslashreplace")).hexdigest()


@frozen(kw_only=True)
class Question:
    """One request of a turn, as it is now."""

    body: bytes
    outline: str
    has_files: bool
    api: Api
    pace: Pace
    emit: Callable[[Delta], None]


class BatchTurn:
    """The requests of one try at a turn. Middleware can make several, and makes them again."""

    def __init__(self, turn: ModelTurn, collector: Collector) -> None:
        self._turn = turn
        self._runner = turn.call.runner
        self._collector = collector
        self._storage = collector.storage
        state = self._runner.state
        start = state.start
        name = digest(start.id, start.nonce, state.created, turn.call.key, turn.number)
        self._member = Member(name, start.id, state.created, len(state.steps))
        self._tickets: list[Ticket] | None = None
        self._taken: set[int] = set()
        self._lock = asyncio.Lock()

    async def ask(self, question: Question) -> Reply:
        index = await self._take_ticket(question)
        while True:
            if reply := await self._look(index, question):
                return reply

    async def _take_ticket(self, question: Question) -> int:
        """The ticket of the same request or, if middleware has reworded it, of the same place.

        Without the second, middleware that adds the time would pay again at each waking, for ever.
        """
        async with self._lock:
            if self._tickets is None:
                self._tickets = await self._storage.tickets(self._member.turn)
        content = sha256(question.body).hexdigest()
        new = Ticket(position=len(self._taken), content=content, outline=question.outline)
        free = {index: each for index, each in enumerate(self._tickets) if index not in self._taken}
        found = [index for index, each in free.items() if each.content == content]
        found += [
            index
            for index, each in free.items()
            if (each.position, each.outline) == (new.position, new.outline)
        ]
        if not found:
            found.append(len(self._tickets))
            self._tickets.append(new)
        self._taken.add(found[0])
        return found[0]

    def _ticket(self, index: int) -> Ticket:
        assert self._tickets
        return self._tickets[index]

    async def _change(self, index: int, **changes: Any) -> None:
        async with self._lock:
            if self._runner.stopped:  # its next owner may have read the tickets already
                raise asyncio.CancelledError
            assert self._tickets
            self._tickets[index] = evolve(self._tickets[index], **changes)
            await self._storage.save_tickets(self._member.turn, self._tickets)

    async def _look(self, index: int, question: Question) -> Reply | None:
        """None if it must look again."""
        poller = self._collector.poller
        name = self._ticket(index).batch
        batch = None
        if name:
            poller.use(name, question.api)
            batch = await poller.advance(name)
        if batch is None or batch.stage is Stage.ABANDONED:
            poller.forget(name)
            await self._queue(index, question)
            await self._turn.wait_for_reply(_QUEUED, now_ms() + _LOOK_AGAIN_MS)
        elif not batch.stage.is_final:
            trouble = (await self._storage.last_poll(name)).trouble
            why = _IN_A_BATCH if batch.stage is Stage.SENT else _QUEUED
            if trouble:
                why = f"{why} The last poll failed. {trouble}"
            await self._turn.wait_for_reply(why, now_ms() + _LOOK_AGAIN_MS)
        else:
            return await self._outcome(index, question, batch)
        return None

    async def _queue(self, index: int, question: Question) -> None:
        ticket = self._ticket(index)
        content = sha256(question.body).hexdigest()
        tries = ticket.tries + 1
        custom_id = digest(self._member.turn, index, content, tries)

        async def save_ticket(batch: str) -> None:
            await self._change(
                index,
                batch=batch,
                custom_id=custom_id,
                content=content,
                tries=tries,
                delivered_at=None,
            )

        request = Request(self._member, custom_id, request_line(custom_id, question.body))
        await self._collector.sender.add(
            request, question.api, question.pace, ticket.largest_batch, save_ticket
        )

    async def _outcome(self, index: int, question: Question, batch: StoredBatch) -> Reply | None:
        try:
            if batch.stage is Stage.REFUSED:
                return await self._after_a_refusal(index, question, batch)
            if batch.stage is Stage.LOST:
                if batch.id:
                    self._record_as_unread(index)
                message = "Its batch did not reach Anthropic, or was deleted there."
                raise ModelError(message, ErrorCode.SEND_FAILED, retry_after=0)
            return await self._from_the_results(index, question, batch)
        except ModelError as error:
            # None of these was paid for, so the next try sends the request again.
            if error.retry_after is not None or error.code in _CAN_BE_PUT_RIGHT:
                await self._change(index, batch="")
            if error.code in _CAN_BE_PUT_RIGHT and await self._is_stale(batch, question.api):
                return None
            if error.retry_after is not None:
                error.retry_after = max(error.retry_after, _SHORTEST_PAUSE_SECONDS)
            raise

    async def _is_stale(self, batch: StoredBatch, api: Api) -> bool:
        """What another key or an earlier host was refused, this one may be allowed."""
        if batch.stage is Stage.REFUSED:
            note = await self._note_about(batch)
            return note.get("sender") != self._collector.sender.name_with(api)
        return batch.key_digest != api.key_digest

    async def _after_a_refusal(
        self, index: int, question: Question, batch: StoredBatch
    ) -> Reply | None:
        note = await self._note_about(batch)
        if not note.get("refusal"):
            message = note.get("message", "Anthropic did not take its batch.")
            raise ModelError(message, ErrorCode.FAILED_TO_DIAL_TARGET, retry_after=0)
        refusal = Refusal(**note["refusal"])
        may_be_for_another = refusal.status in (400, 413) and batch.count > 1
        try:
            reply = reply_to_refusal(refusal, question.api, has_files=question.has_files)
        except ModelError as error:
            if error.code in _CAN_BE_PUT_RIGHT or not may_be_for_another:
                raise
        else:
            if not may_be_for_another:
                return reply
        # Smaller batches find the request that is at fault, or get past a gateway's limit.
        await self._change(index, batch="", largest_batch=max(1, batch.count // 10))
        return None

    async def _note_about(self, batch: StoredBatch) -> dict[str, Any]:
        for signal in await self._storage.store.signals(self._member.lane):
            note = from_json(signal.value)
            if isinstance(note, dict) and note.get("batch") == batch.name:
                return note
        return {}

    async def _from_the_results(
        self, index: int, question: Question, batch: StoredBatch
    ) -> Reply | None:
        ticket = self._ticket(index)
        try:
            results = await self._collector.poller.results(batch, question.api)
        except ApiError as error:
            why = f"The results of its batch, {batch.id}, could not be read. {error}"
            age = now_ms() - batch.deadline
            pause = max(batch.poll_ms, min(age // 3, 10 * batch.poll_ms))
            await self._turn.wait_for_reply(why, now_ms() + pause)
            return None
        result = results.get(ticket.custom_id)
        if result is None:
            if not results:
                lane = self._member.lane
                logger.warning("Batch %s is gone, so lane %s asks again.", batch.id, lane)
                self._record_as_unread(index)
            await self._change(index, batch="")
        elif result["type"] != "expired":
            reply = reply_of(result, question.api, question.emit, has_files=question.has_files)
            return await self._counted_once(index, reply)
        elif ticket.expiries + 1 < _MOST_EXPIRIES:
            await self._change(index, batch="", expiries=ticket.expiries + 1)
        else:
            message = f"Its turn expired unanswered in {_MOST_EXPIRIES} batches, of a day each."
            raise ModelError(message, ErrorCode.TIMEOUT)
        return None

    def _record_as_unread(self, index: int) -> None:
        """Anthropic took the request, and what it charged went with the results."""
        if self._ticket(index).delivered_at is None:
            self._runner.record(Spent(NO_USAGE, self._turn.model_in_a_list, unread=True))

    async def _counted_once(self, index: int, reply: Reply) -> Reply:
        """A run that stops between a reply and the end of its step records the tokens as spent."""
        entries = self._runner.entries
        delivered_at = self._ticket(index).delivered_at
        if delivered_at is not None:
            later = (type(each) for each in entries[delivered_at:])
            if next((kind for kind in later if kind in (Spent, Status)), None) is Spent:
                return replace(reply, usage=NO_USAGE, cost="0")
        await self._change(index, delivered_at=len(entries))
        return reply
