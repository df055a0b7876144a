"""Another host's lanes: as much of its store as it takes to follow and answer them."""

import asyncio
import tempfile
from base64 import b64decode, b64encode
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from attrs import asdict

from olane import ErrorCode, Host, OlaneError
from olane.kit import Block, LaneInfo, LaneQuery, Schema, Store
from olane.records import Signal


def _not_offered(*_arguments: Any, **_options: Any) -> NoReturn:
    raise OlaneError("The store of another host can only be read.", ErrorCode.NOT_IMPLEMENTED)


class RemoteStore(Store):
    has_threads = True
    open = close = append = restore = release = claimable = _not_offered
    unmark = owned_with = delete = put = get = keys = usage = _not_offered

    def __init__(self, request: Callable[[dict[str, Any]], Awaitable[Any]]) -> None:
        self._request = request
        self._moved = asyncio.Event()

    def _ask(self, *values: Any) -> Awaitable[Any]:
        return self._request({"method": "rpc.store", "params": values, "meta": {"pieces": True}})

    async def read(self, lane: str, position: int = 0) -> Sequence[Block]:
        blocks: list[Block] = []
        more = True
        while more:
            page, more = await self._ask("read", lane, position + len(blocks))
            blocks += [(b64decode(cid), b64decode(data)) for cid, data in page]
        return blocks

    async def read_shared(self, cid: bytes) -> bytes | None:
        found = await self._ask("shared", _text(cid))
        return None if found is None else b64decode(found)

    async def info(self, ref: str) -> LaneInfo | None:
        info: LaneInfo | None = Schema.of(LaneInfo | None).parse(
            await self._ask("info", ref), "info"
        )
        return info

    async def lanes(self, query: LaneQuery) -> Sequence[LaneInfo]:
        if query.thread and query.scope:
            found = await self._ask("turns", query.thread, query.scope, query.limit)
        elif query.parent:
            found = await self._ask("children", query.parent, query.scope)
        else:
            _not_offered()
        infos: list[LaneInfo] = Schema.of(list[LaneInfo]).parse(found, "lanes")
        return infos

    async def signal(self, lane: str, signal: Signal) -> Signal:
        return Signal(signal.id, await self._ask("signal", lane, signal.id, signal.value))

    async def signals(self, lane: str) -> Sequence[Signal]:
        return [Signal(*pair) for pair in await self._ask("signals", lane)]

    async def claim(self, lane: str) -> bool:
        return False

    def wake(self) -> None:
        self._moved.set()
        self._moved = asyncio.Event()

    async def changed(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._moved.wait(), 0.1)

    async def copy_to(self, host: Host, lane: str) -> None:
        """Import an ended lane, so that its parent's journal links to something that is there."""
        from olane.plugins.archive import import_lanes

        data = b64decode(await self._ask("export", lane))
        with tempfile.TemporaryDirectory() as folder:
            await asyncio.to_thread((path := Path(folder, "lane.car")).write_bytes, data)
            await import_lanes(host, path)


async def serve_store(host: Host, params: Any, max_bytes: int) -> Any:
    store = host.store
    match params:
        case ["read", str(lane), int(position)] if position >= 0:
            blocks, page, size = await store.read(lane, position), list[list[str]](), 0
            for cid, data in blocks:
                size += len(data) + 64
                if page and size > max_bytes // 2:
                    break
                page.append([_text(cid), _text(data)])
            return [page, len(page) < len(blocks)]
        case ["shared", str(cid)]:
            return (
                None if (found := await store.read_shared(b64decode(cid))) is None else _text(found)
            )
        case ["info", str(ref)]:
            return asdict(info) if (info := await store.info(ref)) else None
        case ["children", str(lane), str(scope)]:
            return list(map(asdict, await store.lanes(LaneQuery(parent=lane, scope=scope))))
        case ["turns", str(thread), str(scope), int() | None as limit]:
            turns = await store.lanes(LaneQuery(thread=thread, scope=scope, limit=limit))
            return list(map(asdict, turns))
        case ["signal", str(lane), str(signal_id), str(value)]:
            return (await store.signal(lane, Signal(signal_id, value))).value
        case ["signals", str(lane)]:
            return [[each.id, each.value] for each in await store.signals(lane)]
        case ["export", str(lane)]:
            from olane.plugins.archive import export_lane

            with tempfile.TemporaryDirectory() as folder:
                await export_lane(host, lane, path := Path(folder, "lane.car"))
                return _text(await asyncio.to_thread(path.read_bytes))
    raise OlaneError("rpc.store has no such request.", ErrorCode.INVALID_PARAMETERS)


def _text(data: bytes) -> str:
    return b64encode(data).decode()
