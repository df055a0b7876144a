"""The settings that each scope has supplied to a node, as named values in the store."""

import sys
from functools import cache
from pathlib import Path

from olane import Host, LaneStatus, Node
from olane.kit import LaneQuery, LaneState, load_payload, to_json
from olane.records import Json


class StoredSettings:
    def __init__(self, host: Host, node: Node) -> None:
        self._store = host.store
        # `o://lane` takes only printable keys, so no lane can read or write this one.
        self._key = f"\tsettings of {node.address}"
        if host.lanes.program_of(node.address):
            # On the default store, another program may have another node at this address.
            self._key += f" in {_file_of(type(node).__module__)}"

    async def get(self, scope: Json) -> dict[str, str] | None:
        values: dict[str, str] | None = load_payload(await self._store.get(scope, self._key))
        return values

    async def put(self, scope: Json, values: dict[str, str]) -> None:
        await self._store.put(scope, self._key, to_json(values))


@cache
def _file_of(module: str) -> str:
    file = getattr(sys.modules.get(module), "__file__", None)
    return str(Path(file).resolve()) if file else ""


def supplied_by(state: LaneState, address: str) -> dict[str, str]:
    """What a lane of journal version 1 supplied, which only its journal has."""
    values: dict[str, str] = {}
    for call in state.calls.values() if state.start.version == 1 else ():
        made = call.attempt
        worked = call.result and call.result.error is None
        if made and worked and (made.address, made.method) == (address, "supply_settings"):
            values |= load_payload(made.arguments)["values"]
    return values


async def take_over_remembered(host: Host, node: Node) -> None:
    """Such a lane kept its settings by being rerun at each start. Store them instead."""
    stored = StoredSettings(host, node)
    by_scope: dict[Json, dict[str, str]] = {}
    query = LaneQuery(rerun_on_start=True, status=LaneStatus.COMPLETED)
    for info in reversed(await host.store.lanes(query)):
        if not info.held and await stored.get(info.scope) is None:
            state = (await host.lanes.load(info.id)).state
            by_scope.setdefault(info.scope, {}).update(supplied_by(state, node.address))
    for scope, values in by_scope.items():
        if values:
            await stored.put(scope, values)
