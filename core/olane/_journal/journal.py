"""One lane's hash chain: appending to it, committing it, and reading it back checked."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from olane._journal import codec
from olane._journal.codec import Block
from olane._journal.state import LaneState
from olane._journal.steps import Step
from olane._journal.store import Batch, LaneInfo, Store
from olane._values import world
from olane._values.errors import DamageError, ErrorCode, OlaneError, StoreError
from olane._values.files import File, link_of
from olane._values.secrets import redacted_message
from olane.records import Attachment, Messages, Record, Result, Start, Status


class Journal:
    """`append` changes the state at once; `commit` makes it last. Readers see `entries[:saved]`."""

    state: LaneState
    _files: dict[bytes, bytes] | None = None  # by link, until they are synced

    def __init__(self, lane_id: str, store: Store) -> None:
        self.id = lane_id
        self.store = store
        self.entries: list[Any] = []  # the records, with a `Step` in place of each `Cycle`
        self.times: list[int] = []
        self.head = b""
        self.saved = 0
        self.unsynced = 0  # how many of those this host wrote since its last sync
        # These two are in the store's index, and not in the chain.
        self.held = False
        self.blocked: str | None = None
        self.needs: Sequence[str] = ()  # for the batch that creates the lane
        self.failure: StoreError | None = None
        self.on_saved: Callable[[], None] | None = None
        self._saved_head = b""
        self._blocks: list[Block] = []
        self._shared: dict[bytes, bytes] = {}
        self._indexed = True
        self._sync = False
        self._release = False
        self._writing: asyncio.Future[None] | None = None
        self._waiters: list[asyncio.Future[None]] = []

    @classmethod
    async def read(cls, store: Store, info: LaneInfo) -> "Journal":
        journal = cls(info.id, store)
        journal.held = info.held
        journal.blocked = info.blocked
        blocks = await store.read(info.id)
        await journal.take(blocks, 0, store.read_shared)
        journal.check_index(info, blocks)
        return journal

    def check_index(self, info: LaneInfo, blocks: Sequence[Block]) -> None:
        """A chain cannot show that its last blocks are gone, and no hash covers the index."""
        if not any(codec.cid_text(cid) == info.cid for cid, _ in reversed(blocks)):
            raise DamageError(f"Lane {info.id} is damaged: its journal stops short of {info.cid}.")
        if info.scope != self.state.start.scope:
            raise DamageError(f"Lane {info.id} is damaged: the index has it under another scope.")

    def append(self, record: Record, at: int | None = None) -> None:
        """It works after a failed write too, so that a result can be kept for later."""
        now = at or world.current.now_ms()
        try:
            block = codec.encode(record, self.head or None, now, self._shared)
        except (TypeError, ValueError):
            record = codec.storable(record)
            block = codec.encode(record, self.head or None, now, self._shared)
        self._fold(record, block[0], now)
        self._blocks.append(block)
        if type(record) is Status:
            self._indexed = False
            self.blocked = None
        elif self._files and isinstance(record, (Start, Messages, Result)):
            links = {file.data for file in record.files} & self._files.keys()
            self._shared |= {link: self._files[link] for link in links}

    def attach(self, files: Iterable[File]) -> None:
        """The bytes of the files that the next record brings."""
        self._files = (self._files or {}) | {file.attachment.data: file.data for file in files}

    async def read_file(self, attachment: Attachment) -> File:
        """One of this lane's files, or of an earlier lane's, checked against its CID."""
        link = attachment.data
        data = self._files.get(link) if self._files else None
        if data is None:
            data = await self.store.read_shared(link)
            if data is None or link_of(data) != link:
                raise DamageError(
                    f"Lane {self.id} is damaged: its file {attachment.name!r} "
                    f"({codec.cid_text(link)}) is missing or altered."
                )
        return File.stored(attachment, data)

    def records(self, length: int | None = None) -> list[Record]:
        return [each.record if isinstance(each, Step) else each for each in self.entries[:length]]

    def state_at(self, position: int) -> LaneState:
        """As it was after so many records."""
        start, *later = self.records(position)
        assert isinstance(start, Start)
        state = LaneState.at_start(start, self.times[0])
        for record, time in zip(later, self.times[1:], strict=False):
            state.apply(record, time)
        return state

    def _fold(self, record: Record, cid: bytes, time: int) -> None:
        if self.entries:
            self.entries.append(self.state.apply(record, time))
        elif isinstance(record, Start) and record.id == self.id:
            self.state = LaneState.at_start(record, time)
            self.entries.append(record)
        else:
            raise ValueError("it is not the start of this lane")
        self.times.append(time)
        self.head = cid

    def try_commit(self, *, sync: bool = False, release: bool = False) -> bool:
        """Start writing all that is appended. True if that is done, as it is at once in memory."""
        self._sync |= sync  # for whichever write takes the blocks
        self._release |= release
        is_due = self._blocks or self._sync or self._release or not self._indexed
        if is_due and not (self._writing or self.failure):
            self._write()
        if self.failure:
            raise self.failure
        return not self._writing

    async def commit(self, *, sync: bool = False, release: bool = False) -> None:
        """Write all that is appended. If the caller is cancelled, the write still goes through."""
        is_written = self.try_commit(sync=sync, release=release)
        while not is_written:
            await self._end_of_write()
            is_written = self.try_commit()

    async def until_no_write_is_under_way(self) -> None:
        while self._writing:
            await self._end_of_write()

    def _end_of_write(self) -> asyncio.Future[None]:
        """A future of the caller's own, so that its cancellation leaves the write alone."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        return waiter

    def flush(self) -> None:
        """Start writing what no commit has taken yet."""
        if self._blocks and not (self._writing or self.failure):
            self._write()

    def _write(self) -> None:
        info = None if self._indexed and self._blocks and self.saved else self.info()
        batch = Batch(
            self.id, self.saved, self._blocks, self._shared, info, self._sync, self._release
        )
        if not self.saved:
            batch.needs = self.needs
        self._forget_unwritten()
        try:
            pending = self.store.append(batch)
        except Exception as error:
            self._settle(batch, error)
            return
        if pending is None:
            self._settle(batch, None)
            return

        def settle(done: asyncio.Future[None]) -> None:
            self._settle(batch, asyncio.CancelledError() if done.cancelled() else done.exception())

        self._writing = asyncio.ensure_future(pending)
        self._writing.add_done_callback(settle)

    def _forget_unwritten(self) -> None:
        self._blocks = []
        self._shared = {}
        self._indexed = True
        self._sync = self._release = False

    def _settle(self, batch: Batch, error: BaseException | None) -> None:
        self._writing = None
        while self._waiters:
            waiter = self._waiters.pop(0)
            if not waiter.done():
                waiter.set_result(None)
        if isinstance(error, StoreError):
            self.failure = error
        elif error:
            self.failure = StoreError(redacted_message(error))
        elif batch.blocks:
            self.saved += len(batch.blocks)
            self.unsynced = 0 if batch.sync else self.unsynced + len(batch.blocks)
            self._saved_head = batch.blocks[-1][0]
            if self._files and batch.sync and not self._blocks:
                self._files = None
            if self.on_saved:
                self.on_saved()

    def rewind(self) -> None:
        """Go back to what the store has."""
        assert not self._writing, "the write would be counted on top of the rewound records"
        if self.saved == len(self.entries):
            self.failure = None
            self._forget_unwritten()
            return
        records = self.records()
        times = self.times
        kept = max(self.saved, 1)
        head = self._saved_head or self.head
        self.entries = []
        self.times = []
        self.failure = None
        self._forget_unwritten()
        for record, time in zip(records[:kept], times, strict=False):
            self._fold(record, head, time)

    def reindex(self) -> None:
        """Have the next write bring the store's index up to date, as a change of status does."""
        self._indexed = False

    def info(self) -> LaneInfo:
        state = self.state
        start = state.start
        times = [wait.until for wait in state.last_status.waits if wait.until is not None]
        return LaneInfo(
            id=self.id,
            node=start.node,
            intent=start.intent[:200],
            status=state.status,
            cid=codec.cid_text(self.head),
            created=state.created,
            updated=self.times[-1],
            scope=start.scope,
            cycles=len(state.steps),
            tokens=state.usage.total_tokens - state.sub_lane_tokens,
            parent=start.parent,
            previous=previous_ref(start),
            due=min(times, default=None),
            held=self.held,
            rerun_on_start=state.rerun_on_start,
            blocked=self.blocked,
            thread=start.thread or None,
            turn=start.turn,
            spending=state.spending.as_json(),
        )

    async def refresh(self) -> None:
        """Take in what other owners have appended."""
        # With unsaved records it is this host's own, and the store has nothing newer.
        while self.saved == len(self.entries):
            position = self.saved
            head = self.head
            blocks = await self.store.read(self.id, position - 1)
            if blocks and blocks[0][0] == head:
                await self.take(blocks[1:], position, self.store.read_shared)
                return
            # A database server that crashes can lose records that were not synced.
            kept = Journal(self.id, self.store)
            await kept.take(await self.store.read(self.id), 0, self.store.read_shared)
            if (kept.entries[:1], kept.times[:1]) != (self.entries[:1], self.times[:1]):
                raise OlaneError(f"Lane {self.id} was deleted.", ErrorCode.NOT_FOUND)
            if self.head == head:
                self.entries = kept.entries
                self.times = kept.times
                self.state = kept.state
                self.saved = kept.saved
                self.head = self._saved_head = kept.head
                return

    async def take(
        self,
        blocks: Sequence[Block],
        position: int,
        read_shared: Callable[[bytes], Awaitable[bytes | None]],
    ) -> None:
        """Check stored blocks and fold them in. Raises `StoreError` that names a bad one."""
        for number, (cid, data) in enumerate(blocks, position + 1):
            if not number % 256:
                await asyncio.sleep(0)  # a long journal must not hold up the host's other lanes
            try:
                if codec.cid_of(data) != cid:
                    raise ValueError("its bytes do not match its CID")
                fields, links = codec.decode(data)
                shared = {}
                for link in links:
                    shared[link] = _checked(link, await read_shared(link))
                if number <= len(self.entries):
                    continue  # another reader took it while this one waited
                if fields["prev"] != (self.head or None) or type(fields["time"]) is not int:
                    raise ValueError("it does not follow the block before it")
                self._fold(codec.structure(fields, shared), cid, fields["time"])
                self.saved = number
                self._saved_head = cid
            except StoreError:
                raise
            except Exception as error:
                name = codec.damaged_cid_text(cid)
                raise DamageError(
                    f"Block {number} ({name}) of lane {self.id} is damaged: {error}",
                    details={"lane": self.id, "position": number, "cid": name},
                ) from error


def previous_ref(start: Start) -> str | None:
    """The lane that it continues: by its id, if that one had not ended or is forked."""
    return start.previous_lane or (codec.cid_text(start.previous) if start.previous else None)


def _checked(link: bytes, data: bytes | None) -> bytes:
    if data is None or codec.cid_of(data) != link:
        raise ValueError(f"the block {codec.cid_text(link)} that it links to is missing or altered")
    return data
