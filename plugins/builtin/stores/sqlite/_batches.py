"""Journals as rows: one for each batch, and for any number of lanes in one statement.

The store's thread must win the interpreter's lock back after each statement, and after each row of
an `executemany`. While the event loop is busy, that takes milliseconds.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
from attrs import fields

from olane import OwnershipError, StoreError
from olane.kit import Batch, Block, LaneInfo

_WRITTEN = [field.name for field in fields(LaneInfo) if field.name != "signalled"]
_CHANGING = ["status", "cid", "updated", "cycles", "tokens", "due", "held", "rerun_on_start"]
_written, _changing = attrgetter(*_WRITTEN), attrgetter(*_CHANGING)
_pack, _unpack = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(list[Block]).decode

_CREATE = f"INSERT INTO lanes (owner, {', '.join(_WRITTEN)}) {{rows}}"
# With another owner or at another position the lane is null, which the table refuses.
_APPEND = """INSERT INTO batches SELECT (
    SELECT number FROM lanes WHERE id = column1 AND owner = column2
    AND column3 = coalesce((SELECT max(length) FROM batches WHERE lane = number), 0)
), column4, column5 FROM ({rows})"""
_USE = """INSERT OR IGNORE INTO shared_uses
    SELECT number, column2 FROM ({rows}) CROSS JOIN lanes ON id = column1"""
_UPDATE = (
    f"UPDATE lanes SET {', '.join(f'{name} = column{n}' for n, name in enumerate(_CHANGING, 2))}"
    " FROM ({rows}) WHERE id = column1"
)
MOST_ROWS = 256
_ROW_BYTES = 2**16


def is_one_row(batch: Batch) -> bool:
    """Up to `MOST_ROWS` of these take one statement, and so need no transaction around it."""
    return not (batch.info or batch.shared or batch.release or _is_large(batch))


def append_all(db: sqlite3.Connection, batches: Sequence[Batch], owner: str | None) -> None:
    """Raises `OwnershipError` if one is refused, and the caller must then roll back."""
    if len({batch.lane for batch in batches}) < len(batches):
        raise OwnershipError("A lane cannot be written twice at once.")
    new = [(owner, *_written(batch.info)) for batch in batches if not batch.position]
    small, large, changed, released = [], [], [], []
    shared: dict[bytes, bytes] = {}
    uses: list[tuple[str, bytes]] = []
    for batch in batches:
        lane, position = batch.lane, batch.position
        if _is_large(batch):
            large.append(batch)
        else:
            small.append((lane, owner, position, position + len(batch.blocks), _pack(batch.blocks)))
        if batch.shared:
            shared |= batch.shared
            uses += ((lane, cid) for cid in batch.shared)
        if batch.info and position:
            changed.append((lane, *_changing(batch.info)))
        if batch.release:
            released.append((lane,))
    try:
        _for_all(db, _CREATE, new)
        _for_all(db, _APPEND, small)
        # One at a time, since each prepared statement keeps a copy of its last values.
        for row in chain.from_iterable(_in_parts(batch, owner) for batch in large):
            _for_all(db, _APPEND, [row])
    except sqlite3.IntegrityError:
        lane, position = batches[0].lane, batches[0].position
        why = f"is not this host's to write at {position}" if position else "is already stored"
        raise OwnershipError(f"Lane {lane} {why}.") from None
    if shared:
        db.executemany("INSERT OR IGNORE INTO shared VALUES (?, ?)", shared.items())
    _for_all(db, _USE, uses)
    _for_all(db, _UPDATE, changed)
    _for_all(db, "UPDATE lanes SET owner = NULL WHERE id IN ({rows})", released)


def read(db: sqlite3.Connection, lane: str, position: int) -> list[Block]:
    rows = db.execute(
        "SELECT length, blocks FROM lanes JOIN batches ON lane = number"
        " WHERE id = ? AND length > ? ORDER BY length",
        (lane, position),
    ).fetchall()  # a cursor that an error left open would keep later reads in the past
    found: list[Block] = []
    for length, packed in rows:
        try:
            found += _unpack(packed)[position - length :]
        except (msgspec.DecodeError, TypeError) as error:
            message = f"Lane {lane} is damaged: the blocks up to {length} cannot be read ({error})."
            raise StoreError(message) from error
    return found


def _is_large(batch: Batch) -> bool:
    size = 0
    for _, data in batch.blocks:
        size += len(data)
    return size > _ROW_BYTES


def _in_parts(batch: Batch, owner: str | None) -> Iterator[tuple[Any, ...]]:
    start, size, blocks = 0, 0, batch.blocks
    for end, (_, data) in enumerate(blocks, 1):
        size += len(data)
        if size > _ROW_BYTES or end == len(blocks):
            packed = _pack(blocks[start:end])
            yield batch.lane, owner, batch.position + start, batch.position + end, packed
            start, size = end, 0


def _for_all(db: sqlite3.Connection, sql: str, rows: Sequence[tuple[Any, ...]]) -> None:
    for start in range(0, len(rows), MOST_ROWS):
        part, width = rows[start : start + MOST_ROWS], len(rows[0])
        # Padded to a power of two, so that a few prepared statements serve every size.
        size = 1 << (len(part) - 1).bit_length()
        values = [*chain.from_iterable(part), *[None] * (width * (size - len(part)))]
        db.execute(_statement(sql, size, width), values)


@cache
def _statement(sql: str, size: int, width: int) -> str:
    values = ", ".join([f"({', '.join('?' * width)})"] * size)
    return sql.format(rows=f"SELECT * FROM (VALUES {values}) WHERE column1 IS NOT NULL")
