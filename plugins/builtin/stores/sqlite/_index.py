"""Reading the table of lanes, and the two questions that hosts ask of it over and over."""

import json
import sqlite3
from collections.abc import Collection, Sequence
from typing import Any

from attrs import fields

from olane import LaneStatus
from olane.kit import LaneInfo, Progress, now_ms
from olane.plugins.stores.sqlite._liveness import Liveness

COLUMNS = [field.name for field in fields(LaneInfo)]
SELECT = f"SELECT {', '.join(COLUMNS)} FROM lanes"

# Each reads an index in its own order and stops at the limit, however many lanes are queued.
_READY = """SELECT number FROM lanes INDEXED BY lanes_by_wake
    WHERE node = wanted.value AND wake BETWEEN {} AND {} AND blocked IS NULL
    AND (owner IS NULL OR owner IN (SELECT value FROM json_each(:dead)))
    ORDER BY wake, number LIMIT :limit"""
_CLAIMABLE = f"""SELECT lanes.id FROM json_each(:nodes) AS wanted CROSS JOIN lanes
    WHERE number IN ({_READY.format(-(2**62), 0)}) OR number IN ({_READY.format(1, ":now")})
    ORDER BY number LIMIT :limit"""
# As one row, since the thread must win the interpreter's lock back after each.
_PROGRESS = """SELECT json_group_array(json_array(
        lanes.id, (SELECT max(length) FROM batches WHERE lane = number), owner,
        printf('%d %d %d %d %d', created, claims, signalled, wake <= :now, blocked IS NULL)))
    FROM json_each(:ids) AS wanted CROSS JOIN lanes ON lanes.id = wanted.value"""


def info_of(row: Sequence[Any]) -> LaneInfo:
    found = dict(zip(COLUMNS, row, strict=True))
    found |= {name: bool(found[name]) for name in ("held", "rerun_on_start", "signalled")}
    found["status"] = LaneStatus(found["status"])
    return LaneInfo(**found)


def claimable(
    db: sqlite3.Connection, nodes: Collection[str], limit: int, liveness: Liveness
) -> list[str]:
    owners = db.execute("SELECT DISTINCT owner FROM lanes WHERE owner IS NOT NULL").fetchall()
    dead = [owner for (owner,) in owners if not liveness.lives(owner)]
    values = {
        "nodes": json.dumps(list(set(nodes))),
        "dead": json.dumps(dead),
        "now": now_ms(),
        "limit": limit,
    }
    return [lane for (lane,) in db.execute(_CLAIMABLE, values).fetchall()]


def progress(
    db: sqlite3.Connection, lanes: Collection[str], liveness: Liveness
) -> dict[str, Progress]:
    ((found,),) = db.execute(_PROGRESS, {"ids": json.dumps(list(lanes)), "now": now_ms()})
    rows = json.loads(found)
    living = set(filter(liveness.lives, {owner for _, _, owner, _ in rows}))
    return {lane: Progress(length, owner in living, stamp) for lane, length, owner, stamp in rows}
