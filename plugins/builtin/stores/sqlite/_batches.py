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

from olane import ErrorCode, OwnershipError, StoreError
from olane.kit import Batch, Block, DamageError, LaneInfo

_WRITTEN = [field.name for field in fields(LaneInfo) if field.name != "signalled"]
_CHANGING = [
    "status",
    "cid",
    "updated",
    "cycles",
    "tokens",
    "due",
    "held",
    "rerun_on_start",
    "blocked",
    "spending",
]
_written, _changing = attrgetter(*_WRITTEN), attrgetter(*_CHANGING)
_pack, _unpack = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(list[Block]).decode

# A new lane's number is above those of deleted lanes too, while their batches are still there.
_CREATE = f"""INSERT INTO lanes (number, owner, {", ".join(_WRITTEN)})
    SELECT column1 + max(
        (SELECT coalesce(max(number), 0) FROM lanes), (SELECT coalesce(max(lane), 0) FROM deleted)
    ), {", ".join(f"column{n}" for n in range(2, len(_WRITTEN) + 3))} FROM ({{rows}})"""
# With another owner or at another position the lane is null, which the table refuses.
_LANE = """(SELECT number FROM lanes WHERE id = {0}1 AND owner = {0}2
    AND {0}3 = coalesce((SELECT max(length) FROM batches WHERE lane = number), 0))"""
_APPEND = f"INSERT INTO batches SELECT {_LANE.format('column')}, column4, column5 FROM ({{rows}})"
# SQLite takes those rows through a temporary table, which one large row is better without.
_APPEND_ONE = f"INSERT INTO batches VALUES ({_LANE.format('?')}, ?4, ?5)"
_USE = """INSERT OR IGNORE INTO shared_uses
    SELECT number, column2 FROM ({rows}) CROSS JOIN lanes ON id = column1"""
_UPDATE = (
    f"UPDATE lanes SET {', '.join(f'{name} = column{n}' for n, name in enumerate(_CHANGING, 2))}"
    " FROM ({rows}) WHERE id = column1"
)
_RELEASE = "UPDATE lanes SET owner = NULL WHERE id IN ({rows})"
_NUMBER_BLOCKING = "UPDATE lanes SET blocking = (SELECT count FROM blockings) WHERE id = ?"
_GONE = """SELECT column1 FROM ({rows})
    WHERE NOT EXISTS (SELECT 1 FROM lanes WHERE id = column1 OR cid = column1)"""
MOST_ROWS = 256
_ROW_BYTES = 2**16


def is_one_row(batch: Batch) -> bool:
    """Up to `MOST_ROWS` of these take one statement, and so need no transaction around it."""
    return not (batch.info or batch.shared or batch.release or _is_large(batch))


def append_rows(db: sqlite3.Connection, batches: Sequence[Batch], owner: str | None) -> None:
    """Each batch's blocks as one row. Raises `OwnershipError` if one is refused."""
    rows = [
        (b.lane, owner, b.position, b.position + len(b.blocks), _pack(b.blocks)) for b in batches
    ]
    _insert(db, _APPEND_ONE if len(rows) == 1 else _APPEND, rows, batches)


def append_all(db: sqlite3.Connection, batches: Sequence[Batch], owner: str) -> None:
    """Raises `StoreError` if one is refused, and the caller must then roll back."""
    if gone := _for_all(db, _GONE, [(ref,) for batch in batches for ref in batch.needs]):
        raise StoreError(f"No lane {gone[0][0]!r}.", ErrorCode.NOT_FOUND)
    new = [batch.info for batch in batches if not batch.position]
    _insert(db, _CREATE, [(n, owner, *_written(info)) for n, info in enumerate(new, 1)], batches)
    append_rows(db, [batch for batch in batches if not _is_large(batch)], owner)
    # One at a time, since each prepared statement keeps a copy of its last values.
    for part in chain.from_iterable(map(_in_parts, filter(_is_large, batches))):
        append_rows(db, [part], owner)
    if shared := {cid: data for batch in batches for cid, data in batch.shared.items()}:
        db.executemany("INSERT OR IGNORE INTO shared VALUES (?, ?)", shared.items())
        _for_all(db, _USE, [(batch.lane, cid) for batch in batches for cid in batch.shared])
    _for_all(db, _UPDATE, [(b.lane, *_changing(b.info)) for b in batches if b.info and b.position])
    for batch in batches:
        if batch.info and batch.info.blocked:
            db.execute("UPDATE blockings SET count = count + 1")
            db.execute(_NUMBER_BLOCKING, (batch.lane,))
    _for_all(db, _RELEASE, [(batch.lane,) for batch in batches if batch.release])


def _insert(
    db: sqlite3.Connection, sql: str, rows: Sequence[tuple[Any, ...]], batches: Sequence[Batch]
) -> None:
    # Two batches of one lane would each be checked against the journal before both.
    if len({batch.lane for batch in batches}) < len(batches):
        raise _refusal(batches[0])
    try:
        _for_all(db, sql, rows)
    except sqlite3.IntegrityError:
        raise _refusal(batches[0]) from None


def _refusal(batch: Batch) -> OwnershipError:
    """A group that is refused is halved until this is true of its one batch."""
    if not batch.position:
        return OwnershipError(f"Lane {batch.lane} is already stored.")
    return OwnershipError(f"Lane {batch.lane} is not this host's to write at {batch.position}.")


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
            raise DamageError(message) from error
    return found


def _is_large(batch: Batch) -> bool:
    size = 0
    for _, data in batch.blocks:
        size += len(data)
    return size > _ROW_BYTES


def _in_parts(batch: Batch) -> Iterator[Batch]:
    start, size, blocks = 0, 0, batch.blocks
    for end, (_, data) in enumerate(blocks, 1):
        size += len(data)
        if size > _ROW_BYTES or end == len(blocks):
            yield Batch(batch.lane, batch.position + start, blocks[start:end], {})
            start, size = end, 0


def _for_all(db: sqlite3.Connection, sql: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
    if not rows:
        return []
    if len(rows) == 1:
        return db.execute(_statement(sql, 1, len(rows[0])), rows[0]).fetchall()
    # Padded to a power of two, so that a few prepared statements serve every size.
    size, width = 1 << (len(rows) - 1).bit_length(), len(rows[0])
    values = [*chain.from_iterable(rows), *[None] * (width * (size - len(rows)))]
    return db.execute(_statement(sql, size, width), values).fetchall()


@cache
def _statement(sql: str, size: int, width: int) -> str:
    values = ", ".join([f"({', '.join('?' * width)})"] * size)
    return sql.format(rows=f"SELECT * FROM (VALUES {values}) WHERE column1 IS NOT NULL")
