"""A lane with all that belongs to it: the lanes that it continues, their sub-lanes and files."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import libipld
from attrs import Factory, define, evolve, frozen

from olane import ErrorCode, Host, OlaneError, StoreError
from olane.kit import (
    ANY_SCOPE,
    LANE_ID,
    Batch,
    Block,
    DamageError,
    Journal,
    LaneInfo,
    LaneQuery,
    Store,
    cid_text,
    load_payload,
    scope_text,
)
from olane.plugins.archive import _car, _links, _threads
from olane.plugins.stores.memory import MemoryStore
from olane.records import Attachment

MAX_BYTES = 2**30
_IMPORT_TRIES = 3


@frozen
class Verified:
    """What was checked: the lane asked for, then the others that belong to it."""

    cid: str
    lanes: tuple[str, ...]
    blocks: int


@define
class _Bundle:
    journals: list[Journal] = Factory(list)
    batches: list[Batch] = Factory(list)
    files: dict[bytes, bytes] = Factory(dict)  # so that each is read once, however many have it

    async def add(
        self, store: Store, lane: str, blocks: Sequence[Block], read_shared: Any
    ) -> Journal:
        journal, shared = Journal(lane, store), {}

        async def noting(cid: bytes) -> bytes | None:
            shared[cid] = data = await read_shared(cid)
            return data  # type: ignore[no-any-return]

        await journal.take(blocks, 0, noting)
        if not journal.entries:
            raise StoreError(f"Lane {lane} has no blocks.")
        for file in journal.state.files:
            shared[file.data] = await self._read_file(lane, file, read_shared)
        journal.held = True
        self.journals.append(journal)
        self.batches.append(Batch(lane, 0, blocks, shared, journal.info()))
        return journal

    async def _read_file(self, lane: str, file: Attachment, read_shared: Any) -> bytes:
        if file.data not in self.files and _car.is_file_cid(file.data):
            data = await read_shared(file.data)
            if data and await asyncio.to_thread(_car.matches, file.data, data):
                self.files[file.data] = data
        if file.data not in self.files or len(self.files[file.data]) != file.size:
            message = f"Lane {lane} is damaged: its file {file.name!r:.80} is missing or altered."
            raise DamageError(message)
        return self.files[file.data]

    def check_links(self) -> None:
        _links.check_links(self.journals, {batch.lane: batch.blocks for batch in self.batches})

    def blocks(self) -> dict[bytes, bytes]:
        return {
            cid: data
            for batch in self.batches
            for cid, data in (*batch.shared.items(), *batch.blocks)
        }

    def verified(self) -> Verified:
        ids = tuple(journal.id for journal in self.journals)
        return Verified(cid_text(self.journals[0].head), ids, len(self.blocks()))


async def _gather(host: Host, ref: str, scope: Any) -> _Bundle:
    store, bundle = host.store, _Bundle()
    queue = [await host.lanes.info(ref, scope=scope)]
    seen = {queue[0].id}
    for info in queue:
        blocks = await store.read(info.id)
        journal = await bundle.add(store, info.id, blocks, store.read_shared)
        journal.check_index(info, blocks)
        for other in await _related(store, journal):
            if other.id not in seen:
                seen.add(other.id)
                queue.append(other)
    bundle.check_links()
    return bundle


async def _related(store: Store, journal: Journal) -> list[LaneInfo]:
    scope = journal.state.start.scope
    related = list(reversed(await store.lanes(LaneQuery(parent=journal.id, scope=scope))))
    by_id = [link.lane for link in _links.earlier_lanes(journal) if link.lane]
    for ref in dict.fromkeys([*by_id, *map(cid_text, _links.ended_lanes(journal))]):
        if not (linked := await store.info(ref)) or linked.scope != scope:
            raise StoreError(f"Lane {journal.id} links to {ref}, which is not in the store.")
        related.append(linked)
    # A turn with a past of its own does not need the one ahead of it, which may be deleted.
    ahead = _links.turn_ahead(journal.state)
    if ahead and (linked := await store.info(ahead)) and linked.scope == scope:
        related.append(linked)
    return related


async def verify(host: Host, ref: str, *, scope: Any = ANY_SCOPE) -> Verified:
    """Check every hash, link, file and change of status. An error names the bad block."""
    bundle = await _gather(host, ref, scope)
    await asyncio.to_thread(_car.check_blocks, bundle.blocks())
    return bundle.verified()


async def export_lane(
    host: Host, ref: str, path: str | os.PathLike[str], *, scope: Any = ANY_SCOPE
) -> Verified:
    """Write a CAR file whose first root is the lane's CID."""
    target = Path(path)
    if target.suffix.lower() != ".car" and os.path.lexists(target):  # noqa: ASYNC240
        raise _car.refusal(f"{target} exists and is not a .car file, so it is left alone.")
    bundle = await _gather(host, ref, scope)
    linked = {link for journal in bundle.journals for link in _links.ended_lanes(journal)}
    first, *others = (journal.head for journal in bundle.journals)
    roots = [first, *(head for head in others if head not in linked)]
    try:
        await asyncio.to_thread(_car.write, target, roots, bundle.blocks().items())
    except OSError as error:
        raise OlaneError(f"{target} cannot be written: {error.strerror}.") from error
    return bundle.verified()


