"""After the store fails: keeping what a lane cannot work out again, until it can be written."""

import asyncio

from attrs import define

from olane._journal.journal import Journal
from olane._journal.signals import CANCEL, wake_signal
from olane._values.errors import ErrorCode, OlaneError, StoreError
from olane._values.secrets import redacted_message
from olane.records import LaneStatus, Result, Status

RETRY_SECONDS = 0.5


@define
class Unsaved:
    """The results of a lane's side effects, and whether it was cancelled.

    While it has either, its host stays the owner, so that no other asks a person how they went.
    """

    journal: Journal
    error: StoreError
    results: list[Result]
    was_cancelled: bool
    retry_at: float = 0

    @classmethod
    def take_from(cls, journal: Journal, error: StoreError, own_records: int) -> "Unsaved":
        """Rewind the journal. Records past `own_records` only closed the run."""
        was_cancelled = journal.state.status is LaneStatus.CANCELLED
        # A database server that crashes loses what it had taken and not synced.
        at_risk = journal.entries[max(0, journal.saved - journal.unsynced) : own_records]
        results = [each for each in at_risk if type(each) is Result and _is_effect(journal, each)]
        journal.rewind()
        return cls(journal, error, results, was_cancelled)

    async def save(self) -> bool:
        """Write it and give the lane up. False if another host has the lane just now.

        Then, or if it raises `StoreError`, it must be tried again.
        """
        journal = self.journal
        store = journal.store
        # A try that was cancelled, as the host began to close, leaves its write behind.
        await journal.until_no_write_is_under_way()
        journal.rewind()
        self.retry_at = asyncio.get_running_loop().time() + RETRY_SECONDS
        try:
            if self.was_cancelled:
                await store.signal(journal.id, CANCEL)
                self.was_cancelled = False
            if not journal.saved:
                await store.release(journal.id)
            elif await store.claim(journal.id):
                await self._write()
            elif self.results:
                return await store.info(journal.id) is None
        except StoreError as error:
            journal.rewind()
            if error.code is ErrorCode.NOT_FOUND:
                return True
            if self.results or self.was_cancelled:
                raise
            await store.release(journal.id)
        except OlaneError:  # it was deleted
            await store.release(journal.id)
        return True

    async def _write(self) -> None:
        journal = self.journal
        await journal.refresh()
        status = journal.state.status
        results = [] if status.ended else [each for each in self.results if _is_open(journal, each)]
        for result in results:
            journal.append(result)
        if status in (LaneStatus.PREFLIGHT, LaneStatus.RUNNING):
            journal.append(Status(LaneStatus.PENDING, "store", redacted_message(self.error)))
        elif results and status is LaneStatus.WAITING:  # another host has asked how they went
            await journal.store.signal(journal.id, wake_signal())
        if journal.saved < len(journal.entries):
            await journal.commit(sync=True, release=True)
        else:  # a commit would write the index again, without the reason why it is blocked
            await journal.store.release(journal.id)


def _is_effect(journal: Journal, result: Result) -> bool:
    call = journal.state.calls.get(result.call)
    return bool(call and call.attempt and not call.attempt.read_only)


def _is_open(journal: Journal, result: Result) -> bool:
    return _is_effect(journal, result) and not journal.state.calls[result.call].result
