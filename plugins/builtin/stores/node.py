"""`o://lane`: the store as a node."""

from collections.abc import Iterable, Mapping
from typing import Any

from olane import Call, ErrorCode, Host, Node, OlaneError, hookimpl, tool
from olane.kit import escape_surrogates, load_payload, scope_text, to_json

_LONGEST_KEY = 1024


class LaneStoreNode(Node):
    """Stored lanes by id or CID, and named values. A lane that calls it sees its own scope only."""

    system_node = True

    def __init__(self, host: Host) -> None:
        super().__init__("o://lane")
        self._host = host

    def resolve_path(self, path: str) -> tuple[str, Mapping[str, Any]]:
        return ("get", {"key": path}) if path.startswith("bafyrei") else (path, {})

    @tool(read_only=True)
    async def get(self, key: str, call: Call) -> Any:
        """A named value, or a lane's config, sequence and result."""
        if (value := await self._host.store.get(_scope(call), _checked(key))) is not None:
            return load_payload(value)
        if not await self._is_lane(key, call):
            raise OlaneError(f"Nothing is stored under {key!r}.", ErrorCode.NOT_FOUND)
        lane = await self._host.lanes.load(key)
        start = lane.state.start
        names = ("intent", "caller", "node", "model", "context", "max_cycles", "parent")
        return lane.as_json() | {"config": {name: getattr(start, name) for name in names}}

    @tool(idempotent=True)
    async def put(self, key: str, value: Any, call: Call) -> dict[str, str]:
        """Keep a named value. A lane cannot be overwritten."""
        if _checked(key).lower().startswith("bafyrei") or await self._is_lane(key, call):
            message = f"{key!r} names a lane, and a lane cannot be overwritten. Use another key."
            raise OlaneError(message, ErrorCode.INVALID_ACTION)
        text = escape_surrogates(to_json(value))
        self._host.router.limits.check_size("The value", text, "result_bytes")
        await self._host.store.put(_scope(call), key, text)
        return {"key": key}

    @tool(idempotent=True)
    async def delete(self, key: str, call: Call) -> dict[str, str]:
        """Remove a named value, if there is one. A lane cannot be deleted this way."""
        is_value = await self._host.store.get(_scope(call), _checked(key)) is not None
        if not is_value and await self._is_lane(key, call):
            message = f"{key!r} names a lane, and only named values can be deleted here."
            raise OlaneError(message, ErrorCode.INVALID_ACTION)
        await self._host.store.put(_scope(call), key, None)
        return {"key": key}

    @tool(read_only=True)
    async def has(self, key: str, call: Call) -> bool:
        """Whether a value or a lane is stored under this key."""
        value = await self._host.store.get(_scope(call), _checked(key))
        return value is not None or await self._is_lane(key, call)

    @tool(read_only=True, name="list")
    async def list_keys(self, call: Call, prefix: str = "") -> list[str]:
        """The keys of values, then the CIDs of lanes (newest first), that start with a prefix."""
        keys = await self._keys(call, prefix and _checked(prefix))
        if not "bafyrei".startswith(prefix[:7]):
            return keys
        lanes = await self._host.lanes.list(prefix=prefix or None, limit=None, **_confined(call))
        return [*keys, *(info.cid for info in lanes if info.cid.startswith(prefix))]

    @tool(read_only=True)
    async def usage(self, call: Call) -> dict[str, int]:
        """How many lanes, values and bytes the store holds. A lane gets its scope's two counts."""
        if call.origin is None:
            return dict(await self._host.store.usage())
        lanes = await self._host.lanes.list(limit=None, **_confined(call))
        return {"lanes": len(lanes), "values": len(await self._keys(call, ""))}

    async def _keys(self, call: Call, prefix: str) -> list[str]:
        """Without those that plugins keep in the scope, which are not printable."""
        keys = await self._host.store.keys(_scope(call), prefix)
        return [key for key in keys if key.isprintable()]

    async def _is_lane(self, key: str, call: Call) -> bool:
        info = await self._host.store.info(key)
        return info is not None and (call.origin is None or info.scope == _scope(call))


def _checked(key: str) -> str:
    if not (0 < len(key) <= _LONGEST_KEY and key.isprintable()):
        message = f"A key must be 1 to {_LONGEST_KEY} printable characters, got {key!r:.80}."
        raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
    return key


def _scope(call: Call) -> str:
    return scope_text(call.scope)


def _confined(call: Call) -> dict[str, Any]:
    return {"scope": call.scope} if call.origin else {}


@hookimpl
def olane_nodes(host: Host) -> Iterable[Node]:
    return [LaneStoreNode(host)]