async def verify_file(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> Verified:
    """Check an export by itself, with no store."""
    return (await _unpack(Path(path), max_bytes)).verified()


async def import_lanes(
    host: Host,
    path: str | os.PathLike[str],
    *,
    scope: Any = ANY_SCOPE,
    threads: bool = False,
    max_bytes: int = MAX_BYTES,
) -> Verified:
    """Store all the lanes of an export, or none. Importing it again changes nothing.

    Its turns join no thread, unless `threads` is true and the store has none of their names.
    """
    bundle = await _unpack(Path(path), max_bytes)
    for batch in bundle.batches:
        assert batch.info
        if scope is not ANY_SCOPE and batch.info.scope != scope_text(scope):
            raise OlaneError(f"{path} holds a lane of another scope.", ErrorCode.NOT_AUTHORIZED)
    await _check_queues(host.store, bundle)
    batches = sorted(bundle.batches, key=_order_of_storing)
    if threads:
        await _threads.check_threads_are_free(host.store, [each.info() for each in bundle.journals])
    else:
        batches = list(map(_threads.outside_its_thread, batches))
    for tries_left in reversed(range(_IMPORT_TRIES)):
        try:
            await _restore_missing(host.store, batches)
            break
        except StoreError as error:
            # A lane that was skipped has been deleted since. The next try takes it from the file.
            if error.code is not ErrorCode.NOT_FOUND or not tries_left:
                raise
    return bundle.verified()


def _order_of_storing(batch: Batch) -> tuple[int, int]:
    assert batch.info
    return batch.info.created, batch.info.turn


async def _check_queues(store: Store, bundle: _Bundle) -> None:
    """A turn that is resumed cancels the one ahead of it, if that waits for a person."""
    own = {journal.id for journal in bundle.journals}
    for journal in bundle.journals:
        ahead = _links.turn_ahead(journal.state)
        if ahead and ahead not in own and await store.info(ahead):
            message = f"Lane {journal.id} is queued behind a lane that the export does not hold."
            raise OlaneError(message, ErrorCode.INVALID_STATE)


async def _restore_missing(store: Store, batches: Sequence[Batch]) -> None:
    missing = []
    skipped = []
    for batch in batches:
        assert batch.info
        stored = await store.info(batch.lane)
        if stored is None:
            missing.append(batch)
        elif stored.cid == batch.info.cid:
            skipped.append(stored.cid)  # not its id, which another lane could take
        else:
            message = f"The store has another lane {batch.lane}, or another state of it."
            raise OlaneError(message, ErrorCode.INVALID_STATE)
    if missing:
        await store.restore([evolve(missing[0], needs=skipped), *missing[1:]])


async def _unpack(path: Path, max_bytes: int) -> _Bundle:
    try:
        return await _bundle_of(*await asyncio.to_thread(_car.read, path, max_bytes))
    except OSError as error:
        raise OlaneError(
            f"{path} cannot be read: {error.strerror}.", ErrorCode.NOT_FOUND
        ) from error
    except OlaneError as error:
        raise _car.refusal(f"{path} is refused. {error}") from error


async def _bundle_of(roots: list[bytes], blocks: dict[bytes, bytes]) -> _Bundle:
    async def read_shared(cid: bytes) -> bytes | None:
        return blocks.get(cid)

    bundle, heads, ids = _Bundle(), list(dict.fromkeys(roots)), set()
    seen = set(heads)
    for head in heads:
        lane, chain = await asyncio.to_thread(_chain, head, blocks)
        if lane in ids:
            raise _car.refusal(f"It holds lane {lane} twice.")
        ids.add(lane)
        journal = await bundle.add(MemoryStore(), lane, chain, read_shared)
        _check_payloads(journal)
        for link in _links.ended_lanes(journal):
            if not _car.is_cid(link):
                raise _car.refusal(f"Lane {lane} has a link that is not a record's CID.")
            if link not in seen:
                seen.add(link)
                heads.append(link)
    if len({journal.state.start.scope for journal in bundle.journals}) > 1:
        raise _car.refusal("Its lanes are of different scopes.")
    bundle.check_links()
    if stray := blocks.keys() - bundle.blocks().keys():
        raise _car.refusal(f"Block {cid_text(min(stray))} belongs to none of its lanes.")
    return bundle


def _chain(head: bytes, blocks: dict[bytes, bytes]) -> tuple[str, list[Block]]:
    chain, link = [], head
    while True:
        if link not in blocks:
            raise _car.refusal(
                f"It is truncated, or was altered: block {cid_text(link)} is missing."
            )
        chain.append((link, blocks[link]))
        try:
            fields = libipld.decode_dag_cbor(blocks[link])
            if not all(_car.is_cid(value) for value in fields.values() if type(value) is bytes):
                raise ValueError("it has bytes that are no link")
            if fields["prev"] is None and LANE_ID.fullmatch(fields["id"]):
                return fields["id"], chain[::-1]
            link = fields["prev"] + b""
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise _car.refusal(f"Block {cid_text(link)} is not a record of a lane.") from error


def _check_payloads(journal: Journal) -> None:
    """Hashes do not show that a stranger's payloads are JSON, or its numbers in range."""
    state, info = journal.state, journal.info()
    try:
        for step in state.steps:
            step.as_json()
        for payload in (
            state.start.scope,
            state.start.output,
            state.start.params,
            state.given_messages.messages if state.given_messages else None,
            *(spec.schema for spec in state.start.client_tools),
            *(w.arguments for w in state.waits.values()),
        ):
            load_payload(payload)
        if not all(
            0 <= number < 2**47
            for number in (info.created, info.updated, info.tokens, info.due or 0, info.turn)
        ):
            raise ValueError("a time or a count is out of range")
        if not isinstance(state.start.request_id, str | int | None):
            raise ValueError("its request_id is neither text nor a number")
        thread = state.start.thread
        if len(thread) > 200 or not thread.isprintable() or bool(thread) != bool(info.turn):
            raise ValueError("it has a thread or a turn that no lane can have")
        if state.status == "completed" and not state.steps:
            raise ValueError("it is completed without a step")
    except ValueError as error:
        raise _car.refusal(f"Lane {journal.id} is malformed: {error}.") from error
