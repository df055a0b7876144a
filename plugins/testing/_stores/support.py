"""Made-up lanes, and short ways to write and read them."""

import hashlib
import random
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from olane import (
    LaneStatus,
)
from olane.kit import Batch, Block, LaneInfo, LaneQuery, Store

Connect: TypeAlias = Callable[[], Store]
Open: TypeAlias = Callable[[], Awaitable[Store]]

NODE = "o://shop"
PATIENCE_SECONDS = 60


def block_of(data: bytes) -> Block:
    return b"\x01\x71\x12\x20" + hashlib.sha256(data).digest(), data


def blocks_of(lane: str, first: int, end: int) -> list[Block]:
    return [block_of(f"{lane} {number} \0".encode() + b"\xff") for number in range(first, end)]


def info_of(lane: str, **fields: Any) -> LaneInfo:
    usual = {"node": NODE, "intent": "Do it.", "status": LaneStatus.RUNNING, "cid": f"bafy{lane}"}
    values: dict[str, Any] = usual | {"created": 1, "updated": 1} | fields
    return LaneInfo(id=lane, **values)


def whole(lane: str, shared: dict[bytes, bytes] | None = None, **fields: Any) -> Batch:
    return Batch(lane, 0, blocks_of(lane, 0, 2), shared or {}, info_of(lane, **fields))


async def append(store: Store, batch: Batch) -> None:
    if (pending := store.append(batch)) is not None:
        await pending


async def add(store: Store, lane: str, *, owned: bool = False, **fields: Any) -> None:
    batch = whole(lane, **fields)
    batch.release = not owned
    await append(store, batch)


async def read(store: Store, lane: str, position: int = 0) -> list[Block]:
    return [(cid, data) for cid, data in await store.read(lane, position)]


async def ids(store: Store, **query: Any) -> list[str]:
    return [info.id for info in await store.lanes(LaneQuery(**query))]


async def ready(store: Store, limit: int = 100) -> list[str]:
    return list(await store.claimable([NODE], limit))


async def marked(store: Store) -> set[str]:
    return {info.id for info in await store.lanes(LaneQuery()) if info.signalled}


def noise(length: int) -> str:
    """Text of four-byte characters that no database can compress."""
    return "".join(map(chr, random.Random(length).choices(range(0x20000, 0x2A6D0), k=length)))
