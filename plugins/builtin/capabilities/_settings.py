"""The settings that each scope has supplied to a node, as named values in the store."""

from attrs import frozen

from olane import Host, LaneStatus
from olane.kit import LaneQuery, LaneState, Store, load_payload, to_json
from olane.records import Json


@frozen
class StoredSettings:
    _store: Store
    _address: str

    @property
    def _key(self) -> str:
        # `o://lane` takes only printable keys, so no lane can read or write this one.
        return f"\tsettings of {self._address}"

    async def get(self, scope: Json) -> dict[str, str] | None:
        values: dict[str, str] | None = load_payload(await self._store.get(scope, self._key))
        return values

    async def put(self, scope: Json, values: dict[str, str]) -> None:
        await self._store.put(scope, self._key, to_json(values))


def supplied_by(state: LaneState, address: str) -> dict[str, str]:
    """What a lane of journal version 1 supplied, which only its journal has."""
    values: dict[str, str] = {}
    for call in state.calls.values() if state.start.version == 1 else ():
        made = call.attempt
        worked = call.result and call.result.error is None
        if made and worked and (made.address, made.method) == (address, "supply_settings"):
            values |= load_payload(made.arguments)["values"]
    return values


async def take_over_remembered(host: Host, address: str) -> None:
    """Such a lane kept its settings by being rerun at each start. Store them instead."""
    stored = StoredSettings(host.store, address)
    by_scope: dict[Json, dict[str, str]] = {}
    query = LaneQuery(rerun_on_start=True, status=LaneStatus.COMPLETED)
    for info in reversed(await host.store.lanes(query)):
        if not info.held and await stored.get(info.scope) is None:
            state = (await host.lanes.load(info.id)).state
            by_scope.setdefault(info.scope, {}).update(supplied_by(state, address))
    for scope, values in by_scope.items():
        if values:
            await stored.put(scope, values)
