"""Reading the table of lanes, and the questions that hosts ask of it."""

import json
import sqlite3
from collections.abc import Collection, Sequence
from typing import Any

from attrs import asdict, fields

from olane import LaneStatus
from olane.kit import CostQuery, CostRow, LaneInfo, Progress, now_ms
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
# A lane with no `spending` counts as in `LaneInfo.cost_rows`.
_COSTS = """SELECT json_group_array(json_array(day, model, node, scope, tokens, cost, unpriced))
    FROM (
        SELECT json_extract(value, '$[0]') AS day, json_extract(value, '$[1]') AS model,
            node, scope, sum(json_extract(value, '$[2]')) AS tokens,
            sum(json_extract(value, '$[3]')) AS cost, sum(json_extract(value, '$[4]')) AS unpriced
        FROM lanes CROSS JOIN json_each(
            coalesce(spending, json_array(json_array(updated / 86400000, '', lanes.tokens, 0, 1))))
        WHERE spending IS NOT '[]' AND day BETWEEN :first_day AND :last_day AND {}
        GROUP BY 1, 2, 3, 4)"""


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


def costs(db: sqlite3.Connection, query: CostQuery) -> list[CostRow]:
    values = asdict(query)
    terms = [f"{name} = :{name}" for name in ("scope", "node") if values[name] is not None]
    ((found,),) = db.execute(_COSTS.format(" AND ".join(terms) or 1), values)
    return [CostRow(*row) for row in json.loads(found)]
