"""Deleting lanes at once, and their journals, files and space afterwards, a little at a time."""

import json
import sqlite3
from collections.abc import Collection

from olane import OwnershipError
from olane.kit import Store
from olane.plugins.stores.sqlite._index import SELECT, info_of
from olane.plugins.stores.sqlite._liveness import Liveness

_DOOMED = "id IN (SELECT value FROM json_each(:ids))"
_NUMBERS = f"(SELECT number FROM lanes WHERE {_DOOMED})"
_RELATIVES = f"""id IN (SELECT parent FROM lanes WHERE {_DOOMED})
    OR parent IN (SELECT value FROM json_each(:ids))
    OR previous IN (SELECT value FROM json_each(:ids))
    OR previous IN (SELECT cid FROM lanes WHERE {_DOOMED})"""
_DELETE = [
    f"DELETE FROM shared_uses WHERE lane IN {_NUMBERS}",
    f"DELETE FROM signals WHERE lane IN {_NUMBERS}",
    f"INSERT OR IGNORE INTO deleted SELECT * FROM {_NUMBERS}",
    f"DELETE FROM lanes WHERE {_DOOMED}",
]
# Writers wait for each step, and the log must hold it.
_ROWS_A_STEP = 256
_BYTES_A_STEP = 2**19
_PAGES_A_STEP = 256
# The newest first: they are at the file's end, which can then be cut off without moving them.
_NEXT_ROWS = f"""SELECT deleted.lane, batches.rowid, length(blocks)
    FROM deleted LEFT JOIN batches ON batches.lane = deleted.lane
        AND NOT EXISTS (SELECT 1 FROM lanes WHERE number = deleted.lane)
    ORDER BY deleted.lane DESC LIMIT {_ROWS_A_STEP}"""
IS_USED = "EXISTS (SELECT 1 FROM shared_uses WHERE cid = shared.cid)"


def delete(db: sqlite3.Connection, lanes: Collection[str], liveness: Liveness) -> None:
    """Their journals and shared blocks stay, out of anyone's reach, until a purge."""
    ids = {"ids": json.dumps(list(lanes))}
    owned = f"SELECT id, owner FROM lanes WHERE {_DOOMED} AND owner IS NOT NULL"
    for lane, owner in db.execute(owned, ids).fetchall():
        if liveness.lives(owner):
            raise OwnershipError(f"Lane {lane} is running.")
    found = db.execute(f"{SELECT} WHERE {_DOOMED}", ids).fetchall()
    relatives = db.execute(f"{SELECT} WHERE {_RELATIVES}", ids).fetchall()
    Store.check_deletable(lanes, map(info_of, found), map(info_of, relatives))
    for statement in _DELETE:
        db.execute(statement, ids)


def drop_some_journals(db: sqlite3.Connection) -> bool:
    """True if there may be more."""
    rows = db.execute(_NEXT_ROWS).fetchall()
    taken = []
    size = 0
    for lane, rowid, length in rows:
        if size >= _BYTES_A_STEP:
            break
        taken.append(rowid)
        size += length or 0
        last_lane = lane
    db.execute(
        "DELETE FROM batches WHERE rowid IN (SELECT value FROM json_each(?))", (json.dumps(taken),)
    )
    if len(taken) == len(rows) < _ROWS_A_STEP:
        db.execute("DELETE FROM deleted")
        return False
    db.execute("DELETE FROM deleted WHERE lane > ?", (last_lane,))
    return True


def unused_shared_blocks(db: sqlite3.Connection) -> list[list[bytes]]:
    """Their CIDs, in steps for `drop_shared_blocks`."""
    steps: list[list[bytes]] = []
    size = 0
    sql = f"SELECT cid, length(data) FROM shared WHERE NOT {IS_USED} ORDER BY rowid DESC"
    for cid, length in db.execute(sql).fetchall():
        if not steps or size + length > _BYTES_A_STEP or len(steps[-1]) == _ROWS_A_STEP:
            steps.append([])
            size = 0
        steps[-1].append(cid)
        size += length
    return steps


def drop_shared_blocks(db: sqlite3.Connection, cids: list[bytes]) -> None:
    """Unless a new lane has come to use one."""
    places = ", ".join("?" * len(cids))
    db.execute(f"DELETE FROM shared WHERE cid IN ({places}) AND NOT {IS_USED}", cids)


def give_some_space_back(db: sqlite3.Connection) -> bool:
    """Call it outside a transaction. True if there is more."""
    db.executescript(f"PRAGMA incremental_vacuum({_PAGES_A_STEP})")
    sql = "SELECT auto_vacuum AND freelist_count FROM pragma_auto_vacuum, pragma_freelist_count"
    return bool(db.execute(sql).fetchone()[0])
