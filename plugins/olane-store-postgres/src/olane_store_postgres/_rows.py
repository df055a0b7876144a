"""Batches as statements, and rows as lines of the index."""

from functools import cache
from typing import Any

from attrs import asdict, fields

from olane import LaneStatus
from olane.kit import Batch, LaneInfo
from olane_store_postgres._server import SYNC
from olane_store_postgres._session import Statement

ME = "current_setting('olane.owner')::bigint"
"""The key of the advisory lock that this connection holds."""

COLUMNS = [field.name for field in fields(LaneInfo)]
_WRITTEN = [name for name in COLUMNS if name != "signalled"]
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

# The owner is not tested with `=`, so that only the index of ids can serve.
_OURS_TO_WRITE = f"""id = %(id)s AND owner IS NOT DISTINCT FROM {ME} AND %(position)s::bigint - 1 =
    (SELECT position FROM blocks WHERE lane = number ORDER BY position DESC LIMIT 1)"""
_FEW = 8  # so many blocks go as parameters of their own, which is quicker than arrays
_MANY = "unnest(%(cids)b::bytea[], %(data)b::bytea[]) WITH ORDINALITY"
_BLOCKS = """, blocks AS (
    INSERT INTO blocks SELECT number, %(position)s::bigint + n - 1, cid, data
    FROM lane, {} AS new (cid, data, n))
"""
# The row's lock makes these commit in the order of their numbers, so no reader misses one.
_COUNTED = "counted AS (UPDATE blockings SET count = count + 1 RETURNING count), "
# These locks and those of a delete wait for each other, and the later one sees what the other did.
_GONE = """needed AS (
    SELECT id, cid FROM lanes WHERE id = ANY (%(needs)s::text[]) OR cid = ANY (%(needs)s::text[])
    ORDER BY number FOR KEY SHARE
), gone AS (
    SELECT ref FROM unnest(%(needs)s::text[]) AS ref
    WHERE NOT EXISTS (SELECT FROM needed WHERE ref IN (id, cid))
), """
_SHARED = """, shared AS (
    INSERT INTO shared SELECT new.* FROM lane, unnest(%(links)b::bytea[], %(linked)b::bytea[]) new
    ON CONFLICT DO NOTHING
), uses AS (
    INSERT INTO shared_uses SELECT number, unnest(%(links)b::bytea[]) FROM lane
    ON CONFLICT DO NOTHING)
"""


def writing(batch: Batch) -> Statement:
    """One statement, which changes nothing unless it writes the whole batch.

    Then it gives one row that starts with null. Otherwise it gives the needed lanes that are gone.
    """
    values: dict[str, Any] = {}
    if info := batch.info:
        values = asdict(info, recurse=False)
        values |= {"intent": info.intent.encode(), "scope": info.scope.encode()}
        values["status"] = info.status.value
        values["blocked"] = info.blocked and info.blocked.encode()
    values |= {
        "id": batch.lane,
        "position": batch.position,
        "links": list(batch.shared),
        "linked": list(batch.shared.values()),
    }
    few = len(batch.blocks) if len(batch.blocks) <= _FEW else 0
    for n, (cid, data) in enumerate(batch.blocks[:few], 1):
        values[f"cid{n}"], values[f"data{n}"] = cid, data
    if not few:
        values["cids"] = [cid for cid, _ in batch.blocks]
        values["data"] = [data for _, data in batch.blocks]
    kind = batch.position == 0, bool(info), bool(batch.shared), batch.sync, batch.release
    values["needs"] = list(batch.needs)
    return _sql(few, *kind, blocks_it=bool(info and info.blocked), needs=bool(batch.needs)), values


@cache
def _sql(
    few: int,
    new: bool,
    indexed: bool,
    shares: bool,
    sync: bool,
    release: bool,
    *,
    blocks_it: bool,
    needs: bool,
) -> str:
    owner = "NULL" if release else ME
    if new:
        blocking = "(SELECT count FROM counted)" if blocks_it else "NULL"
        lane = (
            f"INSERT INTO lanes (owner, blocking, {', '.join(_WRITTEN)})"
            f" SELECT {owner}, {blocking}, {', '.join(f'%({name})s' for name in _WRITTEN)}"
            f" WHERE {'NOT EXISTS (SELECT FROM gone)' if needs else 'true'}"
            " ON CONFLICT DO NOTHING RETURNING number"
        )
    elif few and not (indexed or release):
        # No lock is needed: nobody can take or delete a lane while its owner's statement runs.
        lane = f"SELECT number FROM lanes WHERE {_OURS_TO_WRITE}"
    else:
        changes = "".join(f", {name} = %({name})s" for name in _CHANGING if indexed)
        if blocks_it:
            changes += ", blocking = (SELECT count FROM counted)"
        lane = f"UPDATE lanes SET owner = {owner}{changes} WHERE {_OURS_TO_WRITE} RETURNING number"
    rows = ", ".join(f"(%(cid{n})b, %(data{n})b, {n})" for n in range(1, few + 1))
    blocks = _BLOCKS.format(f"(VALUES {rows})" if few else _MANY)
    return (
        f"WITH {_GONE if needs else ''}{_COUNTED if blocks_it else ''}"
        f"lane AS ({lane}){blocks}{_SHARED if shares else ''}"
        f" SELECT NULL::text, {SYNC if sync else 'NULL'} FROM lane"
        f"{' UNION ALL SELECT ref, NULL FROM gone' if needs else ''}"
    )


def info_of(row: tuple[Any, ...]) -> LaneInfo:
    found = dict(zip(COLUMNS, row, strict=True))
    found |= {name: found[name].decode() for name in ("intent", "scope")}
    found["blocked"] = found["blocked"] and found["blocked"].decode()
    found["status"] = LaneStatus(found["status"])
    return LaneInfo(**found)


def name_of(text: str) -> str:
    """An id or a CID to look for. One with a NUL, which `text` cannot hold, matches nothing."""
    return text.replace("\0", "\x01")
